"""The forms in which a point spread function can be given, and which one a channel gets.

`read_psf` turns each form into arrays, mappings and tuples, which a record or a job file can hold:

- an array
- `{"values": array, "axes": ..., "spacing": ..., "names": ...}`, which is what an image becomes
- `{"sigma": widths}` or `{"fwhm": widths}`, for a Gaussian
- a tuple of those with one for each channel, or a mapping from channel names to them
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.axes import CHANNEL
from pipeline.core.spec import ImageSpec
from pipeline.core.units import Length
from pipeline.errors import InvalidValueError
from pipeline.steps import weights
from pipeline.steps.calibration import read_spacing
from pipeline.steps.channels import index_of
from pipeline.steps.kernels import SIGMA
from pipeline.util import values

WIDTHS = "sigma", "fwhm"
_IMAGE_KEYS = "values", "axes", "spacing", "names"
_ROUNDING = 1e-6  # of the peak. A computed PSF may be so far below zero.


def read_psf(value: Any, name: str) -> Any:
    if isinstance(value, Mapping) and value and not _is_one(_repaired(value)):
        return {str(key): _one(item, f"{name} of {key}") for key, item in _repaired(value).items()}
    if isinstance(value, list | tuple) and any(map(_is_whole_psf, value)):
        each = (_one(item, f"{name} {number}") for number, item in enumerate(value))
        return tuple(psf if isinstance(psf, dict) else {"values": psf} for psf in each)
    return _one(value, name)


def relative_to(base: Path, value: Any) -> Any:
    """Resolve the paths in a PSF that was written in a file in the folder `base`."""
    if isinstance(value, Mapping):
        given = _repaired(value)
        keys = ("values",) if _is_one(given) else given
        return {k: relative_to(base, item) if k in keys else item for k, item in given.items()}
    if isinstance(value, list):
        return [relative_to(base, item) for item in value]
    return value if Length.parse(value) else weights.relative_to(base, value)


def _repaired(value: Mapping[Any, Any]) -> dict[Any, Any]:
    """YAML reads {sigma:2}, with no space, as the key "sigma:2" with no value."""
    return dict(str(k).partition(":")[::2] if _is_blank(v) else (k, v) for k, v in value.items())


def _is_blank(value: Any) -> bool:
    return isinstance(value, str) and not value


def _is_one(value: Mapping[Any, Any]) -> bool:
    return any(key in (*WIDTHS, "values") for key in value)


def _is_whole_psf(item: Any) -> bool:
    """Whether an item of a list is a PSF, rather than a row or a number of one."""
    if isinstance(item, str):
        return values.as_float(item) is None and Length.parse(item) is None
    return isinstance(item, Mapping | os.PathLike) or weights.is_image(item) or _has_planes(item)


def _has_planes(item: Any) -> bool:
    return getattr(item, "ndim", 0) > 1


def _one(value: Any, name: str) -> Any:
    items = value if isinstance(value, list | tuple) else [value]
    is_number = isinstance(value, str | int | float) and values.as_float(value) is not None
    if is_number or any(Length.parse(item) for item in items):
        raise InvalidValueError(
            f"{name} is {values.shown(value)}. For a Gaussian, say which width that is, as in "
            "{sigma: 2} or {fwhm: [800nm, 250nm, 250nm]}."
        )
    if not isinstance(value, Mapping):
        is_described = weights.is_image(value) or hasattr(value, "dims")
        return _from_image({"values": value}, name) if is_described else _array(value, name)
    given = _repaired(value)
    if "values" in given and given.keys() <= set(_IMAGE_KEYS):
        return _from_image(given, name)
    if len(given) != 1 or (kind := next(iter(given))) not in WIDTHS:
        raise InvalidValueError(
            f"{name} has the keys {values.shown(list(given))}. A Gaussian has one key, sigma or "
            f"fwhm, and a measured PSF has {', '.join(_IMAGE_KEYS)}."
        )
    return {str(kind): SIGMA(given[kind], f"{name} {kind}")}


def _from_image(given: Mapping[str, Any], name: str) -> dict[str, Any]:
    """What the mapping states overrides what the image does."""
    if weights.is_image(value := given["values"]) or hasattr(value, "dims"):
        image = weights.read_image(value, name)
    else:
        image = weights.KernelImage(value)
    array = _array(image.values, name)
    axes, spacing = given.get("axes", image.axes), given.get("spacing", dict(image.spacing))
    if not isinstance(axes, str) or (axes and not len(axes) == len(set(axes)) == array.ndim):
        raise InvalidValueError(f"{name} has {array.ndim} axes, and needs a letter for each.")
    names = given.get("names", image.channels)
    found = {
        "axes": str(axes),
        "spacing": read_spacing(spacing, f"{name} spacing") if spacing else None,
        "names": tuple(map(str, names if values.is_sequence(names) else [names])),
    }
    return {"values": array} | {key: item for key, item in found.items() if item}


def _array(value: Any, name: str) -> Any:
    array = weights.read_weights(value, name)
    if array.min() < -_ROUNDING * max(array.max(), 0):
        raise InvalidValueError(
            f"{name} has negative values, down to {array.min():.3g} where its peak is "
            f"{array.max():.3g}. A PSF is an amount of light. If they are noise, clip them to 0."
        )
    if not array.any():
        raise InvalidValueError(f"{name} is empty: all its values are 0.")
    return array


def of_channel(psf: Any, channel: int, chosen: tuple[int, ...], spec: ImageSpec, ndim: int) -> Any:
    """The PSF of one of the `chosen` channels, as a mapping. The step filters `ndim` axes."""
    count, names = spec.length(CHANNEL), spec.channels or spec.metadata.channels[:1]

    def among(given: int, *, is_list: bool = False) -> int:
        """A list follows the order of `chosen`, and an image of all channels follows theirs."""
        if given not in (1, count, len(chosen)):
            raise InvalidValueError(
                f"psf has {given} channels, but the image has {count}. Give one PSF, or one for "
                "each channel."
            )
        by_index = given == count and not (is_list and given == len(chosen))
        return 0 if given == 1 else channel if by_index else chosen.index(channel)

    if isinstance(psf, tuple):
        return of_channel(psf[among(len(psf), is_list=True)], channel, (channel,), spec, ndim)
    if isinstance(psf, dict) and not _is_one(psf):
        own = psf[_key_of(channel, list(psf), count, names)]
        return of_channel(own, channel, (channel,), spec, ndim)
    psf = psf if isinstance(psf, dict) else {"values": psf}
    if (array := psf.get("values")) is None:
        return psf
    axes = psf.get("axes", "")
    if not axes and CHANNEL in spec.axes and array.ndim > ndim:
        if array.ndim == len(spec.axes):
            axes = spec.axes
        elif array.ndim == ndim + 1 and len(array) in (count, len(chosen)):
            return psf | {"values": array[among(len(array))]}
    # ImageJ calls the planes of a plain stack channels, unless it is told otherwise.
    is_stack = array.ndim == ndim and "z" not in axes and array.shape[0] not in (1, count)
    if CHANNEL not in axes or is_stack:
        return psf
    axis, own = axes.index(CHANNEL), list(psf.get("names", ()))
    by_name = names and all(names[each] in own for each in chosen)
    index = own.index(names[channel]) if by_name else among(array.shape[axis])
    return psf | {"values": np.take(array, index, axis), "axes": axes.replace(CHANNEL, "")}


def _key_of(channel: int, keys: list[str], count: int, names: tuple[str, ...]) -> str:
    """The keys may name channels that the image no longer has, as after `Image.channel`."""
    for key in keys:
        try:
            if index_of(int(key) if key.isdecimal() else key, count, names) == channel:
                return key
        except InvalidValueError:
            continue
    label = repr(names[channel]) if channel < len(names) and names[channel] else channel
    raise InvalidValueError(
        f"psf names the channels {', '.join(keys)}, and none of them is channel {label}. Give it a "
        "PSF, or leave it out with channels. A Gaussian is written {sigma: 2} or {fwhm: 300nm}."
    )

"""Putting a point spread function on an image's axes and pixels."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.core.axis_names import AxisNames
from pipeline.core.spec import ImageSpec
from pipeline.core.units import Length
from pipeline.errors import InvalidValueError
from pipeline.steps.calibration import by_axis, spacing_along
from pipeline.steps.convolution import Gaussian
from pipeline.steps.kernels import Weights, along_axis
from pipeline.steps.named_axes import with_letters
from pipeline.steps.step import AxesStep
from pipeline.steps.weights import check_window_size
from pipeline.util.text import shape_text

FWHM_PER_SIGMA = math.sqrt(8 * math.log(2))
_SAME_PIXEL = 0.01  # Sizes that differ by less than this share are the same but for rounding.
_LARGEST_RATIO = 20  # of two pixel sizes. Beyond it, one of the files is miscalibrated.


def gaussian(psf: Mapping[str, Any], step: AxesStep, spec: ImageSpec, truncate: float) -> Weights:
    """Sample a Gaussian out to `truncate` standard deviations."""
    ((kind, widths),) = psf.items()
    try:
        blur = with_letters(Gaussian(widths, along=step.along), spec.axis_names)
        assert isinstance(blur, AxesStep)
        given: dict[int, Any] = blur.spread("sigma", spec.axes, 0.0)
    except InvalidValueError as error:
        message = str(error).removeprefix(f"{Gaussian.kind}: ").replace("sigma", f"psf {kind}")
        raise InvalidValueError(message) from None
    sigmas = {}
    for axis, width in given.items():
        if spec.shape[axis] > 1:
            if isinstance(width, Length):
                width /= spacing_along(spec, spec.axes[axis], step, f"psf {kind} is {width}")
            sigmas[axis] = width / (FWHM_PER_SIGMA if kind == "fwhm" else 1)
    radii = {axis: int(truncate * sigma + 0.5) for axis, sigma in sigmas.items()}
    check_window_size(math.prod(2 * radius + 1 for radius in radii.values()))
    if sigmas and max(sigmas.values()) < 1 / 8:
        raise InvalidValueError(
            f"psf {kind} is so much less than a pixel that there is nothing to undo. Check its "
            "unit, and the size of the image's pixels."
        )
    ndim = len(spec.axes)
    lines = (
        along_axis(np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigmas[axis]) ** 2), axis, ndim)
        for axis, radius in radii.items()
        if radius
    )
    return functools.reduce(np.multiply, lines, np.ones((1,) * ndim))


def arranged(psf: Mapping[str, Any], filtered: str, spec: ImageSpec) -> tuple[Weights, list[str]]:
    """Return a measured PSF with one dimension for each of the image's axes, and any notes.

    An axis of length one, in the PSF or in the image, need not have a match in the other.
    """
    values, own, notes = psf["values"], psf.get("axes", ""), []
    needed = "".join(letter for letter in filtered if spec.length(letter) > 1)
    lengths = dict(zip(own, values.shape, strict=False))
    long = "".join(letter for letter, length in lengths.items() if length > 1)
    if not (own and set(long) <= set(filtered) and set(needed) <= set(own)):
        if own and values.ndim > len(filtered):
            values = values.squeeze(tuple(n for n, a in enumerate(own) if a not in long + filtered))
        if len(filtered) == 1 and values.size in values.shape:
            values = values.ravel()  # a text file gives a 1-D kernel as a single row or column
        while values.ndim > len(filtered) and len(values) == 1:
            values = values[0]
        if values.ndim not in (len(filtered), len(needed)):
            fix = f" Choose its axes, as in along={filtered[-values.ndim :]}."
            raise InvalidValueError(
                f"psf has {values.ndim} dimensions, of {shape_text(values.shape)}, but the "
                f"filtered axes are {filtered!r}.{fix * (values.ndim < len(filtered))}"
            )
        taken = filtered if values.ndim == len(filtered) else needed
        notes += [f"The PSF's axes {own} are taken as {taken}."] * bool(own)
        lengths = dict(zip(taken, values.shape, strict=True))
    order = sorted(range(values.ndim), key=lambda axis: spec.axes.find(list(lengths)[axis]))
    return values.transpose(order).reshape([lengths.get(letter, 1) for letter in spec.axes]), notes


def on_pixels(
    values: Weights, psf: Mapping[str, Any], filtered: str, spec: ImageSpec
) -> tuple[Weights, list[str]]:
    """Resample an `arranged` PSF to the image's pixel size, and return it with any notes."""
    stated, axes = psf.get("spacing", {}), spec.axes
    if isinstance(stated, tuple):  # It follows the PSF's own axes, if it is as long as those.
        orders = (each for each in (psf.get("axes", ""), filtered) if len(each) == len(stated))
        axes = next(orders, axes)
    sizes = stated if isinstance(stated, dict) else by_axis(stated, AxisNames(axes, None))
    changes, unknown = [], ""
    for axis, letter in enumerate(spec.axes):
        if values.shape[axis] == 1 or letter not in sizes:
            continue
        if letter not in spec.spacing:
            unknown += letter
        elif abs((ratio := spec.spacing[letter] / sizes[letter]) - 1) > _SAME_PIXEL:
            change = f"{sizes[letter]} to {spec.spacing[letter]} along {letter}"
            if not 1 / _LARGEST_RATIO <= ratio <= _LARGEST_RATIO:
                raise InvalidValueError(
                    f"psf would be resampled from {change}. One of those pixel sizes must be "
                    "wrong. Correct it with spacing."
                )
            values = _resampled(values, axis, ratio)
            changes.append(change)
    notes = [f"The PSF is resampled from {', '.join(changes)}."] * bool(changes)
    if unknown:
        notes.append(f"The image has no pixel size along {unknown}. It is taken to be the PSF's.")
    return values, notes


def _resampled(values: Weights, axis: int, ratio: float) -> Weights:
    """Share the light among pixels that are `ratio` times as large. None is lost or negative."""
    from scipy.interpolate import PchipInterpolator

    taps = values.shape[axis]
    radius = math.ceil((taps // 2 + 0.5) / ratio - 0.5)
    check_window_size(values.size // taps * (2 * radius + 1))
    edges = np.arange(taps + 1) - taps // 2 - 0.5
    wanted = ((np.arange(2 * radius + 2) - radius - 0.5) * ratio).clip(edges[0], edges[-1])
    below = np.insert(values.cumsum(axis), 0, 0, axis)
    with np.errstate(all="ignore"):
        light: Weights = np.diff(PchipInterpolator(edges, below, axis)(wanted), axis=axis)
    return light.clip(min=0)

"""Packed images, whose metadata declares a scale and an offset for the stored values.

This module finds that declaration, makes the step that applies it, removes it afterwards, and
refuses a step whose values could be meant either way. `calibration` renews it for an image that
stays packed.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.axes import CHANNEL
from pipeline.core.dtypes import FLOAT32, FLOAT64, DType, working_float
from pipeline.core.spec import ImageSpec
from pipeline.errors import InvalidValueError
from pipeline.formats.maps import geotiff
from pipeline.formats.tiff import imagej
from pipeline.formats.zarr import ome_zarr
from pipeline.graph.metadata import calibration, editing, effects
from pipeline.graph.metadata.editing import Attributes
from pipeline.steps import Iterate, Step, Unpack
from pipeline.steps.step import parameter_text
from pipeline.util.values import as_float, shown

# Each has the CF conventions' name, and the name of rasterio's list. rioxarray mixes the two.
_SCALE, _OFFSET = zip(*calibration.KEYS, strict=True)
# The values that mark holes are stored ones too. Each output declares its own.
_OF_PACKING = *_SCALE, *_OFFSET, "_FillValue", "missing_value", "nodatavals"
_IMAGEJ_NO_FUNCTION = 20
# float32 must resolve the difference between two neighbouring stored values to this fraction.
_COARSEST_SHARE = 1 / 16


class Packing(NamedTuple):
    """A physical value is `scale` times the stored value, plus `offset`."""

    scale: float = 1.0
    offset: float = 0.0
    obstacle: str = ""  # why it cannot be applied; the scale and offset are then NaN

    def __str__(self) -> str:
        return f"a scale of {self.scale:.8g} and an offset of {self.offset:.8g}"


_PLAIN = Packing()


def unpacking(spec: ImageSpec) -> Unpack | None:
    """The step that gives an input its physical values, or None if it is not packed."""
    packings = declared(spec)
    if obstacle := next((each.obstacle for each in packings if each.obstacle), None):
        raise InvalidValueError(
            f"The image cannot be unpacked: {obstacle}. To work on the stored values, give "
            "--unpack no (unpack=False in Python)."
        )
    if set(packings) == {_PLAIN}:
        return None
    channels = [channel for channel in range(len(packings)) if channel != spec.alpha]
    scales, offsets, _ = zip(*(packings[channel] for channel in channels), strict=True)
    dtype = np.result_type(*{_float_for(packing, spec.dtype) for packing in set(packings)})
    return Unpack(scales, offsets, dtype, channels=None if spec.alpha is None else channels)


def _float_for(packing: Packing, stored: DType) -> DType:
    """The working float, or float64 if float32 would merge values that are stored apart."""
    if working_float(stored) == FLOAT64:
        return FLOAT64
    single, scale = np.finfo(FLOAT32), abs(packing.scale)
    if stored.kind == "f":  # it could hold any values, so an offset could swamp their differences
        return FLOAT64 if packing.offset else FLOAT32
    limits = np.iinfo(stored)
    largest = max(abs(packing.scale * end + packing.offset) for end in (limits.min, limits.max))
    fits = float(single.tiny) < scale and largest < float(single.max)
    return FLOAT32 if fits and largest * float(single.eps) <= scale * _COARSEST_SHARE else FLOAT64


def after_unpacking(spec: ImageSpec) -> ImageSpec:
    """Remove what describes the packing. It has been applied, so it is not named as dropped."""

    def rule(given: Attributes) -> Attributes:
        return {
            key: value
            for key, value in given.items()
            if key not in _OF_PACKING and not editing.may_calibrate(key, value, spec)
        }

    spec = editing.with_gdal_items(editing.with_attributes(spec, rule), lambda item, _: rule(item))
    if items := spec.metadata.extras.get(geotiff.GDAL):
        kept = [item for item in items if item.get("role") not in ("scale", "offset")]
        spec = editing.with_band_items(spec, kept)
    if settings := spec.metadata.extras.get(imagej.SETTINGS):
        is_function = calibration.IMAGEJ_FUNCTION.fullmatch
        rest = {k: value for k, value in settings.items() if k == "vunit" or not is_function(k)}
        spec = editing.with_extra(spec, imagej.SETTINGS, rest)
    untrue = tuple(name for name in spec.metadata.untrue if name not in _OF_PACKING)
    return editing.with_metadata(spec, untrue=untrue)


def noted(spec: ImageSpec) -> ImageSpec:
    """Add a note to an input that is packed, and that will stay so."""
    if not (packings := set(declared(spec)) - {_PLAIN}):
        return spec
    first, *others = packings
    note = "Steps work on the stored values, before their "
    if any(each.obstacle for each in packings):
        note += "calibration."
    else:
        own = f" ({first.scale:.8g} and {first.offset:.8g})" * (not others)
        note += f"scale and offset{own}; --unpack yes applies those first."
    return editing.with_metadata(spec, notes=(*spec.metadata.notes, note))


def check_unambiguous(steps: Sequence[Step], spec: ImageSpec) -> None:
    """Refuse a step with a parameter that could be a stored value or a physical one.

    `steps` run on an image with this spec, and have their channels as indices.
    """
    packings = declared(spec)
    if any(each != _PLAIN for each in packings):
        _check(steps, spec, packings, effects.of_steps((), spec))


def check_unpacked(spec: ImageSpec, name: str) -> None:
    """Refuse to compute with an image's values, or to measure them, if they are packed."""
    for packing in (each for each in declared(spec) if each != _PLAIN):
        raise _ambiguity(f"{name} could mean stored or physical values", packing)


def _check(
    steps: Sequence[Step],
    spec: ImageSpec,
    packings: Sequence[Packing],
    changes: Sequence[effects.Change],
) -> None:
    for step in steps:
        if isinstance(step, Iterate):
            _check(step.inner, spec, packings, changes)
        for channel in _channels_of(step, len(packings)):
            packing = _changed(packings[channel], changes[channel])
            if packing != _PLAIN and (name := step.ambiguous(packing.scale, packing.offset)):
                value = f"{step.kind}: {name}={parameter_text(getattr(step, name))}"
                raise _ambiguity(f"{value} could be a stored or a physical value", packing)
        changes = [a + b for a, b in zip(changes, effects.of_steps([step], spec), strict=True)]


def _channels_of(step: Step, count: int) -> list[int]:
    chosen = (each.channels or range(count) for each in step.unrolled())
    return sorted({int(channel) for own in chosen for channel in np.atleast_1d(own)})


def _changed(packing: Packing, change: effects.Change) -> Packing:
    """The packing that an output would declare after this change."""
    if packing.obstacle:
        return packing if effects.keep_meaning([change]) else _PLAIN
    state = calibration.changed(calibration.Calibration(packing.scale, packing.offset), change)
    return Packing(state.scale, state.offset)


def _ambiguity(start: str, packing: Packing) -> InvalidValueError:
    if packing.obstacle:
        return InvalidValueError(
            f"{start}, since the image is calibrated. It cannot be unpacked: {packing.obstacle}. "
            "If stored values are meant, give --unpack no (unpack=False in Python)."
        )
    return InvalidValueError(
        f"{start}, since the values are packed with {packing}. Give --unpack yes for physical "
        "values, or --unpack no for stored ones (unpack=True or unpack=False in Python, and "
        "unpack: true or unpack: false in a job file)."
    )


def declared(spec: ImageSpec) -> tuple[Packing, ...]:
    """The packing of each channel. Alpha has none."""
    count = max(spec.length(CHANNEL), 1)
    packings = [_PLAIN] * count
    if not editing.describes_values(spec):
        return tuple(packings)
    found = [_of_attributes(each, count) for each in _attribute_sets(spec)]
    found += [_of_bands(spec, count), [_of_imagej(spec)] * count]
    for channel in (channel for channel in range(count) if channel != spec.alpha):
        stated = list(dict.fromkeys(each[channel] for each in found if each[channel] != _PLAIN))
        if len(stated) > 1 and not any(each.obstacle for each in stated):
            packings[channel] = _unusable(f"it declares {stated[0]}, but also {stated[1]}")
        elif stated:
            packings[channel] = max(stated, key=lambda each: each.obstacle)
    return tuple(packings)


def _attribute_sets(spec: ImageSpec) -> Iterator[Mapping[str, Any]]:
    """The image's own attributes. Those of a whole xarray store say nothing about its variables."""
    if spec.layout:
        yield spec.layout.attributes
    if spec.metadata.frame is not None:
        yield spec.metadata.frame.attrs
    if pyramid := spec.metadata.extras.get(ome_zarr.PYRAMID):
        yield pyramid.group.others


def _of_attributes(given: Mapping[str, Any], count: int) -> list[Packing]:
    columns = []
    for (single, listed), usual in ((_SCALE, 1.0), (_OFFSET, 0.0)):
        column = [usual] * count
        # Other conventions use rasterio's names too, for such things as the levels of a pyramid.
        keys = [single] * (given.get(single) is not None)
        keys += [listed] * bool(editing.as_numbers(given.get(listed)))
        for key in keys:
            found = _numbers(given[key])
            if len(set(found)) == 1:
                found = found[:1] * count
            if len(found) != count:
                problem = "is neither one number, nor one for each channel"
                return [_unusable(f"its {key}, {shown(given[key])}, {problem}")] * count
            if set(found) != {usual}:
                if set(column) != {usual} and column != found:
                    return [_unusable(f"its {single} and its {listed} differ")] * count
                column = found
        columns.append(column)
    return list(map(_line, *columns))


def _numbers(value: Any) -> list[float]:
    """The numbers that an attribute holds or spells, or none if it holds anything else.

    A float32 is read as the decimal that was written, so that 1e-4 does not become 9.9999997e-5.
    """
    items = value if editing.is_list(value) else [value]
    found = [as_float(str(each) if isinstance(each, np.floating) else each) for each in items]
    return [] if None in found else [each for each in found if each is not None]


def _of_bands(spec: ImageSpec, count: int) -> list[Packing]:
    letter, stated = editing.band_letter(spec), calibration.band_items(spec)
    bands = range(spec.length(letter) if letter else 1)
    packings = [_line(*calibration.of_items(stated.get(band, {}))[:2]) for band in bands]
    if letter == CHANNEL and packings:
        return packings
    if len(set(packings)) > 1:
        problem = f"its bands have different scales or offsets, so their axis, {letter}, must be c"
        return [_unusable(problem)] * count
    return (packings[:1] or [_PLAIN]) * count


def _of_imagej(spec: ImageSpec) -> Packing:
    """ImageJ stores signed 16-bit values as unsigned ones, with a line whose offset is -32768."""
    settings = spec.metadata.extras.get(imagej.SETTINGS) or {}
    if settings.get("cf", _IMAGEJ_NO_FUNCTION) == _IMAGEJ_NO_FUNCTION:
        return _PLAIN
    if line := calibration.imagej_line(settings):
        return _line(line.scale, line.offset)
    return _unusable("its calibration by ImageJ is not a straight line")


def _line(scale: float, offset: float) -> Packing:
    packing = Packing(float(scale), float(offset))
    is_usable = scale and math.isfinite(scale) and math.isfinite(offset)
    return packing if is_usable else _unusable(f"it declares {packing}")


def _unusable(obstacle: str) -> Packing:
    return Packing(math.nan, math.nan, obstacle)

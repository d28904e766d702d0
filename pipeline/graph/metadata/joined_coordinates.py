"""The coordinates of images that are joined along an axis, and the spacing that they give it."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from pipeline.core.axes import CHANNEL
from pipeline.core.dtypes import Array
from pipeline.core.metadata import INTERVAL, SPACING, Coordinate
from pipeline.core.spec import ImageSpec
from pipeline.core.units import Length
from pipeline.formats.cf import cf_axes, frames
from pipeline.formats.cf.variables import REFERENCES, Held, Variable
from pipeline.formats.maps.georeference import GEO
from pipeline.formats.source import UNUSABLE_POSITION
from pipeline.graph.metadata import editing, position, pyramids, ranges, variables
from pipeline.graph.metadata.agreement import is_same
from pipeline.graph.metadata.alignment import are_adjacent

_OF_MEANING = "units", "calendar", "scale_factor", "add_offset"
_SAME_STEP = 1e-4
_GREGORIAN, _LAST_JULIAN_YEAR = ("", "standard", "gregorian", "proleptic_gregorian"), 1582


def after_stack(spec: ImageSpec, parts: Sequence[ImageSpec], letter: str) -> ImageSpec:
    """`spec` has the axis at its full length already, with the first part's spacing along it."""
    every, dim = [variables.of(part) for part in parts], variables.dimensions(spec)[letter]
    dims = [variables.name_for(part, letter) for part in parts]
    kept, lost = dict[str, Variable](), list[str]()
    for name, first in every[0].items():
        found = [
            own.get(d if name == dims[0] else name) for own, d in zip(every, dims, strict=True)
        ]
        if dims[0] in (name, *first.dims) or (not first.dims and _differ(first, found)):
            if new := _joined(found, parts, dims, letter, dim):
                kept[name] = new
            else:
                lost.append(name)
    if frames.has_own_coordinates(spec):
        left = {name: each for name, each in variables.of(spec).items() if name not in lost}
        spec = variables.replaced(spec, left | kept)
        spec = variables.naming(spec, [name for name in lost if letter != CHANNEL or name != dim])
    else:
        stale = (kept.keys() | lost) - {dim}
        given = frames.from_calibration(spec).items()
        spec = editing.with_metadata(spec, coordinates={n: c for n, c in given if n not in stale})
    is_of_map = letter in "yx" and spec.metadata.extras.get(GEO)
    if letter == CHANNEL or (is_of_map and are_adjacent(spec, parts, letter)):
        return spec
    if is_of_map:
        spec = editing.with_metadata(editing.dropping(spec, GEO), coordinates=None)
    return _spaced(spec, parts, letter, kept.get(dims[0]))


def _differ(first: Variable, found: Sequence[Variable | None]) -> bool:
    def stated(each: Variable) -> list[object]:
        return [each.values(), *map(each.attributes.get, _OF_MEANING)]

    return any(e and (e.dims or not is_same(stated(e), stated(first))) for e in found)


def _joined(
    found: Sequence[Variable | None],
    parts: Sequence[ImageSpec],
    dims: Sequence[str],
    letter: str,
    dim: str,
) -> Variable | None:
    """One coordinate along `dim`, if every part has it and means the same by its numbers."""
    first, pieces = found[0], []
    assert first
    for each, part, own in zip(found, parts, dims, strict=True):
        if not each or each.dims not in ((), (own,)) or _kind(each) != _kind(first):
            return None
        if (numbers := _in_terms_of(first, each)) is None:
            return None
        pieces.append(np.broadcast_to(numbers, part.length(letter)))
    values = np.concatenate(pieces)
    if letter == CHANNEL and values.dtype.kind in "iu" and len(set(values)) < len(values):
        return None  # such as band 1 of each file
    stated = ranges.other_than_statistics(first.cf_attributes()).items()
    return Held.of(
        (dim,), values, {k: v for k, v in stated if k not in (*REFERENCES, cf_axes.STEP)}
    )


def _in_terms_of(first: Variable, other: Variable) -> Array | None:
    """The values of `other`, if they mean what those of `first` do, or are dates of one calendar.

    xarray counts the times in each file that it writes from the first of them.
    """
    differing = [
        k for k in _OF_MEANING if not is_same(*(e.attributes.get(k) for e in (first, other)))
    ]
    if not differing:
        return other.values()
    is_packed = first.attributes.keys() & {"scale_factor", "add_offset"}
    if differing != ["units"] or is_packed or first.text("calendar") not in _GREGORIAN:
        return None
    import pandas

    try:
        (step, start), (own_step, own_start) = (
            (pandas.Timedelta(f"1 {unit}"), pandas.to_datetime(date, utc=True, format="ISO8601"))
            for unit, date in (e.attributes["units"].split(" since ") for e in (first, other))
        )
        numbers = other.values() * (own_step / step) + (own_start - start) / step
    except (ValueError, KeyError, OverflowError):
        return None
    return numbers if min(start.year, own_start.year) > _LAST_JULIAN_YEAR else None


def _kind(variable: Variable) -> tuple[bool, ...]:
    """Numbers, dates, durations and text cannot be mixed."""
    return variable.is_numeric, variable.dtype.kind == "M", variable.dtype.kind == "m"


def _spaced(
    spec: ImageSpec, parts: Sequence[ImageSpec], letter: str, joined: Variable | None
) -> ImageSpec:
    """Even coordinates give the spacing. Failing that, the first's holds unless another differs."""
    line, old = joined and joined.shape[0] and cf_axes.line_of(joined), _step(spec, letter)
    if line and line.step and line.step > 0 and (line.size or (line.interval and letter == "t")):
        step = line.size.to(0) if line.size else line.interval
        is_overridden = letter in spec.new_spacing and letter in parts[0].axes
        if is_overridden or (old and step and math.isclose(step, old, rel_tol=_SAME_STEP)):
            return spec
        start = 0.0 if " since " in line.unit else round(line.start / line.step, 9)
        return _with_step(spec, letter, line.size, line.interval, start)
    steps = (_step(part, letter) for part in parts if part.length(letter) > 1)
    agree = old and all(math.isclose(each or old, old, rel_tol=_SAME_STEP) for each in steps)
    if not old or (agree and not (joined and frames.has_own_coordinates(spec))):
        return spec
    spec = editing.naming(spec, [INTERVAL if letter == "t" else SPACING])
    return _with_step(spec, letter, None, None, 0.0)


def _step(spec: ImageSpec, letter: str) -> float | None:
    size = spec.spacing.get(letter)
    return size.to(0) if size else spec.metadata.interval if letter == "t" else None


def _with_step(
    spec: ImageSpec, letter: str, size: Length | None, interval: float | None, start: float
) -> ImageSpec:
    metadata, axis = spec.metadata, spec.axes.index(letter)
    sizes = {a: each for a, each in {**spec.spacing, letter: size}.items() if each}
    stated = list(metadata.spacing or [None] * len(spec.axes))
    stated[axis] = size
    spec = editing.with_metadata(
        dataclasses.replace(spec, spacing=sizes),
        spacing=tuple(stated),
        interval=interval if letter == "t" else metadata.interval,
    )
    if UNUSABLE_POSITION not in metadata.extras or metadata.position:
        starts = tuple(start if a == letter else spec.position.get(a, 0.0) for a in spec.axes)
        spec = position.placed(spec, starts)
    value, unit = (size.value, size.unit) if size else (interval, "second")
    spec = pyramids.with_step(spec, letter, (value, unit) if value else None)
    if frames.has_own_coordinates(spec):
        return spec
    line = (start * value, value) if value else None
    own = Coordinate(range(spec.length(letter)), line, unit if size else "s")
    dim = variables.dimensions(spec)[letter]
    return editing.with_metadata(spec, coordinates={**frames.from_calibration(spec), dim: own})

"""The coordinates of images that are joined along an axis, and the spacing that they give it."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from pipeline.core.axes import CHANNEL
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
from pipeline.graph.metadata.regridded_coordinates import OF_STORAGE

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
    found = _from_one_date(found)
    first, pieces = found[0], []
    assert first
    for each, part, own in zip(found, parts, dims, strict=True):
        if not each or each.dims not in ((), (own,)) or _kind(each) != _kind(first):
            return None
        if not all(is_same(each.attributes.get(k), first.attributes.get(k)) for k in _OF_MEANING):
            return None
        pieces.append(np.broadcast_to(each.values(), part.length(letter)))
    values = np.concatenate(pieces)
    if letter == CHANNEL and values.dtype.kind in "iu" and len(set(values)) < len(values):
        return None  # such as band 1 of each file
    stated = ranges.other_than_statistics(first.cf_attributes()).items()
    return Held.of(
        (dim,), values, {k: v for k, v in stated if k not in (*REFERENCES, cf_axes.STEP)}
    )


def _from_one_date(found: Sequence[Variable | None]) -> Sequence[Variable | None]:
    """Count Gregorian times from the same date. xarray starts each file at its own first time.

    They become seconds, in which hours and minutes are exact.
    """
    times = [each for each in found if each and " since " in each.text("units")]
    if len(times) < len(found) or len({each.text("units") for each in times}) == 1:
        return found
    import pandas

    try:
        pairs = (each.attributes["units"].split(" since ") for each in times)
        lines = [
            (pandas.Timedelta(f"1 {unit}"), pandas.to_datetime(date, utc=True, format="ISO8601"))
            for unit, date in pairs
        ]
    except ValueError:  # such as months, which have no one length
        return found
    if any(e.text("calendar") not in _GREGORIAN for e in times) or any(
        start.year <= _LAST_JULIAN_YEAR for _, start in lines
    ):
        return found
    second, epoch = pandas.Timedelta("1s"), lines[0][1].floor("s")
    units = {"units": f"seconds since {epoch:%Y-%m-%d %H:%M:%S}", "calendar": "proleptic_gregorian"}
    return [
        Held.of(
            each.dims,
            np.asarray(
                cf_axes.unpacked(each, each.values()) * (step / second) + (start - epoch) / second
            ),
            {k: v for k, v in each.cf_attributes().items() if k not in OF_STORAGE} | units,
        )
        for each, (step, start) in zip(times, lines, strict=True)
    ]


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

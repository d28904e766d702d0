"""Whether two images lie on one grid, so that they can be combined pixel by pixel."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.core.axes import CHANNEL, SPACE, USUAL
from pipeline.core.dtypes import Array
from pipeline.core.spec import ImageSpec
from pipeline.errors import InvalidValueError
from pipeline.formats.cf import cf_axes, frames
from pipeline.formats.cf.variables import Variable
from pipeline.formats.maps.georeference import GEO, Georeference
from pipeline.graph.metadata import position, variables

_SAME_STEP, _SAME_PLACE = 1e-4, 1e-2  # of a step
_SAMPLES = 1025  # pixels whose places are compared along an axis
_RESAMPLE = "Resample one to the other's spacing, or correct a wrong one with spacing= in pl.open."
_MOVE = "Crop or shift them to the same region. To ignore where one lies, use np.asarray(image)."


class _Difference(NamedTuple):
    what: str
    values: Iterable[object]  # of the two images
    fix: str


class _Places(NamedTuple):
    """Where pixels lie along one axis."""

    values: Array
    unit: str
    error: float = 0.0  # how far rounding may have moved a value


def check_aligned(
    first: ImageSpec, other: ImageSpec, names: tuple[str, str], *, ignoring: str = ""
) -> None:
    """Refuse images that differ along an axis that both have, apart from the axes `ignoring`.

    An axis of length 1 fits any, and so does an image that states no spacing or no position.
    """
    shared = [letter for letter in first.axes if letter in other.axes and letter not in ignoring]
    for what, (one, two), fix in _differences(first, other, shared):
        raise InvalidValueError(
            f"{names[0]} and {names[1]} differ in {what}: {one} in {names[0]}, and {two} in "
            f"{names[1]}. {fix}"
        )


def what_is_stated(spec: ImageSpec) -> Hashable:
    """Which of the facts that `check_aligned` compares an image states.

    Of two aligned images that give the same answer, either can stand for the other in that check.
    """
    long = tuple((letter, spec.length(letter) > 1) for letter in spec.axes)
    channels = sorted(map(str.casefold, spec.channels)) if len(spec.channels) > 1 else ()
    steps = frozenset(spec.spacing), frozenset(spec.new_spacing), bool(spec.metadata.interval)
    geo = spec.metadata.extras.get(GEO)
    on_a_map = geo and (bool(geo.crs), bool(geo.transform))
    own = variables.of(spec) if frames.has_own_coordinates(spec) else {}
    coordinates = frozenset((name, each.text("units")) for name, each in own.items() if each.dims)
    place = _may_be_placed(spec), _is_relative(spec)
    return long, tuple(channels), steps, on_a_map, coordinates, place


def is_placed(spec: ImageSpec) -> int:
    """How much an image says about its place: 0 nothing, 1 its spacing, 2 its position or CRS.

    The position that a crop gives an image without one counts only as much as a spacing.
    """
    if frames.has_own_coordinates(spec):
        has_place = any(_coordinate(spec, letter) for letter in spec.axes if letter in SPACE)
    else:
        is_stated = _has_position(spec) and not _is_relative(spec)
        has_place = is_stated or position.has_own_position(spec)
    if has_place or spec.metadata.extras.get(GEO):
        return 2
    return int(bool(spec.spacing) or _has_position(spec))


def are_adjacent(joined: ImageSpec, parts: Sequence[ImageSpec], letter: str) -> bool:
    """Whether each part that is a map lies where the `joined` map has it, along y or x."""
    whole, start = joined.metadata.extras[GEO], 0
    for part in parts:
        expected = whole.moved(*(start * (letter == each) for each in "xy"))
        if (own := part.metadata.extras.get(GEO)) and any(_of_maps(expected, own, [letter])):
            return False
        start += part.length(letter)
    return True


def _differences(first: ImageSpec, other: ImageSpec, shared: list[str]) -> Iterator[_Difference]:
    long = [letter for letter in shared if 1 not in (first.length(letter), other.length(letter))]
    for letter in long:
        if (one := first.length(letter)) != (two := other.length(letter)):
            fix = "Crop or resample one of them, or correct its axes with axes= in pl.open."
            yield _Difference(f"length along {letter}", (one, two), fix)
    names = first.channels, other.channels
    ours, theirs = ([name.casefold() for name in each] for each in names)
    if CHANNEL in long and ours != theirs and sorted(ours) == sorted(theirs):
        fix = "Put them in the same order with pl.stack([image.channel(name), ...])."
        yield _Difference("the order of the channels along c", map(", ".join, names), fix)
    maps = first.metadata.extras.get(GEO), other.metadata.extras.get(GEO)
    if maps[0] and maps[1] and (plane := [letter for letter in long if letter in "yx"]):
        yield from _of_maps(maps[0], maps[1], plane)
    are_maps = all(each and each.transform for each in maps)
    for letter in long:
        # In degrees, one step has another size on the ground at each latitude.
        has_steps = are_maps or all(_has_angles(each, letter) for each in (first, other))
        if not (letter in "yx" and has_steps) or letter in first.new_spacing | other.new_spacing:
            yield from _of_steps(first, other, letter)
    for letter in long:
        if letter in SPACE and not (are_maps and letter in "yx") and first.length(letter):
            yield from _of_places(first, other, letter)
        elif letter not in USUAL:
            yield from _of_labels(first, other, letter)


def _of_labels(first: ImageSpec, other: ImageSpec, letter: str) -> Iterator[_Difference]:
    """Compare the coordinates of an axis such as the levels or the members of a model."""
    found = [variables.of(e).get(variables.dimensions(e)[letter]) for e in (first, other)]
    if not (found[0] and found[1]):
        return
    a, b = (cf_axes.unpacked(e, e.values()) if e.is_numeric else e.values() for e in found if e)
    are_numbers = found[0].is_numeric and found[1].is_numeric
    is_same = np.isclose(a, b, 1e-6, 0, True) if are_numbers else a.astype(str) == b.astype(str)
    for at in np.flatnonzero(~is_same)[:1]:
        what = f"the coordinate {variables.dimensions(first)[letter]}, at index {at}"
        fix = "Slice them to the same values. To ignore one's coordinates, use np.asarray(image)."
        yield _Difference(what, (a[at], b[at]), fix)


def _of_steps(first: ImageSpec, other: ImageSpec, letter: str) -> Iterator[_Difference]:
    one, two = first.spacing.get(letter), other.spacing.get(letter)
    if one and two and not math.isclose(one / two, 1, rel_tol=_SAME_STEP):
        yield _Difference(f"spacing along {letter}", (one, two), _RESAMPLE)
    a, b = first.metadata.interval, other.metadata.interval
    if letter == "t" and a and b and not math.isclose(a, b, rel_tol=_SAME_STEP):
        fix = "Bin or slice one of them along t. To ignore its times, use np.asarray(image)."
        yield _Difference("spacing along t", (f"{a:g} s", f"{b:g} s"), fix)


def _of_maps(one: Georeference, two: Georeference, letters: list[str]) -> Iterator[_Difference]:
    if one.crs and two.crs and one.crs_name != two.crs_name:
        from pyproj import CRS

        a, b = CRS.from_wkt(one.crs), CRS.from_wkt(two.crs)
        if not a.equals(b, ignore_axis_order=True):
            fix = "Reproject one of them first, as with gdalwarp."
            yield _Difference("their CRS", (f"{each.to_string():.80}" for each in (a, b)), fix)
    if not (one.transform and two.transform):
        return
    grids = np.reshape([one.transform, two.transform], (2, 2, 3))
    shifts = np.linalg.lstsq(grids[0, :, :2], grids[1, :, 2] - grids[0, :, 2])[0]
    for letter in letters:
        steps = grids[:, :, "xy".index(letter)]
        if math.dist(*steps) > _SAME_STEP * math.hypot(*steps[0]):
            fix = "Resample or flip one of them to the other's grid."
            yield _Difference(f"the step on the map along {letter}", map(_point, steps), fix)
    for letter in letters:
        if abs(shifts["xy".index(letter)]) > _SAME_PLACE:
            what = f"position along {letter}, as their corners show"
            yield _Difference(what, map(_point, grids[:, :, 2]), _MOVE)


def _point(pair: Array) -> str:
    return "({:.12g}, {:.12g})".format(*pair + 0.0)


def _of_places(first: ImageSpec, other: ImageSpec, letter: str) -> Iterator[_Difference]:
    if not (_may_be_placed(first) and _may_be_placed(other)):
        return
    if _is_relative(first) != _is_relative(other):
        return  # a crop of a flat field says nothing about where on the stage it lies
    length, has_sizes = first.length(letter), letter in first.spacing and letter in other.spacing
    indices = np.linspace(0, length - 1, min(length, _SAMPLES)).astype(int)
    one, two = (_places(spec, letter, indices, in_pixels=not has_sizes) for spec in (first, other))
    if not (one and two):
        return
    metres = cf_axes.length_of(one.unit), cf_axes.length_of(two.unit)
    if metres[0] and metres[1]:
        factor = metres[1] / metres[0]
    elif one.unit == two.unit or not (any(metres) or "pixels" in (one.unit, two.unit)):
        factor = 1.0  # degrees have many spellings, and a unit is often left out
    else:
        return
    a, b = one.values, two.values * factor
    step = np.abs(np.diff(a) / np.diff(indices)).min()
    close = _SAME_PLACE * step + _SAME_STEP * abs(a - a[0]) + one.error + two.error * factor
    if (a[-1] - a[0]) * (b[-1] - b[0]) < 0:
        ends = (f"{e.values[0]:g} to {e.values[-1]:g} {e.unit}".strip() for e in (one, two))
        fix = f"Reverse one of them along {letter} with the slice ::-1."
        yield _Difference(f"the direction of {letter}", ends, fix)
    for at in np.flatnonzero(abs(a - b) > close)[:1]:
        places = [f"{each.values[at]:.10g} {each.unit}".strip() for each in (one, two)]
        what = f"position along {letter}" + f", at index {indices[at]}" * bool(at)
        yield _Difference(what, places, _MOVE)


def _may_be_placed(spec: ImageSpec) -> bool:
    return frames.has_own_coordinates(spec) or _has_position(spec)


def _is_relative(spec: ImageSpec) -> bool:
    return position.RELATIVE in spec.metadata.extras and not frames.has_own_coordinates(spec)


def _has_position(spec: ImageSpec) -> bool:
    """Binning a whole image moves its first pixel's centre by less than half a new pixel.

    That gives no position to an image that had none.
    """
    starts = [start for letter, start in spec.position.items() if letter in SPACE]
    return any(start >= 0.5 for start in starts) if _is_relative(spec) else bool(starts)


def _coordinate(spec: ImageSpec, letter: str) -> Variable | None:
    found = cf_axes.along(variables.dimensions(spec)[letter], variables.of(spec))
    return found if found and found.dtype.kind in "iuf" else None


def _has_angles(spec: ImageSpec, letter: str) -> bool:
    own = frames.has_own_coordinates(spec) and _coordinate(spec, letter)
    return bool(own and not cf_axes.length_of(own.text("units")))


def _places(spec: ImageSpec, letter: str, indices: Array, *, in_pixels: bool) -> _Places | None:
    if not frames.has_own_coordinates(spec):
        pixels = spec.position.get(letter, 0.0) + indices
        if in_pixels:
            return _Places(pixels, "pixels")
        return _Places(pixels * spec.spacing[letter].value, spec.spacing[letter].symbol)
    if not (own := _coordinate(spec, letter)):
        return None
    values = cf_axes.unpacked(own, own.values()[indices])
    epsilon = np.finfo(own.dtype if own.dtype.kind == "f" else float).eps
    return _Places(values, str(own.attributes.get("units", "")), float(epsilon * abs(values).max()))

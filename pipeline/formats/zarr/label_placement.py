"""Where a result lies on the OME-Zarr image that it is to be a label image of."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pipeline.core import units
from pipeline.core.axes import CHANNEL, SPACE, letter_of
from pipeline.core.geometry import Shape, ceil_div
from pipeline.core.metadata import POSITION
from pipeline.core.spec import ImageSpec
from pipeline.errors import InvalidValueError
from pipeline.formats import pyramids
from pipeline.formats.pyramids import LevelGeometry
from pipeline.formats.source import UNUSABLE_POSITION
from pipeline.formats.zarr.ome_zarr import PYRAMID, Pyramid
from pipeline.util.text import shape_text

_ROUNDING = 1e-3  # of a pixel, since other formats keep few digits of its size


class Line(NamedTuple):
    """The size of the pixels along an axis, and the centre of the first, in the image's unit."""

    scale: float
    shift: float


@dataclass(frozen=True)
class LabelPlacement:
    """Everything here has the image's axes. Those that the result lacks have length 1."""

    result: ImageSpec
    image: Pyramid

    @cached_property
    def letters(self) -> list[str]:
        return self.image.letters(len(self.image.shapes[0]))

    @cached_property
    def axes(self) -> list[int]:
        """The image's axis for each of the result's."""
        result, letters = self.result, self.letters
        names = result.metadata.names or result.axes
        own = [a if a in letters else name for a, name in zip(result.axes, names, strict=True)]
        if len(set(own) & set(letters)) < len(own):
            raise self._refusal(
                f"the result has the axes {result.axes}, and the image {', '.join(letters)}. "
                "If they are misnamed, give --axes"
            )
        return [letters.index(str(each)) for each in own]

    @cached_property
    def shape(self) -> Shape:
        lengths = dict(zip(self.axes, self.result.shape, strict=True))
        return tuple(lengths.get(axis, 1) for axis in range(len(self.letters)))

    def lines(self) -> list[Line]:
        """Return the grid of the first level. Refuse a result that has no place on the image."""
        if not all(self.shape):
            raise self._refusal("the result has no pixels")
        level = self._level or 0
        lines, lengths = self._grid(level), self.image.shapes[level]
        for axis, (letter, length) in enumerate(zip(self.letters, lengths, strict=True)):
            if letter == CHANNEL:
                if self.shape[axis] not in (1, length):
                    raise self._refusal(f"the result must have 1 channel or all {length}")
            elif axis not in self.axes and self._has_geometry:
                lines[axis] = self._of_absent_axis(axis, lines[axis], length)
            elif self._level is None:
                lines[axis] = self._checked(axis, lines[axis], length)
        return lines

    def levels(self) -> Iterator[LevelGeometry]:
        """Yield as many smaller levels as the image has, shrinking as the image's do."""
        shapes, is_space = self.image.shapes, [letter in set(SPACE) for letter in self.letters]
        shape, above = self.shape, shapes[self._level or 0]
        steps = pyramids.like(shapes[self._level or 0 :], is_space)
        *_, last = (1,) * len(shape), *(each.factors for each in pyramids.like(shapes, is_space))
        for _ in shapes[1:]:
            below, factors = next(steps, (tuple(map(ceil_div, above, last)), last))
            factors = tuple(f if n > 1 else 1 for f, n in zip(factors, shape, strict=True))
            sizes = zip(shape, factors, above, below, strict=True)
            shape = tuple(new if n == old else ceil_div(n, f) for n, f, old, new in sizes)
            above = below
            yield LevelGeometry(shape, factors)

    @cached_property
    def _level(self) -> int | None:
        """The level of the image that has the result's pixels, if there is one."""
        given, stated = self.result.metadata.extras.get(PYRAMID), self._stated
        is_placed = bool(self.result.position or (given and given.part))
        compared = [
            axis
            for axis, letter in enumerate(self.letters)
            if letter != CHANNEL and (axis in self.axes or not self._has_geometry)
        ]

        def agrees(own: Line, line: Line) -> bool:
            is_there = abs(own.shift - line.shift) <= _ROUNDING * abs(line.scale) or not is_placed
            return is_there and math.isclose(own.scale, line.scale, rel_tol=_ROUNDING)

        for number, shape in enumerate(self.image.shapes):
            lines = self._grid(number)
            if all(self.shape[axis] == shape[axis] for axis in compared) and all(
                agrees(own, lines[axis]) for axis, own in stated.items()
            ):
                return number
        return None

    @cached_property
    def _stated(self) -> dict[int, Line]:
        """The result's own geometry, along the axes where it can be put in the image's unit."""
        result, found = self.result, {}
        given: Pyramid | None = result.metadata.extras.get(PYRAMID)
        if POSITION in result.metadata.untrue:
            raise self._refusal("the steps have moved the pixels in a way that no position states")
        for own, (axis, letter) in enumerate(zip(self.axes, result.axes, strict=True)):
            if letter == CHANNEL:
                continue
            # This ignores a spacing that the user has given, since the image keeps its own.
            if given and given.axes(len(result.axes))[own].get("unit") == self._unit(axis):
                found[axis] = Line(*given.grid(len(result.axes))[own])
            elif (size := result.spacing.get(letter)) and (
                scale := self._converted(size.value, size.unit, axis)
            ):
                found[axis] = Line(scale, scale * result.position.get(letter, 0.0))
        return found

    @property
    def _has_geometry(self) -> bool:
        return any(self.letters[axis] in set(SPACE) for axis in self._stated)

    def _checked(self, axis: int, line: Line, length: int) -> Line:
        """Return the result's own line, if it lies within `length` pixels along the image's."""
        own, count = self._stated.get(axis), self.shape[axis]
        if own is None and count == length:
            return line
        if own is None or UNUSABLE_POSITION in self.result.metadata.extras:
            raise self._refusal(
                f"the result does not say where it lies along {self.letters[axis]}, and its shape, "
                f"{shape_text(self.shape)}, is that of none of the image's levels "
                f"({', '.join(map(shape_text, self.image.shapes))})"
            )
        first, last = own.shift, own.shift + own.scale * (count - 1)
        start, end = line.shift, line.shift + line.scale * (length - 1)
        if max(start - first, last - end) > max(own.scale, line.scale):
            raise self._refusal(
                f"along {self.letters[axis]} the result reaches from {first:g} to {last:g}, and "
                f"the image only from {start:g} to {end:g}"
            )
        return own

    def _of_absent_axis(self, axis: int, line: Line, length: int) -> Line:
        """One plane stays where it was. A projection spans the whole axis."""
        for name, plane in (self.result.metadata.coordinates or {}).items():
            if isinstance(plane.indices, int) and (letter_of(name) or name) == self.letters[axis]:
                if plane.line and (unit := self._converted(1, plane.unit, axis)):
                    return Line(abs(plane.line[1]) * unit, float(plane.values()) * unit)
                return Line(line.scale, line.shift + line.scale * plane.indices)
        return Line(line.scale * length, line.shift + line.scale * (length - 1) / 2)

    def _grid(self, level: int) -> list[Line]:
        return [Line(*each) for each in self.image.from_level(level).grid(len(self.letters))]

    def _unit(self, axis: int) -> object:
        return self.image.axes(len(self.letters))[axis].get("unit")

    def _converted(self, value: float, unit: object, axis: int) -> float | None:
        """Return a length or a time in the unit of the image's axis, or None if it has no such."""
        own = self._unit(axis)
        if (length := units.Length.stated(value, unit)) and (one := units.Length.stated(1, own)):
            return length / one
        time, tick = units.seconds(value, unit), units.seconds(1, own)
        return time / tick if time and tick else None

    def _refusal(self, reason: str) -> InvalidValueError:
        return InvalidValueError(f"Cannot place the labels on {self.image.group.folder}: {reason}.")

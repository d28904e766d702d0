"""The axes in which objects extend, and the size of a pixel along them."""

import math
from typing import Any, NamedTuple

from pipeline.backends.objects.space import MOST_AXES, Space
from pipeline.core.axes import space_of
from pipeline.core.spec import ImageSpec
from pipeline.core.units import Length, Unit
from pipeline.errors import InvalidValueError, warn
from pipeline.steps.calibration import spacing_along
from pipeline.steps.objects import measure_of
from pipeline.steps.step import AxesStep

PIXELS = "px"


def space_along(spec: ImageSpec, letters: str) -> Space:
    """An axis of length one is left out, so that a volume of one plane counts as that plane."""
    if not letters:
        raise InvalidValueError(f"none of the axes {spec.axes!r} is space. Name them with --axes.")
    long = [letter for letter in letters if spec.length(letter) != 1] or [letters[-1]]
    if len(long) > MOST_AXES:
        raise InvalidValueError(f"objects have at most three axes, and along names {letters!r}.")
    return Space(spec.shape, tuple(map(spec.axes.index, long)))


def usual_space(spec: ImageSpec) -> Space:
    return space_along(spec, space_of(spec.axes))


class Scale(NamedTuple):
    sizes: dict[int, float]  # of a pixel, by axis
    unit: Unit | None

    @classmethod
    def of(cls, spec: ImageSpec, space: Space) -> "Scale":
        """It is in the unit of the last axis, or in pixels unless every axis has a spacing."""
        lengths = {
            a: spec.spacing[spec.axes[a]] for a in space.axes if spec.axes[a] in spec.spacing
        }
        if len(lengths) == len(space.axes):
            unit = lengths[space.axes[-1]].own_unit
            return cls({axis: each / unit.length for axis, each in lengths.items()}, unit)
        if lengths:
            lacking = " or ".join(spec.axes[axis] for axis in space.axes if axis not in lengths)
            warn(
                f"Sizes and distances are in pixels, since a pixel has no known size along "
                f"{lacking}. Give that with --spacing (spacing= in Python)."
            )
        return cls(dict.fromkeys(space.axes, 1.0), None)

    @property
    def name(self) -> str:
        return self.unit.symbol.replace("\N{MICRO SIGN}", "u") if self.unit else PIXELS


def radii_in_pixels(step: AxesStep, name: str, spec: ImageSpec, space: Space) -> dict[int, float]:
    """The per-axis parameter `name`, for the axes of `space`."""
    given: dict[int, Any] = step.spread(name, spec.axes, 0)
    radii = {}
    for axis in space.axes:
        radius = given[axis]
        if isinstance(radius, Length):
            radius /= spacing_along(spec, spec.axes[axis], step, f"{name} is {radius}")
        radii[axis] = radius
    return radii


def size_in_pixels(step: AxesStep, size: int | str, spec: ImageSpec, space: Space) -> float:
    """`size` is a number of pixels, or text such as "20um2"."""
    if isinstance(size, int) or not (found := measure_of(size)):
        return float(size)
    (length, power), letters = found, "".join(spec.axes[axis] for axis in space.axes)
    if power != len(letters):
        raise InvalidValueError(
            f"min_size is {size}, but the objects extend along {letters}. Give a size such as "
            f"{length}{len(letters) if len(letters) > 1 else ''}, or a number of pixels."
        )
    sides = (spacing_along(spec, letter, step, f"min_size is {size}") for letter in letters)
    return length.value / math.prod(side.to(length.exponent) for side in sides)

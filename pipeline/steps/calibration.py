"""Parse the pixel spacing, and convert steps from physical units to pixels."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.core.axes import space_of
from pipeline.core.axis_names import AxisNames
from pipeline.core.spec import ImageSpec
from pipeline.core.units import Length, Unit
from pipeline.errors import InvalidValueError
from pipeline.steps.step import AxesStep, GaussianStep, Step, gaussian_steps, per_axis
from pipeline.util import values

Spacing = Mapping[str, Length]  # by axis letter


def _spacing(value: object, name: str) -> Length:
    length = value if isinstance(value, Length) else Length.parse(value)
    if length is None or length.value <= 0:
        raise InvalidValueError(
            f"{name} must be a length with its unit, such as 0.5um, not {values.shown(value)}."
        )
    return length


def read_spacing(value: Any, name: str) -> Any:
    """Parse a spacing: one length, a length for each space axis, or lengths by axis name.

    Text is accepted too, such as "2um,0.5um,0.5um", "2,0.5,0.5um" or "z=2um".
    """
    if isinstance(value, str) and re.search(r"[=:]", value):
        pairs = (re.split(r"[=:]", pair + "=") for pair in value.strip("{} ").split(","))
        value = {pair[0].strip(): pair[1] for pair in pairs}
    elif isinstance(value, str) and "," in value:
        items = value.strip("[]() ").split(",")
        last = Length.parse(items[-1])
        numbers = map(values.as_float, items)
        value = [
            Length(number, last.exponent) if last and number is not None else item
            for item, number in zip(items, numbers, strict=True)
        ]
    return per_axis(_spacing)(value, name)


def by_axis(given: Any, names: AxisNames) -> dict[str, Length]:
    """Convert a result of `read_spacing` to lengths by axis letter."""
    space = space_of(names.axes)
    if isinstance(given, Length):
        return dict.fromkeys(space, given)
    if isinstance(given, tuple) and len(given) != len(space):
        raise InvalidValueError(f"spacing has {len(given)} values, but space is {space!r}.")
    if isinstance(given, tuple):
        return dict(zip(space, given, strict=True))
    return names.by_letter(given, "spacing")


def in_pixels(step: Step, spec: ImageSpec) -> Step:
    """Return `step` with each physical length converted to pixels."""
    axes, shape, spacing = spec.axes, spec.shape, spec.spacing
    changes: dict[str, Any] = {}
    lengths: dict[str, Length] = {}
    for name, reader in step.per_axis_readers().items():
        value = getattr(step, name)
        items = value.values() if isinstance(value, dict) else value
        if not any(isinstance(item, Length) for item in _each(items)):
            continue
        assert isinstance(step, AxesStep) and reader.from_pixels
        with step.prefix_errors():
            spread: dict[int, Any] = step.spread(name, axes, None)
        changes[name] = {}
        for axis, item in spread.items():
            letter = axes[axis]
            if isinstance(item, Length) and letter in spacing:
                if item.value or name == "size":
                    lengths.setdefault(name, item)
                item = reader.from_pixels(min(item / spacing[letter], math.ldexp(1, 60)))
            elif isinstance(item, Length) and shape[axis] > 1:
                raise _no_spacing(step, f"{name} is {item}", letter, spec)
            if isinstance(item, int | float):
                changes[name][letter] = item
    if not changes:
        return step
    assert isinstance(step, AxesStep)
    step = dataclasses.replace(step, **changes)
    if not lengths:
        return step
    with step.prefix_errors():
        name, length = next(iter(lengths.items()))
        _check_has_window(step, f"{name} {length}", axes, shape, spacing)
    if isinstance(step, GaussianStep) and lengths.keys() - {"radius"} and step.is_derivative(axes):
        return _per_unit(step, spec)
    return step


def derivative_unit(steps: Sequence[Step], spacing: Spacing) -> Unit | None:
    """Return the unit of length of the steps' derivatives, or None if all are per pixel."""
    return _unit(spacing) if any(step.pixel_size for step in gaussian_steps(steps)) else None


def _unit(spacing: Spacing) -> Unit:
    """Return the unit of the x axis, or else that of the innermost axis that has one."""
    innermost = next((letter for letter in "xyz" if letter in spacing), min(spacing))
    return spacing[innermost].own_unit


def _per_unit(step: GaussianStep, spec: ImageSpec) -> Step:
    unit, sizes = _unit(spec.spacing), {}
    for letter in step.differentiated(spec.axes):
        if letter in spec.spacing:
            sizes[letter] = spec.spacing[letter] / unit.length
        elif letter in space_of(spec.axes) and spec.length(letter) > 1:
            raise _no_spacing(step, f"its derivatives are per {unit.symbol}", letter, spec)
    return dataclasses.replace(step, pixel_size=sizes or None)


def _check_has_window(
    step: AxesStep, given: str, axes: str, shape: tuple[int, ...], spacing: Spacing
) -> None:
    """Refuse a physical length that gives a window of a single pixel.

    Axes of length one are ignored, because a window along them sees no other pixel.
    """
    long = [letter for letter in step.filtered(axes) if shape[axes.index(letter)] > 1]
    if long and not any(
        axes[axis] in long for primitive in step.recipe_for(axes, shape) for axis in primitive.reach
    ):
        sizes = ", ".join(f"{spacing[a]} along {a}" for a in step.filtered(axes) if a in spacing)
        raise InvalidValueError(
            f"{given} makes a window of a single pixel, since a pixel is {sizes}. Give a larger "
            "one, or correct the pixel's size with --spacing (spacing= in Python)."
        )


def spacing_along(spec: ImageSpec, letter: str, step: Step, need: str) -> Length:
    """Return the size of a pixel along an axis. `need` says why the step needs it."""
    if letter not in spec.spacing:
        raise _no_spacing(step, need, letter, spec)
    return spec.spacing[letter]


def _no_spacing(step: Step, need: str, letter: str, spec: ImageSpec) -> InvalidValueError:
    if why := spec.metadata.why_no_spacing:
        return InvalidValueError(
            f"{step.kind}: {need}, but a pixel has no known size along {letter}. {why} Give a "
            "pixel's size with --spacing (spacing= in Python), or the step's sizes in pixels."
        )
    return InvalidValueError(
        f"{step.kind}: {need}, but the image does not say how large a pixel is along {letter}. "
        "Give that with --spacing (spacing= in Python)."
    )


def _each(items: Any) -> Any:
    return [items] if items is None or isinstance(items, int | float | str | Length) else items

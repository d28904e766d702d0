"""What the coordinates of a variable say about its dimensions, by the CF conventions."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.axes import CHANNEL, SPACE, Dimension, letter_of, resolve
from pipeline.core.units import Length, seconds
from pipeline.formats.cf.cf_values import meant_dtype
from pipeline.formats.cf.variables import Variable, as_json

STEP = "resolution"  # the attribute that gives the step of a coordinate with only one value
COLOUR = "channel_color"  # the coordinate that gives each channel's colour, as #RRGGBB
_MOST_VALUES = 2**24
_EVEN = 1e-3  # the share by which the steps of an even coordinate may differ

_DEGREES = {
    "y": re.compile(r"degrees?(_north|_?n)|latitude"),
    "x": re.compile(r"degrees?(_east|_?e)|longitude"),
}
_STANDARD_NAMES = {
    "y": re.compile(r"grid_latitude|projection_y_(angular_)?coordinate"),
    "x": re.compile(r"grid_longitude|projection_x_(angular_)?coordinate"),
    "z": re.compile(r"altitude|height|depth|air_pressure|model_level_number"),
    "t": re.compile("time"),
}
_PRESSURES = {"pa", "hpa", "kpa", "bar", "mbar", "millibar", "millibars", "dbar", "decibar"}


class Line(NamedTuple):
    """An evenly spaced coordinate."""

    start: float
    step: float | None  # None if it has one value, and states no step
    unit: str
    error: float = 0.0  # how far rounding may have moved a value
    drift: float = 0.0  # how far any value lies from the line

    @property
    def size(self) -> Length | None:
        """The size of a pixel, if the unit is a length."""
        if not (self.step and (metres := length_of(self.unit))):
            return None
        step = f"{abs(self.step):.12g}"
        return Length.stated(step, self.unit) or Length.in_units(step, metres)

    @property
    def interval(self) -> float | None:
        """The seconds between frames. Months and years have no one length, so they give None."""
        unit, step = self.unit.partition(" since ")[0], f"{self.step or 0:.12g}"
        return seconds(step, unit) or seconds(step, unit.removesuffix("s"))


def length_of(unit: str) -> float | None:
    """Return the metres in a unit such as "km" or "0.3048 metre", or None if it is no length."""
    length = Length.stated(1, unit) or Length.parse(unit)
    return length.to(0) if length else None


def in_degrees(variable: Variable) -> str | None:
    """Return y for a latitude, x for a longitude, and None for anything else."""
    stated = variable.text("units"), variable.text("standard_name")
    return next((a for a, words in _DEGREES.items() if any(map(words.fullmatch, stated))), None)


def stated_letter(variable: Variable) -> str | None:
    if (axis := variable.text("axis")) in set("tzyx"):
        return axis
    name, unit = variable.text("standard_name"), variable.text("units")
    if " since " in unit or variable.dtype.kind == "M":
        return "t"
    if variable.attributes.keys() & {"positive", "formula_terms"} or unit in _PRESSURES:
        return "z"
    named = (letter for letter, names in _STANDARD_NAMES.items() if names.fullmatch(name))
    return in_degrees(variable) or next(named, None)


def along(name: str, coordinates: Mapping[str, Variable]) -> Variable | None:
    """Return a dimension's own coordinate, or else the only one along it that states an axis."""
    own = {key: each for key, each in coordinates.items() if each.dims == (name,)}
    stating = [each for each in own.values() if stated_letter(each)]
    found = own.get(name) or (stating[0] if len(stating) == 1 else None)
    return found if found and 0 < found.shape[0] <= _MOST_VALUES else None


def dimensions(image: Variable, coordinates: Mapping[str, Variable]) -> tuple[str, ...]:
    """Return the names of the dimensions, each with its letter if the coordinates state one."""
    named = {name: letter_of(name) for name in image.dims}
    stated = {name: (c := along(name, coordinates)) and stated_letter(c) for name in image.dims}
    for each in coordinates.values():  # the latitudes of a curvilinear grid
        is_plane = len(each.dims) >= 2 and in_degrees(each)
        if is_plane and not {"y", "x"} & {*named.values(), *stated.values()}:
            stated |= dict(zip(each.dims[-2:], "yx", strict=True))
    for name, letter in named.items():
        # Levels beside lat and lon have never been filtered unless their name asks for it.
        is_level = stated[name] == "z" and not letter and {"y", "x"} & set(named.values())
        if is_level or letter == CHANNEL:
            stated[name] = None
    if any(stated.values()) and not any(named.values()) and len(image.dims) <= len(SPACE):
        for name, letter in zip(image.dims, resolve(image.shape, None, None)[0], strict=True):
            stated[name] = stated[name] or (None if letter in stated.values() else letter)
    return tuple(
        Dimension.of(n, a) if (a := stated[n]) and a != named[n] else n for n in image.dims
    )


def unpacked(variable: Variable, values: Any) -> Any:
    """Return a coordinate's numbers as float64, with their sign, scale and offset applied."""
    stated = variable.attributes
    numbers = values.astype(meant_dtype(stated, values.dtype)).astype(float)
    return numbers * float(stated.get("scale_factor", 1)) + float(stated.get("add_offset", 0))


def line_of(variable: Variable) -> Line | None:
    """Return the line that a coordinate's values lie on. None if they are uneven or are text."""
    values, unit = variable.values(), variable.text("units")
    is_date = values.dtype.kind == "O" and hasattr(values[0], "calendar")  # one of cftime's
    if is_date or values.dtype.kind == "M":
        values, unit = (values - values[0]).astype("m8[us]" if is_date else "m8"), "s since start"
    if values.dtype.kind == "m":
        values, unit = values / np.timedelta64(1, "s"), unit if "since" in unit else "s"
    if values.dtype.kind not in "iuf":
        return None
    numbers = unpacked(variable, values)
    if not np.isfinite(numbers).all():
        return None
    if in_degrees(variable) == "x":  # it may cross the date line
        numbers = np.unwrap(numbers, period=360)
    epsilon = float(np.finfo(values.dtype if values.dtype.kind == "f" else float).eps)
    start, error = float(numbers[0]), epsilon * float(np.abs(numbers).max())
    if len(numbers) == 1:
        step = as_json(variable.attributes.get(STEP))
        return Line(start, step if isinstance(step, int | float) else None, unit, error)
    step = float(numbers[-1] - start) / (len(numbers) - 1)
    if not step or not np.allclose(np.diff(numbers), step, _EVEN, min(error, abs(step) / 2)):
        return None
    drift = np.abs(numbers - np.linspace(start, numbers[-1], len(numbers))).max()
    return Line(start, step, unit, error, float(drift))


def channel_names(image: Variable, name: str, coordinate: Variable | None) -> tuple[str, ...]:
    """Return the names of the channels: a coordinate of text, or rioxarray's list of them."""
    if coordinate and coordinate.dtype.kind in "UOTS":
        return tuple(map(str, as_json(coordinate.values())))
    names = as_json(image.attributes.get("long_name"))
    if isinstance(names, list) and len(names) == image.shape[image.dims.index(name)]:
        return tuple(str(each or "") for each in names)
    return ()


def channel_colours(coordinate: Variable | None, channel: str | None) -> tuple[str | None, ...]:
    """Return the colours as RRGGBB. An image without a channel axis may have one."""
    if not coordinate or coordinate.dims != ((channel,) if channel else ()):
        return ()
    found = (re.fullmatch("#([0-9A-Fa-f]{6})", str(each)) for each in coordinate.values().flat)
    return tuple(each[1] if each else None for each in found)


def why_not_a_grid(
    image: Variable, axes: str, others: Mapping[str, Variable], stated: Mapping[str, Any]
) -> str | None:
    """Return why neighbours in the array are not neighbours in the world, or None if they are.

    A list of places is no obstacle if its dimension is not taken as space, since no step then
    mixes them. `stated` holds the attributes of the whole file.
    """
    space = {name for name, letter in zip(image.dims, axes, strict=True) if letter in SPACE}
    for name, each in others.items():
        keys = each.attributes.keys()
        if each.attributes.get("sample_dimension") in image.dims or (
            "instance_dimension" in keys and set(each.dims) & set(image.dims)
        ):
            return f"is a ragged array, in which {name} tells one feature from the next"
        if space & set(each.dims[:1]) and "compress" in keys:
            return f"is compressed by gathering: {name} lists the points that it holds"
        if space & set(each.dims[:1]) and each.text("cf_role").endswith("_id"):
            return f"holds a row for each station, profile or trajectory of {name}"
    if set(axes) & set("yx"):
        for key in image.attributes.keys() & {"mesh", "location_index_set", "geometry"}:
            return f"has a value for each element of a mesh or geometry (its attribute {key})"
        if str(stated.get("featureType")).lower() == "point":
            return "holds scattered points (featureType is point)"
    return None

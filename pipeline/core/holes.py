"""Holes, the pixels that hold no data: how to find them in an input and mark them in a result."""

import math
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.dtypes import Array, DType
from pipeline.errors import InvalidValueError
from pipeline.util import values

NONE = "none"  # the nodata option that means "no holes", whatever the file says


class Holes(NamedTuple):
    """How one stage recognises holes and marks them. A NaN is always a hole too."""

    given: float  # the value of a hole in the stage's input
    mark: float | None  # their value in its result; with None they become 0, like valid pixels
    alpha: int | None = None  # a channel that has no holes, unless a step names it


class Nodata(NamedTuple):
    """Which pixels of an image are holes."""

    value: float | None
    # Whether a mask marks them; pixels are then read as floats, with NaN there.
    masked: bool = False
    alpha: int | None = None  # the alpha channel, if its zeros mark holes in the other channels

    def described(self, mark: float | None) -> str:
        """Describe the holes in a sentence for the plan. `mark` is their value in the result."""
        kinds = ["masked"] * self.masked + ["transparent"] * bool(self.alpha)
        kinds += [] if self.value is None else [f"{self.value:g}"]
        text = f"Pixels that are {' or '.join(kinds)} are holes." if kinds else "It has holes."
        is_new = mark is not None and repr(mark) != repr(self.value)
        return f"{text} In the result they are {mark:g}." if is_new else text

    def holes(self, result: DType, *, binary: bool) -> Holes:
        """Return how a stage with the dtype `result` recognises and marks these holes.

        `binary` says that the results are 0 and 1, so that neither can serve as the mark.
        """
        mark = None if self.value is None else held(self.value, result)
        if mark is None or (binary and mark in (0, 1)):
            if result.kind == "f":
                mark = math.nan
            elif self.value is not None:
                mark = spare_value(result)
        given = math.nan if self.value is None else self.value
        return Holes(given, mark, None if self.masked else self.alpha)


def spare_value(dtype: DType) -> int:
    """Return the value of an integer dtype that data is least likely to use."""
    limits = np.iinfo(dtype)
    return int(limits.min or limits.max)


def read_nodata(value: Any, name: str) -> float | str:
    """Parse a nodata value as a number or `NONE`. An integer stays exact."""
    if str(value).strip().lower() == NONE:
        return NONE
    if (exact := values.as_int(value, max_digits=20)) is not None:  # enough for any 64-bit integer
        return exact
    if (number := values.as_float(value)) is None:
        raise InvalidValueError(f"{name} must be a number or none, not {values.shown(value)}.")
    return number


def held(value: float, dtype: DType) -> float | None:
    """Return `value` as a pixel of `dtype` would store it, or None if `dtype` cannot hold it."""
    if value != value:
        return math.nan if dtype.kind == "f" else None
    if dtype.kind != "f":
        limits = np.iinfo(dtype)
        return int(value) if limits.min <= value <= limits.max and value == int(value) else None
    largest = float(np.finfo(dtype).max)
    # A value just beyond the range is the largest float, printed with too few digits.
    if math.isfinite(value) and abs(value) > largest:
        return math.copysign(largest, value) if abs(value) / largest < 1 + 1e-6 else None
    return float(dtype.type(value))


def as_floats(pixels: Array, nodata: float | None) -> Array:
    """Return the pixels as floats, with NaN for the holes."""
    holes = np.ma.getmaskarray(pixels) | (np.ma.getdata(pixels) == nodata)
    return np.where(holes, np.nan, np.ma.getdata(pixels).astype(float))


def neighbours(mark: float, dtype: DType) -> tuple[Any, Any]:
    """Return the values of `dtype` just below and just above `mark`.

    A valid result that would equal the mark is moved to one of them. At either end of the dtype's
    range, both are the one neighbour that exists.
    """
    own = dtype.type(mark)
    if dtype.kind == "f":
        with np.errstate(all="ignore"):
            near = [np.nextafter(own, dtype.type(end)) for end in (-np.inf, np.inf)]
        near = [each for each in near if np.isfinite(each)] or [own]
    else:
        limits = np.iinfo(dtype)
        near = [dtype.type(n) for n in (mark - 1, mark + 1) if limits.min <= n <= limits.max]
    return near[0], near[-1]

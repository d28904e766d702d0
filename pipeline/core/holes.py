"""Pixels that hold no data: which they are in an input, and what marks them in a result."""

import math
import numbers
import re
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.dtypes import Array, DType
from pipeline.errors import InvalidValueError
from pipeline.util import values

NONE = "none"  # as a nodata option: whatever the file says, there are no holes


class Holes(NamedTuple):
    """How one stage recognises holes and marks them. A NaN is always a hole too."""

    given: float  # the value of a hole in the stage's input
    mark: float | None  # and in its result; with None a hole becomes 0, as a valid pixel may be
    alpha: int | None = None  # a channel that has no holes, unless a step names it


class Nodata(NamedTuple):
    """Which pixels of an image are holes."""

    value: float | None
    masked: bool = False  # if so, pixels are read as the working float, with NaN under the mask
    alpha: int | None = None  # the channel that is 0 where the others have holes

    def described(self, mark: float | None) -> str:
        """For the plan. `mark` is the value of the holes in the result."""
        kinds = ["masked"] * self.masked + ["transparent"] * bool(self.alpha)
        kinds += [] if self.value is None else [f"{self.value:g}"]
        text = f"Pixels that are {' or '.join(kinds or ['transparent'])} are holes."
        is_new = mark is not None and repr(mark) != repr(self.value)
        return f"{text} In the result they are {mark:g}." if is_new else text

    def holes(self, result: DType, *, binary: bool) -> Holes:
        """`binary` says that results are 0 and 1, neither of which can make way for a mark."""
        mark = None if self.value is None else held(self.value, result)
        if mark is None or (binary and mark in (0, 1)):
            if result.kind == "f":
                mark = math.nan
            elif self.value is not None:
                mark = spare_value(result)
        given = math.nan if self.value is None else self.value
        return Holes(given, mark, None if self.masked else self.alpha)


def spare_value(dtype: DType) -> int:
    """The value of an integer dtype that data is least likely to need."""
    limits = np.iinfo(dtype)
    return int(limits.min or limits.max)


def read_nodata(value: Any, name: str) -> float | str:
    """A number, or `NONE`. A whole one stays exact."""
    if str(value).strip().lower() == NONE:
        return NONE
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, str) and re.fullmatch(r"\s*[+-]?\d{1,20}\s*", value):
        return int(value)
    if (number := values.as_float(value)) is None:
        raise InvalidValueError(f"{name} must be a number or none, not {values.shown(value)}.")
    return number


def held(value: float, dtype: DType) -> float | None:
    """`value` as a pixel of `dtype` would hold it; None if none can."""
    if value != value:
        return math.nan if dtype.kind == "f" else None
    if dtype.kind != "f":
        limits = np.iinfo(dtype)
        return int(value) if limits.min <= value <= limits.max and value == int(value) else None
    largest = float(np.finfo(dtype).max)
    if math.isfinite(value) and abs(value) > largest:  # written with too few digits, if near
        return math.copysign(largest, value) if abs(value) / largest < 1 + 1e-6 else None
    return float(dtype.type(value))


def as_floats(pixels: Array, nodata: float | None) -> Array:
    """With NaN for the holes."""
    holes = np.ma.getmaskarray(pixels) | (np.ma.getdata(pixels) == nodata)
    return np.where(holes, np.nan, np.ma.getdata(pixels).astype(float))


def neighbours(mark: float, dtype: DType) -> tuple[Any, Any]:
    """Where a valid result below `mark`, and any other, goes if it would equal it."""
    own = dtype.type(mark)
    if dtype.kind == "f":
        with np.errstate(all="ignore"):
            near = [np.nextafter(own, dtype.type(end)) for end in (-np.inf, np.inf)]
        near = [each for each in near if np.isfinite(each)] or [own]
    else:
        limits = np.iinfo(dtype)
        near = [dtype.type(n) for n in (mark - 1, mark + 1) if limits.min <= n <= limits.max]
    return near[0], near[-1]

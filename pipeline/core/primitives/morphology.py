"""The windows that choose one of their pixels."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pipeline.core.dtypes import DType, holds
from pipeline.core.primitives.simple import Window

Extreme = Literal["min", "max"]


@dataclass(frozen=True, eq=False)
class Selection(Window):
    """A window whose result comes from one of its pixels."""

    @property
    def extreme(self) -> Extreme | None:
        """Whether it takes the lowest or the highest value, if either."""
        return None

    @property
    def scratch(self) -> int:
        return 1

    def dtype_after(self, dtype: DType, work: DType) -> DType:
        """Return the dtype in which it compares and returns values: the input's, if possible."""
        fits = self.mode != "constant" or dtype.kind == "f" or self._saturates(dtype)
        return dtype if fits and dtype != np.float16 else work

    def _saturates(self, dtype: DType) -> bool:
        """Return whether `cval` can be replaced by the nearest value of the integer `dtype`."""
        limits = np.iinfo(dtype)
        never_wins = {"min": self.cval >= limits.max, "max": self.cval <= limits.min, None: False}
        if self.holds_centre and never_wins[self.extreme]:
            return True
        return holds(dtype, self.cval) or self.cval == float(limits.max)


@dataclass(frozen=True, eq=False)
class Rank(Selection):
    """The value at index `rank` of the sorted window. Any NaN gives NaN, and -0 becomes 0."""

    rank: int
    percent: float = 50.0  # the percentile that gave `rank`; unused for a minimum or maximum

    def rank_among(self, count: int) -> int:
        """Return the rank to take when only `count` of the window's pixels are valid."""
        return rank_at(self.percent, count)

    @property
    def extreme(self) -> Extreme | None:
        return "min" if self.rank == 0 else "max" if self.rank == self.taps - 1 else None


def rank_at(percent: float, count: int) -> int:
    return min(int(count * percent / 100), count - 1)


@dataclass(frozen=True, eq=False)
class NonFlat(Selection):
    """The lowest or the highest of pixel + `heights` over the window. Any NaN gives NaN.

    `heights` has the window's shape, and is rounded to the working float before it is added.
    """

    heights: NDArray[np.float64]
    is_highest: bool

    @property
    def extreme(self) -> Extreme:
        return "max" if self.is_highest else "min"

    def dtype_after(self, dtype: DType, work: DType) -> DType:
        return work


@dataclass(frozen=True, eq=False)
class Majority(Selection):
    """The commonest value in the window, and the lowest of them in a tie. Any NaN gives NaN."""

"""The windows that choose one of their pixels by something other than its rank."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pipeline.core.dtypes import DType
from pipeline.core.primitives.simple import Window


@dataclass(frozen=True, eq=False)
class NonFlat(Window):
    """The lowest or the highest of pixel + `heights` over the window. Any NaN gives NaN.

    `heights` has the window's shape, and is rounded to the working float before it is added.
    """

    heights: NDArray[np.float64]
    is_highest: bool

    @property
    def scratch(self) -> int:
        return 1


@dataclass(frozen=True, eq=False)
class Majority(Window):
    """The commonest value in the window, and the lowest of them in a tie. Any NaN gives NaN."""

    @property
    def scratch(self) -> int:
        return 1

    def dtype_after(self, dtype: DType, work: DType) -> DType:
        return work if dtype == np.float16 else dtype

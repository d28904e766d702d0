"""The step behind `unpack=True`. It is not in the catalogue, so no text can name it."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import DTypeLike

from pipeline.core.dtypes import FLOAT64, DType, supported
from pipeline.core.primitives import Primitive, Unpacking
from pipeline.steps.step import Step
from pipeline.util.values import number


@dataclass(frozen=True, eq=False, repr=False)
class Unpack(Step):
    """Turn stored values into physical ones, which are floats of `dtype`.

    It comes first in a chain, so the stored pixels go to the device as they are. Channels with
    different scales get one such step each.
    """

    name = "unpack"

    scale: Annotated[float, number()]
    offset: Annotated[float, number()]
    dtype: Annotated[DTypeLike, supported]

    def recipe(self, axes: str) -> list[Primitive]:
        return [Unpacking(self.scale, self.offset, precise=np.dtype(self.dtype) == FLOAT64)]

    def result_dtype(self, dtype: DType, work: DType) -> DType:
        return supported(self.dtype)

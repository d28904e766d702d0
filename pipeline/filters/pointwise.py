"""Steps that look at one pixel at a time."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from pipeline import ops
from pipeline.dtypes import DType
from pipeline.errors import InvalidValueError, ParameterNameError
from pipeline.filters.step import Chain, Step, method
from pipeline.ops import Affine, Op
from pipeline.values import number


@dataclass(frozen=True, eq=False, repr=False)
class Linear(Step):
    """scale * x + offset for each pixel x.

    scale: the factor.
    offset: what is then added.
    """

    scale: Annotated[float, number()] = 1.0
    offset: Annotated[float, number()] = 0.0

    def recipe(self, axes: str) -> list[Op]:
        return [Affine(self.scale, self.offset)]


@dataclass(frozen=True, eq=False, repr=False)
class Clip(Step):
    """Each pixel, held within bounds.

    min, max: the bounds. Give either or both.
    """

    min: Annotated[float | None, number()] = None
    max: Annotated[float | None, number()] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min is None and self.max is None:
            raise ParameterNameError("clip needs min, max or both.")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise InvalidValueError(f"clip: min, {self.min:g}, is above max, {self.max:g}.")

    def recipe(self, axes: str) -> list[Op]:
        low = -math.inf if self.min is None else self.min
        return [ops.Clip(low, math.inf if self.max is None else self.max)]


@dataclass(frozen=True, eq=False, repr=False)
class Threshold(Step):
    """1 where a pixel is above a value, else 0, as uint8.

    value: the largest value that gives 0.
    """

    value: Annotated[float, number()]

    def recipe(self, axes: str) -> list[Op]:
        return [ops.Threshold(self.value)]

    def result_dtype(self, dtype: DType, work: DType) -> DType:
        return np.dtype("uint8")


class PointwiseMethods(Chain):
    linear = method(Linear)
    clip = method(Clip)
    threshold = method(Threshold)

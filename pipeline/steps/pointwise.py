"""Steps that look at one pixel at a time."""

import math
import re
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from pipeline.core import primitives
from pipeline.core.dtypes import DType
from pipeline.core.primitives import Affine, Primitive
from pipeline.errors import InvalidValueError, ParameterNameError
from pipeline.steps.step import Chain, Step, method
from pipeline.util.values import number


def _pixel_value(value: object, name: str) -> float:
    """A finite number. A whole one stays an int if a float would round it."""
    rounded = number()(value, name)
    is_whole = re.fullmatch(r"\s*[+-]?\d+\s*", str(value))
    return int(str(value)) if is_whole and int(str(value)) != rounded else rounded


@dataclass(frozen=True, eq=False, repr=False)
class Linear(Step):
    """scale * x + offset for each pixel x.

    scale: the factor.
    offset: what is then added.
    """

    scale: Annotated[float, number()] = 1.0
    offset: Annotated[float, number()] = 0.0

    def recipe(self, axes: str) -> list[Primitive]:
        return [Affine(self.scale, self.offset)]

    def gain_after(self, gain: float) -> float:
        return gain * self.scale


@dataclass(frozen=True, eq=False, repr=False)
class Clip(Step):
    """Each pixel, held within bounds.

    min, max: the bounds. Give either or both.
    """

    min: Annotated[float | None, _pixel_value] = None
    max: Annotated[float | None, _pixel_value] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min is None and self.max is None:
            raise ParameterNameError("clip needs min, max or both.")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise InvalidValueError(f"clip: min, {self.min:g}, is above max, {self.max:g}.")

    def recipe(self, axes: str) -> list[Primitive]:
        low = -math.inf if self.min is None else self.min
        return [primitives.Clip(low, math.inf if self.max is None else self.max)]


@dataclass(frozen=True, eq=False, repr=False)
class Threshold(Step):
    """A mask: 1 where a pixel is above a value, else 0, as uint8.

    value: the largest value that gives 0.
    """

    value: Annotated[float, _pixel_value]

    def recipe(self, axes: str) -> list[Primitive]:
        return [primitives.Threshold(self.value)]

    def result_dtype(self, dtype: DType, work: DType) -> DType:
        return np.dtype("uint8")

    def gain_after(self, gain: float) -> float:
        return 1.0


class PointwiseMethods(Chain):
    linear = method(Linear)
    clip = method(Clip)
    threshold = method(Threshold)

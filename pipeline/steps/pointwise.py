"""Steps that look at one pixel at a time."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from pipeline.core import primitives
from pipeline.core.dtypes import DType
from pipeline.core.primitives import Affine, Primitive
from pipeline.errors import InvalidValueError, ParameterNameError
from pipeline.steps.step import Chain, Step, method
from pipeline.util.values import as_int, number


def _pixel_value(value: object, name: str) -> float:
    """Parse a finite number. An integer stays an int if a float would round it."""
    rounded = number()(value, name)
    exact = as_int(str(value))
    return rounded if exact is None or exact == rounded else exact


@dataclass(frozen=True, eq=False, repr=False)
class Linear(Step):
    """Compute scale * x + offset for each pixel x.

    Parameters
    ----------
    scale : float, optional
        The factor that each pixel is multiplied by.
    offset : float, optional
        The value that is added after scaling.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> ramp = pl.open(np.array([0, 1, 2, 3], "float32"))
    >>> ramp.linear(scale=2, offset=1).compute()
    array([1., 3., 5., 7.], dtype=float32)
    """

    scale: Annotated[float, number()] = 1.0
    offset: Annotated[float, number()] = 0.0

    def recipe(self, axes: str) -> list[Primitive]:
        return [Affine(self.scale, self.offset)]

    def gain_after(self, gain: float) -> float:
        return gain * self.scale


@dataclass(frozen=True, eq=False, repr=False)
class Clip(Step):
    """Limit each pixel to a range of values.

    Parameters
    ----------
    min : float, optional
        The lower bound. Give `min`, `max` or both.
    max : float, optional
        The upper bound.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> ramp = pl.open(np.array([0, 1, 2, 3, 4], "float32"))
    >>> ramp.clip(min=1, max=3).compute()
    array([1., 1., 2., 3., 3.], dtype=float32)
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

    def ambiguous(self, scale: float, offset: float) -> str | None:
        return "max" if self.min is None else "min"


@dataclass(frozen=True, eq=False, repr=False)
class Threshold(Step):
    """Make a uint8 mask that is 1 where a pixel is above a value, and 0 elsewhere.

    Parameters
    ----------
    value : float
        The threshold. A pixel that equals it gives 0.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> ramp = pl.open(np.array([0, 1, 2, 3, 4], "float32"))
    >>> ramp.threshold(2).compute()
    array([0, 0, 0, 1, 1], dtype=uint8)
    """

    value: Annotated[float, _pixel_value]

    def recipe(self, axes: str) -> list[Primitive]:
        return [primitives.Threshold(self.value)]

    def ambiguous(self, scale: float, offset: float) -> str | None:
        return "value"

    def result_dtype(self, dtype: DType, work: DType) -> DType:
        return np.dtype("uint8")

    def gain_after(self, gain: float) -> float:
        return 1.0


class PointwiseMethods(Chain):
    linear = method(Linear)
    clip = method(Clip)
    threshold = method(Threshold)

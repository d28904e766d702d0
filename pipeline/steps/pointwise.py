"""Steps that change each pixel's value by one rule, which may come from the whole image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from pipeline.core import primitives
from pipeline.core.axis_names import read_names
from pipeline.core.dtypes import DType
from pipeline.core.primitives import Affine, Primitive
from pipeline.errors import InvalidValueError, ParameterNameError, suggest
from pipeline.steps.registry import Chain, method
from pipeline.steps.step import GraphStep, Step
from pipeline.util.values import as_float, as_int, choice, number, shown

THRESHOLDS = "otsu", "li", "triangle", "yen"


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


def _threshold(value: object, name: str) -> float | str:
    if isinstance(value, str) and as_float(value) is None:
        try:
            return str(choice(THRESHOLDS)(value.strip(), name))
        except InvalidValueError:
            raise InvalidValueError(
                f"{name} must be a number or a method, not {shown(value)}. "
                f"{suggest(value, THRESHOLDS)}"
            ) from None
    return _pixel_value(value, name)


def read_per(value: Any, name: str) -> str | tuple[str, ...]:
    """Parse the axes that have a statistic each. With "none", the image has one in all."""
    is_none = isinstance(value, str | list | tuple) and (not value or str(value).lower() == "none")
    return "none" if is_none else read_names(value, name)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class StatisticStep(Step):
    """A step that may need a statistic of the whole image.

    Parameters
    ----------
    per : str or sequence of str, optional
        The axes along which each position gets a statistic of its own, or "none" for one in all.
        By default, each channel and time point has its own.
    """

    per: Annotated[str | Sequence[str] | None, read_per] = None


@dataclass(frozen=True, eq=False, repr=False)
class Normalize(GraphStep, StatisticStep):
    """Scale the values so that two percentiles of the whole image become 0 and 1.

    Values beyond them are not clipped. Finding them takes one or more passes over the image.

    Parameters
    ----------
    low : float, optional
        The percentile that becomes 0.
    high : float, optional
        The percentile that becomes 1. If the two have the same value, that is only subtracted.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> pl.open(np.array([10, 20, 30, 50], "uint8")).normalize(low=0, high=100).compute()
    array([0.  , 0.25, 0.5 , 1.  ], dtype=float32)
    """

    takes_channels = True

    low: Annotated[float, number(0, 100)] = 1.0
    high: Annotated[float, number(0, 100)] = 99.8

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low >= self.high:
            raise InvalidValueError(
                f"normalize: low, {self.low:g}, must be below high, {self.high:g}."
            )


@dataclass(frozen=True, eq=False, repr=False)
class Threshold(StatisticStep):
    """Make a uint8 mask that is 1 where a pixel is above a value, and 0 elsewhere.

    Parameters
    ----------
    value : float or {"otsu", "li", "triangle", "yen"}
        The threshold. A pixel that equals it gives 0. A method finds it from the whole image, as
        scikit-image does.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> ramp = pl.open(np.array([0, 1, 2, 8, 9], "uint8"))
    >>> ramp.threshold(1).compute()
    array([0, 0, 1, 1, 1], dtype=uint8)
    >>> ramp.threshold("otsu").compute()
    array([0, 0, 0, 1, 1], dtype=uint8)
    """

    value: Annotated[float | str, _threshold]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_filter and self.per is not None:
            raise InvalidValueError("threshold: per is for a method such as otsu, not a number.")

    @property
    def is_filter(self) -> bool:
        return not isinstance(self.value, str)

    def recipe(self, axes: str) -> list[Primitive]:
        assert not isinstance(self.value, str)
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
    normalize = method(Normalize)

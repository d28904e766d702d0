"""Steps that take a weighted sum of a window."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from os import PathLike
from typing import Annotated

import numpy as np
from numpy.typing import ArrayLike

from pipeline.core.dtypes import DType
from pipeline.core.primitives import Primitive
from pipeline.errors import InvalidValueError
from pipeline.steps.kernels import SIGMA, TRUNCATE, Weights, gaussian_derivative, mask, separable
from pipeline.steps.step import (
    MOST_TAPS,
    SIZE,
    Chain,
    GaussianStep,
    PerAxis,
    WindowStep,
    method,
    per_axis,
)
from pipeline.steps.weights import read_weights
from pipeline.util.values import integer

# Of the sum of the weights' magnitudes. Printed derivative kernels are rounded, so they miss 0.
_CANCELS_WITHIN = 0.01


@dataclass(frozen=True, eq=False, repr=False)
class Gaussian(GaussianStep):
    """Gaussian blur, or a derivative of it.

    sigma: the standard deviation in pixels; 0 leaves an axis alone.
    order: which derivative to take along each axis. Any above 0 makes the result a float.
    truncate: the window's radius, in sigmas.
    """

    sigma: Annotated[PerAxis[float | str], SIGMA]
    _: KW_ONLY
    order: Annotated[PerAxis[int], per_axis(integer(0, 10))] = 0
    truncate: Annotated[float, TRUNCATE] = 4.0

    def recipe(self, axes: str) -> list[Primitive]:
        sigmas, orders = self.spread("sigma", axes, 0.0), self.spread("order", axes, 0)
        return gaussian_derivative(self, axes, sigmas, orders, self.truncate)

    def differentiated(self, axes: str) -> str:
        sigmas, orders = self.spread("sigma", axes, 0.0), self.spread("order", axes, 0)
        return "".join(axes[axis] for axis in sigmas if sigmas[axis] > 1e-15 and orders[axis])

    def result_dtype(self, dtype: DType, work: DType) -> DType:
        orders = list(self.order.values()) if isinstance(self.order, Mapping) else self.order
        return work if np.any(orders) else dtype


@dataclass(frozen=True, eq=False, repr=False)
class Uniform(WindowStep):
    """The mean of a box.

    size: the box's length in pixels. An even box has its extra pixel before the centre.
    """

    size: Annotated[PerAxis[int | str], SIZE] = 3

    def recipe(self, axes: str) -> list[Primitive]:
        sizes = self.spread("size", axes, 1)
        return separable(self, len(axes), {a: np.full(n, 1 / n) for a, n in sizes.items()})


@dataclass(frozen=True, eq=False, repr=False)
class _Mask(WindowStep):
    weights: Annotated[ArrayLike | PathLike[str], read_weights]
    _: KW_ONLY
    origin: Annotated[PerAxis[int], per_axis(integer(-MOST_TAPS, MOST_TAPS))] = 0

    def gain_after(self, gain: float) -> float:
        return gain * float(np.asarray(self.weights).sum())

    def is_derivative(self, axes: str) -> bool:
        weights = np.asarray(self.weights)
        return bool(abs(weights.sum()) < _CANCELS_WITHIN * np.abs(weights).sum())

    def placed(self, axes: str) -> tuple[Weights, tuple[int, ...]]:
        """The weights with one dimension for each of `axes`, and the index of their centre."""
        weights = self.fitted("weights", axes)
        origins = self.spread("origin", axes, 0)
        centre = tuple(taps // 2 + origins.get(axis, 0) for axis, taps in enumerate(weights.shape))
        for letter, index, taps in zip(axes, centre, weights.shape, strict=True):
            if not 0 <= index < taps:
                raise InvalidValueError(
                    f"origin must be from {-(taps // 2)} to {(taps - 1) // 2} along {letter}, "
                    f"where weights is {taps} long."
                )
        return weights, centre


@dataclass(frozen=True, eq=False, repr=False)
class Correlate(_Mask):
    """The sum of a window, with each pixel multiplied by the weight over it.

    weights: an array, a nested list, or a .npy, .csv or .txt file.
    origin: how far the weights' centre is moved from their middle.
    """

    def recipe(self, axes: str) -> list[Primitive]:
        weights, centre = self.placed(axes)
        return mask(self, weights, centre)


@dataclass(frozen=True, eq=False, repr=False)
class Convolve(_Mask):
    """Convolution: as correlate, with the weights mirrored about their centre.

    weights: an array, a nested list, or a .npy, .csv or .txt file.
    origin: how far the weights' centre is moved from their middle.
    """

    def recipe(self, axes: str) -> list[Primitive]:
        weights, centre = self.placed(axes)
        before = tuple(taps - 1 - index for taps, index in zip(weights.shape, centre, strict=True))
        return mask(self, np.flip(weights), before)


class ConvolutionMethods(Chain):
    gaussian = method(Gaussian)
    uniform = method(Uniform)
    correlate = method(Correlate)
    convolve = method(Convolve)

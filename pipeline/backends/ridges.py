"""Ridge filters: functions of the Hessian's eigenvalues, at the scale where they are largest."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from pipeline.backends.blocks import Device
from pipeline.backends.stacks import Stack, StackFilter
from pipeline.core.dtypes import FLOAT64, Array, DType, is_cupy
from pipeline.core.geometry import Shape
from pipeline.core.primitives import MOST_LINE_TAPS

# "norm" is the Hessian's Frobenius norm, from which Frangi's default gamma is taken.
Response = Literal["sato", "frangi", "norm"]

# The coefficients of a polynomial in r, highest first, that is within 1e-5 of the largest root of
# e**3 - 3 e - 2 r for r from 0 to 1. Newton's method starts from it.
ROOT_GUESS = -0.00819946, 0.03528727, -0.09201325, 0.33285902, 1.73205962


def components(ndim: int) -> list[Shape]:
    """Return the Hessian's entries as orders of derivatives: xx, yx, yy, and then zx, zy, zz."""
    return [each for each in itertools.product(range(3), repeat=ndim) if sum(each) == 2]


class Scale(NamedTuple):
    """One Gaussian. Each field has an item for each filtered axis."""

    sigmas: tuple[float, ...]  # in pixels
    weights: tuple[NDArray[np.float64], ...]  # three rows, for the orders 0, 1 and 2

    @property
    def taps(self) -> Shape:
        return tuple(each.shape[1] for each in self.weights)

    def sum_dtype(self, work: DType) -> DType:
        return FLOAT64 if max(self.taps) > MOST_LINE_TAPS else work

    def factors(self, is_dark: bool) -> NDArray[np.float64]:
        """Return what multiplies each of `components`. A ridge then has positive eigenvalues."""
        orders = np.array(components(len(self.sigmas)))
        factors: NDArray[np.float64] = np.prod(np.array(self.sigmas) ** orders, axis=1)
        return factors if is_dark else -factors


@dataclass(frozen=True, eq=False)
class RidgeFilter(StackFilter):
    """Its parameter is Frangi's gamma. A window that is not finite gives NaN."""

    response: Response
    scales: tuple[Scale, ...]
    is_dark: bool = False
    alpha: float = 0.5
    beta: float = 0.5
    error: float = 0.0  # added to every eigenvalue

    @cached_property
    def reach(self) -> Shape:
        return tuple(max(taps) // 2 for taps in zip(*(s.taps for s in self.scales), strict=True))

    @property
    def effort(self) -> float:
        return sum(2 + sum(scale.taps) * len(scale.taps) / 32 for scale in self.scales)

    @property
    def rates(self) -> tuple[float, float]:
        """What multiplies the squares of Frangi's two ratios in his exponentials."""
        return -0.5 / self.alpha**2, -0.5 / self.beta**2

    def shifted(self, error: float) -> Self:
        return replace(self, error=error)

    def scratch(self, device: Device) -> int:
        arrays = 12 if device == "cpu" else 3 * (len(self.reach) == 3)
        return arrays * max(scale.sum_dtype(self.dtype).itemsize for scale in self.scales)

    def run(self, stack: Stack, values: Array) -> Array:
        if is_cupy(stack.pixels):
            from pipeline.backends.cuda import ridges as on_gpu

            return on_gpu.run(self, stack, values)
        from pipeline.backends.cpu import ridges as on_cpu

        return on_cpu.run(self, stack, values)

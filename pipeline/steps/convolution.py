"""Steps that take a weighted sum of a window."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from os import PathLike
from typing import Annotated

import numpy as np
from numpy.typing import ArrayLike

from pipeline.core.dtypes import DType
from pipeline.core.primitives import Primitive
from pipeline.steps.kernels import (
    GAUSSIAN_RADIUS,
    SIGMA,
    TRUNCATE,
    Weights,
    gaussian,
    mask,
    separable,
)
from pipeline.steps.registry import Chain, method
from pipeline.steps.step import ORIGIN, SIZE, GaussianStep, PerAxis, WindowStep, per_axis
from pipeline.steps.weights import read_weights
from pipeline.util.values import integer

# A kernel is a derivative if its sum is below this fraction of the sum of its magnitudes. Printed
# derivative kernels are rounded, so they do not sum to exactly 0.
_ZERO_SUM_TOLERANCE = 0.01


@dataclass(frozen=True, eq=False, repr=False)
class Gaussian(GaussianStep):
    """Blur with a Gaussian, or take a derivative of the blurred image.

    A derivative is per pixel, or per unit of length if `sigma` has a unit.

    Parameters
    ----------
    sigma : float, str, or one for each axis
        The standard deviation of the Gaussian, in pixels or as a length such as "1um". A sigma of 0
        leaves that axis alone.
    order : int, or one for each axis, optional
        The order of the derivative along each axis. Any order above 0 makes the result a float.
    truncate : float, optional
        The radius of the window, in standard deviations.
    radius : int, str, or one for each axis, optional
        The radius of the window, in pixels or as a length such as "1um". It overrides `truncate`.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> spot = pl.open(np.array([0, 0, 0, 100, 0, 0, 0], "float32"))
    >>> spot.gaussian(sigma=1).compute().round(1)
    array([ 0.5,  5.4, 24.2, 39.9, 24.2,  5.4,  0.5], dtype=float32)
    """

    sigma: Annotated[PerAxis[float | str], SIGMA]
    _: KW_ONLY
    order: Annotated[PerAxis[int], per_axis(integer(0, 10))] = 0
    truncate: Annotated[float, TRUNCATE] = 4.0
    radius: Annotated[PerAxis[int | str | None], GAUSSIAN_RADIUS] = None

    def recipe(self, axes: str) -> list[Primitive]:
        sigmas, orders = self.spread("sigma", axes, 0.0), self.spread("order", axes, 0)
        radii: dict[int, int | None] = self.spread("radius", axes, None)
        return gaussian(self, axes, sigmas, orders, self.truncate, radii=radii)

    def differentiated(self, axes: str) -> str:
        sigmas, orders = self.spread("sigma", axes, 0.0), self.spread("order", axes, 0)
        return "".join(axes[axis] for axis in sigmas if sigmas[axis] > 1e-15 and orders[axis])

    def result_dtype(self, dtype: DType, work: DType) -> DType:
        orders = list(self.order.values()) if isinstance(self.order, Mapping) else self.order
        return work if np.any(orders) else dtype


@dataclass(frozen=True, eq=False, repr=False)
class Uniform(WindowStep):
    """Replace each pixel with the mean of a box around it.

    Parameters
    ----------
    size : int, str, or one for each axis, optional
        The length of the box, in pixels or as a length such as "1um". An even box has its extra
        pixel before the centre.
    origin : int, or one for each axis, optional
        The offset of the box's centre from its middle element.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> spot = pl.open(np.array([0, 0, 9, 0, 0], "float32"))
    >>> spot.uniform(size=3).compute().round(1)
    array([0., 3., 3., 3., 0.], dtype=float32)
    """

    size: Annotated[PerAxis[int | str], SIZE] = 3
    _: KW_ONLY
    origin: Annotated[PerAxis[int] | None, ORIGIN] = None

    def recipe(self, axes: str) -> list[Primitive]:
        sizes = self.spread("size", axes, 1)
        centre = self.centre(axes, tuple(sizes.get(axis, 1) for axis in range(len(axes))))
        return separable(self, axes, {a: np.full(n, 1 / n) for a, n in sizes.items()}, centre)


@dataclass(frozen=True, eq=False, repr=False)
class _Weighted(WindowStep):
    """A step that takes its kernel from the user.

    Parameters
    ----------
    weights : array_like or path
        The kernel, with one dimension for each filtered axis: an array, a nested list, a .npy, .csv
        or .txt file, or any image that `pl.open` reads.
    origin : int, or one for each axis, optional
        The offset of the kernel's centre from its middle element.
    """

    weights: Annotated[ArrayLike | PathLike[str], read_weights]
    _: KW_ONLY
    origin: Annotated[PerAxis[int], ORIGIN] = 0

    def gain_after(self, gain: float) -> float:
        return gain * float(np.asarray(self.weights).sum())

    def is_derivative(self, axes: str) -> bool:
        weights = np.asarray(self.weights)
        return bool(abs(weights.sum()) < _ZERO_SUM_TOLERANCE * np.abs(weights).sum())

    def placed(self, axes: str) -> tuple[Weights, tuple[int, ...]]:
        """Return the weights with one dimension for each axis, and the index of their centre."""
        weights = self.fitted("weights", axes)
        return weights, self.centre(axes, weights.shape, "weights")


@dataclass(frozen=True, eq=False, repr=False)
class Correlate(_Weighted):
    """Correlate with a kernel: sum each window, with each pixel multiplied by the weight over it.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> spot = pl.open(np.array([0, 0, 1, 0, 0], "float32"))
    >>> spot.correlate([1, 2, 3]).compute()
    array([0., 3., 2., 1., 0.], dtype=float32)
    """

    def recipe(self, axes: str) -> list[Primitive]:
        weights, centre = self.placed(axes)
        return mask(self, axes, weights, centre)


@dataclass(frozen=True, eq=False, repr=False)
class Convolve(_Weighted):
    """Convolve with a kernel: correlate with the weights mirrored about their centre.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> spot = pl.open(np.array([0, 0, 1, 0, 0], "float32"))
    >>> spot.convolve([1, 2, 3]).compute()
    array([0., 1., 2., 3., 0.], dtype=float32)
    """

    def recipe(self, axes: str) -> list[Primitive]:
        weights, centre = self.placed(axes)
        before = tuple(taps - 1 - index for taps, index in zip(weights.shape, centre, strict=True))
        return mask(self, axes, np.flip(weights), before)


class ConvolutionMethods(Chain):
    gaussian = method(Gaussian)
    uniform = method(Uniform)
    correlate = method(Correlate)
    convolve = method(Convolve)

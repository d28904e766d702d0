"""Steps that take a weighted sum of a window."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from os import PathLike
from typing import Annotated

import numpy as np
from numpy.polynomial import hermite_e
from numpy.typing import ArrayLike, NDArray

from pipeline.dtypes import DType
from pipeline.errors import InvalidValueError
from pipeline.filters.step import MOST_TAPS, Chain, PerAxis, WindowStep, method, per_axis
from pipeline.filters.weights import read_weights
from pipeline.ops import Correlation, Op
from pipeline.values import integer, number

Weights = NDArray[np.float64]

_MOST_GAIN = 40  # by which lines may amplify float32 rounding and still be within 1e-5


def separable(step: WindowStep, ndim: int, lines: Mapping[int, Weights]) -> list[Op]:
    """One centred correlation along each axis in `lines`."""
    # Rows come first, since a back end can fuse them with columns. The order matters only when
    # a line changes the constant beyond the edge, and is then SciPy's.
    order = sorted(lines, reverse=True)
    keeps_constants = all(math.isclose(line.sum(), 1.0) for line in lines.values())
    if step.mode == "constant" and step.cval != 0 and not keeps_constants:
        order.reverse()
    gain = math.prod(np.abs(line).sum() for line in lines.values())
    precise = len(lines) > 1 and bool(gain > _MOST_GAIN)
    ops: list[Op] = []
    for axis in order:
        weights = lines[axis].reshape([-1 if other == axis else 1 for other in range(ndim)])
        if weights.size > 1 or weights.item() != 1:
            before = tuple(taps // 2 for taps in weights.shape)
            ops.append(
                Correlation(
                    weights, before, step.mode, step.cval, skip_zeros=False, precise=precise
                )
            )
    return ops


def gaussian_line(sigma: float, order: int, truncate: float) -> Weights:
    radius = int(truncate * sigma + 0.5)
    if 2 * radius + 1 > MOST_TAPS:
        raise InvalidValueError(
            f"sigma {sigma:g} with truncate {truncate:g} makes a window of {2 * radius + 1:,} "
            f"pixels; the limit is {MOST_TAPS:,}."
        )
    u = np.arange(-radius, radius + 1) / sigma
    line: Weights = np.exp(-0.5 * u * u)
    line /= line.sum()
    if order:
        # The mirrored n-th derivative of a Gaussian is the Gaussian times a Hermite polynomial.
        line *= hermite_e.hermeval(u, [0] * order + [1]) / sigma**order
    return line


@dataclass(frozen=True, eq=False, repr=False)
class Gaussian(WindowStep):
    """Gaussian blur, or a derivative of it.

    sigma: the standard deviation in pixels; 0 leaves an axis alone.
    order: which derivative to take along each axis. Any above 0 makes the result a float.
    truncate: the window's radius, in sigmas.
    """

    sigma: Annotated[PerAxis[float], per_axis(number(0, MOST_TAPS))]
    _: KW_ONLY
    order: Annotated[PerAxis[int], per_axis(integer(0, 10))] = 0
    truncate: Annotated[float, number(0, 1000)] = 4.0

    def recipe(self, axes: str) -> list[Op]:
        orders = self.spread("order", axes, 0)
        lines = {
            axis: gaussian_line(sigma, orders[axis], self.truncate)
            for axis, sigma in self.spread("sigma", axes, 0.0).items()
            if sigma > 1e-15
        }
        return separable(self, len(axes), lines)

    def result_dtype(self, dtype: DType, work: DType) -> DType:
        orders = list(self.order.values()) if isinstance(self.order, Mapping) else self.order
        return work if np.any(orders) else dtype


@dataclass(frozen=True, eq=False, repr=False)
class Uniform(WindowStep):
    """The mean of a box.

    size: the box's length in pixels. An even box has its extra pixel before the centre.
    """

    size: Annotated[PerAxis[int], per_axis(integer(1, MOST_TAPS))] = 3

    def recipe(self, axes: str) -> list[Op]:
        sizes = self.spread("size", axes, 1)
        return separable(self, len(axes), {a: np.full(n, 1 / n) for a, n in sizes.items()})


@dataclass(frozen=True, eq=False, repr=False)
class _Mask(WindowStep):
    weights: Annotated[ArrayLike | PathLike[str], read_weights]
    _: KW_ONLY
    origin: Annotated[PerAxis[int], per_axis(integer(-MOST_TAPS, MOST_TAPS))] = 0

    def placed(self, axes: str) -> tuple[Weights, tuple[int, ...]]:
        """The weights with one dimension for each of `axes`, and the index of their centre."""
        weights: Weights = np.asarray(self.weights)
        filtered = self.in_order(axes, "weights")
        if len(filtered) == 1 and weights.size in weights.shape and weights.ndim != len(axes):
            weights = weights.ravel()  # a file's single row or column
        if weights.ndim == len(filtered):
            lengths = dict(zip(filtered, weights.shape, strict=True))
            weights = weights.reshape([lengths.get(letter, 1) for letter in axes])
        elif weights.ndim != len(axes) or any(
            taps > 1 and letter not in filtered
            for letter, taps in zip(axes, weights.shape, strict=True)
        ):
            example = (filtered if weights.ndim < len(filtered) else axes)[-weights.ndim :]
            fix = f" Choose its axes, as in along={example}." if weights.ndim <= len(axes) else ""
            raise InvalidValueError(
                f"weights has shape {weights.shape}, but the filtered axes are {filtered!r}.{fix}"
            )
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

    def recipe(self, axes: str) -> list[Op]:
        weights, centre = self.placed(axes)
        return [Correlation(weights, centre, self.mode, self.cval, skip_zeros=True)]


@dataclass(frozen=True, eq=False, repr=False)
class Convolve(_Mask):
    """Convolution: as correlate, with the weights mirrored about their centre.

    weights: an array, a nested list, or a .npy, .csv or .txt file.
    origin: how far the weights' centre is moved from their middle.
    """

    def recipe(self, axes: str) -> list[Op]:
        weights, centre = self.placed(axes)
        before = tuple(taps - 1 - index for taps, index in zip(weights.shape, centre, strict=True))
        return [Correlation(np.flip(weights), before, self.mode, self.cval, skip_zeros=True)]


class ConvolutionMethods(Chain):
    gaussian = method(Gaussian)
    uniform = method(Uniform)
    correlate = method(Correlate)
    convolve = method(Convolve)

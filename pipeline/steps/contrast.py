"""Steps that compare a pixel with its surroundings."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

from pipeline.core import primitives
from pipeline.core.primitives import Combine, Primitive, Square
from pipeline.steps.kernels import (
    MOST_GAIN,
    SIGMA,
    along_axis,
    gaussian,
    gaussian_line,
    middle,
    separable,
)
from pipeline.steps.registry import Chain, method
from pipeline.steps.step import SIZE, PerAxis, WindowStep
from pipeline.steps.weights import check_window_size
from pipeline.util.values import number


@dataclass(frozen=True, eq=False, repr=False)
class Unsharp(WindowStep):
    """Sharpen by unsharp masking: image + amount * (image - its Gaussian blur).

    Parameters
    ----------
    sigma : float, str, or one for each axis
        The standard deviation of the Gaussian, in pixels or as a length such as "1um".
    amount : float, optional
        How much of the detail to add.

    Examples
    --------
    The result overshoots on both sides of an edge:

    >>> import numpy as np, pipeline as pl
    >>> edge = pl.open(np.array([10, 10, 10, 20, 20, 20], "float32"))
    >>> edge.unsharp(sigma=1).compute().round()
    array([10.,  9.,  7., 23., 21., 20.], dtype=float32)
    """

    sigma: Annotated[PerAxis[float | str], SIGMA]
    amount: Annotated[float, number(-1e6, 1e6)] = 1.0

    def recipe(self, axes: str) -> list[Primitive]:
        blur = tuple(gaussian(self, axes, self.spread("sigma", axes, 0.0)))
        precise = 8 * abs(self.amount) > MOST_GAIN  # a blur accumulates several rounding errors
        return [Combine(((), blur), "sum", (1 + self.amount, -self.amount), precise=precise)]


@dataclass(frozen=True, eq=False, repr=False)
class SubtractBackground(WindowStep):
    """Subtract a Gaussian blur from the image. An unsigned dtype clips the result at 0.

    Parameters
    ----------
    sigma : float, str, or one for each axis
        The standard deviation of the Gaussian, in pixels or as a length such as "1um". Make it
        larger than the features that you want to keep.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> spot = pl.open(np.array([50, 50, 60, 50, 50], "float32"))
    >>> spot.subtract_background(sigma=5).compute().round()
    array([-2., -2.,  8., -2., -2.], dtype=float32)
    """

    sigma: Annotated[PerAxis[float | str], SIGMA]

    def recipe(self, axes: str) -> list[Primitive]:
        blur = tuple(gaussian(self, axes, self.spread("sigma", axes, 0.0)))
        return [Combine(((), blur), "sum", (1, -1))]


@dataclass(frozen=True, eq=False, repr=False)
class Bilateral(WindowStep):
    """Blur each channel with a bilateral filter, which preserves edges.

    Parameters
    ----------
    sigma : float, str, or one for each axis
        The standard deviation of the Gaussian, in pixels or as a length such as "1um".
    sigma_range : float
        The standard deviation of a second Gaussian, which weights each neighbour by its difference
        in value from the centre pixel.

    References
    ----------
    .. [1] C. Tomasi and R. Manduchi, "Bilateral filtering for gray and color images", IEEE
           International Conference on Computer Vision, 839-846 (1998).
           https://doi.org/10.1109/ICCV.1998.710815

    Examples
    --------
    The noise is smoothed, and the edge stays sharp:

    >>> import numpy as np, pipeline as pl
    >>> noisy = pl.open(np.array([10, 12, 10, 90, 92, 90], "float32"))
    >>> noisy.bilateral(sigma=2, sigma_range=10).compute().round()
    array([11., 11., 11., 91., 91., 91.], dtype=float32)
    """

    sigma: Annotated[PerAxis[float | str], SIGMA]
    sigma_range: Annotated[float, number(1e-100, 1e100)]

    def recipe(self, axes: str) -> list[Primitive]:
        lines = [
            along_axis(gaussian_line(sigma, 0, 4.0), axis, len(axes))
            for axis, sigma in self.spread("sigma", axes, 0.0).items()
            if sigma > 1e-15
        ]
        check_window_size(math.prod(line.size for line in lines))
        weights = functools.reduce(np.multiply, lines, np.ones((1,) * len(axes)))
        box, before = np.ones(weights.shape, bool), middle(weights.shape)
        return [
            self.edges(axes).window(primitives.Bilateral, box, before, weights, self.sigma_range)
        ]

    def ambiguous(self, scale: float, offset: float) -> str | None:
        return "sigma_range" if abs(scale) != 1 else super().ambiguous(scale, offset)


@dataclass(frozen=True, eq=False, repr=False)
class Std(WindowStep):
    """Compute the standard deviation of a box around each pixel, with ddof=0.

    Parameters
    ----------
    size : int, str, or one for each axis
        The length of the box, in pixels or as a length such as "1um".

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> edge = pl.open(np.array([0, 0, 0, 10, 10, 10], "float32"))
    >>> edge.std(size=3).compute().round(1)
    array([0. , 0. , 4.7, 4.7, 0. , 0. ], dtype=float32)
    """

    size: Annotated[PerAxis[int | str], SIZE]

    def recipe(self, axes: str) -> list[Primitive]:
        lines = {axis: np.full(n, 1 / n) for axis, n in self.spread("size", axes, 1).items()}
        of_squares = replace(self, cval=self.cval * self.cval)
        mean = separable(self, axes, lines)
        mean_square = [Square(), *separable(of_squares, axes, lines)]
        return [Combine((tuple(mean), tuple(mean_square)), "root", precise=True)]


class ContrastMethods(Chain):
    unsharp = method(Unsharp)
    subtract_background = method(SubtractBackground)
    bilateral = method(Bilateral)
    std = method(Std)

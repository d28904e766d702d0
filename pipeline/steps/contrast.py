"""Steps that compare a pixel with its surroundings."""

import functools
import math
from dataclasses import dataclass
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
from pipeline.steps.step import SIZE, Chain, PerAxis, WindowStep, method
from pipeline.steps.weights import check_window_size
from pipeline.util.values import number


@dataclass(frozen=True, eq=False, repr=False)
class Unsharp(WindowStep):
    """Sharpen: x + amount * (x - its Gaussian blur).

    sigma: the blur's standard deviation in pixels.
    amount: how much of the detail is added.
    """

    sigma: Annotated[PerAxis[float | str], SIGMA]
    amount: Annotated[float, number(-1e6, 1e6)] = 1.0

    def recipe(self, axes: str) -> list[Primitive]:
        blur = tuple(gaussian(self, axes, self.spread("sigma", axes, 0.0)))
        precise = 8 * abs(self.amount) > MOST_GAIN  # a blur has the rounding of several sums
        return [Combine(((), blur), "sum", (1 + self.amount, -self.amount), precise=precise)]


@dataclass(frozen=True, eq=False, repr=False)
class SubtractBackground(WindowStep):
    """x - its Gaussian blur. An unsigned dtype clips the result at 0.

    sigma: the blur's standard deviation in pixels; larger than what you want to keep.
    """

    sigma: Annotated[PerAxis[float | str], SIGMA]

    def recipe(self, axes: str) -> list[Primitive]:
        blur = tuple(gaussian(self, axes, self.spread("sigma", axes, 0.0)))
        return [Combine(((), blur), "sum", (1, -1))]


@dataclass(frozen=True, eq=False, repr=False)
class Bilateral(WindowStep):
    """A Gaussian blur that keeps edges, for each channel by itself.

    sigma: the standard deviation in pixels.
    sigma_range: that of a second Gaussian, of the difference in value from the centre pixel.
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
        return [primitives.Bilateral(box, before, self.mode, self.cval, weights, self.sigma_range)]


@dataclass(frozen=True, eq=False, repr=False)
class Std(WindowStep):
    """The standard deviation of a box, with ddof 0.

    size: the box's length in pixels.
    """

    size: Annotated[PerAxis[int | str], SIZE]

    def recipe(self, axes: str) -> list[Primitive]:
        lines = {axis: np.full(n, 1 / n) for axis, n in self.spread("size", axes, 1).items()}
        of_squares = Std(self.size, mode=self.mode, cval=self.cval * self.cval)
        mean = separable(self, len(axes), lines)
        mean_square = [Square(), *separable(of_squares, len(axes), lines)]
        return [Combine((tuple(mean), tuple(mean_square)), "root", precise=True)]


class ContrastMethods(Chain):
    unsharp = method(Unsharp)
    subtract_background = method(SubtractBackground)
    bilateral = method(Bilateral)
    std = method(Std)

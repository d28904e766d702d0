"""Fit a long 1-D kernel with cubic B-splines, and measure how well they fit."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# The three splines on the way blur the kernel a little. These taps undo that up to the sixth order:
# they are the series 1 - 2/3 d + 17/60 d**2 - 1/10 d**3 in the second difference d.
_SHARPENING = np.array([-6, 53, -198, 362, -198, 53, -6]) / 60
MARGIN = 7  # cells, by which a fitted kernel reaches further than the original
_CELLS_PER_SIGMA = 16
_LEAST_SPACING, _SHRINKING = 2, 0.8


class Line(NamedTuple):
    """A 1-D kernel: out[i] is the sum of weights[k] * in[i + k - before]."""

    weights: Floats
    before: int

    @property
    def offsets(self) -> NDArray[np.int64]:
        return np.arange(len(self.weights)) - self.before

    @property
    def reach(self) -> int:
        return max(self.before, len(self.weights) - 1 - self.before)


def spline(places: Floats, degree: int = 3) -> Floats:
    """The centred B-spline of an odd `degree`, whose knots are the integers."""
    half, total = (degree + 1) // 2, np.zeros(places.shape)
    for knot in range(half):
        inside = np.maximum(half - knot - np.abs(places), 0)
        total += (-1) ** knot * math.comb(degree + 1, knot) * inside**degree
    return total / math.factorial(degree)


def spread(places: Floats, values: Floats, cells: range, degree: int = 3) -> Floats:
    """For each of `cells`, the sum of the `values` at `places`, weighted by its spline."""
    near = np.floor(places).astype(np.int64)[:, None] + np.arange(degree + 1) - degree // 2
    shares = spline(places[:, None] - near, degree) * values[:, None]
    inside = (near >= cells.start) & (near < cells.stop)
    return np.bincount(near[inside] - cells.start, shares[inside], len(cells)).astype(np.float64)


def fitted(line: Line, spacing: float) -> Line:
    """The kernel that does on cells of `spacing` pixels what `line` does on pixels."""
    reach = math.ceil(line.reach / spacing) + MARGIN
    samples = spread(line.offsets / spacing, line.weights / spacing, range(-reach, reach + 1), 7)
    return Line(np.convolve(samples, _SHARPENING, "same"), reach)


def misfit(line: Line, spacing: float) -> float:
    """The sum of the weights' absolute errors, for the worst place of a pixel within its cell."""
    coarse = fitted(line, spacing)
    reach = math.ceil((coarse.reach + 4) * spacing)
    exact = np.zeros(2 * reach + 1)
    exact[line.offsets + reach] = line.weights
    errors = []
    for phase in (0.0, 0.25, 0.5, 0.75):
        row = np.convolve(coarse.weights, spline(np.arange(-2, 3, dtype=np.float64) - phase))
        places = np.arange(-reach, reach + 1) / spacing + phase
        near = np.floor(places).astype(np.int64)[:, None] + np.arange(-1, 3)
        values = np.pad(row, 8)[near + coarse.before + 10]
        errors.append(np.abs((values * spline(places[:, None] - near)).sum(axis=1) - exact).sum())
    return float(max(errors))


def widest_spacing(line: Line, allowed: float) -> float:
    """The size of a cell, in pixels, at which the misfit is `allowed`. It is 1 if none will do.

    For a Gaussian, nearly all the misfit comes from the small jump where its window ends.
    """
    sizes = np.abs(line.weights)
    if len(sizes) < _LEAST_SPACING * _CELLS_PER_SIGMA or not sizes.any():
        return 1
    spacing = math.sqrt(np.cov(line.offsets, aweights=sizes, ddof=0)) / _CELLS_PER_SIGMA
    while spacing >= _LEAST_SPACING:
        if misfit(line, spacing) <= allowed:
            return spacing
        spacing *= _SHRINKING
    return 1

"""Weights to correlations. The recipes of the linear steps are made from these."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np
from numpy.polynomial import hermite_e
from numpy.typing import NDArray

from pipeline.core.primitives import MOST_MASK_TAPS, Affine, Combine, Correlation, Primitive
from pipeline.errors import InvalidValueError
from pipeline.steps.step import MOST_TAPS, GaussianStep, WindowStep, per_axis
from pipeline.util.values import number

Weights = NDArray[np.float64]

SIGMA = per_axis(number(0, MOST_TAPS), float)
TRUNCATE = number(0, 1000)
MOST_GAIN = 40  # by which a recipe may amplify float32 rounding and still be within 1e-5
CORRECTED_BELOW = 0.8  # pixels of sigma; so narrow a Gaussian has too few samples for a derivative
_NARROWEST = 0.2  # sigma; its corrected weights are finite differences already
_MOST_WHOLE_TAPS = 25  # up to here, a mask costs no more than its lines would
_SEPARABLE_WITHIN = 1e-6  # so that a mask that was multiplied out in float32 counts


def along_axis(line: NDArray[np.generic], axis: int, ndim: int) -> NDArray[np.generic]:
    return line.reshape([-1 if other == axis else 1 for other in range(ndim)])


def middle(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(taps // 2 for taps in shape)


def separable(step: WindowStep, ndim: int, lines: Mapping[int, Weights]) -> list[Primitive]:
    """One centred correlation along each axis in `lines`, which are in SciPy's order."""
    # Rows come first, since a back end can fuse them with columns. The order matters only when
    # a line changes the constant beyond the edge.
    order = list(lines)
    keeps_constants = all(math.isclose(line.sum(), 1.0) for line in lines.values())
    if step.mode != "constant" or step.cval == 0 or keeps_constants:
        order.sort(reverse=True)
    gain = math.prod(np.abs(line).sum() for line in lines.values())
    precise = len(lines) > 1 and bool(gain > MOST_GAIN)
    primitives: list[Primitive] = []
    for axis in order:
        weights = along_axis(lines[axis], axis, ndim).astype(np.float64, copy=False)
        if weights.size > 1 or weights.item() != 1:
            box, before = np.ones(weights.shape, bool), middle(weights.shape)
            primitives.append(
                Correlation(box, before, step.mode, step.cval, weights, precise=precise)
            )
    return primitives


@functools.lru_cache(maxsize=64)
def gaussian_line(sigma: float, order: int, truncate: float, corrected: bool = False) -> Weights:
    """The weights of a Gaussian or of its derivative: SciPy's, unless they are `corrected`."""
    radius = int(truncate * sigma + 0.5)
    if 2 * radius + 1 > MOST_TAPS:
        raise InvalidValueError(
            f"sigma {sigma:g} with truncate {truncate:g} makes a window of {2 * radius + 1:,} "
            f"pixels; the limit is {MOST_TAPS:,}."
        )
    if corrected:
        line = _corrected_derivative(max(sigma, _NARROWEST), order, max(radius, (order + 1) // 2))
    else:
        u = np.arange(-radius, radius + 1) / sigma
        line = np.exp(-0.5 * u * u)
        line /= line.sum()
        if order:
            # The mirrored n-th derivative of a Gaussian is the Gaussian times a Hermite polynomial.
            line *= hermite_e.hermeval(u, [0] * order + [1]) / sigma**order
    line.flags.writeable = False
    return line


def _corrected_derivative(sigma: float, order: int, radius: int) -> Weights:
    """Weights that give the exact derivative of every polynomial up to degree `order` + 1.

    Hermite polynomials are orthogonal under the continuous Gaussian. This uses the polynomial that
    is orthogonal under its samples instead, from the three-term recurrence. The terms cancel too
    nearly for floats, so they are fractions.
    """
    offsets = np.array(range(-radius, radius + 1), object)
    samples = np.array([Fraction(math.exp(-0.5 * (k / sigma) ** 2)) for k in offsets])
    lower, polynomial = 0 * offsets, offsets**0
    lower_norm = norm = samples.sum()
    for _ in range(order):
        lower, polynomial = polynomial, offsets * polynomial - lower * (norm / lower_norm)
        lower_norm, norm = norm, (samples * polynomial**2).sum()
    return np.array(samples * polynomial * (math.factorial(order) / norm), np.float64)


def gaussian(step: WindowStep, axes: str, sigmas: Mapping[int, float]) -> list[Primitive]:
    """A Gaussian blur with SciPy's default radius."""
    lines = {axis: gaussian_line(sigma, 0, 4.0) for axis, sigma in sigmas.items() if sigma > 1e-15}
    return separable(step, len(axes), lines)


def gaussian_derivative(
    step: GaussianStep,
    axes: str,
    sigmas: Mapping[int, float],
    orders: Mapping[int, int],
    truncate: float,
    *,
    always_corrected: bool = False,
) -> list[Primitive]:
    """Per pixel, or per unit of length if the step has a `pixel_size`. Order 0 only blurs."""
    lines, divisor = {}, 1.0
    for axis, sigma in sigmas.items():
        if sigma > 1e-15:
            order = orders.get(axis, 0)
            corrected = order > 0 and (always_corrected or sigma < CORRECTED_BELOW)
            lines[axis] = gaussian_line(sigma, order, truncate, corrected)
            divisor *= (step.pixel_size or {}).get(axes[axis], 1.0) ** order
    return separable(step, len(axes), lines) + ([Affine(1 / divisor)] if divisor != 1 else [])


def mask(step: WindowStep, weights: Weights, before: tuple[int, ...]) -> list[Primitive]:
    """A correlation over the non-zero weights, in its cheapest form."""
    whole = Correlation(weights != 0, before, step.mode, step.cval, weights)
    if whole.taps <= _MOST_WHOLE_TAPS or len(whole.reach) < 2 or whole.is_delicate:
        return [whole]
    return _as_lines(whole) or _as_bands(whole) or [whole]


def _as_lines(whole: Correlation) -> list[Primitive]:
    """The lines whose product the mask is, if there are such."""
    weights = whole.weights
    peak = np.unravel_index(np.abs(weights).argmax(), weights.shape)
    lines = {
        axis: weights[
            tuple(slice(None) if a == axis else slice(i, i + 1) for a, i in enumerate(peak))
        ]
        for axis in sorted(whole.reach, reverse=True)
    }
    # All but the last are scaled so that they cannot overflow. The last carries the mask's size.
    *first, last = lines
    for axis in first:
        size = np.abs(lines[axis]).sum()
        lines[axis], lines[last] = lines[axis] / size, lines[last] * (size / weights[peak])
    output_format = functools.reduce(np.multiply, lines.values())
    cval = whole.cval if whole.mode == "constant" else 0.0
    scale = min(max(1.0, abs(weights.sum())), np.abs(weights).sum())
    if (
        not math.isfinite(cval)
        or not np.array_equal(output_format != 0, whole.window)
        or np.abs(output_format - weights).sum() > _SEPARABLE_WITHIN * scale
    ):
        return []
    primitives: list[Primitive] = []
    for axis, line in lines.items():
        before = tuple(b if a == axis else 0 for a, b in enumerate(whole.before))
        primitives.append(Correlation(line != 0, before, whole.mode, cval, line))
        cval *= float(line.sum())  # what this line makes of the constant, for the next one's edge
    return primitives


def _as_bands(whole: Correlation) -> list[Primitive]:
    """A mask that is too long for one float32 sum, as a sum of bands of its rows."""
    axis = min(whole.reach)
    rows = whole.window.shape[axis]
    count = -(-rows // max(MOST_MASK_TAPS * rows // whole.window.size, 1))
    if not whole.is_long or whole.by_fft or rows // count < 2:
        return []
    bands = []
    for indices in np.array_split(np.arange(rows), count):
        weights = whole.weights.take(indices, axis)
        before = tuple(b - int(indices[0]) * (a == axis) for a, b in enumerate(whole.before))
        bands.append(
            (dataclasses.replace(whole, window=weights != 0, before=before, weights=weights),)
        )
    return [Combine(tuple(bands))]

"""Build correlations from kernel weights. The recipes of the linear steps use these helpers."""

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
from pipeline.steps.edges import Edges
from pipeline.steps.step import MOST_TAPS, GaussianStep, WindowStep, per_axis
from pipeline.util.values import integer, number

Weights = NDArray[np.float64]

SIGMA = per_axis(number(0, MOST_TAPS), float)
TRUNCATE = number(0, 1000)
MOST_GAIN = 40  # a recipe may amplify float32 rounding by this factor and stay within 1e-5
# A Gaussian with a smaller sigma, in pixels, has too few samples for a derivative.
CORRECTED_BELOW = 0.8
_MIN_SIGMA = 0.2  # at this sigma the corrected weights are already finite differences
_MAX_SINGLE_PASS_TAPS = 25  # up to this size, one pass over a kernel is as fast as 1-D passes
_SEPARABLE_TOLERANCE = 1e-6  # loose enough for an outer product that was computed in float32


def _radius(value: object, name: str) -> int | None:
    """Read a Gaussian's radius along one axis. None leaves it to `truncate`, as in SciPy."""
    is_unset = str(value).lower() in ("none", "null")
    return None if is_unset else integer(0, MOST_TAPS // 2)(value, name)


GAUSSIAN_RADIUS = per_axis(_radius, lambda pixels: int(pixels + 0.5))


def along_axis(line: NDArray[np.generic], axis: int, ndim: int) -> NDArray[np.generic]:
    return line.reshape([-1 if other == axis else 1 for other in range(ndim)])


def middle(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(taps // 2 for taps in shape)


def separable(
    step: WindowStep, axes: str, lines: Mapping[int, Weights], centre: Sequence[int] | None = None
) -> list[Primitive]:
    """Return a 1-D correlation for each axis in `lines`, given in SciPy's order.

    Each is centred, unless `centre` gives the index of the centre along every axis.
    """
    # Rows come first, since a back end can fuse them with columns. The order affects the result
    # only when a pass changes the constant beyond the edge, and then SciPy's is kept.
    order, modes = list(lines), step.edges(axes).modes
    keeps_constants = all(math.isclose(line.sum(), 1.0) for line in lines.values())
    if "constant" not in modes.values() or step.cval == 0 or keeps_constants:
        order.sort(reverse=True)
    gain = math.prod(np.abs(line).sum() for line in lines.values())
    precise = len(lines) > 1 and bool(gain > MOST_GAIN)
    primitives: list[Primitive] = []
    for axis in order:
        weights = along_axis(lines[axis], axis, len(axes)).astype(np.float64, copy=False)
        if weights.size > 1 or weights.item() != 1:
            box, before = np.ones(weights.shape, bool), middle(weights.shape)
            if centre is not None:
                before = tuple(at * (other == axis) for other, at in enumerate(centre))
            primitives.append(
                Correlation(box, before, modes[axis], step.cval, weights, precise=precise)
            )
    return primitives


@functools.lru_cache(maxsize=64)
def gaussian_line(
    sigma: float, order: int, truncate: float, corrected: bool = False, radius: int | None = None
) -> Weights:
    """Return the 1-D weights of a Gaussian or of its derivative.

    They match SciPy's unless they are `corrected`. A `radius` overrides `truncate`.
    """
    radius = int(truncate * sigma + 0.5) if radius is None else radius
    if 2 * radius + 1 > MOST_TAPS:
        raise InvalidValueError(
            f"sigma {sigma:g} with truncate {truncate:g} makes a window of {2 * radius + 1:,} "
            f"pixels; the limit is {MOST_TAPS:,}."
        )
    if corrected:
        line = _corrected_derivative(max(sigma, _MIN_SIGMA), order, max(radius, (order + 1) // 2))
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
    """Return weights that give the exact derivative of every polynomial up to degree `order` + 1.

    Hermite polynomials are orthogonal under the continuous Gaussian. This uses the polynomial that
    is orthogonal under its samples instead, from the three-term recurrence. The terms cancel too
    closely for floats, so the arithmetic uses fractions.
    """
    offsets = np.array(range(-radius, radius + 1), object)
    samples = np.array([Fraction(math.exp(-0.5 * (k / sigma) ** 2)) for k in offsets])
    lower, polynomial = 0 * offsets, offsets**0
    lower_norm = norm = samples.sum()
    for _ in range(order):
        lower, polynomial = polynomial, offsets * polynomial - lower * (norm / lower_norm)
        lower_norm, norm = norm, (samples * polynomial**2).sum()
    return np.array(samples * polynomial * (math.factorial(order) / norm), np.float64)


def gaussian(
    step: WindowStep,
    axes: str,
    sigmas: Mapping[int, float],
    orders: Mapping[int, int] | None = None,
    truncate: float = 4.0,
    *,
    always_corrected: bool = False,
    radii: Mapping[int, int | None] | None = None,
) -> list[Primitive]:
    """Return the primitives of a Gaussian blur, or of its derivative along the axes in `orders`.

    `sigmas`, `orders` and `radii` are keyed by axis index. A derivative is per pixel, or per unit
    of length if the step has a `pixel_size`.
    """
    pixel_size = step.pixel_size if isinstance(step, GaussianStep) else None
    lines, divisor = {}, 1.0
    for axis, sigma in sigmas.items():
        if sigma > 1e-15:
            order = (orders or {}).get(axis, 0)
            corrected = order > 0 and (always_corrected or sigma < CORRECTED_BELOW)
            lines[axis] = gaussian_line(sigma, order, truncate, corrected, (radii or {}).get(axis))
            divisor *= (pixel_size or {}).get(axes[axis], 1.0) ** order
    return separable(step, axes, lines) + ([Affine(1 / divisor)] if divisor != 1 else [])


def mask(step: WindowStep, axes: str, weights: Weights, before: tuple[int, ...]) -> list[Primitive]:
    """Return the cheapest primitives that correlate with the non-zero `weights`."""
    edges = step.edges(axes)
    whole = Correlation(weights != 0, before, edges.main_mode(weights.shape), edges.cval, weights)
    if whole.taps <= _MAX_SINGLE_PASS_TAPS or len(whole.reach) < 2 or whole.is_delicate:
        return [edges.extended(whole, weights.shape)]
    return _as_separable(whole, edges) or [edges.extended(_in_bands(whole), weights.shape)]


def _as_separable(whole: Correlation, edges: Edges) -> list[Primitive]:
    """Factor a separable kernel into 1-D correlations, or return [] if it is not separable."""
    weights = whole.weights
    peak = np.unravel_index(np.abs(weights).argmax(), weights.shape)
    lines = {
        axis: weights[
            tuple(slice(None) if a == axis else slice(i, i + 1) for a, i in enumerate(peak))
        ]
        for axis in sorted(whole.reach, reverse=True)
    }
    # All factors but the last are normalised so that they cannot overflow. The last carries the
    # kernel's magnitude.
    *first, last = lines
    for axis in first:
        size = np.abs(lines[axis]).sum()
        lines[axis], lines[last] = lines[axis] / size, lines[last] * (size / weights[peak])
    product = functools.reduce(np.multiply, lines.values())
    cval = whole.cval if whole.mode == "constant" else 0.0
    scale = min(max(1.0, abs(weights.sum())), np.abs(weights).sum())
    if (
        not math.isfinite(cval)
        or not np.array_equal(product != 0, whole.window)
        or np.abs(product - weights).sum() > _SEPARABLE_TOLERANCE * scale
    ):
        return []
    primitives: list[Primitive] = []
    for axis, line in lines.items():
        before = tuple(b if a == axis else 0 for a, b in enumerate(whole.before))
        primitives.append(Correlation(line != 0, before, edges.modes[axis], cval, line))
        cval *= float(line.sum())  # the next pass sees the constant as filtered by this one
    return primitives


def _in_bands(whole: Correlation) -> Primitive:
    """Split a kernel that has too many taps for one float32 sum into bands of rows.

    Return it whole if that is not needed or not possible.
    """
    axis = min(whole.reach)
    rows = whole.window.shape[axis]
    count = -(-rows // max(MOST_MASK_TAPS * rows // whole.window.size, 1))
    if not whole.is_long or whole.by_fft or rows // count < 2:
        return whole
    bands = []
    for indices in np.array_split(np.arange(rows), count):
        weights = whole.weights.take(indices, axis)
        before = tuple(b - int(indices[0]) * (a == axis) for a, b in enumerate(whole.before))
        bands.append(
            (dataclasses.replace(whole, window=weights != 0, before=before, weights=weights),)
        )
    return Combine(tuple(bands))

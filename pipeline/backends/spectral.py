"""Correlation by FFT for any values, including those that a plain transform would spoil."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

from pipeline.backends.fourier import Correlator, workspace_bytes
from pipeline.backends.padding import padded
from pipeline.core.dtypes import FLOAT64, Array, DType, is_cupy, namespace
from pipeline.core.geometry import Box, Shape, grown, pieces, shape_of, slices, whole, within
from pipeline.core.primitives import Correlation

# Magnitudes from 1 / this up to this neither overflow nor underflow in float32.
_SAFE_MAGNITUDE = 2.0**60
_CAREFUL_PIECE = {"cpu": 2**20, "gpu": 2**24}  # pixels that are redone in float64 at a time
_CAREFUL_COPIES = 6  # of such a piece

Convert = Callable[[Array, DType], Array]


def correlate(
    primitive: Correlation, values: Array, box: Box, work: DType, convert: Convert
) -> Array:
    """Correlate `values` by FFT, and return the region `box` in the float type `work`.

    `convert` is the back end's dtype conversion, since CuPy's would flush subnormal values to zero.
    """
    xp, device = namespace(values), "gpu" if is_cupy(values) else "cpu"
    if _is_robust(primitive):
        result, peak = _plainly(primitive, values, box, work)
        # A float32 cannot tell a tiny float64 from zero.
        is_zero = peak == 0 and values.dtype.itemsize <= work.itemsize and primitive.cval == 0
        if is_zero or 1 / _SAFE_MAGNITUDE < peak < _SAFE_MAGNITUDE:
            return result
    else:
        result = xp.empty(shape_of(box), work)
    window = primitive.weights.shape
    inner = dataclasses.replace(primitive, before=(0,) * len(box), mode="nearest", cval=0.0)
    for piece in pieces(box, _careful_piece(shape_of(box), window, device)):
        part = convert(padded(primitive, values, piece, work), FLOAT64)
        sums = _carefully(inner, part, whole(shape_of(piece)))
        result[slices(within(piece, box))] = convert(sums, work)
    return result


def memory(primitive: Correlation, shape: Shape, work: DType, device: str) -> int:
    """The most bytes that `correlate` holds beside its input and a result of this shape."""
    window = primitive.weights.shape
    piece = _careful_piece(shape, window, device)
    pixels = math.prod(length + taps - 1 for length, taps in zip(piece, window, strict=True))
    first = [axis for axis, taps in enumerate(window) if taps > 1][:-3]
    window = tuple(1 if axis in first else taps for axis, taps in enumerate(window))
    careful = _CAREFUL_COPIES * 8 * pixels + workspace_bytes(piece, window, FLOAT64, device)
    term = math.prod(shape) * work.itemsize * len(first)
    return max(workspace_bytes(shape, window, work, device) + 2 * term, careful)


@functools.lru_cache(maxsize=4)
def _is_robust(primitive: Correlation) -> bool:
    """Whether float32 will do. Tiny weights do not count, since any transform loses those."""
    sizes = np.abs(primitive.weights)
    weights = np.where(sizes > sizes.max() * 2.0**-50, primitive.weights, 0)
    is_delicate = dataclasses.replace(primitive, weights=weights).is_delicate
    return not is_delicate and bool(2.0**-40 < sizes.sum() < 2**20)


def _careful_piece(shape: Shape, window: Shape, device: str) -> Shape:
    least = [max(min(length, 2 * taps - 1), 1) for length, taps in zip(shape, window, strict=True)]
    return tuple(map(min, grown(least, shape, _CAREFUL_PIECE[device]), shape))


def _plainly(primitive: Correlation, values: Array, box: Box, work: DType) -> tuple[Array, float]:
    """Return the sums, and the largest magnitude among the pixels. If that is NaN, so are they."""
    xp, device = namespace(values), "gpu" if is_cupy(values) else "cpu"
    if len(primitive.reach) > 3:
        return _plane_by_plane(primitive, values, box, work)
    result, peak = xp.empty(shape_of(box), work), xp.zeros(1, work)
    Correlator(primitive, shape_of(box), work, device).run(values, box, result, peak=peak)
    return result, float(peak[0])


def _plane_by_plane(
    primitive: Correlation, values: Array, box: Box, work: DType
) -> tuple[Array, float]:
    """A kernel with many axes is a sum of kernels that lack the first of them."""
    part, axis = padded(primitive, values, box, work), min(primitive.reach)
    total, peaks = namespace(values).zeros(shape_of(box), work), []
    for tap in range(primitive.weights.shape[axis]):
        weights = primitive.weights.take([tap], axis)
        before = tuple(-tap * (each == axis) for each in range(len(box)))
        own = dataclasses.replace(primitive, weights=weights, window=weights != 0, before=before)
        sums, peak = _plainly(own, part, whole(shape_of(box)), work)
        with np.errstate(all="ignore"):
            total += sums
        peaks.append(peak)
    return total, float(np.max(peaks))


def _carefully(primitive: Correlation, part: Array, box: Box) -> Array:
    """Correlate a padded piece of float64 values, which may be of any size, or not finite."""
    xp = namespace(part)
    is_finite = xp.isfinite(part)
    finite = xp.where(is_finite, part, 0)
    scale = float(xp.abs(finite).max()) or 1.0
    finite /= scale
    with np.errstate(over="ignore"):
        sums = _plainly(primitive, finite, box, FLOAT64)[0] * scale
    del finite
    return sums if is_finite.all() else _with_non_finite(sums, primitive, part, box)


def _with_non_finite(sums: Array, primitive: Correlation, part: Array, box: Box) -> Array:
    """Give each window that holds a NaN or an infinity the result that a direct sum would give.

    A NaN is counted as both +inf and -inf, since their sum is NaN.
    """
    xp, weights = namespace(sums), primitive.weights

    def meets(taps: Array, pixels: Array) -> Array:
        if not taps.any():
            return xp.zeros(sums.shape, bool)
        counting = dataclasses.replace(primitive, weights=taps.astype(FLOAT64))
        return _plainly(counting, pixels.view(np.uint8), box, FLOAT64)[0] > 0.5

    positive, negative = (functools.partial(meets, side) for side in (weights > 0, weights < 0))
    up, down = ~(part < np.inf), ~(part > -np.inf)
    rises, falls = positive(up) | negative(down), positive(down) | negative(up)
    return xp.where(rises, xp.where(falls, np.nan, np.inf), xp.where(falls, -np.inf, sums))

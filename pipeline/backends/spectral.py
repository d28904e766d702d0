"""Correlation by FFT, piece by piece (overlap-save), on either back end."""

import functools
import math
from collections.abc import Callable

import numpy as np

from pipeline.backends.padding import padded
from pipeline.core.dtypes import FLOAT64, Array, DType, is_cupy, namespace
from pipeline.core.geometry import Box, piece_shape, pieces, shape_of, slices, within
from pipeline.core.primitives import Correlation

_PIECE = {"cpu": 2**20, "gpu": 2**24}  # values in one transform, where the window leaves a choice
_SAFE_MAGNITUDE = (
    2.0**60
)  # magnitudes from 1 / this up to this neither overflow nor underflow in float32


def fast_length(least: int) -> int:
    """Return the first even length from `least` on whose only prime factors are 2, 3 and 5."""
    odd: list[int] = [3**a * 5**b for a in range(6) for b in range(4)]
    return min(factor << max(1, (-(-least // factor) - 1).bit_length()) for factor in odd)


def correlate(
    primitive: Correlation,
    values: Array,
    box: Box,
    work: DType,
    convert: Callable[[Array, DType], Array],
) -> Array:
    """Correlate `values` by FFT, and return the region `box` in the float type `work`.

    `convert` is the back end's dtype conversion, since CuPy's would flush subnormal values to zero.
    """
    xp = namespace(values)
    size = _PIECE["gpu" if is_cupy(values) else "cpu"]
    axes = tuple(primitive.reach)
    piece, lengths = list(shape_of(box)), []
    for axis in axes:
        extra = primitive.window.shape[axis] - 1
        lengths.append(
            fast_length(min(piece[axis] + extra, max(round(size ** (1 / len(axes))), 3 * extra)))
        )
        piece[axis] = min(piece[axis], lengths[-1] - extra)
    least = [length if axis in axes else 1 for axis, length in enumerate(piece)]
    growth = math.prod(lengths) // math.prod(least)
    piece = list(piece_shape(tuple(piece), least, size // growth))

    def prepared(weights: Array, dtype: DType) -> Callable[[Array], Array]:
        """Return a function that correlates a padded piece. Its result starts at index 0."""
        spectrum = xp.fft.rfftn(xp.asarray(weights, dtype=dtype), lengths, axes).conj()

        def apply(part: Array) -> Array:
            product = xp.fft.rfftn(part.astype(dtype, copy=False), lengths, axes)
            product *= spectrum
            return xp.fft.irfftn(product, lengths, axes)

        return apply

    with_weights = functools.cache(lambda dtype: prepared(primitive.weights, dtype))
    with_signs = functools.cache(
        lambda: [prepared(side, FLOAT64) for side in (primitive.weights > 0, primitive.weights < 0)]
    )
    is_robust = not primitive.is_delicate and np.abs(primitive.weights).sum() < 2**20
    result = xp.empty(shape_of(box), work)
    for each in pieces(box, piece):
        part = padded(primitive, values, each, work)
        corner = tuple(slice(len(span)) for span in each)
        peak = float(xp.abs(part).max())
        if is_robust and 1 / _SAFE_MAGNITUDE < peak < _SAFE_MAGNITUDE:
            out = with_weights(work)(part)[corner]
        else:
            part = convert(part, FLOAT64)
            finite = xp.where(xp.isfinite(part), part, 0)
            scale = float(xp.abs(finite).max()) or 1.0
            with np.errstate(over="ignore"):
                out = with_weights(FLOAT64)(finite / scale)[corner] * scale
            if not math.isfinite(peak):
                out = _propagate_non_finite(out, part, corner, *with_signs())
            out = convert(out, work)
        result[slices(within(each, box))] = out
    return result


def _propagate_non_finite(
    out: Array,
    part: Array,
    corner: tuple[slice, ...],
    positive: Callable[[Array], Array],
    negative: Callable[[Array], Array],
) -> Array:
    """Give each window that holds a NaN or an infinity the result that a direct sum would give.

    A NaN is counted as both +inf and -inf, since their sum is NaN.
    """
    xp = namespace(out)
    up, down = ~(part < np.inf), ~(part > -np.inf)
    rises = (positive(up) + negative(down))[corner] > 0.5
    falls = (positive(down) + negative(up))[corner] > 0.5
    return xp.where(rises, xp.where(falls, np.nan, np.inf), xp.where(falls, -np.inf, out))

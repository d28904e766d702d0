"""Correlations, bilaterals, pointwise passes and the final rounding."""

from collections.abc import Sequence

import numpy as np

from pipeline.backends.cpu import loops
from pipeline.backends.padding import padded, scalar
from pipeline.backends.passes import Blend, Pass, as_rows, constants, dims_of
from pipeline.core.dtypes import Array, DType, can_overflow
from pipeline.core.geometry import Box, piece_shape, pieces, shape_of, slices, within
from pipeline.core.primitives import (
    MODES,
    Affine,
    Bilateral,
    Clip,
    Correlation,
    Pointwise,
    Square,
    Threshold,
)

_BILATERAL_PIECE = 2**16  # values; each tap goes over them several times


def fuses(each: Pass, source: DType, work: DType) -> bool:
    """A piece stays in the cache from one branch to the next, so fusing them would gain nothing."""
    return False


def arithmetic(
    passes: Sequence[Pass], block: Array, work: DType, dtype: DType, tally: Array | None
) -> Array:
    # With no passes, a float that is wider than `work` must be rounded only once, to `dtype`.
    values = loops.plain(block, work if passes else np.promote_types(work, block.dtype))
    with np.errstate(all="ignore"):
        for each in passes:
            if isinstance(each.primitive, Correlation):
                values = _correlate(each, each.primitive, values)
            elif isinstance(each.primitive, Bilateral):
                values = _bilateral(each.primitive, values, each.box)
            else:
                assert isinstance(each.primitive, Pointwise)
                values = _pointwise(each.primitive, values)
        if dtype.kind == "f":
            result = values.astype(dtype, copy=not passes)
            if tally is not None and can_overflow(values.dtype, dtype):
                overflows = np.count_nonzero(np.isinf(result)) - np.count_nonzero(np.isinf(values))
                tally[0] += np.uint64(overflows)
            return result
    result = np.empty(values.shape, dtype)
    limits, real = np.iinfo(dtype), values.dtype.type
    bounds = dtype.type(limits.min), dtype.type(limits.max), real(limits.min), real(limits.max + 1)
    counts = loops.round_to_integers(values.ravel(), result.ravel(), *bounds)
    if tally is not None:
        tally[:2] += np.array(counts, np.uint64)
    return result


def _correlate(each: Pass, primitive: Correlation, values: Array) -> Array:
    above, along, pitch = as_rows(dims_of(each))
    rows, columns = np.nonzero(primitive.window.reshape(-1, along.taps))
    used_rows, firsts = np.unique(rows, return_index=True)
    total = primitive.sum_dtype(values.dtype)
    places = np.unravel_index(used_rows, [1, *(dim.taps for dim in above)])
    row_steps = np.zeros_like(used_rows)
    for dim, place in zip(above, places[1:], strict=True):
        row_steps = row_steps * dim.length + place
    result = np.empty(shape_of(each.box), total)
    loops.correlate(
        loops.plain(values, total).ravel(),
        result.ravel(),
        np.array(above, np.int64).reshape(-1, len(along)),
        np.array(along, np.int64),
        pitch,
        used_rows,
        row_steps,
        np.append(firsts, len(rows)),
        columns * pitch,
        primitive.weights[primitive.window].astype(total),
        MODES.index(primitive.mode),
        scalar(primitive.cval, total),
        loops.padded_rows(len(used_rows), along, pitch, total),
    )
    return result.astype(values.dtype, copy=False)


def _pointwise(primitive: Pointwise, values: Array) -> Array:
    a, b = constants(primitive, values.dtype)
    if isinstance(primitive, Clip):
        return values.clip(a, b)
    if isinstance(primitive, Threshold):
        return (values > a).astype(values.dtype)
    if isinstance(primitive, Square):
        return values * values
    result = np.empty_like(values)
    if isinstance(primitive, Affine):
        loops.affine(values.ravel(), result.ravel(), primitive.a, primitive.b)
    else:
        assert isinstance(primitive, Blend)
        other = loops.plain(primitive.other, values.dtype).ravel()
        loops.BLENDS[primitive.how](values.ravel(), other, result.ravel(), primitive.a, primitive.b)
    return result


def _bilateral(primitive: Bilateral, values: Array, box: Box) -> Array:
    """Run the bilateral filter in NumPy, whose exponential is vectorised while Numba's is not."""
    total = primitive.sum_dtype(values.dtype)
    scale = total.type(0.5**0.5 / primitive.sigma_range)
    result = np.empty(shape_of(box), values.dtype)
    least = [4 * taps if taps > 1 else 1 for taps in primitive.window.shape]
    for piece in pieces(box, piece_shape(result.shape, least, _BILATERAL_PIECE)):
        shape = shape_of(piece)
        taps = np.lib.stride_tricks.sliding_window_view(
            padded(primitive, values, piece, total), shape
        )
        centre = np.ascontiguousarray(taps[primitive.before])
        shift, mass, difference, weight = np.zeros((4, *shape), total)
        for index, log_weight in np.ndenumerate(np.log(primitive.weights).astype(total)):
            np.subtract(taps[index], centre, out=difference)
            if primitive.skips_nan:  # the largest difference gives a NaN no weight
                np.copyto(difference, np.finfo(total).max, where=difference != difference)
            loops.log_weights(difference.ravel(), weight.ravel(), log_weight, scale)
            np.exp(weight, out=weight)
            loops.add_weighted(difference.ravel(), weight.ravel(), shift.ravel(), mass.ravel())
        result[slices(within(piece, box))] = centre + shift / mass
    return result

"""The CPU back end: Numba loops that vectorise and release the GIL."""

from collections.abc import Sequence

import numpy as np

from pipeline.backends.cpu import loops
from pipeline.backends.passes import Pass, as_rows, dims_of
from pipeline.dtypes import Array, DType
from pipeline.geometry import shape_of
from pipeline.ops import MODES, Correlation


def run(
    passes: Sequence[Pass], block: Array, work: DType, dtype: DType, tally: Array | None
) -> Array:
    values = np.require(block, work, ("C", "A", "W"))
    for each in passes:
        result = np.empty(shape_of(each.box), work)
        if isinstance(each.op, Correlation):
            _correlate(each, each.op, values, result)
        else:
            loops.affine(values.ravel(), result.ravel(), each.op.scale, each.op.offset)
        values = result
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return values.astype(dtype, copy=not passes)
    result = np.empty(values.shape, dtype)
    limits = np.iinfo(dtype)
    counts = loops.round_to_integers(
        values.ravel(), result.ravel(), dtype.type(limits.min), dtype.type(limits.max)
    )
    if tally is not None:
        tally += np.array(counts, np.uint64)
    return result


def _correlate(each: Pass, op: Correlation, values: Array, result: Array) -> None:
    above, along, pitch = as_rows(dims_of(each))
    window = op.window.reshape(-1, along.taps)
    rows, columns = np.nonzero(window)
    used_rows, firsts = np.unique(rows, return_index=True)
    total = op.sum_dtype(values.dtype)
    loops.correlate(
        values.ravel(),
        result.ravel(),
        np.array(above, np.int64).reshape(-1, len(along)),
        np.array(along, np.int64),
        pitch,
        used_rows,
        np.append(firsts, len(rows)),
        (columns * pitch).astype(np.uint64),
        op.weights[op.window].astype(total),
        MODES.index(op.mode),
        total.type(op.cval),
    )

"""The CPU kernels of `pipeline.backends.holes.HoleBackend`."""

import dataclasses

import numpy as np

from pipeline.backends import integers, runs
from pipeline.backends.cpu import loops, sliding
from pipeline.backends.cpu.arithmetic import arithmetic
from pipeline.backends.padding import padded, scalar
from pipeline.backends.passes import Pass
from pipeline.core.dtypes import Array, DType, working_float
from pipeline.core.holes import neighbours
from pipeline.core.primitives import Rank

# What a sliding histogram costs for each pixel and run, where selection costs 1 for each tap.
_SLIDING_PIXEL, _SLIDING_RUN = 12, 0.3


def survey(block: Array, nodata: float) -> tuple[Array, bool, bool]:
    valid = block == block
    if nodata == nodata:
        valid &= block != block.dtype.type(nodata)
    count = np.count_nonzero(valid)
    return valid.view(np.uint8), bool(count), bool(count == valid.size)


def filled(values: Array, valid: Array, value: float) -> Array:
    return np.where(valid.view(bool), values, scalar(value, values.dtype))


def renormalised(sums: Array, weights: Array, full: float) -> Array:
    with np.errstate(all="ignore"):
        return sums * (sums.dtype.type(full) / weights)


def with_centre(sums: Array, weights: Array, centre: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.where(weights == 0, sums, sums + weights * centre.astype(sums.dtype))


def rank_directly(each: Pass, values: Array, valid: Array, ranks: Array, dtype: DType) -> None:
    """The CPU has no such kernel."""


def rank_among_valid(
    each: Pass, values: Array, valid: Array, todo: Array, usual: Array, ranks: Array, dtype: DType
) -> Array:
    primitive, places, result = each.primitive, np.nonzero(todo), usual.astype(dtype, copy=False)
    assert isinstance(primitive, Rank)
    if not len(places[0]):
        return result
    run_count = runs.count_runs(primitive.window, runs.best_axis(primitive.window))
    if len(places[0]) * primitive.taps > todo.size * (_SLIDING_PIXEL + _SLIDING_RUN * run_count):
        found = sliding.ranks(each, values, valid, ranks)[:, *places]
    else:
        around = loops.plain(padded(primitive, values, each.box, values.dtype), values.dtype)
        present = padded(dataclasses.replace(primitive, cval=1.0), valid, each.box, valid.dtype)
        corners, offsets = (
            np.ravel_multi_index(indices, around.shape)
            for indices in (places, primitive.window.nonzero())
        )
        found, present = np.stack([usual[places]] * 2), loops.plain(present, valid.dtype)
        loops.select_among_valid(around.ravel(), present.ravel(), corners, offsets, ranks, found)
    result[places] = _midpoint(*found.astype(dtype)) + 0  # -0 becomes 0
    return result


def _midpoint(low: Array, high: Array) -> Array:
    if low.dtype.kind != "f":
        return integers.midpoint(low, high)
    with np.errstate(all="ignore"):
        return np.where(low == high, high, low / 2 + high / 2)


def marked(
    values: Array, valid: Array, dtype: DType, mark: float | None, tally: Array | None
) -> Array:
    values = values.copy() if valid is None else filled(values, valid, 0)
    result = values
    if values.dtype != dtype:
        result = arithmetic((), values, working_float(values.dtype), dtype, tally)
    if mark is None:
        return result
    own = dtype.type(mark)
    if valid is not None:
        valid = valid.view(bool)
    if (hit := (result == own) if valid is None else (result == own) & valid).any():
        result[hit] = np.where(values[hit] < own, *neighbours(mark, dtype))
        if tally is not None:
            tally[2] += np.uint64(np.count_nonzero(hit))
    if dtype.kind != "f" and values.dtype.kind == "f":
        np.copyto(result, own, where=values != values)
    return result if valid is None else np.where(valid, result, own)

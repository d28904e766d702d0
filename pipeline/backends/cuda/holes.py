"""The GPU kernels of `pipeline.backends.holes.HoleBackend`."""

import functools
from typing import Any

import cupy
import numpy as np

from pipeline.backends.cuda import general, pixelwise
from pipeline.backends.cuda.kernel import Launch, Types
from pipeline.backends.cuda.launch import NULL, most_shared_bytes, start
from pipeline.backends.cuda.ranks import plan_among_valid, plan_sliding_among_valid
from pipeline.backends.padding import scalar
from pipeline.backends.passes import Pass, dims_of
from pipeline.core.dtypes import FLOAT32, Array, DType
from pipeline.core.geometry import shape_of
from pipeline.core.holes import neighbours
from pipeline.core.primitives import Rank

# Up to this size, the network that skips holes costs less than finding the windows that hold one.
_MAX_DIRECT_TAPS = 27
_MAX_BISECTED_SHARE = 0.03  # of the windows; with more, that network is faster than bisection
_MAX_BISECTED_TAPS = 12  # for each pixel, on average; with more, a sliding window is faster
_SAMPLE = 2**14  # windows

_remembered_network = functools.lru_cache(maxsize=32)(plan_among_valid)
_remembered_sliding = functools.lru_cache(maxsize=32)(plan_sliding_among_valid)


def survey(block: Array, nodata: float) -> tuple[Array, bool, bool]:
    seen, is_number = cupy.zeros(2, np.uint64), nodata == nodata
    own = block.dtype.type(nodata if is_number else 0), np.int32(is_number)
    valid = _run("SURVEY", block, np.dtype("uint8"), *own, tally=seen)
    some_hole, some_valid = seen.tolist()
    return valid, bool(some_valid), not some_hole


def filled(values: Array, valid: Array, value: float) -> Array:
    return _run("FILL", values, values.dtype, valid, scalar(value, values.dtype))


def renormalised(sums: Array, weights: Array, full: float) -> Array:
    return _run("RENORMALISE", sums, sums.dtype, weights, sums.dtype.type(full))


def with_centre(sums: Array, weights: Array, centre: Array) -> Array:
    return _run("CENTRE", sums, sums.dtype, weights, centre, other=centre.dtype)


def rank_directly(
    each: Pass, values: Array, valid: Array, ranks: Array, dtype: DType
) -> Array | None:
    assert isinstance(each.primitive, Rank)
    is_small = each.primitive.taps <= _MAX_DIRECT_TAPS
    launch = _remembered_network(each, values.dtype, dtype) if is_small else None
    return launch and _every_window(launch, each, values, valid, ranks)


def rank_among_valid(
    each: Pass, values: Array, valid: Array, todo: Array, usual: Array, ranks: Array, dtype: DType
) -> Array:
    assert isinstance(each.primitive, Rank)
    # Bisection is slow, but it does only the windows that hold a hole. The kernels are exact, so a
    # sample may choose between them.
    launch, share = _remembered_network(each, values.dtype, dtype), _MAX_BISECTED_SHARE
    if launch is None:
        launch = _remembered_sliding(each, values.dtype, dtype, most_shared_bytes(values))
        share = _MAX_BISECTED_TAPS / each.primitive.taps
    if launch and todo.ravel()[:: todo.size // _SAMPLE | 1].get().mean() > share:
        return _every_window(launch, each, values, valid, ranks)
    types = Types(values.dtype, FLOAT32, FLOAT32, dtype, values.dtype)
    arrays = *map(cupy.ascontiguousarray, (valid, todo, usual)), cupy.asarray(ranks)
    launch = general.rank_among_valid(each.primitive, dims_of(each), types, *arrays)
    return start(launch, cupy.ascontiguousarray(values), usual.shape)


def _every_window(launch: Launch, each: Pass, values: Array, valid: Array, ranks: Array) -> Array:
    more = cupy.ascontiguousarray(valid), cupy.asarray(ranks)
    return start(launch, cupy.ascontiguousarray(values), shape_of(each.box), more=more)


def marked(
    values: Array, valid: Array, dtype: DType, mark: float | None, tally: Array | None
) -> Array:
    near = (dtype.type(0),) * 2 if mark is None else neighbours(mark, dtype)
    own = dtype.type(0 if mark is None else mark), *near
    return _run("MARK", values, dtype, NULL if valid is None else valid, *own, tally=tally)


def _run(
    task: str,
    values: Array,
    dtype: DType,
    *own: Any,
    other: DType | None = None,
    tally: Array | None = None,
) -> Array:
    own = tuple(cupy.ascontiguousarray(a) if isinstance(a, cupy.ndarray) else a for a in own)
    counting = tally is not None
    launch = pixelwise.holes(task, values.size, values.dtype, dtype, other, counting, *own)
    return start(launch, cupy.ascontiguousarray(values), values.shape, tally=tally)

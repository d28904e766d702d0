"""Turn passes into kernel launches, fusing neighbours where that saves a trip through memory.

Every kernel does a primitive's arithmetic in the same order, so the choice among them may depend on
a block's shape and alignment without changing a bit of the result.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.backends.cuda import march
from pipeline.backends.cuda.kernel import WIDEST_ACCESS, Kernel, Launch, Table, Types, by_value
from pipeline.backends.passes import Dim, Pass, dims_of
from pipeline.dtypes import DType
from pipeline.geometry import Shape, ceil_div, shape_of, whole
from pipeline.ops import MODES, Affine, Correlation

_THREADS = 256
_PER_THREAD = 4
_MOST_FUSED_AFFINES = 8
_IDENTITY = Affine(1.0, -0.0)  # adding -0.0 changes nothing, not even the sign of a zero


@dataclass(frozen=True)
class Scheduled:
    launch: Launch
    affines: tuple[Affine, ...]
    shape: Shape  # of its result


def schedule(
    passes: Sequence[Pass],
    shape: Shape,
    source: DType,
    work: DType,
    dtype: DType,
    *,
    aligned: bool,
    count: bool,
) -> Iterator[Scheduled]:
    """The launches in order. `aligned` says whether the block starts at a multiple of 16 bytes."""
    rest = list(passes) or [Pass(_IDENTITY, shape, whole(shape))]
    while rest:
        for taken in (2, 1) if _are_row_then_column(rest[:2], work) else (1,):
            affines = _leading_affines(rest[taken:], work)
            result = dtype if taken + len(affines) == len(rest) else work
            counts = count and result.kind != "f"
            types = Types(source, rest[0].op.sum_dtype(work), work, result, len(affines), counts)
            if launch := _launch(rest[:taken], types, aligned):
                yield Scheduled(launch, affines, shape_of(rest[taken - 1].box))
                del rest[: taken + len(affines)]
                break
        source, aligned = work, True


def _are_row_then_column(passes: Sequence[Pass], work: DType) -> bool:
    lines = [
        op
        for each in passes
        if isinstance(op := each.op, Correlation)
        and len(op.reach) == 1
        and op.window.all()
        and op.sum_dtype(work) == work
    ]
    if len(lines) != 2:
        return False
    row, column = lines
    same_edge = (row.mode, repr(row.cval)) == (column.mode, repr(column.cval))
    return same_edge and max(row.reach) > max(column.reach)


def _leading_affines(passes: Sequence[Pass], work: DType) -> tuple[Affine, ...]:
    affines = []
    for each in passes[:_MOST_FUSED_AFFINES]:
        if not isinstance(each.op, Affine) or each.op.sum_dtype(work) != work:
            break
        affines.append(each.op)
    return tuple(affines)


def _launch(passes: Sequence[Pass], types: Types, aligned: bool) -> Launch | None:
    """One launch for all of `passes`. There always is one for a single pass."""
    first = passes[0]
    if isinstance(first.op, Affine):
        return _pointwise(first.op, math.prod(first.shape), types, aligned)
    ops = [each.op for each in passes if isinstance(each.op, Correlation)]
    dims = dims_of(*passes)
    fast = march.plan(ops, dims, types, aligned)
    return fast if fast or len(ops) > 1 else _general(first.op, dims, types)


def _pointwise(op: Affine, size: int, types: Types, aligned: bool) -> Launch:
    pack = WIDEST_ACCESS // max(types.source.itemsize, types.result.itemsize) if aligned else 1
    defines = (("THREADS", _THREADS), ("PACK", pack), ("PACKS", _PER_THREAD))
    blocks = ceil_div(size, _THREADS * _PER_THREAD * pack)
    arguments = (np.int64(size), types.total.type(op.scale), types.total.type(op.offset))
    return Launch(Kernel("pointwise", "", types, defines), _THREADS, lambda _: (blocks, arguments))


def _general(op: Correlation, dims: Sequence[Dim], types: Types) -> Launch:
    positions = np.argwhere(op.window.reshape([dim.taps for dim in dims]))
    strides = [math.prod(dim.length for dim in dims[axis + 1 :]) for axis in range(len(dims))]
    size = math.prod(dim.out for dim in dims)
    arguments = (
        by_value([(d.length, d.start - d.before, d.out, d.taps) for d in dims], np.int64),
        np.int64(size),
        Table(np.ascontiguousarray(positions, np.int32)),
        Table(positions @ np.array(strides, np.int64)),
        Table(op.weights[op.window].astype(types.total)),
        np.int32(len(positions)),
        np.int32(MODES.index(op.mode)),
        types.total.type(op.cval),
    )
    defines = (("THREADS", _THREADS), ("PIXELS", _PER_THREAD), ("DIMS", len(dims)))
    blocks = ceil_div(size, _THREADS * _PER_THREAD)
    kernel = Kernel("general", f"{len(dims)}d", types, defines)
    return Launch(kernel, _THREADS, lambda _: (blocks, arguments))

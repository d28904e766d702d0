"""Turn arithmetic passes into launches, fusing neighbours where that saves a trip through memory.

Every kernel that may run a primitive does its arithmetic in the same order, so the choice among
them may depend on a block's shape and alignment without changing a bit of the result.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.backends.cuda import general, line, march, pixelwise
from pipeline.backends.cuda.kernel import Launch, Types
from pipeline.backends.passes import Blend, Pass, dims_of
from pipeline.dtypes import FLOAT64, DType, can_overflow
from pipeline.geometry import Shape, shape_of, whole
from pipeline.ops import Affine, Bilateral, Correlation, Pointwise

_MOST_FUSED = 8
_IDENTITY = Affine(1.0, -0.0)  # adding -0.0 changes nothing, not even the sign of a zero


@dataclass(frozen=True)
class Scheduled:
    launch: Launch
    finish: tuple[Pointwise, ...]  # what the kernel does to each of its own results
    shape: Shape


def schedule(
    passes: Sequence[Pass],
    shape: Shape,
    source: DType,
    work: DType,
    dtype: DType,
    *,
    aligned: bool,
    count: bool,
) -> list[Scheduled]:
    """The launches in order. `aligned` says whether the block starts at a multiple of 16 bytes."""
    rest = list(passes) or [Pass(_IDENTITY, shape, whole(shape))]
    if not passes and source == FLOAT64:
        work = FLOAT64  # a float that is wider than `work` must reach the rounding as it is
    launches = []
    while rest:
        if isinstance(rest[0].op, Pointwise) and not isinstance(rest[0].op, Affine):
            rest.insert(0, Pass(_IDENTITY, shape, whole(shape)))  # a kernel for it to finish
        for taken in (2, 1) if _are_row_then_column(rest[:2], work) else (1,):
            finish = _fusable(rest[taken:], work)
            following = rest[taken + len(finish) :]
            result = work if following else dtype
            types = Types(
                source,
                rest[0].op.sum_dtype(work),
                work,
                result,
                next((op.other.dtype for op in finish if isinstance(op, Blend)), result),
                "".join(op.how[0] if isinstance(op, Blend) else op.code for op in finish),
                count and can_overflow(work, result),
            )
            if launch := _launch(rest[:taken], types, aligned):
                shape = shape_of(rest[taken - 1].box)
                launches.append(Scheduled(launch, finish, shape))
                rest = following
                break
        source, aligned = work, True
    return launches


def _are_row_then_column(passes: Sequence[Pass], work: DType) -> bool:
    lines = [
        op
        for each in passes
        if isinstance(op := each.op, Correlation) and op.is_line and op.sum_dtype(work) == work
    ]
    if len(lines) != 2:
        return False
    row, column = lines
    same_edge = (row.mode, repr(row.cval)) == (column.mode, repr(column.cval))
    return same_edge and max(row.reach) > max(column.reach)


def _fusable(passes: Sequence[Pass], work: DType) -> tuple[Pointwise, ...]:
    """The pointwise passes at the start, with at most one blend."""
    ops: list[Pointwise] = []
    for each in passes[:_MOST_FUSED]:
        op = each.op
        second_blend = isinstance(op, Blend) and any(isinstance(other, Blend) for other in ops)
        if not isinstance(op, Pointwise) or op.sum_dtype(work) != work or second_blend:
            break
        ops.append(op)
    return tuple(ops)


def _launch(passes: Sequence[Pass], types: Types, aligned: bool) -> Launch | None:
    """One launch for all of `passes`. There always is one for a single pass."""
    op = passes[0].op
    if isinstance(op, Affine):
        return pixelwise.affine(op, math.prod(passes[0].shape), types, aligned)
    dims = dims_of(*passes)
    if isinstance(op, Bilateral):
        return general.bilateral(op, dims, types)
    assert isinstance(op, Correlation)
    if op.is_line and op.taps > line.MOST_MARCHED_TAPS:
        total = FLOAT64 if op.is_delicate else types.work  # it sums in parts, so length is no harm
        return line.plan(op, dims, types._replace(total=total)) if len(passes) == 1 else None
    ops = [each.op for each in passes if isinstance(each.op, Correlation)]
    fast = march.plan(ops, dims, types, aligned)
    return fast if fast or len(ops) > 1 else general.correlation(op, dims, types)

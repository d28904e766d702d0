"""Turn arithmetic passes into launches, fusing neighbours where that saves a trip through memory.

Every kernel that may run a primitive does its arithmetic in the same order, so the choice among
them may depend on a block's shape and alignment without changing a bit of the result.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.backends.cuda import general, line, march, morphology, pixelwise, volume
from pipeline.backends.cuda.kernel import Launch, Types
from pipeline.backends.passes import Blend, Pass, dims_of
from pipeline.core.dtypes import FLOAT64, DType, can_overflow
from pipeline.core.geometry import Shape, shape_of, whole
from pipeline.core.primitives import Affine, Bilateral, Combine, Correlation, Pointwise

_MAX_FUSED = 8
_IDENTITY = Affine(1.0, -0.0)  # adding -0.0 changes nothing, not even the sign of a zero


@dataclass(frozen=True)
class Scheduled:
    launch: Launch
    finish: tuple[Pointwise, ...]  # the pointwise primitives that are fused into the kernel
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
    """Return the launches in order. `aligned` says whether the block is 16-byte aligned."""
    rest = list(passes) or [Pass(_IDENTITY, shape, whole(shape))]
    if not passes and source == FLOAT64:
        work = FLOAT64  # so that the values are rounded only once, to `dtype`
    launches = []
    while rest:
        if isinstance(rest[0].primitive, Pointwise) and not isinstance(rest[0].primitive, Affine):
            # It can only be fused into a kernel, so give it one that does nothing.
            rest.insert(0, Pass(_IDENTITY, shape, whole(shape)))
        most = min(len(rest), 3) if _are_row_then_column(rest[:2], work) else 1
        for taken in range(most, 0, -1):  # as many passes as one kernel can do
            finish = _fusable(rest[taken:], work)
            following = rest[taken + len(finish) :]
            result = work if following else dtype
            types = Types(
                source,
                rest[0].primitive.sum_dtype(work),
                work,
                result,
                next(
                    (primitive.other.dtype for primitive in finish if isinstance(primitive, Blend)),
                    result,
                ),
                "".join(
                    primitive.how[0] if isinstance(primitive, Blend) else primitive.code
                    for primitive in finish
                ),
                count and can_overflow(work, result),
            )
            if launch := _launch(rest[:taken], types, aligned):
                shape = shape_of(rest[taken - 1].box)
                launches.append(Scheduled(launch, finish, shape))
                rest = following
                break
        else:
            raise AssertionError(f"No kernel does {rest[0].primitive}.")
        source, aligned = work, True
    return launches


def is_one_launch(each: Pass, source: DType, work: DType) -> bool:
    """Return whether one kernel can run all the branches of this pass of a `Combine`."""
    types = Types(source, work, work, work, work)
    return all(_launch([each], types, aligned) for aligned in (True, False))


def _are_row_then_column(passes: Sequence[Pass], work: DType) -> bool:
    lines = [
        primitive
        for each in passes
        if isinstance(primitive := each.primitive, Correlation)
        and primitive.is_line
        and primitive.sum_dtype(work) == work
    ]
    if len(lines) != 2:
        return False
    row, column = lines
    return repr(row.cval) == repr(column.cval) and max(row.reach) > max(column.reach)


def _fusable(passes: Sequence[Pass], work: DType) -> tuple[Pointwise, ...]:
    """Return the leading pointwise primitives that can be fused. At most one may be a blend."""
    primitives: list[Pointwise] = []
    for each in passes[:_MAX_FUSED]:
        primitive = each.primitive
        second_blend = isinstance(primitive, Blend) and any(
            isinstance(other, Blend) for other in primitives
        )
        if (
            not isinstance(primitive, Pointwise)
            or primitive.sum_dtype(work) != work
            or second_blend
        ):
            break
        primitives.append(primitive)
    return tuple(primitives)


def _launch(passes: Sequence[Pass], types: Types, aligned: bool) -> Launch | None:
    """Plan one launch for all of `passes`, or return None.

    A single pass always has one, unless it is a `Combine`.
    """
    primitive = passes[0].primitive
    if isinstance(primitive, Combine):
        tophat = morphology.plan_tophat(passes[0], types)
        return tophat or volume.plan_combined(passes[0], types, aligned)
    if len(passes) == 3:
        return volume.plan_lines(passes, types, aligned)
    if isinstance(primitive, Affine):
        return pixelwise.affine(primitive, math.prod(passes[0].shape), types, aligned)
    dims = dims_of(*passes)
    if isinstance(primitive, Bilateral):
        return general.bilateral(primitive, dims, types)
    assert isinstance(primitive, Correlation)
    if primitive.is_line and primitive.taps > line.MOST_MARCHED_TAPS:
        # line.cu adds partial sums, so a long kernel does not need float64.
        total = FLOAT64 if primitive.is_delicate else types.work
        return line.plan(primitive, dims, types._replace(total=total)) if len(passes) == 1 else None
    primitives = [each.primitive for each in passes if isinstance(each.primitive, Correlation)]
    fast = march.plan(primitives, dims, types, aligned)
    return fast if fast or len(primitives) > 1 else general.correlation(primitive, dims, types)

"""Count the values that a result's dtype cannot hold, or refuse them where they must be exact."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.chain import Stage
from pipeline.core.dtypes import FLOAT64, Array, DType, can_overflow, holds, is_wide, namespace
from pipeline.core.primitives import (
    Affine,
    Bilateral,
    Correlation,
    Extended,
    Function,
    Majority,
    Primitive,
    Rank,
    is_exact,
    keeps_integers,
)
from pipeline.errors import PipelineWarning, RunError
from pipeline.util.text import plural

TALLY = 3  # the number of counters that kernels update, in the order of `Counts`' fields


class Counts(NamedTuple):
    """What an op reports beside its pixels."""

    clipped: int = 0  # results beyond the range of the dtype
    nans: int = 0  # NaN results in an integer dtype
    moved: int = 0  # valid results that would have equalled the nodata value
    changes: tuple[float, ...] = ()  # the largest change in each sweep
    summaries: tuple[Any, ...] = ()  # of the objects in each block

    @classmethod
    def total(cls, counts: Iterable["Counts"]) -> "Counts":
        every = list(counts)
        swept = [each.changes for each in every if each.changes]
        changes = tuple(np.max(swept, axis=0).tolist()) if swept else ()
        clipped, nans = sum(each.clipped for each in every), sum(each.nans for each in every)
        summaries = tuple(summary for each in every for summary in each.summaries)
        return cls(clipped, nans, sum(each.moved for each in every), changes, summaries)

    def remarks(self, *, has_nodata: bool) -> list[str]:
        """Return a phrase for each count above zero, such as "3 pixels clipped"."""
        fates = (
            (self.clipped, "clipped"),
            (self.nans, f"NaN, stored as {'nodata' if has_nodata else 0}"),
            (self.moved, "moved off the nodata value"),
        )
        return [f"{plural(count, 'pixel')} {fate}" for count, fate in fates if count]

    def warn(self, last: Stage, stacklevel: int) -> None:
        """Warn of any count above zero. `stacklevel` is as the caller would give it."""
        if remarks := self.remarks(has_nodata=bool(last.holes and last.holes.mark is not None)):
            message = f"{'; '.join(remarks)}. {advice(last)}"
            warnings.warn(message, PipelineWarning, stacklevel=stacklevel + 1)


def advice(last: Stage) -> str:
    """Return advice for the user on keeping the values that the result could not hold."""
    wider = "float32" if last.dtype.itemsize <= 2 else "float64"
    fixes = [f"dtype={wider!r}"] * (
        last.dtype.kind != "f" or last.dtype.itemsize < last.work.itemsize
    )
    fixes += ["another nodata ('none' if there are no holes)"] * bool(
        last.holes and last.holes.mark is not None
    )
    return f"The result is {last.dtype}; to keep such values, use {' or '.join(fixes)}."


def can_lose_values(stage: Stage, source: DType) -> bool:
    """Return whether the stage can lose values.

    If it cannot, counting is skipped, which avoids a wait for the GPU's counters.
    """
    if stage.holes and stage.holes.mark is not None and not np.isnan(float(stage.holes.mark)):
        return True
    if stage.dtype.kind == "f":
        return can_overflow(np.promote_types(source, stage.work), stage.dtype) and not (
            source == stage.dtype
            and all(_stays_in_range(primitive, source) for primitive in stage.primitives)
        )
    fits = source.kind != "f" and np.can_cast(source, stage.dtype)
    return not (fits and all(_stays_in_range(primitive, source) for primitive in stage.primitives))


def _stays_in_range(primitive: Primitive, dtype: DType) -> bool:
    """Whether each result lies between the least and the greatest value of its window."""
    if isinstance(primitive, Extended):
        return _stays_in_range(primitive.primitive, dtype)
    if not isinstance(primitive, Rank | Majority | Bilateral | Correlation):
        return False
    if primitive.mode == "constant" and (dtype.kind == "f" or not holds(dtype, primitive.cval)):
        return False
    if isinstance(primitive, Correlation):
        return dtype.itemsize < 8 and primitive.is_average
    return True


def check_input(stage: Stage, primitives: Sequence[Primitive], values: Array) -> None:
    """Refuse 64-bit integers that have to stay exact, but that `primitives` would get as floats."""
    has_function = any(isinstance(primitive, Function) for primitive in primitives)
    if not (stage.has_labels or has_function or is_exact(primitives)):
        return
    is_float = "f" in (values.dtype.kind, stage.dtype.kind) or not keeps_integers(
        primitives, values.dtype
    )
    if is_float and _is_beyond(values, FLOAT64, stage.holes and stage.holes.given):
        raise RunError(
            "The image has integers beyond 2**53 that must stay exact, and these steps would pass "
            "them through float64. Use only ranks and clip on them, with a nodata value in place "
            "of a mask, and filter other channels separately. To accept the rounding, convert "
            "the image to float64 first."
        )


def as_exact_floats(values: Array, work: DType) -> Array:
    """Return a copy as floats, or refuse 64-bit integers that those would round."""
    check_exact_as_floats(values)
    return values.astype(work, order="C")


def check_exact_as_floats(values: Array) -> None:
    if is_wide(values.dtype) and _is_beyond(values, FLOAT64, None):
        raise RunError(
            "The image has integers beyond 2**53, and this step would pass them through float64. "
            "To accept the rounding, convert the image to float64 first, with nodata none."
        )


def check_labels(stage: Stage, result: Array, counts: Counts) -> None:
    """Refuse a result in which two labels may have become one."""
    fix = "Give a wider integer dtype, or categorical=False if they are measurements."
    if counts.clipped:
        raise RunError(f"Some labels do not fit in {stage.dtype}, and would be merged. {fix}")
    if counts.moved:
        raise RunError("A label would become the nodata value. Give another offset or nodata.")
    floats = [stage.dtype] * (stage.dtype.kind == "f")
    floats += [stage.work] * any(isinstance(primitive, Affine) for primitive in stage.primitives)
    for dtype in floats:
        if _is_beyond(result, dtype, stage.holes and stage.holes.mark):
            raise RunError(f"Some labels are too large for {dtype} to keep them apart. {fix}")


def _is_beyond(values: Array, dtype: DType, nodata: float | None) -> bool:
    """Whether any valid value lies where the float `dtype` no longer holds every integer."""
    limit = 2.0 ** (np.finfo(dtype).nmant + 1)
    large = namespace(values).abs(values.astype(FLOAT64)) >= limit
    if nodata is not None and nodata == nodata:
        large &= values != values.dtype.type(nodata)
    return bool(large.any())

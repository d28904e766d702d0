"""Walk a block's passes, and hand each kind to the code that runs it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from pipeline.backends import integers, spectral
from pipeline.backends.passes import Blend, Pass, trace
from pipeline.core.dtypes import Array, DType, is_cupy, is_wide
from pipeline.core.geometry import Box, shape_of, slices, whole
from pipeline.core.primitives import (
    Clip,
    Combine,
    Correlation,
    Function,
    Primitive,
    Rank,
    Threshold,
)
from pipeline.errors import RunError, brief


class Backend(Protocol):
    """Each method returns a new array, and leaves its input as it was."""

    def arithmetic(
        self, passes: Sequence[Pass], block: Array, work: DType, dtype: DType, tally: Array | None
    ) -> Array:
        """Correlations, bilaterals and pointwise passes, or none, and then the rounding to `dtype`.

        It adds the clipped and the NaN results to `tally`, which is on the block's device.
        """

    def rank(self, each: Pass, primitive: Rank, block: Array) -> Array: ...


@dataclass(frozen=True)
class Evaluator:
    backend: Backend
    work: DType

    def result(
        self,
        primitives: Sequence[Primitive],
        block: Array,
        want: Box,
        dtype: DType,
        tally: Array | None,
    ) -> Array:
        """The part `want` of `primitives` applied to `block`, as a new array of `dtype`."""
        values, pending = self._walk(primitives, block, want)
        if dtype.kind != "f" and len(pending) == 1 and integers.is_difference(pending[0], values):
            return integers.difference(pending[0], values, dtype, tally)
        if not pending and primitives and values.dtype == dtype:
            return values
        if not pending and values.dtype.kind != "f" and dtype.kind != "f":
            return integers.convert(values, dtype, tally)
        return self._run(pending, values, dtype, tally)

    def values(self, primitives: Sequence[Primitive], block: Array, want: Box) -> Array:
        """As `result`, in whatever dtype the last primitive gives. With none, a view."""
        return self._settle(*self._walk(primitives, block, want))

    def _walk(
        self, primitives: Sequence[Primitive], block: Array, want: Box
    ) -> tuple[Array, list[Pass]]:
        """Values, and arithmetic still to be done on them, held back so that it can be fused."""
        read, passes = trace(primitives, block.shape, want)
        values, pending = block[slices(read)], list[Pass]()
        for each in passes:
            primitive = each.primitive
            if isinstance(primitive, Rank):
                values = self._settle(values, pending)
                dtype = primitive.dtype_after(values.dtype, self.work)
                values = self._convert(values, dtype)
                values, pending = self.backend.rank(each, primitive, values), []
            elif isinstance(primitive, Combine):
                values, pending = self._combine(primitive, self._settle(values, pending), each.box)
            elif isinstance(primitive, Function):
                values, pending = self._call(primitive, self._run(pending, values), each.box), []
            elif isinstance(primitive, Correlation) and primitive.by_fft:
                values = self._settle(values, pending)
                values, pending = (
                    spectral.correlate(primitive, values, each.box, self.work, self._convert),
                    [],
                )
            elif pending or not is_wide(values.dtype):
                pending.append(each)
            elif isinstance(primitive, Clip) and is_wide(
                primitive.dtype_after(values.dtype, self.work)
            ):
                values = integers.clip(values, primitive.a, primitive.b)
            elif isinstance(primitive, Threshold):
                values = integers.above(values, primitive.a).astype(self.work)
            else:
                pending.append(each)
        return values, pending

    def _convert(self, values: Array, dtype: DType) -> Array:
        return values if values.dtype == dtype else self._run([], values, dtype)

    def _settle(self, values: Array, pending: Sequence[Pass]) -> Array:
        return self._run(pending, values) if pending else values

    def _run(
        self,
        passes: Sequence[Pass],
        values: Array,
        dtype: DType | None = None,
        tally: Array | None = None,
    ) -> Array:
        if passes and integers.is_difference(passes[0], values):
            passes, values = passes[1:], integers.difference(passes[0], values, self.work, None)
        dtype = self.work if dtype is None else dtype
        return self.backend.arithmetic(passes, values, self.work, dtype, tally)

    def _combine(self, primitive: Combine, block: Array, box: Box) -> tuple[Array, list[Pass]]:
        """Each branch ends by blending in the total so far, in the same pass if it can."""
        shape = shape_of(box)
        factors = primitive.factors or (1.0,) * len(primitive.branches)
        values, pending = self._walk(primitive.branches[0], block, box)
        factor = factors[0]
        for branch, own in zip(primitive.branches[1:], factors[1:], strict=True):
            blend = Blend(own, factor, primitive.how, self._settle(values, pending))
            values, pending = self._walk(branch, block, box)
            pending.append(Pass(blend, shape, whole(shape)))
            factor = 1.0
        return values, pending

    def _call(self, primitive: Function, block: Array, box: Box) -> Array:
        """`block` is a copy, so the function may write to it."""
        name = getattr(primitive.function, "__name__", "the function")
        spared = (
            (*(slice(None),) * primitive.spared[0], list(primitive.spared[1]))
            if primitive.spared
            else None
        )
        kept = None if spared is None else block[spared]
        try:
            result = primitive.function(block)
        except Exception as error:
            if isinstance(error, MemoryError) and is_cupy(block):
                raise  # a smaller block may do
            hint = ' It got a CuPy array; device="cpu" gives it NumPy.' if is_cupy(block) else ""
            raise RunError(
                f"map: {name} raised {type(error).__name__}: {brief(error)}.{hint}"
            ) from error
        if not isinstance(result, type(block)) or result.dtype.kind not in "biuf":
            kind = getattr(result, "dtype", "")
            raise RunError(
                f"map: {name} must return real numbers in the kind of array that it got, "
                f"not {type(result).__module__}.{type(result).__name__} {kind}".rstrip()
                + "."
            )
        if result.shape != block.shape:
            raise RunError(f"map: {name} got shape {block.shape} and returned {result.shape}.")
        with np.errstate(over="ignore"):
            dtype = primitive.dtype_after(block.dtype, self.work)
            if spared is not None:
                result = result.astype(dtype)
                result[spared] = kept
            return result[slices(box)].astype(dtype, order="C")

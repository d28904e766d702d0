"""Evaluate primitives on a block, by handing each pass to the code that runs its kind."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from pipeline.backends import functions, integers, spectral
from pipeline.backends.padding import extended
from pipeline.backends.passes import Blend, Pass, trace
from pipeline.core.dtypes import Array, DType, is_wide
from pipeline.core.geometry import Box, shape_of, slices, whole
from pipeline.core.primitives import (
    Clip,
    Combine,
    Correlation,
    Extended,
    Function,
    Majority,
    NonFlat,
    Primitive,
    Rank,
    Selection,
    Threshold,
)
from pipeline.errors import RunError


class Backend(Protocol):
    """The kernels of a back end. Each returns a new array, and leaves its input unchanged."""

    def arithmetic(
        self, passes: Sequence[Pass], block: Array, work: DType, dtype: DType, tally: Array | None
    ) -> Array:
        """Run any correlation, bilateral and pointwise `passes`, and round the result to `dtype`.

        The numbers of clipped and NaN results are added to `tally`, which is on the block's device.
        """

    def fuses(self, each: Pass, source: DType, work: DType) -> bool:
        """Return whether `arithmetic` also takes this pass of a `Combine`, as its first."""

    def rank(self, passes: Sequence[Pass], block: Array) -> tuple[Array, int]:
        """Run the first of these rank filters, and any that can be fused with it.

        Return the result, and the number of passes that were run.
        """

    def non_flat(self, each: Pass, block: Array) -> Array:
        """Run a pass of a `NonFlat`. The block and the result are in the working float."""

    def majority(self, each: Pass, block: Array, valid: Array | None) -> Array:
        """Run a pass of a `Majority`. The result has the block's dtype.

        With a uint8 mask `valid`, only the valid pixels are counted, and a `cval` beyond the edge.
        A window with none may give any value.
        """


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
        """Apply `primitives` to `block`, and return the region `want` as a new array of `dtype`."""
        values, pending = self._walk(primitives, block, want)
        if dtype.kind != "f" and len(pending) == 1 and integers.is_difference(pending[0], values):
            return integers.difference(pending[0], values, dtype, tally)
        if not pending and primitives and values.dtype == dtype:
            return values
        if not pending and values.dtype.kind != "f" and dtype.kind != "f":
            return integers.convert(values, dtype, tally)
        return self._run(pending, values, dtype, tally)

    def values(self, primitives: Sequence[Primitive], block: Array, want: Box) -> Array:
        """Like `result`, but keep the last primitive's dtype. With no primitives, return a view."""
        return self._flush(*self._walk(primitives, block, want))

    def _walk(
        self, primitives: Sequence[Primitive], block: Array, want: Box
    ) -> tuple[Array, list[Pass]]:
        """Run the passes, but defer the arithmetic at the end so that the caller can fuse it.

        Return the values so far, and the passes that are still pending.
        """
        read, passes = trace(primitives, block.shape, want)
        values, pending = block[slices(read)], list[Pass]()
        while passes:
            each = passes.pop(0)
            primitive = each.primitive
            if isinstance(primitive, Selection):
                values, taken = self._select(each, passes, self._flush(values, pending))
                passes, pending = passes[taken - 1 :], []
            elif isinstance(primitive, Combine):
                values, pending = self._flush(values, pending), [each]
                if not self.backend.fuses(each, values.dtype, self.work):
                    values, pending = self._combine(primitive, values, each.box)
            elif isinstance(primitive, Extended):
                values, box = extended(primitive, self._flush(values, pending), each.box)
                values, pending = self._walk(primitive.inner, values, box)
            elif isinstance(primitive, Function):
                values, pending = self._call(primitive, self._run(pending, values), each.box), []
            elif isinstance(primitive, Correlation) and primitive.by_fft:
                values = self._flush(values, pending)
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

    def _select(self, each: Pass, following: Sequence[Pass], block: Array) -> tuple[Array, int]:
        """Run a window that chooses one of its pixels. Return the result and the passes taken."""
        dtype = each.primitive.dtype_after(block.dtype, self.work)
        block = self._convert(block, dtype)
        if isinstance(each.primitive, NonFlat):
            return self.backend.non_flat(each, block), 1
        if isinstance(each.primitive, Majority):
            return self.backend.majority(each, block, None), 1
        return self.backend.rank([each, *self._ranks_in(dtype, following)], block)

    def _ranks_in(self, dtype: DType, passes: Sequence[Pass]) -> Iterator[Pass]:
        """Yield the leading passes for as long as they are rank filters that keep `dtype`."""
        for each in passes:
            primitive = each.primitive
            if not isinstance(primitive, Rank) or primitive.dtype_after(dtype, self.work) != dtype:
                return
            yield each

    def _convert(self, values: Array, dtype: DType) -> Array:
        return values if values.dtype == dtype else self._run([], values, dtype)

    def _flush(self, values: Array, pending: Sequence[Pass]) -> Array:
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
        """Run each branch, and blend in the running total as its last pass, which can be fused."""
        shape = shape_of(box)
        factors = primitive.factors or (1.0,) * len(primitive.branches)
        values, pending = self._walk(primitive.branches[0], block, box)
        factor = factors[0]
        for branch, own in zip(primitive.branches[1:], factors[1:], strict=True):
            blend = Blend(own, factor, primitive.how, self._flush(values, pending))
            values, pending = self._walk(branch, block, box)
            pending.append(Pass(blend, shape, whole(shape)))
            factor = 1.0
        return values, pending

    def _call(self, primitive: Function, block: Array, box: Box) -> Array:
        """Call the user's function and check its result.

        It may write to `block`, which is a copy.
        """
        spared = (
            (*(slice(None),) * primitive.spared[0], list(primitive.spared[1]))
            if primitive.spared
            else None
        )
        kept = None if spared is None else block[spared]
        result = functions.call(primitive.function, block)
        if result.shape != block.shape:
            name = functions.name_of(primitive.function)
            raise RunError(f"map: {name} got shape {block.shape} and returned {result.shape}.")
        with np.errstate(over="ignore"):
            dtype = primitive.dtype_after(block.dtype, self.work)
            if spared is not None:
                result = result.astype(dtype)
                result[spared] = kept
            return result[slices(box)].astype(dtype, order="C")

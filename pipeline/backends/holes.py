"""A stage on a block with holes, made of the usual kernels and a few that each back end adds.

Which pixels are valid travels beside the values, as an array of 0 and 1, or None if all are. What a
hole holds is of no account: each window first fills the holes with what suits it. A window with no
hole gives the same bits as it does in a block with none, so tiles still cannot change a pixel.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from pipeline.backends import integers
from pipeline.backends.evaluate import Evaluator
from pipeline.backends.passes import Blend, Pass, trace
from pipeline.dtypes import Array, DType, is_wide, namespace
from pipeline.geometry import Box, shape_of, slices, whole
from pipeline.holes import Holes
from pipeline.ops import (
    AroundHoles,
    Bilateral,
    Combine,
    Correlation,
    Function,
    Op,
    Rank,
    Window,
    nested,
    spreads_holes,
)

_FFT_NOISE = 1e-11  # of the weights' sum, in float64


class HoleBackend(Protocol):
    """Each method returns a new array."""

    def survey(self, block: Array, nodata: float) -> tuple[Array, bool, bool]:
        """Which pixels are valid, as uint8; whether any is; and whether all are."""

    def filled(self, values: Array, valid: Array, value: float) -> Array: ...

    def renormalised(self, sums: Array, weights: Array, full: float) -> Array:
        """sums * (full / weights)."""

    def with_centre(self, sums: Array, weights: Array, centre: Array) -> Array:
        """sums + weights * centre, or just the sum where the weight is 0."""

    def rank_among_valid(
        self,
        each: Pass,
        values: Array,
        valid: Array,
        todo: Array,
        usual: Array,
        ranks: Array,
        dtype: DType,
    ) -> Array:
        """`usual` as `dtype`. Where `todo`, the mean of the two values at ranks[n] among a window's
        n valid ones instead.
        """

    def marked(
        self, values: Array, valid: Array, dtype: DType, mark: float | None, tally: Array | None
    ) -> Array:
        """Round to `dtype`, with `mark` in the holes and, in an integer dtype, for a NaN.

        A valid result that would equal `mark` is moved to the next value, and counted in `tally`.
        """


@dataclass(frozen=True)
class HoleEvaluator:
    plain: Evaluator
    backend: HoleBackend
    holes: Holes

    def result(
        self, ops: Sequence[Op], block: Array, want: Box, dtype: DType, tally: Array | None
    ) -> Array:
        xp, (read, passes) = namespace(block), trace(ops, block.shape, want)
        block = xp.ascontiguousarray(block[slices(read)])
        valid, some, every = self.backend.survey(block, self.holes.given)
        if not some:
            return xp.full(shape_of(want), self.holes.mark or 0, dtype)
        values, valid = self._walk(passes, block, None if every else valid)
        if values.dtype != dtype and values.dtype.kind != "f" and dtype.kind != "f":
            values = values if valid is None else self.backend.filled(values, valid, 0)
            values = integers.convert(values, dtype, tally)
        return self.backend.marked(values, valid, dtype, self.holes.mark, tally)

    def _walk(self, passes: Sequence[Pass], values: Array, valid: Array) -> tuple[Array, Array]:
        for each in passes:
            op, box = each.op, each.box
            if valid is None:
                values = self._without_holes(op, values, box)
            elif isinstance(op, Combine):
                values, valid = self._combine(op, values, valid, box)
            elif isinstance(op, AroundHoles) and op.spreads:
                values, valid = self._derivative(op, values, valid, box)
            elif isinstance(op, AroundHoles):
                values, valid = self._window(op, values, valid, box), valid[slices(box)]
            else:
                values = self._as_nan(values, valid) if isinstance(op, Function) else values
                values, valid = self.plain.values([op], values, box), valid[slices(box)]
        return values, valid

    def _without_holes(self, op: Op, block: Array, box: Box) -> Array:
        values = self.plain.values(_unwrapped([op]), block, box)
        if isinstance(op, AroundHoles) and op.midpoint and is_wide(values.dtype):
            # Round as a block with holes does, or tiles could change a pixel.
            return self._convert(values, op.dtype_after(values.dtype, self.plain.work))
        return values

    def _combine(self, op: Combine, block: Array, valid: Array, box: Box) -> tuple[Array, Array]:
        def through(branch: Sequence[Op]) -> tuple[Array, Array]:
            read, passes = trace(branch, block.shape, box)
            return self._walk(passes, block[slices(read)], valid[slices(read)])

        factor, *others = op.factors or (1.0,) * len(op.branches)
        total, all_valid = through(op.branches[0])
        for branch, own in zip(op.branches[1:], others, strict=True):
            values, own_valid = through(branch)
            blend, factor = Blend(own, factor, op.how, total), 1.0
            total = self.plain.values([blend], values, whole(total.shape))
            all_valid = all_valid & own_valid if spreads_holes(op.inner) else all_valid
        return total, all_valid

    def _derivative(
        self, op: AroundHoles, values: Array, valid: Array, box: Box
    ) -> tuple[Array, Array]:
        """The usual sums, and as valid only those whose window holds no hole."""
        sums = self.plain.values(op.ops, self.backend.filled(values, valid, 0), box)
        holes = self.plain.values(_summing(op.ops), 1 - valid, box)
        return sums, valid[slices(box)] & (holes < 0.5)

    def _window(self, op: AroundHoles, values: Array, valid: Array, box: Box) -> Array:
        first = op.ops[0]
        if isinstance(first, Bilateral):
            return self.plain.values([_skipping(first)], self._as_nan(values, valid), box)
        if isinstance(first, Rank):
            return self._rank(op, first, values, valid, box)
        sums = self.plain.values(op.ops, self.backend.filled(values, valid, 0), box)
        lines = [each for each in nested(op.ops) if isinstance(each, Correlation)]
        if any((each.weights < 0).any() for each in lines):
            missing = self.plain.values(_with_cval(op.ops, 0.0), 1 - valid, box)
            return self.backend.with_centre(sums, missing, values[slices(box)])
        counting, full = _counting(op, self.plain, namespace(values))
        weights = self.plain.values(counting, valid, box)
        result = self.backend.renormalised(sums, weights, full)
        by_fft = any(each.by_fft for each in lines)
        if by_fft or not all(map(_holds_centre, op.ops)):
            with np.errstate(invalid="ignore"):
                own = values[slices(box)].astype(result.dtype) * result.dtype.type(full)
            result = namespace(values).where(weights > by_fft * _FFT_NOISE * full, result, own)
        return result

    def _rank(self, op: AroundHoles, first: Rank, block: Array, valid: Array, box: Box) -> Array:
        block = self._convert(block, first.dtype_after(block.dtype, self.plain.work))
        values = self.backend.filled(block, valid, math.inf * (-1 if first.extreme == "max" else 1))
        result = self.plain.values(op.ops, values, box)
        if not first.extreme:
            todo = valid[slices(box)] > self.plain.values(_whole_box(first), valid, box)
            each, ranks = Pass(first, values.shape, box), _ranks(first, bool(op.midpoint))
            dtype = op.dtype_after(values.dtype, self.plain.work)
            result = self.backend.rank_among_valid(each, values, valid, todo, result, ranks, dtype)
        if not all(map(_holds_centre, op.ops)):  # with no valid pixel in its window, one stays
            some = self.plain.values([_any_of(each) for each in op.ops], valid, box)
            result = namespace(block).where(some, result, block[slices(box)])
        return result

    def _as_nan(self, values: Array, valid: Array) -> Array:
        return self.backend.filled(self._convert(values, self.plain.work), valid, math.nan)

    def _convert(self, values: Array, dtype: DType) -> Array:
        if values.dtype == dtype:
            return values
        return self.plain.result((), values, whole(values.shape), dtype, None)


def _holds_centre(op: Op) -> bool:
    return isinstance(op, Window) and op.holds_centre


def _unwrapped(ops: Sequence[Op]) -> list[Op]:
    plain: list[Op] = []
    for op in ops:
        if isinstance(op, Combine):
            branches = tuple(tuple(_unwrapped(branch)) for branch in op.branches)
            op = dataclasses.replace(op, branches=branches)
        plain += op.ops if isinstance(op, AroundHoles) else [op]
    return plain


# What is derived from a primitive is remembered, since the back ends remember by identity.


@functools.lru_cache(maxsize=64)
def _with_cval(ops: tuple[Op, ...], cval: float) -> tuple[Op, ...]:
    def changed(op: Op) -> Op:
        if isinstance(op, Combine):
            return Combine(tuple(_with_cval(branch, cval) for branch in op.branches))
        assert isinstance(op, Window)
        return dataclasses.replace(op, cval=cval)

    return tuple(map(changed, ops))


@functools.lru_cache(maxsize=64)
def _summing(ops: tuple[Op, ...]) -> tuple[Op, ...]:
    """The same windows with weights of 1, and with 0 beyond a constant edge."""

    def changed(op: Op) -> Op:
        if isinstance(op, Combine):
            return Combine(tuple(map(_summing, op.branches)))
        assert isinstance(op, Correlation)
        return dataclasses.replace(op, weights=op.window.astype(np.float64), cval=0.0)

    return tuple(map(changed, ops))


@functools.lru_cache(maxsize=64)
def _counting(op: AroundHoles, plain: Evaluator, xp: Any) -> tuple[tuple[Op, ...], float]:
    """Primitives that sum the weights of the valid pixels, and the very bits that they give where
    all are valid. So each line takes, as its constant, what the one before makes of ones.
    """
    counting, full = list[Op](), 1.0
    for each in op.ops:
        counting += _with_cval((each,), full)
        ndim = next(line.window.ndim for line in nested([each]) if isinstance(line, Window))
        pixel = xp.full((1,) * ndim, full, plain.work)
        full = plain.values(counting[-1:], pixel, whole(pixel.shape)).item()
    return tuple(counting), full


@functools.lru_cache(maxsize=64)
def _skipping(op: Bilateral) -> Bilateral:
    return dataclasses.replace(op, skips_nan=True)


@functools.lru_cache(maxsize=64)
def _whole_box(op: Rank) -> tuple[Rank, ...]:
    """The minimum of the box around the window."""
    lines = []
    for axis in op.reach:
        window = np.ones([n if a == axis else 1 for a, n in enumerate(op.window.shape)], bool)
        before = tuple(b * (a == axis) for a, b in enumerate(op.before))
        lines.append(Rank(window, before, op.mode, 1.0, 0))
    return tuple(lines)


@functools.lru_cache(maxsize=64)
def _any_of(op: Rank) -> Rank:
    return dataclasses.replace(op, cval=1.0, rank=op.taps - 1)


@functools.lru_cache(maxsize=64)
def _ranks(op: Rank, averages: bool) -> Array:
    """For each count of valid pixels, the two ranks whose values are averaged."""
    ranks = np.array([0, *map(op.rank_among, range(1, op.taps + 1))], np.int32)
    pairs = np.stack([ranks, ranks], axis=1)
    if averages:  # but an even window with no hole keeps SciPy's higher value
        pairs[2 : op.taps : 2, 0] -= 1
    return pairs

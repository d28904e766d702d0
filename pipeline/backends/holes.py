"""Evaluate a stage on a block with holes, using the usual kernels and a few extra ones.

A validity mask travels beside the values, as an array of 0 and 1, or None if all are valid. The
value in a hole does not matter, because each window first fills the holes with what it needs. A
window with no hole gives the same bits as it does in a block with none, so the tiling still cannot
change a pixel.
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
from pipeline.backends.padding import extended
from pipeline.backends.passes import Blend, Pass, trace
from pipeline.core.dtypes import Array, DType, is_wide, namespace
from pipeline.core.geometry import Box, shape_of, slices, whole
from pipeline.core.holes import Holes
from pipeline.core.primitives import (
    AroundHoles,
    Bilateral,
    Combine,
    Correlation,
    Extended,
    Function,
    Majority,
    Primitive,
    Rank,
    Selection,
    Window,
    nested,
    spreads_holes,
)

_FFT_NOISE = 1e-11  # the error of a float64 FFT, relative to the sum of the weights


class HoleBackend(Protocol):
    """The extra kernels that a back end needs for holes. Each returns a new array."""

    def survey(self, block: Array, nodata: float) -> tuple[Array, bool, bool]:
        """Return the validity mask as uint8, whether any pixel is valid, and whether all are."""

    def filled(self, values: Array, valid: Array, value: float) -> Array: ...

    def renormalised(self, sums: Array, weights: Array, full: float) -> Array:
        """Return sums * (full / weights)."""

    def with_centre(self, sums: Array, weights: Array, centre: Array) -> Array:
        """Return sums + weights * centre, or just the sum where the weight is 0."""

    def rank_directly(
        self, each: Pass, values: Array, valid: Array, ranks: Array, dtype: DType
    ) -> Array | None:
        """Like `rank_among_valid`, but compute every window, and take any value in the holes.

        Return None if the back end has no kernel for this window.
        """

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
        """Return `usual` as `dtype`, with the rank recomputed from valid pixels wherever `todo`.

        For a window with n valid pixels, that is the mean of the values at the two ranks
        `ranks[n]`.
        """

    def marked(
        self, values: Array, valid: Array, dtype: DType, mark: float | None, tally: Array | None
    ) -> Array:
        """Round to `dtype` and write `mark` into the holes. In an integer dtype, NaN gets it too.

        A valid result that would equal `mark` is moved to the next value, and counted in `tally`.
        """


@dataclass(frozen=True)
class HoleEvaluator:
    plain: Evaluator
    backend: HoleBackend
    holes: Holes

    def result(
        self,
        primitives: Sequence[Primitive],
        block: Array,
        want: Box,
        dtype: DType,
        tally: Array | None,
    ) -> Array:
        xp, (read, passes) = namespace(block), trace(primitives, block.shape, want)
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
            primitive, box = each.primitive, each.box
            if isinstance(primitive, Extended):
                valid = None if valid is None else extended(primitive, valid, box)[0]
                values, box = extended(primitive, values, box)
                inner = Pass(primitive.primitive, values.shape, box)
                values, valid = self._walk([inner], values, valid)
            elif valid is None:
                values = self._without_holes(primitive, values, box)
            elif isinstance(primitive, Combine):
                values, valid = self._combine(primitive, values, valid, box)
            elif isinstance(primitive, AroundHoles) and primitive.spreads:
                values, valid = self._derivative(primitive, values, valid, box)
            elif isinstance(primitive, AroundHoles):
                values, valid = self._window(primitive, values, valid, box), valid[slices(box)]
            else:
                values = self._as_nan(values, valid) if isinstance(primitive, Function) else values
                values, valid = self.plain.values([primitive], values, box), valid[slices(box)]
        return values, valid

    def _without_holes(self, primitive: Primitive, block: Array, box: Box) -> Array:
        values = self.plain.values(_unwrapped([primitive]), block, box)
        if isinstance(primitive, AroundHoles) and primitive.midpoint and is_wide(values.dtype):
            # Round as a block with holes does, or the tiling could change a pixel.
            return self._convert(values, primitive.dtype_after(values.dtype, self.plain.work))
        return values

    def _combine(
        self, primitive: Combine, block: Array, valid: Array, box: Box
    ) -> tuple[Array, Array]:
        def through(branch: Sequence[Primitive]) -> tuple[Array, Array]:
            read, passes = trace(branch, block.shape, box)
            return self._walk(passes, block[slices(read)], valid[slices(read)])

        factor, *others = primitive.factors or (1.0,) * len(primitive.branches)
        total, all_valid = through(primitive.branches[0])
        for branch, own in zip(primitive.branches[1:], others, strict=True):
            values, own_valid = through(branch)
            blend, factor = Blend(own, factor, primitive.how, total), 1.0
            total = self.plain.values([blend], values, whole(total.shape))
            all_valid = all_valid & own_valid if spreads_holes(primitive.inner) else all_valid
        return total, all_valid

    def _derivative(
        self, primitive: AroundHoles, values: Array, valid: Array, box: Box
    ) -> tuple[Array, Array]:
        """Return the usual sums, and a mask that is valid only where the window has no hole."""
        sums = self.plain.values(primitive.primitives, self.backend.filled(values, valid, 0), box)
        counting = _with_cval(primitive.primitives, 0.0, unit_weights=True)
        holes = self.plain.values(counting, 1 - valid, box)
        return sums, valid[slices(box)] & (holes < 0.5)

    def _window(self, primitive: AroundHoles, values: Array, valid: Array, box: Box) -> Array:
        first = primitive.primitives[0]
        if isinstance(first, Bilateral):
            return self.plain.values([_skipping_nan(first)], self._as_nan(values, valid), box)
        if isinstance(first, Selection):
            return self._select(primitive, first, values, valid, box)
        sums = self.plain.values(primitive.primitives, self.backend.filled(values, valid, 0), box)
        lines = [each for each in nested(primitive.primitives) if isinstance(each, Correlation)]
        if any((each.weights < 0).any() for each in lines):
            missing = self.plain.values(_with_cval(primitive.primitives, 0.0), 1 - valid, box)
            return self.backend.with_centre(sums, missing, values[slices(box)])
        counting, full = _weight_sums(primitive, self.plain, namespace(values))
        weights = self.plain.values(counting, valid, box)
        result = self.backend.renormalised(sums, weights, full)
        by_fft = any(each.by_fft for each in lines)
        if by_fft or not all(map(_holds_centre, primitive.primitives)):
            with np.errstate(invalid="ignore"):
                own = values[slices(box)].astype(result.dtype) * result.dtype.type(full)
            result = namespace(values).where(weights > by_fft * _FFT_NOISE * full, result, own)
        return result

    def _select(
        self, primitive: AroundHoles, first: Selection, block: Array, valid: Array, box: Box
    ) -> Array:
        block = self._convert(block, first.dtype_after(block.dtype, self.plain.work))
        if first.extreme:
            never_wins = math.inf if first.extreme == "min" else -math.inf
            values = self.backend.filled(block, valid, never_wins)
            result = self.plain.values(primitive.primitives, values, box)
        elif isinstance(first, Majority):
            result = self.plain.backend.majority(Pass(first, block.shape, box), block, valid)
        else:
            assert isinstance(first, Rank)
            result = self._inner_rank(primitive, first, block, valid, box)
        if not all(map(_holds_centre, primitive.primitives)):
            # A pixel with no valid pixel in its window keeps its value.
            some = self.plain.values([_any_of(each) for each in primitive.primitives], valid, box)
            result = namespace(block).where(some, result, block[slices(box)])
        return result

    def _inner_rank(
        self, primitive: AroundHoles, rank: Rank, block: Array, valid: Array, box: Box
    ) -> Array:
        """Take a rank that depends on how many of the window's pixels are valid."""
        each, ranks = Pass(rank, block.shape, box), _ranks(rank, bool(primitive.midpoint))
        dtype = primitive.dtype_after(block.dtype, self.plain.work)
        result = self.backend.rank_directly(each, block, valid, ranks, dtype)
        if result is not None:
            return result
        values = self.backend.filled(block, valid, math.inf)
        usual = self.plain.values([rank], values, box)
        todo = valid[slices(box)] > self.plain.values(_bounding_box_minimum(rank), valid, box)
        return self.backend.rank_among_valid(each, values, valid, todo, usual, ranks, dtype)

    def _as_nan(self, values: Array, valid: Array) -> Array:
        return self.backend.filled(self._convert(values, self.plain.work), valid, math.nan)

    def _convert(self, values: Array, dtype: DType) -> Array:
        if values.dtype == dtype:
            return values
        return self.plain.result((), values, whole(values.shape), dtype, None)


def _holds_centre(primitive: Primitive) -> bool:
    return isinstance(primitive, Window) and primitive.holds_centre


def _unwrapped(primitives: Sequence[Primitive]) -> list[Primitive]:
    plain: list[Primitive] = []
    for primitive in primitives:
        if isinstance(primitive, Combine):
            branches = tuple(tuple(_unwrapped(branch)) for branch in primitive.branches)
            primitive = dataclasses.replace(primitive, branches=branches)
        elif isinstance(primitive, Extended):
            primitive = dataclasses.replace(primitive, primitive=_unwrapped(primitive.inner)[0])
        plain += primitive.primitives if isinstance(primitive, AroundHoles) else [primitive]
    return plain


# The primitives derived below are cached, because the back ends cache by a primitive's identity.


@functools.lru_cache(maxsize=64)
def _with_cval(
    primitives: tuple[Primitive, ...], cval: float, *, unit_weights: bool = False
) -> tuple[Primitive, ...]:
    """Return the same correlations with another `cval`, and optionally with weights of 1."""

    def changed(primitive: Primitive) -> Primitive:
        if isinstance(primitive, Combine):
            branches = primitive.branches
            return Combine(tuple(_with_cval(b, cval, unit_weights=unit_weights) for b in branches))
        assert isinstance(primitive, Correlation)
        weights = primitive.window.astype(np.float64) if unit_weights else primitive.weights
        return dataclasses.replace(primitive, weights=weights, cval=cval)

    return tuple(map(changed, primitives))


@functools.lru_cache(maxsize=64)
def _weight_sums(
    primitive: AroundHoles, plain: Evaluator, xp: Any
) -> tuple[tuple[Primitive, ...], float]:
    """Return primitives that sum the weights of valid pixels, and that sum for a full window.

    The second must match the first bit for bit where all pixels are valid. So the constant beyond
    the edge for each 1-D pass is what the pass before it makes of an image of ones.
    """
    counting, full = list[Primitive](), 1.0
    for each in primitive.primitives:
        counting += _with_cval((each,), full)
        ndim = next(line.window.ndim for line in nested([each]) if isinstance(line, Window))
        pixel = xp.full((1,) * ndim, full, plain.work)
        full = plain.values(counting[-1:], pixel, whole(pixel.shape)).item()
    return tuple(counting), full


@functools.lru_cache(maxsize=64)
def _skipping_nan(primitive: Bilateral) -> Bilateral:
    return dataclasses.replace(primitive, skips_nan=True)


@functools.lru_cache(maxsize=64)
def _bounding_box_minimum(primitive: Rank) -> tuple[Rank, ...]:
    """Return the 1-D passes that take the minimum over the window's bounding box."""
    lines = []
    for axis in primitive.reach:
        window = np.ones(
            [n if a == axis else 1 for a, n in enumerate(primitive.window.shape)], bool
        )
        before = tuple(b * (a == axis) for a, b in enumerate(primitive.before))
        lines.append(Rank(window, before, primitive.mode, 1.0, 0))
    return tuple(lines)


@functools.lru_cache(maxsize=64)
def _any_of(primitive: Window) -> Rank:
    return Rank(primitive.window, primitive.before, primitive.mode, 1.0, primitive.taps - 1)


@functools.lru_cache(maxsize=64)
def _ranks(primitive: Rank, averages: bool) -> Array:
    """Return the two ranks whose values are averaged, for each count of valid pixels."""
    ranks = np.array([0, *map(primitive.rank_among, range(1, primitive.taps + 1))], np.int32)
    pairs = np.stack([ranks, ranks], axis=1)
    if averages:  # an even window with no hole still takes the higher value, as in SciPy
        pairs[2 : primitive.taps : 2, 0] -= 1
    return pairs

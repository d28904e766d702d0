"""Many sweeps over one block, and the largest change in each.

The block is taken for a whole image. Where its border is not the image's, what is wrong there
creeps inwards by one reach a sweep, and so never gets through the halo.
"""

import enum
import functools
import math
from collections.abc import Callable
from typing import Protocol

from pipeline.core.chain import Stage, stages
from pipeline.core.dtypes import Array, namespace
from pipeline.core.geometry import Box, slices, whole
from pipeline.core.holes import Holes
from pipeline.core.primitives import Sweeps, spreads_holes

_BETWEEN_LOOKS = 64  # sweeps


class NaNs(enum.IntEnum):
    """What a NaN means when a sweep's change is measured. A hole has no change."""

    DIVERGED = 0
    OLD_ARE_HOLES = 1
    ALL_ARE_HOLES = 2  # the sweep has a derivative, which widens holes


class SweepBackend(Protocol):
    def settle(
        self, old: Array, new: Array, free: Box, counted: Box, nans: NaNs, change: Array
    ) -> None:
        """Give `new` the old values outside `free`. change[0] gets the largest in `counted`."""

    def fused(self, primitive: Sweeps, block: Array, want: Box, changes: Array) -> Array | None:
        """The block after a sweep for each of `changes`, if there is a faster way for them."""


def run(
    stage: Stage,
    block: Array,
    want: Box,
    backend: SweepBackend,
    once: Callable[[Stage, Array], Array],
) -> tuple[Array, tuple[float, ...]]:
    """The part `want` as a new array, and the changes there. `once` filters a whole block."""
    primitive, xp = stage.sweeps, namespace(block)
    assert primitive
    counted = whole(block.shape) if primitive.tol is not None else want
    rims = map(primitive.rim, range(block.ndim))
    free = tuple(range(min(r, n), max(n - r, 0)) for r, n in zip(rims, block.shape, strict=True))
    nans = NaNs(bool(stage.holes) + spreads_holes(primitive.primitives))

    def advance(values: Array, count: int) -> tuple[Array, list[float]]:
        changes = xp.zeros(count, stage.work)
        result = None if stage.holes else backend.fused(primitive, values, counted, changes)
        if result is not None:
            return result, changes.tolist()
        for sweep in range(count):
            old = values
            for each in _of_one_sweep(stage):
                values = once(each, values)
            backend.settle(old, values, free, counted, nans, changes[sweep:])
        return values, changes.tolist()

    values, history = xp.ascontiguousarray(block), list[float]()
    while (
        block.size
        and (count := primitive.n - len(history))
        and not (primitive.decides and primitive.is_over(history))
    ):
        after, changes = advance(values, min(count, _BETWEEN_LOOKS) if primitive.decides else count)
        if primitive.decides and (needed := primitive.needed(changes, len(history))) < len(changes):
            after, changes = advance(values, needed)
        values = after
        history += changes
    is_own = history and want == whole(block.shape)
    return values if is_own else values[slices(want)].copy(), tuple(history)


@functools.lru_cache(maxsize=16)
def _of_one_sweep(stage: Stage) -> tuple[Stage, ...]:
    assert stage.sweeps
    holes = stage.holes and Holes(math.nan, math.nan, stage.holes.alpha)
    dtypes = {"source": stage.work, "result": stage.work}
    return stages(stage.sweeps.primitives, **dtypes, channel_axis=stage.channel_axis, holes=holes)

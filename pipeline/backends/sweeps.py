"""Run many sweeps of `iterate` over one block, and measure the largest change in each.

The block is treated as a whole image. Where its border is not the image's edge, the pixels there
are wrong. Each sweep spreads that error inwards by one kernel radius, so it never crosses the halo.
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

_CHECK_INTERVAL = 64  # sweeps between two checks for convergence


class NaNs(enum.IntEnum):
    """What a NaN means when a sweep's change is measured. A hole does not count as a change."""

    DIVERGED = 0
    OLD_ARE_HOLES = 1
    ALL_ARE_HOLES = 2  # the sweep has a derivative, which widens holes


class SweepBackend(Protocol):
    def settle(
        self, old: Array, new: Array, free: Box, counted: Box, nans: NaNs, change: Array
    ) -> None:
        """Finish a sweep: restore the old values outside `free`, and measure the change.

        The largest absolute change within `counted` is written to `change[0]`.
        """

    def fused(self, primitive: Sweeps, block: Array, want: Box, changes: Array) -> Array | None:
        """Run `len(changes)` sweeps in a fused kernel, or return None if there is none."""


def run(
    stage: Stage,
    block: Array,
    want: Box,
    backend: SweepBackend,
    once: Callable[[Stage, Array], Array],
) -> tuple[Array, tuple[float, ...]]:
    """Run the stage's sweeps, and return the region `want` as a new array with their changes.

    `once` applies an ordinary stage to a whole block.
    """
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
            for each in _stages_of_one_sweep(stage):
                values = once(each, values)
            backend.settle(old, values, free, counted, nans, changes[sweep:])
        return values, changes.tolist()

    values, history = xp.ascontiguousarray(block), list[float]()
    while (
        block.size
        and (count := primitive.n - len(history))
        and not (primitive.decides and primitive.is_over(history))
    ):
        after, changes = advance(
            values, min(count, _CHECK_INTERVAL) if primitive.decides else count
        )
        if primitive.decides and (needed := primitive.needed(changes, len(history))) < len(changes):
            after, changes = advance(values, needed)
        values = after
        history += changes
    is_own = history and want == whole(block.shape)
    return values if is_own else values[slices(want)].copy(), tuple(history)


@functools.lru_cache(maxsize=16)
def _stages_of_one_sweep(stage: Stage) -> tuple[Stage, ...]:
    assert stage.sweeps
    holes = stage.holes and Holes(math.nan, math.nan, stage.holes.alpha)
    dtypes = {"source": stage.work, "result": stage.work}
    return stages(stage.sweeps.primitives, **dtypes, channel_axis=stage.channel_axis, holes=holes)

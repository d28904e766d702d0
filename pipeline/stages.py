"""A chain of primitives, cut into the runs that can share one halo."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.dtypes import FLOAT64, DType, working_float
from pipeline.ops import Combine, Op


@dataclass(frozen=True, eq=False)
class Stage:
    """Primitives that share one halo: a block with that halo is all that they need."""

    ops: tuple[Op, ...]
    work: DType
    dtype: DType
    channel_axis: int | None

    def halo(self, axis: int) -> int:
        return sum(op.reach.get(axis, 0) for op in self.ops)

    def periodic(self, axis: int) -> bool:
        """Whether the halo along `axis` comes from the far side of the image at its edges."""
        return any(op.wraps and axis in op.reach for op in self.ops)


def stages(
    ops: Sequence[Op], *, source: DType, result: DType, channel_axis: int | None
) -> tuple[Stage, ...]:
    """Cut a chain into as few stages as can be. Values pass between them unrounded."""
    work = FLOAT64 if any(map(_is_precise, ops)) else working_float(source)
    runs: list[list[Op]] = [[]]
    for op in ops:
        if any(_clash(op, other, channel_axis) for other in runs[-1]):
            runs.append([])
        runs[-1].append(op)
    cut = []
    for run in runs:
        for op in run:  # a dtype that serves the channels that an op skips, too
            source = np.promote_types(source, op.dtype_after(source, work))
        cut.append(Stage(tuple(run), work, result if run is runs[-1] else source, channel_axis))
    return tuple(cut)


def _is_precise(op: Op) -> bool:
    inner = (each for branch in op.branches for each in branch) if isinstance(op, Combine) else ()
    return op.precise or any(map(_is_precise, inner))


def _clash(a: Op, b: Op, channel_axis: int | None) -> bool:
    # A periodic halo hides the image's edge, which every other mode has to see.
    if a.wraps != b.wraps and a.reach.keys() & b.reach.keys():
        return True
    # Channels with different steps are run apart, so nothing beside them may mix channels.
    limited = a.channels is not None or b.channels is not None
    return limited and (channel_axis in a.reach or channel_axis in b.reach)

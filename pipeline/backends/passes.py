"""Where each primitive reads and writes within a block. Shared by the back ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pipeline.geometry import Box, Shape, shape_of
from pipeline.ops import Correlation, Op, wraps

# Up to this many values after the last filtered axis count as one pixel's interleaved channels.
_MOST_INTERLEAVED = 16


@dataclass(frozen=True)
class Pass:
    """`op` reads an array of `shape` and yields the part `box` of its result."""

    op: Op
    shape: Shape
    box: Box


def trace(ops: Sequence[Op], shape: Shape, want: Box) -> tuple[Box, list[Pass]]:
    """Work back from `want`: the part of the block that is read, and the passes over it.

    Each pass yields only what later ones read, so the halo melts away along the chain. A window
    leaves the array it reads only at the block's border, which is then the image's edge.
    """
    passes = []
    for op in reversed(ops):
        need = list(want)
        for axis, reach in op.reach.items():
            start, stop = want[axis].start - reach, want[axis].stop + reach
            if wraps(op) and (start < 0 or stop > shape[axis]):
                need[axis] = range(shape[axis])
            else:
                need[axis] = range(max(start, 0), min(stop, shape[axis]))
        box = tuple(
            range(w.start - n.start, w.stop - n.start) for w, n in zip(want, need, strict=True)
        )
        want = tuple(need)
        passes.append(Pass(op, shape_of(want), box))
    return want, passes[::-1]


class Dim(NamedTuple):
    """One axis as a kernel sees it: out[i] reads in[start + i - before :][:taps]."""

    length: int
    start: int
    out: int
    taps: int = 1
    before: int = 0


UNIT = Dim(1, 0, 1)


def dims_of(*passes: Pass) -> list[Dim]:
    """The axes of correlations along different axes, with unfiltered neighbours merged."""
    dims: list[Dim] = []
    for axis, length in enumerate(passes[0].shape):
        for each in passes:
            if isinstance(each.op, Correlation) and axis in each.op.reach:
                span, taps = each.box[axis], each.op.weights.shape[axis]
                dims.append(Dim(length, span.start, len(span), taps, each.op.before[axis]))
                break
        else:
            if dims and dims[-1].taps == 1:
                length *= dims.pop().length
            if length > 1:
                dims.append(Dim(length, 0, length))
    return dims or [UNIT]


def as_rows(dims: Sequence[Dim]) -> tuple[list[Dim], Dim, int]:
    """See `dims` as contiguous rows: the axes above a row, the one along it, values per pixel."""
    *above, last = dims
    if above and last.taps == 1 and last.length <= _MOST_INTERLEAVED:
        return above[:-1], above[-1], last.length
    return above, last, 1

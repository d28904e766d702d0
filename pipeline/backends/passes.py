"""Where each primitive reads and writes within a block. Shared by the back ends."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import Box, Shape, shape_of, within
from pipeline.core.primitives import Blending, Pointwise, Primitive, Threshold, Window

# Up to this many values after the last filtered axis count as one pixel's interleaved channels.
MOST_INTERLEAVED = 16


@dataclass(frozen=True)
class Pass:
    """One primitive's work: it reads an array of `shape`, and yields the region `box` of it."""

    primitive: Primitive
    shape: Shape
    box: Box


@dataclass(frozen=True, eq=False)
class Blend(Pointwise):
    """Merges a `Combine` branch x with the total so far, `other`. A sum is a * x + b * other."""

    how: Blending = "sum"
    other: Array = None


def constants(primitive: Pointwise, dtype: DType) -> tuple[Any, Any]:
    """Return a and b as `dtype`. A threshold is rounded down, which keeps x > a exact."""
    with np.errstate(over="ignore"):
        a, b = dtype.type(primitive.a), dtype.type(primitive.b)
    if isinstance(primitive, Threshold) and float(a) > primitive.a:
        a = np.nextafter(a, dtype.type(-np.inf))
    return a, b


def trace(primitives: Sequence[Primitive], shape: Shape, want: Box) -> tuple[Box, list[Pass]]:
    """Return the region of the block that is needed to compute `want`, and the passes over it.

    This works backwards from `want`. Each pass yields only what later ones read, so the halo
    shrinks along the chain. A window leaves its input only at the block's border, which is then the
    image's edge.
    """
    passes = []
    for primitive in reversed(primitives):
        need = list(want)
        for axis, reach in primitive.reach.items():
            start, stop = want[axis].start - reach, want[axis].stop + reach
            if primitive.wraps_along(axis) and (start < 0 or stop > shape[axis]):
                need[axis] = range(shape[axis])
            else:
                need[axis] = range(max(start, 0), min(stop, shape[axis]))
        box = within(want, tuple(need))
        want = tuple(need)
        passes.append(Pass(primitive, shape_of(want), box))
    return want, passes[::-1]


class Dim(NamedTuple):
    """One axis as a kernel sees it: out[i] reads in[start + i - before :][:taps]."""

    length: int
    start: int
    out: int
    taps: int = 1
    before: int = 0

    @property
    def first(self) -> int:
        """The input index of the first tap of out[0]."""
        return self.start - self.before


UNIT = Dim(1, 0, 1)


def dims_of(*passes: Pass) -> list[Dim]:
    """Return the axes as a kernel sees them, with adjacent unfiltered axes merged.

    The windows of `passes` must lie along different axes.
    """
    dims: list[Dim] = []
    for axis, length in enumerate(passes[0].shape):
        for each in passes:
            if isinstance(each.primitive, Window) and axis in each.primitive.reach:
                span, taps = each.box[axis], each.primitive.window.shape[axis]
                dims.append(Dim(length, span.start, len(span), taps, each.primitive.before[axis]))
                break
        else:
            if dims and dims[-1].taps == 1:
                length *= dims.pop().length
            if length > 1:
                dims.append(Dim(length, 0, length))
    return dims or [UNIT]


def as_rows(dims: Sequence[Dim]) -> tuple[list[Dim], Dim, int]:
    """View `dims` as contiguous rows: return the outer axes, the row axis and values per pixel."""
    *above, last = dims
    if above and last.taps == 1 and last.length <= MOST_INTERLEAVED:
        return above[:-1], above[-1], last.length
    return above, last, 1


def as_line(dims: Sequence[Dim]) -> tuple[int, Dim, int]:
    """View `dims` as (outer size, filtered axis, inner size). Exactly one axis must be filtered."""
    (index,) = (index for index, dim in enumerate(dims) if dim.taps > 1)
    outer, inner = (math.prod(d.length for d in part) for part in (dims[:index], dims[index + 1 :]))
    return outer, dims[index], inner

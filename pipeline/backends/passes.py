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
    """`primitive` reads an array of `shape` and yields the part `box` of its result."""

    primitive: Primitive
    shape: Shape
    box: Box


@dataclass(frozen=True, eq=False)
class Blend(Pointwise):
    """One fold of a `Combine`: x with the same pixel of `other`. A sum is a * x + b * other."""

    how: Blending = "sum"
    other: Array = None


def constants(primitive: Pointwise, dtype: DType) -> tuple[Any, Any]:
    """Its two constants in `dtype`. A threshold is rounded down, which keeps x > a exact."""
    with np.errstate(over="ignore"):
        a, b = dtype.type(primitive.a), dtype.type(primitive.b)
    if isinstance(primitive, Threshold) and float(a) > primitive.a:
        a = np.nextafter(a, dtype.type(-np.inf))
    return a, b


def trace(primitives: Sequence[Primitive], shape: Shape, want: Box) -> tuple[Box, list[Pass]]:
    """Work back from `want`: the part of the block that is read, and the passes over it.

    Each pass yields only what later ones read, so the halo melts away along the chain. A window
    leaves the array it reads only at the block's border, which is then the image's edge.
    """
    passes = []
    for primitive in reversed(primitives):
        need = list(want)
        for axis, reach in primitive.reach.items():
            start, stop = want[axis].start - reach, want[axis].stop + reach
            if primitive.wraps and (start < 0 or stop > shape[axis]):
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
        """Where out[0] has its first tap."""
        return self.start - self.before


UNIT = Dim(1, 0, 1)


def dims_of(*passes: Pass) -> list[Dim]:
    """The axes of windows along different axes, with unfiltered neighbours merged."""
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
    """See `dims` as contiguous rows: the axes above a row, the one along it, values per pixel."""
    *above, last = dims
    if above and last.taps == 1 and last.length <= MOST_INTERLEAVED:
        return above[:-1], above[-1], last.length
    return above, last, 1


def as_line(dims: Sequence[Dim]) -> tuple[int, Dim, int]:
    """See `dims`, of which one is filtered, as the values before it, that one, and those after."""
    (index,) = (index for index, dim in enumerate(dims) if dim.taps > 1)
    outer, inner = (math.prod(d.length for d in part) for part in (dims[:index], dims[index + 1 :]))
    return outer, dims[index], inner

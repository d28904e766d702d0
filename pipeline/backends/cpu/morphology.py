"""The minimum or maximum of any footprint on the CPU, flat or not.

Each piece is padded and seen as a flat array, in which a tap is an offset. A flat footprint takes
one or two look-ups for each of its runs, as `pipeline.backends.runs` plans them.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from pipeline.backends import runs
from pipeline.backends.cpu import loops
from pipeline.backends.cpu.compiling import compiled
from pipeline.backends.cpu.vectors import EXTREMUM_BYTES, include_taps
from pipeline.backends.padding import scalar
from pipeline.backends.passes import Dim, Pass
from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import (
    Box,
    Shape,
    piece_shape,
    pieces,
    round_up,
    shape_of,
    slices,
    whole,
    within,
)
from pipeline.core.primitives import MODES, NonFlat, Selection

_PIECE_BYTES = 2**18
_LEAST_ROW_BYTES = 1024
_GROWTH = 3  # what it costs to grow an entry of the table, in look-ups


def non_flat(each: Pass, block: Array) -> Array:
    result = extremum(each, block)
    result += 0  # turns -0 into 0
    return result


def extremum(each: Pass, block: Array) -> Array:
    """Run a pass of a `NonFlat`, or of a `Rank` that is a minimum or maximum."""
    primitive, result = each.primitive, np.empty(shape_of(each.box), block.dtype)
    assert isinstance(primitive, Selection)
    values, taps = loops.plain(block, block.dtype), primitive.window.shape
    least = [max(4 * (n - 1), 1) for n in taps]
    least[-1] = max(least[-1], _LEAST_ROW_BYTES // block.itemsize)
    for piece in pieces(each.box, piece_shape(result.shape, least, _PIECE_BYTES // block.itemsize)):
        result[slices(within(piece, each.box))] = _of_piece(primitive, values, piece)
    return result


def _of_piece(primitive: Selection, block: Array, piece: Box) -> Array:
    shape, lanes = shape_of(piece), EXTREMUM_BYTES // block.itemsize
    held = tuple(n + taps - 1 for n, taps in zip(shape, primitive.window.shape, strict=True))
    size = math.prod(held)
    table = np.empty(size + lanes, block.dtype)  # a row's last vector may run past its end
    table[size:] = 0
    _pad(primitive, block, piece, held, table[:size])
    best, is_first = np.empty_like(table), True
    loop = _loop(primitive.extreme, block.dtype.kind == "f" and bool(np.isnan(table.min())))
    levels, heights = _plan(primitive, shape, held, block.dtype)
    for distance, offsets in levels:
        if distance:  # in place, since an entry reads only later ones
            loop(table, table, np.array([0]), size - distance, np.array([distance]), None, False)
        if len(offsets):
            loop(table, best, *_rows(shape, held, lanes), offsets, heights, is_first)
            is_first = False
    return best[:size].reshape(held)[slices(whole(shape))]


def _pad(primitive: Selection, block: Array, piece: Box, held: Shape, table: Array) -> None:
    """Fill the flat `table` with all that the windows of `piece` read."""
    firsts = (span.start - before for span, before in zip(piece, primitive.before, strict=True))
    dims, pitch = list(map(Dim, block.shape, firsts, held)), 1
    while len(dims) > 1 and dims[-1].start == 0 and dims[-1].out == dims[-1].length:
        pitch *= dims.pop().length
    *above, along = dims
    loops.pad(
        block.ravel(),
        table,
        np.array(above, np.int64).reshape(-1, len(along)),
        np.array(along, np.int64),
        pitch,
        MODES.index(primitive.mode),
        scalar(primitive.cval, block.dtype),
    )


@functools.lru_cache(maxsize=64)
def _plan(
    primitive: Selection, shape: Shape, held: Shape, dtype: DType
) -> tuple[Sequence[runs.Level], Array | None]:
    """Return the look-ups for a piece of `shape` that is padded to `held`, and any heights."""
    window, strides = primitive.window, runs.flat_strides(held)
    if isinstance(primitive, NonFlat):
        with np.errstate(over="ignore"):
            heights = primitive.heights[window].astype(dtype)
        return [runs.Level(0, np.argwhere(window) @ strides)], heights
    own = runs.runs_of(window, runs.best_axis(window), strides)
    return list(runs.levels(own, _GROWTH * math.prod(held) / math.prod(shape))), None


@functools.lru_cache(maxsize=64)
def _rows(shape: Shape, held: Shape, lanes: int) -> tuple[Array, int]:
    """Return the starts and the length of flat rows that cover a box of `shape` within `held`.

    Short rows are joined, along with the gaps between them, where that takes fewer vectors.
    """
    strides = runs.flat_strides(held)
    lengths = np.cumsum(((np.array(shape) - 1) * strides)[::-1])[::-1] + 1
    axis = min(range(len(shape)), key=lambda a: math.prod(shape[:a]) * round_up(lengths[a], lanes))
    return np.argwhere(np.ones(shape[:axis], bool)) @ strides[:axis], int(lengths[axis])


@functools.cache
def _loop(extreme: str, has_nan: bool) -> Callable[..., None]:
    how = extreme + " or nan" * has_nan

    @compiled
    def look_up(
        table: Array,
        best: Array,
        starts: Array,
        length: int,
        offsets: Array,
        heights: Array | None,
        is_first: bool,
    ) -> None:
        for start in starts:
            for at in range(start, start + length, EXTREMUM_BYTES // table.itemsize):
                include_taps(how, best, table, offsets, heights, at, is_first)

    return look_up

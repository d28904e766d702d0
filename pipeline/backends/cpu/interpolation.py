"""The CPU kernel of `pipeline.backends.interpolation`.

A row of the result runs along the third resampled axis. Each axis has a table of the taps and
weights along that row, which is kept for as long as the next rows have the same coordinates.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pipeline.backends.cpu.compiling import compiled, helper
from pipeline.backends.cpu.views import advance, flat, float16_table, number, offset_of
from pipeline.backends.sample_grid import AXES, SampleGrid
from pipeline.backends.strides import strides_of
from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import Shape

_PIECE = 1024  # pixels of a row that are tabulated at a time
_NEAREST = 2  # the entry after two linear taps holds the nearer of them
_VALUES, _WITHOUT_HOLES, _VALIDITY = range(3)  # what `_blend` adds up


def interpolate(grid: SampleGrid, block: Array, work: DType, outside: Array) -> Array:
    result = np.empty(grid.shape, outside.dtype)
    # The length, the block's stride and the result's stride of each axis.
    dims = list(zip(grid.shape, grid.passing_strides, strides_of(result), strict=True))
    along, last, unit = grid.axes[-1], len(dims) - 1, (1, 0, 0)
    outer = [-1, *(axis for axis in range(last) if axis != along)]
    rounds = result.dtype.kind != "f" and not grid.is_copy
    limits, integer = np.iinfo(result.dtype if rounds else np.uint8), result.dtype.type
    options = grid.mirrors, grid.skips_holes, grid.is_copy, rounds, along < last
    _loop(grid.taps, grid.varies_along(along), *options)(
        *flat(block),
        float16_table(block.dtype),
        result.reshape(-1),
        np.array([unit, *(dims[axis] for axis in outer[1:])]).T.copy(),
        dims[along],
        dims[last],
        tuple(outer.index(axis) for axis in grid.axes[:-1]),
        np.array(grid.rows, np.float64),
        grid.firsts,
        tuple(zip(grid.lengths, grid.held, grid.pitches, strict=True)),
        outside,
        (work.type(limits.min), work.type(limits.max + 1), integer(limits.max)),
        np.empty((AXES, _PIECE * 4), np.int64),
        np.empty((AXES, _PIECE * 4), work),
    )
    return result


@helper
def _tabulate(
    start: float,
    slope: float,
    first: int,
    count: int,
    axis: Shape,
    taps: int,
    mirrors: bool,
    offsets: Array,
    weights: Array,
) -> tuple[int, int]:
    """Fill in four entries for each of `count` pixels. Return the range of those inside."""
    (length, held, pitch), real = axis, weights.dtype.type
    last, inside_from, inside_to, one = length - 1, count, 0, np.uint64(1)
    for x in range(count):
        at = start + (first + x) * slope
        if at < 0 or at > last:
            if not mirrors:
                continue
            rest = abs(at) if abs(at) < 2 * last else abs(at) % (2 * last)
            at = 2 * last - rest if rest >= last + (at > 0) else rest
        inside_from, inside_to = min(inside_from, x), x + 1
        nearest, below, entry = int(at + 0.5), int(at), np.uint64(4 * x)
        for tap in range(4):  # a constant count is unrolled
            if tap == taps:
                break
            index = nearest if taps == 1 else below - taps // 4 + tap
            offsets[entry + np.uint64(tap)] = (
                min(abs(index), abs(2 * last - index)) - held
            ) * pitch
        after = real(at - below)
        before, sixth = real(1) - after, real(1 / 6)
        if taps == 2:
            weights[entry], weights[entry + one] = before, after
            offsets[entry + np.uint64(_NEAREST)] = offsets[entry + np.uint64(nearest - below)]
        elif taps == 4:
            weights[4 * x] = before * before * before * sixth
            weights[4 * x + 1] = after * after * (after * real(0.5) - real(1)) + real(2 / 3)
            weights[4 * x + 2] = before * before * (before * real(0.5) - real(1)) + real(2 / 3)
            weights[4 * x + 3] = after * after * after * sixth
    return inside_from, inside_to


@helper
def _blend(
    source: Array,
    table: Array | None,
    corner: int,
    offsets: Array,
    weights: Array,
    entries: Shape,
    taps: Shape,
    what: int,
) -> Any:
    """Return the weighted sum of a pixel's taps, which start at `entries` of the three tables."""
    real = weights.dtype.type
    volume = real(0)
    for i in range(taps[0]):
        plane, z = real(0), np.uint64(entries[0] + i)
        for j in range(taps[1]):
            line, y = real(0), np.uint64(entries[1] + j)
            for k in range(taps[2]):
                x = np.uint64(entries[2] + k)
                at = corner + offsets[0, z] + offsets[1, y] + offsets[2, x]
                value = number(source, at, table, real)
                if what != _VALUES:
                    value = real(0) if value != value else real(1) if what == _VALIDITY else value
                line = value if taps[2] == 1 else line + weights[2, x] * value
            plane = line if taps[1] == 1 else plane + weights[1, y] * line
        volume = plane if taps[0] == 1 else volume + weights[0, z] * plane
    return volume


@helper
def _nearest(offsets: Array, entries: Shape, taps: Shape) -> int:
    """Return the offset of the input pixel that is nearest to a result pixel."""
    offset = 0
    for a in range(AXES):
        offset += offsets[a, np.uint64(entries[a] + _NEAREST * (taps[a] == 2))]
    return offset


@functools.cache
def _loop(
    taps: Shape,
    varies: tuple[bool, ...],
    mirrors: bool,
    skips_holes: bool,
    is_copy: bool,
    rounds: bool,
    has_channels: bool,
) -> Callable[..., None]:
    @compiled
    def interpolate_rows(
        source: Array,
        origin: int,
        table: Array | None,
        result: Array,
        outer: Array,
        along: Shape,
        channels: Shape,
        places: Shape,
        rows: Array,
        firsts: Shape,
        axes: tuple[Shape, ...],
        outside: Any,
        limits: tuple[Any, Any, Any],
        offsets: Array,
        weights: Array,
    ) -> None:
        """`outer` has the lengths and strides of the axes above a row, and `channels` those below.

        The first two resampled axes are at `places` among the outer ones.
        """
        position, spans = np.zeros(outer.shape[1], np.int64), np.zeros((AXES, 2), np.int64)
        counts, strides, steps = outer[0], outer[1], outer[2]
        depth, real = channels[0] if has_channels else 1, weights.dtype.type
        for left in range(0, along[0], _PIECE):
            count, starts = min(_PIECE, along[0] - left), np.full(AXES, math.nan)
            while True:
                z, y = firsts[0] + position[places[0]], firsts[1] + position[places[1]]
                inside_from, inside_to = 0, count
                for a in range(AXES):
                    start = rows[a, AXES] + z * rows[a, 0] + y * rows[a, 1]
                    if start != starts[a]:
                        starts[a] = start
                        line = start, rows[a, 2], firsts[2] + left, count if varies[a] else 1
                        first, end = _tabulate(
                            *line, axes[a], taps[a], mirrors, offsets[a], weights[a]
                        )
                        spans[a, 0], spans[a, 1] = first, end if varies[a] else end * count
                    inside_from = max(inside_from, spans[a, 0])
                    inside_to = min(inside_to, spans[a, 1])
                inside_to = max(inside_to, inside_from)
                row = origin + offset_of(position, strides)
                target = offset_of(position, steps) + left * along[2]
                pitch = along[2] if has_channels else 1
                for first, end in ((0, inside_from), (inside_to, count)):
                    for x in range(first, end):
                        for c in range(depth):
                            result[np.uint64(target + x * pitch + c)] = outside
                for x in range(inside_from, inside_to):
                    entries = 4 * x * varies[0], 4 * x * varies[1], 4 * x * varies[2]
                    for c in range(depth):
                        corner, to = row + c * channels[1], np.uint64(target + x * pitch + c)
                        if is_copy:
                            at = corner + _nearest(offsets, entries, taps)
                            result[to] = source[np.uint64(at)]
                            continue
                        pixel = source, table, corner, offsets, weights, entries, taps
                        value = _blend(*pixel, _VALUES)
                        if skips_holes and value != value:
                            at = corner + _nearest(offsets, entries, taps)
                            if not math.isnan(number(source, at, table, real)):
                                value = _blend(*pixel, _WITHOUT_HOLES) / _blend(*pixel, _VALIDITY)
                        if rounds:
                            lowest, too_high, highest = limits
                            value = max(np.rint(value), lowest) if value == value else real(0)
                            result[to] = highest if value >= too_high else result.dtype.type(value)
                        else:
                            result[to] = value
                if not advance(position, counts):
                    break

    return interpolate_rows

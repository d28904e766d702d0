"""Plan the minimum or maximum of any footprint, flat or not, on the patches of patch.cuh."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.backends import runs
from pipeline.backends.cuda.kernel import Defines, Kernel, Launch, Table, Types
from pipeline.backends.cuda.tiles import MULTIPROCESSORS, Layout, tile_shapes
from pipeline.backends.padding import scalar
from pipeline.backends.passes import Pass
from pipeline.backends.runs import flat_strides
from pipeline.core.dtypes import DType
from pipeline.core.geometry import Shape, ceil_div, pieces, slices, whole
from pipeline.core.primitives import NonFlat, Rank, Selection

_THREADS = 128, 256, 512
_GROUP = 8  # taps of a non-flat window that share their reads
_THREAD_BYTES = 224  # of shared memory; with more, an H100 runs too few threads
# Costs for each entry of a patch, in look-ups.
_LOAD, _GROWTH = 8, 3


class Tiling(NamedTuple):
    """A block's tile, and the shape of the chunks into which the window is cut."""

    tile: Shape
    chunk: Shape
    held: Shape
    threads: int
    along: int  # the axis of a thread's pixels
    shared_bytes: int


def extremum(each: Pass, types: Types, shared_bytes: int) -> Launch:
    primitive, layout = each.primitive, Layout.of(each, interleaved=True)
    assert isinstance(primitive, Rank)
    tiling = _tiling(primitive, layout.typical, types.source, shared_bytes)
    program = _look_ups(primitive, layout.typical, tiling)
    return _launch("runs", primitive, layout, tiling, types, program)


def non_flat(each: Pass, types: Types, shared_bytes: int) -> Launch:
    primitive, layout = each.primitive, Layout.of(each, interleaved=True)
    assert isinstance(primitive, NonFlat)
    tiling = _tiling(primitive, layout.typical, types.source, shared_bytes)
    program = _twins(primitive, layout.typical, tiling, types.source)
    return _launch("non_flat", primitive, layout, tiling, types, program, ("GROUP", _GROUP))


def _launch(
    template: str,
    primitive: Selection,
    layout: Layout,
    tiling: Tiling,
    types: Types,
    program: Sequence[Any],
    *more: tuple[str, int],
) -> Launch:
    defines: Defines = (
        *layout.defines(tiling.tile, tiling.held),
        ("PIXELS", math.prod(tiling.tile) // tiling.threads),
        ("ALONG", tiling.along),
        ("HIGHER", "true" if primitive.extreme == "max" else "false"),
        *more,
    )
    label = "x".join(map(str, layout.taps))
    return Launch.of(
        Kernel(template, label, types, tiling.threads, defines, tiling.shared_bytes),
        ceil_div(
            math.prod(layout.tile_counts(tiling.tile)), 2 if types.source.itemsize <= 2 else 1
        ),
        layout.frame(tiling.tile),
        scalar(primitive.cval, types.source),
        *program,
    )


@functools.lru_cache(maxsize=64)
def _tiling(primitive: Selection, layout: Layout, dtype: DType, most_bytes: int) -> Tiling:
    """Choose the tile and the chunks with the least work for each pixel."""
    pair, pixels = 2 if dtype.itemsize <= 2 else 1, 8 if dtype.itemsize == 8 else 16
    window, is_flat = primitive.window.reshape(layout.taps), isinstance(primitive, Rank)
    run_axis = runs.best_axis(window)
    run_count = runs.count_runs(window, run_axis)
    taps, limits = np.array(layout.taps), layout.tile_limits(max(_THREADS) * pixels)
    chunks = np.array(list(itertools.product(*map(_chunk_lengths, layout.taps))))
    parts = -(-taps // chunks)
    patches = np.minimum(parts.prod(axis=1), primitive.taps)

    def best_with(tile: Shape) -> tuple[float, Tiling]:
        threads, last = math.prod(tile) // pixels, len(tile) - 1
        long_enough = [axis for axis in range(last) if tile[axis] >= pixels]
        along = max(long_enough, key=layout.taps.__getitem__, default=last)
        reach = chunks.copy()
        if is_flat:
            upkeep = _LOAD + _GROWTH * np.log2(chunks[:, run_axis])
            reads = np.minimum(0.8 * run_count * (1 + parts[:, run_axis]), primitive.taps)
        else:  # a group may start at a chunk's end, and twins must share a chunk
            is_grouped = along < last and taps[along] >= _GROUP
            reach[:, along] = np.minimum(chunks[:, along] + is_grouped * (_GROUP - 1), taps[along])
            has_twins = np.delete((parts == 1) & (taps > 1), along, axis=1).any(axis=1)
            upkeep = _LOAD
            reads = primitive.taps * (0.6 if is_grouped else 2) / (1 + has_twins)
        held = tile + (reach - 1) * layout.pitches
        size = -(-held.prod(axis=1) // 4) * 4
        needed = size * max(dtype.itemsize, 4) + held.sum(axis=1) * pair * layout.offset_bytes
        needed = -(-needed // 16) * 16
        has_conflicts = tile[last] < 32 * (pixels if along == last else 1)
        work = patches * size * upkeep + reads * threads * pixels * (1 + has_conflicts)
        work = work * np.sqrt(np.maximum(needed / (threads * _THREAD_BYTES), 1))
        work[needed > most_bytes] = np.inf
        index, blocks = work.argmin(), math.prod(layout.tile_counts(tile)) / pair
        chunk, box = (tuple(each[index].tolist()) for each in (chunks, held))
        tiling = Tiling(tile, chunk, box, threads, along, int(needed[index]))
        return work[index] * max(blocks, MULTIPROCESSORS), tiling

    tiles = (tile for threads in _THREADS for tile in tile_shapes(limits, threads * pixels))
    return min(best_with(tile) for tile in tiles if max(tile) >= pixels)[1]


def _chunk_lengths(taps: int) -> list[int]:
    """Return the lengths that cut so many taps into 1, 2, 3, 4, 6, 8, 12... chunks."""
    counts = (factor << power for power in range(taps.bit_length() + 1) for factor in (1, 3))
    return sorted({ceil_div(taps, count) for count in counts})


@functools.lru_cache(maxsize=64)
def _look_ups(primitive: Rank, layout: Layout, tiling: Tiling) -> tuple[Any, ...]:
    """Return the last arguments of runs.cu."""
    window, strides = primitive.window.reshape(layout.taps), layout.tap_strides(tiling.held)
    growth_cost = _GROWTH * math.prod(tiling.held) / math.prod(tiling.tile)
    axis, chunks, program = runs.best_axis(window), 0, list[Any]()
    for box in pieces(whole(window.shape), tiling.chunk):
        levels = list(runs.levels(runs.runs_of(window[slices(box)], axis, strides), growth_cost))
        if levels:
            chunks += 1
            program += [np.multiply([span.start for span in box], layout.pitches), len(levels)]
        for distance, offsets in levels:
            program += [distance, len(offsets), offsets]
    return np.int32(chunks), Table(np.hstack(program).astype(np.int32))


@functools.lru_cache(maxsize=64)
def _twins(primitive: NonFlat, layout: Layout, tiling: Tiling, dtype: DType) -> tuple[Any, ...]:
    """Return the last arguments of non_flat.cu."""
    window, strides = primitive.window.reshape(layout.taps), layout.tap_strides(tiling.held)
    with np.errstate(over="ignore"):
        heights = primitive.heights.astype(dtype).ravel()
    own = runs.runs_of(window, tiling.along, flat_strides(window.shape))
    is_long = (own.lengths >= _GROUP) & (tiling.along < window.ndim - 1)
    starts = np.zeros(window.shape, np.int8)  # the length of the group that starts at each tap
    for some, length in ((is_long, _GROUP), (~is_long, 1)):
        starts.flat[runs.cover(own.where(some), length)] = length

    chunks, program, added = 0, list[Any](), []
    for box in pieces(whole(window.shape), tiling.chunk):
        origin, part = np.array([span.start for span in box]), starts[slices(box)]
        if not part.any():
            continue
        chunks += 1
        program.append(origin * layout.pitches)
        for length in (_GROUP, 1):
            places = np.argwhere(part == length)
            firsts = (places + origin) @ flat_strides(window.shape)
            groups = heights[firsts[:, None] + np.arange(length) * own.stride]
            pairs = runs.twins(groups)
            program += [len(pairs), (places @ strides)[pairs].ravel()]
            added.append(groups[pairs[:, 0]].ravel())
    return np.int32(chunks), Table(np.hstack(program).astype(np.int32)), Table(np.hstack(added))

"""Plan ranks and majorities of large windows, which slide over the sorted tiles of sliding.cuh."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.backends import runs
from pipeline.backends.cuda.kernel import Defines, Kernel, Launch, Scratch, Table, Types
from pipeline.backends.cuda.tiles import MULTIPROCESSORS, Layout
from pipeline.backends.padding import scalar
from pipeline.backends.passes import Pass
from pipeline.core.dtypes import DType
from pipeline.core.geometry import Shape, round_up
from pipeline.core.primitives import Rank, Window

_THREADS = 1024
_DIGITS = 256
_COUNTS_BYTES = 4 * ((_THREADS // 32 + 1) * _DIGITS + 4)  # the kernel's `Counts`
_TILE_LENGTHS = 1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 256
# The workspaces of all blocks may take this much, or the one scratch array of a `Selection`.
_SCRATCH_BYTES = 2**27
_SORT_OVERHEAD = 8000  # for each pass over a tile
_OUTSIDE_SHARED = 2  # how many times slower a workspace in global memory is
_BISECTION = 3  # its instructions for each tap, in the units of `Tiling.cost`
_BUSY_PIXELS = 2**16  # bisection takes as long for fewer pixels


class Tiling(NamedTuple):
    cost: float  # a warp's instructions for each pixel, roughly
    tile: Shape
    held: Shape
    along: int
    workspace_bytes: int
    in_shared: bool


def rank(each: Pass, types: Types, shared_bytes: int, *, holes: bool) -> Launch | None:
    """Return None for a window so sparse that bisection is faster.

    With `holes`, the launch lacks its last two arguments, valid and ranks.
    """
    primitive, layout = each.primitive, Layout.of(each, interleaved=False)
    assert isinstance(primitive, Rank)
    tiling = _tiling(primitive, layout.typical, types.source, shared_bytes)
    if tiling.cost > _BISECTION * primitive.taps and not primitive.is_box:
        return None
    members = _members(primitive, layout.taps, tiling.held)
    own = Table(members), np.int32(primitive.rank)
    defines = ("HOLES", int(holes)), ("SPAN", 32 * len(members))
    return _launch("sliding_rank", each, layout, tiling, types, defines, own)


def majority(each: Pass, types: Types, shared_bytes: int, *, holes: bool) -> Launch:
    layout = Layout.of(each, interleaved=False)
    tiling = _tiling(each.primitive, layout.typical, types.source, shared_bytes)
    return _launch("sliding_majority", each, layout, tiling, types, (("HOLES", int(holes)),), ())


def _launch(
    template: str,
    each: Pass,
    layout: Layout,
    tiling: Tiling,
    types: Types,
    more: Defines,
    own: Sequence[Any],
) -> Launch:
    assert isinstance(each.primitive, Window)
    defines: Defines = (
        *layout.defines(tiling.tile, tiling.held),
        ("ALONG", tiling.along),
        ("IN_SHARED", int(tiling.in_shared)),
        *more,
    )
    shared_bytes = _COUNTS_BYTES + tiling.in_shared * tiling.workspace_bytes
    kernel = Kernel(
        template, "x".join(map(str, layout.taps)), types, _THREADS, defines, shared_bytes
    )
    frame, cval = layout.frame(tiling.tile), scalar(each.primitive.cval, types.source)
    footprint = _footprint(each.primitive, layout.taps, tiling.held, tiling.along)
    most, each_block = math.prod(layout.tile_counts(tiling.tile)), 0
    if not tiling.in_shared:
        each_block = tiling.workspace_bytes
        most = min(most, max(max(_SCRATCH_BYTES, 4 * math.prod(each.shape)) // each_block, 1))

    def configure(resident: int) -> tuple[int, Sequence[Any]]:
        blocks = min(resident, most)
        return blocks, (frame, cval, Scratch(blocks * each_block), *footprint, *own)

    return Launch(kernel, configure)


@functools.lru_cache(maxsize=64)
def _tiling(primitive: Window, layout: Layout, dtype: DType, most_bytes: int) -> Tiling:
    """Choose the tile with the least work for each pixel."""
    window, taps = primitive.window.reshape(layout.taps), primitive.taps
    along = runs.best_axis(window)
    run_count = runs.count_runs(window, along)

    def tiling(tile: Shape) -> Tiling:
        held = layout.held(tile, layout.taps)
        size, line = math.prod(held), tile[along]
        workspace = round_up(size, 32) * (dtype.itemsize + (4 if size <= 2**15 else 8))
        in_shared = _COUNTS_BYTES + workspace <= most_bytes
        walk = size / 32 * (math.sqrt(run_count) / taps + 0.05 / line)
        lines = round_up(math.prod(tile) // line, _THREADS // 32)
        sliding = lines * (taps / 5 + line * (50 + run_count / 3 + 20 * walk))
        sorting = (_SORT_OVERHEAD + 2 * size) * (1 + dtype.itemsize)
        work = (sorting + sliding) * (1 if in_shared else _OUTSIDE_SHARED)
        at_once = MULTIPROCESSORS if in_shared else min(MULTIPROCESSORS, _SCRATCH_BYTES / workspace)
        turns = max(math.prod(layout.tile_counts(tile)) / at_once, 1)
        cost = work * turns * MULTIPROCESSORS / max(math.prod(layout.out), _BUSY_PIXELS)
        return Tiling(cost, tile, held, along, workspace, in_shared)

    # A warp needs a line of its own, so a window along one axis takes a tile along others too.
    longest = [256 if k > 1 else 32 if len(primitive.reach) == 1 else 1 for k in layout.taps]
    lengths = [
        [n for n in _TILE_LENGTHS if n <= min(most, out)]
        for most, out in zip(longest, layout.out, strict=True)
    ]
    return min(map(tiling, itertools.product(*lengths)))


@functools.lru_cache(maxsize=64)
def _footprint(primitive: Window, shape: Shape, held: Shape, along: int) -> tuple[Any, ...]:
    """Return the arguments that sliding.cuh calls FOOTPRINT."""
    own = runs.runs_of(primitive.window.reshape(shape), along, runs.flat_strides(held))
    ends, taps = np.stack([own.starts, own.stops], axis=1), runs.cover(own, 1)
    return (
        *(Table(ends.astype(np.int32)), np.int32(len(ends))),
        *(Table(taps.astype(np.int32)), np.int32(len(taps))),
    )


@functools.lru_cache(maxsize=64)
def _members(primitive: Window, shape: Shape, held: Shape) -> np.ndarray[Any, Any]:
    """Return a bit for each offset from the window's corner, which is set for its taps."""
    offsets = np.argwhere(primitive.window.reshape(shape)) @ runs.flat_strides(held)
    bits = np.zeros(round_up(int(offsets[-1]) + 1, 32), bool)
    bits[offsets] = True
    return np.packbits(bits, bitorder="little").view(np.uint32)

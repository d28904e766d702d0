"""The Dask graph of a job: one `map_overlap` for each stage, which is nearly always one in all."""

import functools
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.backends import Counts, Device, filter_block
from pipeline.dtypes import Array, is_cupy
from pipeline.errors import RunError
from pipeline.geometry import Grid, Shape
from pipeline.plan import Plan
from pipeline.runtime import fence
from pipeline.stages import Stage
from pipeline.storage import Writer

# What a task that writes its tile gives back.
RECEIPT = np.dtype([("pixels", "i8"), *((name, "i8") for name in Counts._fields)])


@functools.cache
def _gate(lanes: int) -> threading.Semaphore:
    """Holds a process to the plan's number of tiles at once, however many threads it has."""
    return threading.Semaphore(lanes)


@dataclass(frozen=True)
class _Tiles:
    """Filters one block with its halo, and returns the tile without it."""

    stage: Stage
    grid: Grid
    depth: Shape
    device: Device
    lanes: int

    def filter(self, block: Array, index: Shape, count: bool) -> tuple[Array, Counts]:
        box = self.grid.box(index)
        want, expected = [], []
        for axis, (span, depth, tiles) in enumerate(
            zip(box, self.depth, self.grid.counts, strict=True)
        ):
            periodic = self.stage.periodic(axis)
            before = depth if periodic or index[axis] > 0 else 0
            after = depth if periodic or index[axis] < tiles - 1 else 0
            want.append(range(before, before + len(span)))
            expected.append(before + len(span) + after)
        if block.shape != tuple(expected):
            raise RunError(
                f"Block {index} has shape {block.shape} with its halo, not {tuple(expected)}. "
                "The Dask array's chunks do not match its blocks."
            )
        axis_c = self.stage.channel_axis
        first = 0 if axis_c is None else box[axis_c].start
        with _gate(self.lanes):
            return filter_block(
                self.stage, block, self.device, want=tuple(want), first_channel=first, count=count
            )


def _filter(block: Array, *, tiles: _Tiles, block_id: Shape = ()) -> Array:
    return tiles.filter(block, block_id, count=False)[0]


def _filter_and_write(
    block: Array, *, tiles: _Tiles, writer: Writer, block_id: Shape = ()
) -> Array:
    result, counts = tiles.filter(block, block_id, count=True)
    with fence.writing(writer):
        writer.write(tiles.grid.box(block_id), to_host(result))
    return np.full((1,) * block.ndim, np.array((result.size, *counts), RECEIPT))


def to_host(block: Array) -> Array:
    return block.get() if is_cupy(block) else block


def build(blocks: Any, plan: Plan, writer: Writer | None = None) -> Any:
    """The lazy result of `plan` on a Dask array that is cut into the plan's tiles.

    With a `writer`, each tile is saved by the task that made it, and gives a `RECEIPT` instead.
    """
    import dask.array as da

    grid = plan._grid
    for stage in plan._stages:
        # An axis of one tile needs no overlap: the kernels see both of its edges.
        depth = tuple(stage.halo(axis) * (tiles > 1) for axis, tiles in enumerate(grid.counts))
        boundary = {
            axis: "periodic" if reach and stage.periodic(axis) else "none"
            for axis, reach in enumerate(depth)
        }
        task: dict[str, Any] = {"tiles": _Tiles(stage, grid, depth, plan.device, plan._lanes)}
        function: Callable[..., Array]
        if writer is not None and stage is plan._stages[-1]:
            function, label = _filter_and_write, "filter-and-write"
            meta = np.empty((0,) * blocks.ndim, RECEIPT)
            task.update(writer=writer, chunks=tuple((1,) * tiles for tiles in grid.counts))
        else:
            function, label = _filter, "filter"
            meta = np.empty_like(blocks._meta, stage.dtype)
            task.update(chunks=grid.lengths)
        blocks = da.map_overlap(
            function,
            blocks,
            depth=dict(enumerate(depth)),
            boundary=boundary,
            trim=False,
            allow_rechunk=False,
            align_arrays=False,
            name=f"{label}-{uuid.uuid4().hex}",
            dtype=meta.dtype,
            meta=meta,
            **task,
        )
    return blocks

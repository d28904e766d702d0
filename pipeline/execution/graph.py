"""`map_overlap` on a window of the image's tiles."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pipeline.backends import gather
from pipeline.backends.losses import advice
from pipeline.core.chain import Stage
from pipeline.core.dtypes import Array, is_cupy
from pipeline.core.geometry import Box, Grid, Shape, cut_at_multiples, folded, pieces, slices, whole
from pipeline.errors import PipelineWarning
from pipeline.execution.work import Work
from pipeline.formats import Source, is_dask
from pipeline.plan import Plan
from pipeline.storage.emptiness import warn_if_empty

Key = Any  # of a Dask task
OnTile = Callable[[Box, Array], Any]  # is given a tile's box, and the tile with its halo


@dataclass(frozen=True, eq=False)
class Window:
    """Tiles that share a graph. Those at its border take the halo there from the input, as part of
    their own block; every other halo comes from a neighbour's block.
    """

    corner: Shape  # in pixels
    tiles: Grid
    outer: Box  # the window with its halo
    halo: Shape

    @classmethod
    def all_of(cls, plan: Plan) -> Iterator["Window"]:
        grid, around = plan._grid, plan._problem.chain.around
        for indices in pieces(whole(grid.counts), plan._setting.window):
            first, last = (grid.box([span[end] for span in indices]) for end in (0, -1))
            ends = zip(around(first), around(last), strict=True)
            outer = tuple(range(a.start, b.stop) for a, b in ends)
            own = (every[at] for every, at in zip(grid.lengths, slices(indices), strict=True))
            yield cls(tuple(span.start for span in first), Grid(tuple(own)), outer, plan.halo)

    @property
    def box(self) -> Box:
        return _moved(whole(tuple(map(sum, self.tiles.lengths))), self.corner)

    @cached_property
    def depth(self) -> Shape:
        return tuple(h * (n > 1) for h, n in zip(self.halo, self.tiles.counts, strict=True))

    @cached_property
    def blocks(self) -> Grid:
        every = []
        for lengths, start, outer in zip(self.tiles.lengths, self.corner, self.outer, strict=True):
            longer = list(lengths)
            longer[0] += start - outer.start
            longer[-1] += outer.stop - start - sum(lengths)
            every.append(tuple(longer))
        return Grid(tuple(every))

    def tile(self, index: Sequence[int]) -> Box:
        return _moved(self.tiles.box(index), self.corner)

    def block(self, index: Sequence[int]) -> Box:
        return _moved(self.blocks.box(index), [span.start for span in self.outer])

    def sweep(self, order: Shape) -> Iterator[Shape]:
        """The tiles' indices, with the last axis of `order` changing fastest."""
        places = np.argsort(order).tolist()
        for turned in itertools.product(*(range(self.tiles.counts[axis]) for axis in order)):
            yield tuple(turned[place] for place in places)

    def last_neighbour(self, index: Shape) -> Shape:
        return tuple(
            min(i + (depth > 0), count - 1)
            for i, depth, count in zip(index, self.depth, self.tiles.counts, strict=True)
        )

    def overlap(self, blocks: Any, function: OnTile, name: str, meta: Array) -> Any:
        """A Dask array with a block for each tile, which is whatever `function` returns."""
        import dask.array as da

        return da.map_overlap(
            _ByIndex(self, function),
            blocks,
            depth=dict(enumerate(self.depth)),
            boundary="none",
            trim=False,
            allow_rechunk=False,
            align_arrays=False,
            name=name,
            chunks=self.tiles.lengths,
            dtype=meta.dtype,
            meta=meta,
        )

    def blocks_of(self, source: Source, work: Work) -> Any:
        """The window's input as a Dask array."""
        import dask.array as da

        pixels, chunks = source.pixels, self.blocks.lengths
        if is_dask(pixels):
            for axis, (span, length) in enumerate(zip(self.outer, source.shape, strict=True)):
                if span != range(length):
                    laps = (folded((lap,), (length,)) for lap in cut_at_multiples(span, length))
                    before = (slice(None),) * axis
                    pixels = da.concatenate([pixels[*before, *slices(lap)] for lap in laps], axis)
            return pixels.rechunk(chunks)
        # A name made from the path could go stale, and one made from the content is slow.
        name = f"read-{work.job}"
        if source.reader:
            meta = np.empty((0,) * len(chunks), source.dtype)
            read = _ReadByIndex(self, work)
            return da.map_blocks(read, name=name, chunks=chunks, dtype=meta.dtype, meta=meta)
        # Views, where from_array would copy the whole image.
        image = whole(source.shape)
        views = {(name, *i): gather(pixels, image, self.block(i)) for i in self.blocks.indices()}
        return da.Array(views, name, chunks, meta=pixels)


def _moved(box: Box, by: Sequence[int]) -> Box:
    return tuple(range(s.start + step, s.stop + step) for s, step in zip(box, by, strict=True))


@dataclass(frozen=True, eq=False)
class _ByIndex:
    window: Window
    function: OnTile

    def __call__(self, block: Array, block_id: Shape = ()) -> Any:
        return self.function(self.window.tile(block_id), block)


@dataclass(frozen=True, eq=False)
class _ReadByIndex:
    window: Window
    work: Work

    def __call__(self, block_id: Shape = ()) -> Array:
        return self.work.read(self.window.block(block_id), to_host=True)


def lazy_result(source: Source, plan: Plan) -> Any:
    """The result as a Dask array. The plan's one window is the whole image."""
    warn_if_empty(source.reader)
    (window,), work = Window.all_of(plan), Work.of(plan, source.reader)
    blocks = window.blocks_of(source, work)

    def filter_tile(box: Box, block: Array) -> Array:
        if is_cupy(block):
            pixels, counts = work.filter_in_place(box, block)
        else:
            receipt = work.filter(box, block)
            pixels, counts = receipt.pixels, receipt.counts
        if counts.clipped or counts.nans or counts.moved:
            _warn_from_task(work.chain.stages[-1])
        return pixels

    meta = np.empty_like(blocks._meta, plan.dtype)
    return window.overlap(blocks, filter_tile, f"{work.label}-{work.job}", meta)


def _warn_from_task(last: Stage) -> None:
    """No task knows the totals. The text is the same for every block, so Python shows it once."""
    import distributed

    message = f"Some pixels were clipped, NaN or moved off the nodata value. {advice(last)}"
    distributed.warn(message, PipelineWarning)


@dataclass(frozen=True, eq=False)
class Fused:
    """Several tasks of a graph as one. Called with the values of `inputs`."""

    graph: dict[Key, Any]
    output: Key
    inputs: tuple[Key, ...]

    def __call__(self, *values: Any) -> Any:
        import dask.core

        graph = self.graph | dict(zip(self.inputs, values, strict=True))
        return dask.core.get(graph, [self.output])[0]


class TileGraphs:
    """A window's `map_overlap` graph, cut into what each tile needs.

    Dask spends up to 33 tasks on a 3-D tile. Those that would run on the tile's own worker anyway
    are fused, which leaves the scheduler the read, the tile, and a face from each other worker.
    """

    def __init__(self, window: Window, function: OnTile) -> None:
        import dask.array as da

        meta = np.empty((0,) * len(window.corner))
        self._reads = {("block", *index): None for index in window.blocks.indices()}
        blocks = da.Array(self._reads, "block", window.blocks.lengths, meta=meta)
        lazy = window.overlap(blocks, function, "tile", meta)
        self._name, self._graph = lazy.name, dict(lazy.__dask_graph__())

    def of(self, index: Shape) -> tuple[Key, dict[Key, Any], dict[Shape, Key]]:
        """The tile's key, its tasks, and for each block that it needs, the task that slices it."""
        from dask.core import get_dependencies

        output = (self._name, *index)
        tasks: dict[Key, Any] = {}
        slicers: dict[Shape, Key] = {}
        pending: list[Any] = [output]
        while pending:
            key = pending.pop()
            tasks[key] = self._graph[key]
            for needed in list[Key](get_dependencies(self._graph, key)):
                if needed in self._reads:
                    slicers[needed[1:]] = key
                else:
                    pending.append(needed)
        return output, tasks, slicers

    @staticmethod
    def block_key(index: Shape) -> Key:
        return ("block", *index)

"""A pass as task graphs. A window's tiles share one, in which `map_overlap` joins their halos."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline.backends.losses import advice
from pipeline.core.dtypes import Array
from pipeline.core.geometry import (
    Box,
    Grid,
    Shape,
    contains,
    cut_at_multiples,
    folded,
    hull,
    moved,
    pieces,
    slices,
    whole,
    widened,
)
from pipeline.core.regions import Region
from pipeline.errors import PipelineWarning
from pipeline.execution.executor import TaskGraph
from pipeline.execution.schedulers import Key
from pipeline.execution.work import Work
from pipeline.formats import is_dask
from pipeline.graph import Node, last_stage, origin
from pipeline.graph.evaluate import Block, demands, reads
from pipeline.internals.task_graphs import as_tasks
from pipeline.plan import PassPlan
from pipeline.plan.memory import keeps_blocks_on_gpu
from pipeline.plan.model import window_order

OnTile = Callable[[Box, list[Block]], Any]  # is given a tile's box, and blocks of its inputs


@dataclass(frozen=True, eq=False)
class _Overlap:
    """How a window's tiles lie in the main input.

    A block at the window's border includes the halo there. All other halos come from neighbours.
    """

    function: OnTile
    key: int  # of the input's node
    tiles: Grid
    corner: Shape
    axes: Shape  # for each axis of the tiles, the input's
    blocks: Grid
    outer: Box  # all the blocks together
    depth: Shape
    has_progress: bool = True  # A lazy array has none.

    @classmethod
    def of(cls, plan: PassPlan, window: Box, function: OnTile) -> "_Overlap | None":
        """None unless the pass keeps the input's grid, and tiles can read any other input."""
        pass_, source = plan.pass_, plan.pass_.root.sources[0]
        if not pass_.can_overlap:
            return None
        axes = tuple(map(source.spec.axes.index, pass_.root.spec.axes))
        if list(axes) != sorted(axes) or any(axis.scale != 1 for axis in pass_.input_axes):
            return None
        ends, held = _ends(plan, window), []
        for tile in ends:
            own = [box for node, box in reads(demands(pass_.root, tile)) if node is source]
            under = [pass_.underlying(tile)[axis] for axis in axes]
            around = widened(tuple(under), pass_.halo)
            if len(own) != 1 or not contains(around, tuple(own[0][axis] for axis in axes)):
                return None  # it wraps around a crop, or takes the input at two positions
            held += own
        outer, inner = hull(*held), pass_.underlying(hull(*ends))
        every = zip(plan.grid.lengths, slices(window), strict=True)
        tiles = Grid(tuple(lengths[at] for lengths, at in every))
        blocks: list[Shape] = [(len(span),) for span in outer]
        depth, corner = [0] * len(outer), tuple(span.start for span in ends[0])
        for axis, lengths, halo in zip(axes, tiles.lengths, pass_.halo, strict=True):
            if len(lengths) > 1:
                first = lengths[0] + inner[axis].start - outer[axis].start
                last = lengths[-1] + outer[axis].stop - inner[axis].stop
                blocks[axis], depth[axis] = (first, *lengths[1:-1], last), halo
        return cls(function, source.key, tiles, corner, axes, Grid((*blocks,)), outer, (*depth,))

    def block(self, index: Shape) -> Box:
        return moved(self.blocks.box(index), [span.start for span in self.outer])

    def read(self, work: Work, to_host: bool, block_id: Shape = ()) -> Array:
        tile = self._box(block_id) if self.has_progress else None
        return work.read(self.key, self.block(block_id), tile, to_host=to_host)

    def tile(self, pixels: Array, block_id: Shape = ()) -> Any:
        """What `map_overlap` calls with a block and its halo."""
        spans = zip(widened(self.block(block_id), self.depth), self.outer, strict=True)
        held = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in spans)
        return self.function(self._box(block_id), [Block(self.key, held, pixels)])

    def _box(self, block_id: Shape) -> Box:
        """The tile that a block is for."""
        return moved(self.tiles.box([block_id[axis] for axis in self.axes]), self.corner)

    def array(self, source: Node, work: Work, name: str, dtype: Any, *, to_host: bool) -> Any:
        """A Dask array with the input's axes, whose blocks are whatever `function` returns."""
        import dask.array as da

        read, chunks, read_name = origin(source), self.blocks.lengths, f"read-{name.split('-')[-1]}"
        if is_dask(pixels := read.source.pixels):
            blocks = _dask_box(pixels, self.outer).rechunk(chunks, method="tasks")
        elif read.reader:
            meta = np.empty((0,) * len(chunks), read.source.dtype)
            task = functools.partial(self.read, work, to_host)
            blocks = da.map_blocks(task, name=read_name, chunks=chunks, dtype=meta.dtype, meta=meta)
        else:  # views, where from_array would copy the whole image
            views = {(read_name, *i): read.pixels_in(self.block(i)) for i in self.blocks.indices()}
            blocks = da.Array(views, read_name, chunks, meta=pixels)
        lengths = dict(zip(self.axes, self.tiles.lengths, strict=True))
        return da.map_overlap(
            self.tile,
            blocks,
            depth=dict(enumerate(self.depth)),
            boundary="none",
            trim=False,
            allow_rechunk=False,
            align_arrays=False,
            name=name,
            chunks=tuple(lengths.get(axis, (1,)) for axis in range(len(chunks))),
            dtype=dtype,
            meta=da.utils.meta_from_array(blocks, dtype=dtype),
        )


def task_graphs(plan: PassPlan, work: Work, function: OnTile, done: Region) -> Iterator[TaskGraph]:
    """One graph for each window, without what is `done`.

    A tile reads its own halo if it is partly done, or if the store has nothing there.
    """
    from dask.task_spec import Alias

    pass_, setting, resources = plan.pass_, plan.setting, plan.pass_.resources
    to_host = not keeps_blocks_on_gpu(pass_) or (resources.is_local and resources.workers > 1)
    for number, window in enumerate(pieces(whole(plan.grid.counts), setting.window)):
        is_joined = setting.route == "overlap" and any(len(span) > 1 for span in window)
        name, overlap = f"{work.label}-{work.job}{number:x}", None
        if is_joined and done.missing(hull(*_ends(plan, window))):
            overlap = _Overlap.of(plan, window, function)
        tasks, arrays, outputs, joined = {}, list[Any](), dict[Key, Box](), []
        for index in _in_order(window):
            missing = done.missing(box := plan.grid.box(index))
            if overlap and missing == [box] and not work.is_absent(box):
                own = {a: i - s.start for a, i, s in zip(overlap.axes, index, window, strict=True)}
                joined.append((name, *(own.get(axis, 0) for axis in range(len(overlap.outer)))))
                outputs[joined[-1]] = box
                continue
            for part in missing:
                key = (f"{name}f", *(span.start for span in part))
                tasks[key], outputs[key] = _own_halo(key, pass_.root, part, function, arrays), part
        keys = joined + [(each.name, *(0,) * each.ndim) for each in arrays]
        if overlap and joined:
            arrays.append(overlap.array(pass_.root.sources[0], work, name, float, to_host=to_host))
        tasks |= _optimised(arrays, keys) if arrays else {}
        # Dask leaves an alias where it has fused a task with those before it.
        targets = {k: tasks[k].target for k in joined if isinstance(tasks[k], Alias)}
        yield TaskGraph(tasks, {targets.get(key, key): box for key, box in outputs.items()})


def _ends(plan: PassPlan, window: Box) -> list[Box]:
    """The first and the last tile of a window."""
    return [plan.grid.box([span[end] for span in window]) for end in (0, -1)]


def _in_order(window: Box) -> Iterator[Shape]:
    order = window_order(tuple(map(len, window)))
    places = np.argsort(order).tolist()
    for turned in itertools.product(*(window[axis] for axis in order)):
        yield tuple(turned[place] for place in places)


def _optimised(arrays: list[Any], keys: list[Key]) -> dict[Key, Any]:
    from dask.highlevelgraph import HighLevelGraph

    graph = HighLevelGraph.merge(*(array.__dask_graph__() for array in arrays))
    return as_tasks(arrays[0].__dask_optimize__(graph, keys))


def _own_halo(key: Key, root: Node, box: Box, function: OnTile, arrays: list[Any]) -> Any:
    """The task of a tile that fetches its own halo. `arrays` gets the Dask arrays that it uses."""
    from dask.task_spec import Task, TaskRef

    places, given = [], []
    for node, held in reads(demands(root, box)):
        read = origin(node)
        if is_dask(read.source.pixels):
            arrays.append(_dask_box(read.source.pixels, held).rechunk(-1, method="tasks"))
            given.append(TaskRef((arrays[-1].name, *(0,) * len(held))))
        elif read.reader is None:
            given.append(read.pixels_in(held))
        places += [(node.key, held)] * (read.reader is None)
    return Task(key, functools.partial(_with_blocks, function, box, places), *given)


def _with_blocks(function: OnTile, box: Box, places: list[tuple[int, Box]], *given: Array) -> Any:
    return function(box, [Block(*place, each) for place, each in zip(places, given, strict=True)])


def _dask_box(pixels: Any, box: Box) -> Any:
    """A box of a Dask array, which repeats where the box sticks out of it."""
    import dask.array as da

    for axis, (span, length) in enumerate(zip(box, pixels.shape, strict=True)):
        if span != range(length):
            laps = (folded((lap,), (length,)) for lap in cut_at_multiples(span, length))
            before = (slice(None),) * axis
            pixels = da.concatenate([pixels[*before, *slices(lap)] for lap in laps], axis)
    return pixels


def lazy_array(plan: PassPlan, work: Work) -> Any:
    """The result of a pass as a Dask array. Its one window is the whole image."""
    import dask.array as da
    from dask.highlevelgraph import HighLevelGraph

    root, source, name = plan.pass_.root, plan.pass_.root.sources[0], f"{work.label}-{work.job}"
    if all(root.spec.shape):
        index = tuple(slice(None) if a in root.spec.axes else None for a in source.spec.axes)
        function = functools.partial(_lazy_block, work, index)
        if overlap := _Overlap.of(plan, whole(plan.grid.counts), function):
            overlap = replace(overlap, has_progress=False)
            array = overlap.array(source, work, name, root.spec.dtype, to_host=True)
            return array[tuple(0 if each is None else each for each in index)]
    tasks, arrays, function = (
        dict[Key, Any](),
        list[Any](),
        functools.partial(_lazy_block, work, ()),
    )
    for at in plan.grid.indices():
        tasks[name, *at] = _own_halo((name, *at), root, plan.grid.box(at), function, arrays)
    graph = HighLevelGraph.from_collections(name, tasks, arrays)
    like = np.empty(0) if plan.pass_.source.reader else plan.pass_.source.pixels
    meta = da.utils.meta_from_array(like, len(root.spec.shape), root.spec.dtype)
    return da.Array(graph, name, plan.grid.lengths, meta=meta)


def _lazy_block(work: Work, index: Any, box: Box, blocks: list[Block]) -> Array:
    """No task knows the totals. The warning is the same for every block, so it is shown once."""
    result = work.run(box, blocks, stays=work.is_on_gpu(blocks))
    if result.counts.clipped or result.counts.nans or result.counts.moved:
        import distributed

        fix = advice(last_stage(work.root))
        message = f"Some pixels were clipped, NaN or moved off the nodata value. {fix}"
        distributed.warn(message, PipelineWarning)
    return result.pixels[index]

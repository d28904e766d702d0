"""A pass: nodes that are computed together, tile by tile, without storing what lies between."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from pipeline.backends import projection
from pipeline.core.dtypes import DType
from pipeline.core.geometry import Box, Shape, ceil_div, round_up, size_of, whole
from pipeline.formats import Source, is_dask
from pipeline.graph import Crop, Filter, Node, Read, Reduction, lineage, origin
from pipeline.graph.evaluate import demands, reads
from pipeline.graph.filter import takes_mask
from pipeline.graph.holes import with_mask
from pipeline.graph.project import Project
from pipeline.graph.store import Store
from pipeline.plan.stand_ins import Kept, PendingStore, State
from pipeline.storage.codecs import Compressor


@dataclass(frozen=True)
class Resources:
    """What a job may use. The figures are those of the smallest worker."""

    device: Literal["cpu", "gpu"]
    description: str  # the device's name, or why it is not a GPU
    names: tuple[str, ...]  # of the workers: addresses, or in one process the numbers of its GPUs
    threads: int
    memory: int
    device_memory: int = 0
    nvcomp: bool = False
    gpu_limit: int | None = None  # the user's cap on what the job allocates on each GPU
    is_local: bool = False  # whether the workers are threads of this process
    is_adaptive: bool = False  # whether the cluster grows when it is given more tasks
    # If these are what one thread has for a small image of a stream: the id that stops its work.
    stream: str | None = None
    reserved: int = 0  # bytes of `memory` that hold coarse grids for as long as the job runs

    @property
    def workers(self) -> int:
        return len(self.names)


class Target(NamedTuple):
    """The layout of an array that a pass writes."""

    chunks: Shape
    unit: Shape  # what one file holds
    compressor: Compressor = None
    encoder_bytes: int = 0  # the tables of one thread's encoder
    encoder_copies: int = 0  # of a batch, that it holds beside the encoded one


class Level(NamedTuple):
    """A smaller level of the result, which the pass can make from tiles that it still holds."""

    node: Node  # a `Downsample` of the level before
    unit: Shape


class InputAxis(NamedTuple):
    """How an axis of the result lies in the main input: pixel i is at offset + i * scale."""

    offset: int
    scale: int
    length: int
    chunk: int


@dataclass(frozen=True, eq=False)
class Pass:
    """It writes `root` to `target`, or reduces it. With neither, it fills an array in memory."""

    root: Node
    resources: Resources
    target: Target | None = None
    levels: tuple[Level, ...] = ()
    reduction: Reduction | None = None
    is_lazy: bool = False  # whether the result is a Dask array
    staged: frozenset[int] = frozenset()  # the keys of the nodes that inner passes compute
    is_inner: bool = False  # whether it is such a pass, whose result stays on the device
    store: Store | None = None  # if later passes read its result
    _costs: dict[Shape, tuple[list[tuple[Node, Box]], int, int]] = field(
        default_factory=dict, init=False
    )
    _reads: dict[Shape, list[tuple[Node, Box]]] = field(default_factory=dict, init=False)

    @property
    def shape(self) -> Shape:
        return self.root.spec.shape

    @property
    def dtype(self) -> DType:
        return self.root.spec.dtype

    @cached_property
    def unit(self) -> Shape:
        """What tiles are made of: whole files of the output, and whole blocks of the last op."""
        return self.in_blocks(self.target.unit if self.target else (1,) * len(self.shape))

    def in_blocks(self, shape: Shape) -> Shape:
        """A block is a multiple of any chunks that it is written in, or spans its axis."""
        return tuple(map(round_up, self.root.op.block or shape, shape))

    @cached_property
    def least_block(self) -> Shape:
        """The block of the last op that has one, if it is on the result's grid."""
        nodes = self.root.nodes[::-1] if self.keeps_grid else (self.root,)
        return next((n.op.block for n in nodes if n.op.block and n.spec.shape == self.shape), ())

    @cached_property
    def source(self) -> Source:
        """The main input."""
        return origin(self.root).source

    @cached_property
    def by_dask(self) -> bool:
        """Whether an input or the result is a Dask array, whose blocks Dask looks after."""
        return self.is_lazy or any(is_dask(origin(n).source.pixels) for n in self.root.sources)

    @cached_property
    def keeps_grid(self) -> bool:
        """Whether a tile lies on the main input, or on whole bins of it, and needs only a halo."""
        return not self.staged and all(node.op.keeps_grid for node in self.root.nodes)

    @cached_property
    def can_overlap(self) -> bool:
        """Whether `map_overlap` can join the main input's blocks, while tiles read the others."""
        main, *others = self.root.sources
        is_once = sum(node is main for node, _ in self.held((1,) * len(self.shape))) <= 1
        return self.keeps_grid and is_once and all(origin(node).reader for node in others)

    @cached_property
    def volume(self) -> int:
        """The pixels of the result, or of an image on the way to it if that is larger."""
        own = self.pixels(self.shape)
        if self.keeps_grid:
            return own
        needed = demands(self.root, whole(self.shape)).values()
        return max([own, *(sum(map(size_of, boxes)) for boxes in needed)])

    @cached_property
    def density(self) -> int:
        """How many pixels the pass itself works on for each of the result, as in a projection."""
        needed = {} if self.keeps_grid else demands(self.root, whole(self.shape), self.staged)
        most = max([1, *(sum(map(size_of, boxes)) for boxes in needed.values())])
        return max(most // self.pixels(self.shape), 1)

    @cached_property
    def halo(self) -> Shape:
        """The sum of the halos along the path from a source that has the widest."""
        halos: dict[int, Shape] = {}

        def inherited(node: Node, source: Node, axis: int, letter: str) -> int:
            """A halo becomes fewer pixels where an op makes the image coarser."""
            old, new = source.spec.length(letter), node.spec.length(letter)
            halo = halos[source.key][axis]
            return halo if node.op.keeps_grid or new >= old else ceil_div(halo * new, old)

        for node in self.root.nodes:
            halos[node.key] = tuple(
                node.op.halo.get(letter, 0)
                + max((inherited(node, each, axis, letter) for each in node.inputs), default=0)
                for axis, letter in enumerate(self.root.spec.axes)
            )
        return halos[self.root.key]

    @cached_property
    def wraps(self) -> tuple[bool, ...]:
        """For each axis, whether a halo comes from the far side of the main input."""
        spec = self.root.sources[0].spec
        corner = demands(self.root, whole(tuple(min(length, 1) for length in self.shape)))
        boxes = corner.get(self.root.sources[0], [])
        axes = map(spec.axes.find, self.root.spec.axes)
        return tuple(axis >= 0 and any(box[axis].start < 0 for box in boxes) for axis in axes)

    @property
    def geometry(self) -> str:
        """Everything that a plan depends on, apart from the steps and the resources."""
        readers = (origin(node).reader for node in self.root.sources)
        layouts = [
            (each.chunks, each.makes_copies, files and (files.unit, files.compressor))
            for each in filter(None, readers)
            for files in [each.batched_files]
        ]
        specs = [
            (n.spec.shape, n.spec.dtype.str, n.spec.axes, n.spec.holes) for n in self.root.nodes
        ]
        levels = [(level.node.spec.shape, level.unit) for level in self.levels]
        last = type(self.root.op), self.root.op.block, self._factors(len(levels))
        return repr([specs, layouts, self.halo, self.target, levels, last])

    def underlying(self, box: Box) -> Box:
        """The box of the main input that lies under `box`, without a halo."""
        for node in lineage(self.root)[:0:-1]:
            box = node.op.underlying(box)[0]
        return box

    @cached_property
    def input_axes(self) -> tuple[InputAxis, ...]:
        spec, reader, found = self.root.sources[0].spec, self.source.reader, []
        under = self.underlying(whole(self.shape))
        for letter, length in zip(self.root.spec.axes, self.shape, strict=True):
            if (at := spec.axes.find(letter)) < 0:
                found.append(InputAxis(0, 1, length, 1))
                continue
            scale, chunk = (
                ceil_div(len(under[at]), max(length, 1)),
                reader.chunks[at] if reader else 1,
            )
            found.append(InputAxis(under[at].start, max(scale, 1), spec.shape[at], chunk))
        return tuple(found)

    @cached_property
    def read_chunk(self) -> Shape | None:
        """The part of the result that one input chunk lies under. None if the input is no store."""
        chunks = tuple(ceil_div(axis.chunk, axis.scale) for axis in self.input_axes)
        return chunks if self.source.reader else None

    def pixels(self, shape: Shape) -> int:
        return max(1, math.prod(map(min, shape, self.shape)))

    def typical(self, shape: Shape) -> Box:
        """The middle tile, if the result is cut into tiles of this shape."""
        pairs = zip(shape, self.shape, strict=True)
        return tuple(range(n)[max(n // own - 1, 0) // 2 * own :][:own] for own, n in pairs)

    def streamed(self, shape: Shape) -> list[tuple[Node, Box]]:
        """What a typical tile reads of the sources, inner passes included."""
        if shape not in self._reads:
            self._reads[shape] = reads(demands(self.root, self.typical(shape)))
        return self._reads[shape]

    def streamed_bytes(self, shape: Shape) -> int:
        return _bytes(self.streamed(shape))

    def decoded_bytes(self, shape: Shape) -> int:
        """Like `streamed_bytes`, but a chunk that a tile touches counts whole."""
        total = 0
        for node, box in self.streamed(shape):
            reader, size = origin(node).reader, size_of(box)
            if reader:
                size = reader.chunks_in(box) * math.prod(map(min, reader.chunks, reader.shape))
            total += size * node.spec.dtype.itemsize
        return total

    def held(self, shape: Shape) -> list[tuple[Node, Box]]:
        """What a box of this shape needs of the sources and the staged nodes.

        The box is taken where it has the most room for a halo.
        """
        return self._cost(shape)[0]

    def input_bytes(self, shape: Shape) -> int:
        return self._cost(shape)[1]

    def scratch_bytes(self, shape: Shape) -> int:
        """What the ops allocate to compute a box of this shape."""
        return self._cost(shape)[2]

    @cached_property
    def input_bytes_per_pixel(self) -> float:
        return max(self.input_bytes(self.shape), 1) / self.pixels(self.shape)

    def _cost(self, shape: Shape) -> tuple[list[tuple[Node, Box]], int, int]:
        if shape not in self._costs:
            pairs, device = zip(shape, self.shape, strict=True), self.resources.device
            box = tuple(range(n)[max(n - own, 0) // 2 :][:own] for own, n in pairs)
            needed = demands(self.root, box, self.staged)
            held = reads(needed, self.staged)
            computed = (node for node in needed if node.key not in self.staged)
            scratch = sum(
                node.op.memory(each, device) for node in computed for each in needed[node]
            )
            self._costs[shape] = held, _bytes(held), scratch
        return self._costs[shape]

    def sub_tile_unit(self, levels: int) -> Shape:
        """Sub-tiles are whole chunks of the output, and whole bins of its first smaller level."""
        chunks = self.target.chunks if self.target else (1,) * len(self.shape)
        return tuple(map(math.lcm, chunks, self._factors(1))) if levels else self.in_blocks(chunks)

    def levels_within(self, tile: Shape) -> int:
        """How many of `levels` can be made from such tiles, so that each file has one writer."""
        for count, level in enumerate(self.levels, 1):
            units = zip(tile, self.shape, self._factors(count), level.unit, strict=True)
            is_aligned = all(own >= n or own % (f * unit) == 0 for own, n, f, unit in units)
            box = tuple(range(length - 1, length) for length in level.node.spec.shape)
            for each in self.levels[count - 1 :: -1]:  # the last bin may be a larger one
                (box,) = each.node.op.required(box)
            cuts = zip(box, self.sub_tile_unit(1) if count == 1 else tile, strict=True)
            if not is_aligned or any(span[0] // step != span[-1] // step for span, step in cuts):
                return count - 1
        return len(self.levels)

    def level_bytes(self, tile: Shape, number: int) -> int:
        """Of one tile on this level, where 0 is the result itself."""
        return self.pixels(tile) * self.dtype.itemsize // math.prod(self._factors(number))

    def _factors(self, number: int) -> Shape:
        first = (1,) * len(self.shape)
        for level in self.levels[:number]:
            (bin_,) = level.node.op.underlying(whole((1,) * len(first)))
            first = tuple(factor * len(span) for factor, span in zip(first, bin_, strict=True))
        return first

    def reading(self, source: Source) -> "Pass":
        """This pass with `source` as the state that a loop has left."""

        def replaced(node: Node) -> Node:
            return node.with_op(State(source)) if isinstance(node.op, State) else node

        return self.rewritten(replaced)

    def keeping(self, node: Node) -> "Pass":
        """This pass with an array, which is still to be filled, in place of a node."""
        blank = np.broadcast_to(np.zeros((), node.spec.dtype), node.spec.shape)
        kept = Node(Kept(Source(blank)), (), node.spec, node.key)
        return self.rewritten(lambda each: kept if each.key == node.key else each)

    def up_to_stores(self) -> "Pass":
        """This pass with a source in place of each `Store`, and so without what leads up to it."""
        stores = {node.key: node for node in self.root.nodes if isinstance(node.op, Store)}

        def change(node: Node) -> Node:
            if node.key in stores:
                return Node(PendingStore.of(stores[node.key]), (), node.spec, node.key)
            if isinstance(op := node.op, Filter) and node.inputs[0].key in stores:
                # The result must be a copy, and not the stored pixels themselves.
                return node.with_op(dataclasses.replace(op, has_work=True))
            return node

        return self.rewritten(change) if stores else self

    def rewritten(self, change: Callable[[Node], Node]) -> "Pass":
        return dataclasses.replace(self, root=self.root.rewritten(change))


def _bytes(held: Iterable[tuple[Node, Box]]) -> int:
    """A staged projection also holds its running totals."""
    total = 0
    for node, box in held:
        op, each = node.op, node.spec.dtype.itemsize
        each += projection.state_bytes(op.method, op.source) if isinstance(op, Project) else 0
        total += size_of(box) * each
    return total


def fused(root: Node) -> Node:
    """Rewrite a `finished` graph so that it runs in one go.

    Only the last steps round, and the first ones get the input joined with its mask.
    """
    last = root
    while isinstance(last.op, Crop):
        last = last.inputs[0]
    rounded = {node.key for node in root.nodes} - {node.key for node in last.upstream}

    def change(node: Node) -> Node:
        op, inputs, spec = node.op, node.inputs, node.spec
        if isinstance(op, Filter) and op.chain.stages[-1].holes and takes_mask(inputs[0].spec):
            inputs = (with_mask(inputs[0]),)
        if node.key not in rounded and spec.unrounded is not None:
            spec = dataclasses.replace(spec, dtype=spec.unrounded)
        if node.key not in rounded and isinstance(op, Filter):
            op = op.unrounded()
        elif isinstance(op, Filter) and (result := _as_result(op, inputs[0])):
            op, inputs = dataclasses.replace(op, has_work=False), (result,)
        return Node(op, inputs, spec, node.key)

    return root.rewritten(change)


def _as_result(last: Filter, node: Node) -> Node | None:
    """The node before a `Filter` that only rounds, if it can give the result by itself."""
    (stage, *others), dtype = last.chain.stages, last.chain.dtype
    is_marked = stage.holes and repr(stage.holes.mark) != "nan"
    if others or stage.primitives or is_marked or isinstance(node.op, Read | Crop):
        return None
    if node.spec.dtype == dtype:
        return node
    op = None if stage.holes or node.inputs[0].spec.dtype != dtype else node.op.rounded(dtype)
    spec = dataclasses.replace(node.spec, dtype=dtype)
    return Node(op, node.inputs, spec, node.key) if op else None

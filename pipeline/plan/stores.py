"""Cutting a graph into passes at the steps on objects, whose pixels depend on the whole image."""

import dataclasses
import itertools
import math
from dataclasses import dataclass

from pipeline.backends.objects.space import Space
from pipeline.core.geometry import Shape, ceil_div
from pipeline.graph import Node
from pipeline.graph.objects.distance import Distance
from pipeline.graph.objects.pieces import Objects, Pieces, Renumber
from pipeline.graph.store import Store
from pipeline.plan.passes import Pass, Resources

# The chunks of a stored image, by the number of axes in which its objects extend.
_CHUNKS = {1: (2**20,), 2: (1024, 1024), 3: (64, 128, 128)}
_CHUNK = 2**20  # pixels
# Pixels of a cell. A larger one has fewer seams, and a smaller one keeps more cores busy.
_LARGEST_CELL, _SMALL_CELL, _LEAST_CELL = {"cpu": 2**22, "gpu": 2**26}, 2**18, 2**12
_HALOS_IN_A_CELL = 4
_BYTES_IN_WORK = 256  # of memory for each pixel of a cell or of a bundle of lines
_LARGEST_BUNDLE = {"cpu": 2**26, "gpu": 2**29}  # pixels of whole planes, for a distance transform
_SHARE_FOR_AN_ARRAY = 8  # One that is kept in the client may take its memory divided by this,
_SENT_ARRAY = 2**25  # or so many bytes if it has to travel to a cluster and back.


def with_stores(pass_: Pass, tile: Shape | None) -> Pass:
    """No cell is larger than a `tile` that the user has given."""
    numbers = itertools.count()

    def change(node: Node) -> Node:
        if not (isinstance(node.op, Objects | Distance) and all(node.spec.shape)):
            return node
        own = _by_letter(tile, pass_.root.spec.axes, node)
        cutter = _Cutter(pass_, node, own, f"{next(numbers)}")
        return cutter.objects(node.op) if isinstance(node.op, Objects) else cutter.distance(node.op)

    if not any(isinstance(node.op, Objects | Distance) for node in pass_.root.nodes):
        return pass_
    return pass_.rewritten(change)


def _by_letter(tile: Shape | None, axes: str, node: Node) -> Shape:
    given = dict(zip(axes, tile or (), strict=False))
    return tuple(
        min(given.get(a, n), n) for a, n in zip(node.spec.axes, node.spec.shape, strict=True)
    )


def least_block(space: Space, most: Shape | None = None, size: int = _CHUNK) -> Shape:
    """A compact block of at most `size` pixels, that is nowhere longer than `most`."""
    most = tuple(max(min(pair), 1) for pair in zip(space.shape, most or space.shape, strict=True))
    sides = dict(zip(space.axes, _CHUNKS[len(space.axes)], strict=True))
    block = [min(sides.get(axis, 1), length) for axis, length in enumerate(most)]
    while math.prod(block) > size:
        longest = block.index(max(block))
        block[longest] = ceil_div(block[longest], 2)
    return _doubled(tuple(block), space, most, size)


def _doubled(block: Shape, space: Space, most: Shape, size: int) -> Shape:
    """Double the shortest side for as long as the block fits. Then add further groups to it."""
    sides = list(block)

    def can_grow(axis: int) -> bool:
        longer = min(2 * sides[axis], space.shape[axis])
        return (
            sides[axis] < longer <= most[axis] and math.prod(sides) // sides[axis] * longer <= size
        )

    for axes in (space.axes, space.others):
        while growing := [axis for axis in reversed(axes) if can_grow(axis)]:
            axis = min(growing, key=sides.__getitem__)
            sides[axis] = min(2 * sides[axis], space.shape[axis])
    return tuple(sides)


def affordable(resources: Resources) -> int:
    """The pixels of a block that leaves room for several like it, and for the steps before."""
    memory = resources.device_memory if resources.device == "gpu" else resources.memory
    return max(memory // _BYTES_IN_WORK, _LEAST_CELL)


@dataclass(frozen=True)
class _Cutter:
    job: Pass
    node: Node
    tile: Shape
    name: str

    @property
    def _cell_pixels(self) -> int:
        resources, pixels = self.job.resources, math.prod(self.node.spec.shape)
        shares = resources.workers * (resources.threads if resources.device == "cpu" else 1)
        even = max(pixels // shares, _SMALL_CELL)
        return min(even, _LARGEST_CELL[resources.device], affordable(resources))

    def objects(self, op: Objects) -> Node:
        rule, node, size = op.rule, self.node, self._cell_pixels
        with_halos = math.prod(max(_HALOS_IN_A_CELL * halo, 1) for halo in rule.halo)
        size = min(max(size, with_halos), affordable(self.job.resources))
        chunks = least_block(rule.space, self.tile, min(size, _CHUNK))
        if (cell := _doubled(chunks, rule.space, self.tile, size)) == node.spec.shape:
            return self._stored(Node.of(op, *node.inputs), "result", rule.doing, chunks, like=node)
        pieces = Pieces(rule, cell, node.spec.axes)
        stored = self._stored(Node.of(pieces, *node.inputs), "pieces", rule.doing, chunks)
        return dataclasses.replace(node, op=Renumber(rule, chunks), inputs=(stored,))

    def distance(self, op: Distance) -> Node:
        """Each pass takes as many axes as it can while its tiles stay of a handy size."""
        resources, space = self.job.resources, Space(op.shape, tuple(sorted(op.sizes)))
        room = 8 * affordable(resources)  # One bundle of lines at a time will do.
        size = _CHUNK
        while True:
            chunks = least_block(space, self.tile, size)
            if size <= _LEAST_CELL or all(_bundle(op, [a], chunks) <= room for a in op.sizes):
                break
            size //= 2
        stages: list[list[int]] = []
        for axis in op.sizes:
            axes = [*stages[-1], axis] if stages else []
            is_cut = any(self.tile[each] < op.shape[each] for each in axes)
            # The planes of a bundle are shared among the cores, so there must be enough of them.
            is_shared = _bundle(op, axes, (1,) * len(chunks)) <= self._cell_pixels * (
                resources.device == "cpu" or 8
            )
            most = min(_LARGEST_BUNDLE[resources.device], room // 4)
            if axes and is_shared and not is_cut and _bundle(op, axes, chunks) <= most:
                stages[-1] = axes
            else:
                stages.append([axis])
        (node,), done = self.node.inputs, ""
        for stage in op.in_stages(stages):
            letters = "".join(node.spec.axes[axis] for axis in stage.sizes)
            done, like = done + letters, self.node if stage.unit else None
            doing = f"finding distances along {letters[::-1]}"
            node = self._stored(Node.of(stage, node), done, doing, chunks, like)
        return node

    def _stored(
        self, node: Node, part: str, doing: str, chunks: Shape, like: Node | None = None
    ) -> Node:
        """The `Store` takes the place of `like`. A save keeps even a small image in files."""
        resources, spec = self.job.resources, node.spec
        most = resources.memory // _SHARE_FOR_AN_ARRAY
        most = most if resources.is_local or resources.stream else min(most, _SENT_ARRAY)
        is_saved = self.job.target and not resources.stream
        in_files = is_saved or math.prod(spec.shape) * spec.dtype.itemsize > most
        table = node.op.table if isinstance(node.op, Pieces) else None
        op = Store(f"{self.name}-{part}", doing, spec.shape, chunks if in_files else None, table)
        return dataclasses.replace(like, op=op, inputs=(node,)) if like else Node.of(op, node)


def _bundle(op: Distance, axes: list[int], chunks: Shape) -> int:
    """The pixels of the smallest tile that holds whole lines along these axes."""
    return math.prod(op.shape[axis] if axis in axes else n for axis, n in enumerate(chunks))

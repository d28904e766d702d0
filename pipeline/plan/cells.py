"""Choosing the blocks in which objects are found, and the chunks of the images between passes."""

import math
from dataclasses import dataclass

from pipeline.backends.objects.space import Space
from pipeline.core.geometry import Shape, ceil_div, round_up
from pipeline.graph import Node
from pipeline.plan.passes import Pass, Resources

# Chunks, by the number of axes in which objects extend. Other sizes here are in pixels.
_CHUNKS = {1: (2**20,), 2: (1024, 1024), 3: (64, 128, 128)}
_CHUNK, _LEAST_CHUNK = 2**20, 2**12
# A larger cell has fewer seams. But a CPU's allocator reuses only small arrays, and a small image
# needs several cells to keep the cores busy.
_LARGEST_CELL, _SMALL_CELL = {"cpu": 2**22, "gpu": 2**26}, 2**18
_HALOS_IN_A_CELL, _THINNEST = 4, 8
# In bytes. They leave room for several cells at once, and for the steps that come before.
_MEMORY_PER_CELL_PIXEL, _MEMORY_PER_TILE_PIXEL = 256, 32
_LARGEST_SLAB = {"cpu": 2**26, "gpu": 2**29}  # of whole planes, for a distance transform


@dataclass(frozen=True)
class Cells:
    """Its blocks are compact, and nowhere longer than `most`."""

    space: Space
    most: Shape
    resources: Resources

    @classmethod
    def of(cls, node: Node, space: Space, tile: Shape, resources: Resources) -> "Cells":
        """If the input is stored plane by plane, the planes under one cell must fit in memory."""
        cells = cls(space, tile, resources)
        chunk = Pass(node, resources).up_to_stores().read_chunk
        while chunk and math.prod(map(round_up, cell := cells.cell(), chunk)) > cells._tile_pixels:
            axis = max(space.axes, key=lambda each: cell[each] / chunk[each])
            if cell[axis] < 2 * max(chunk[axis], _THINNEST):
                break
            most = (*cells.most[:axis], cell[axis] // 2, *cells.most[axis + 1 :])
            cells = cls(space, most, resources)
        return cells

    @property
    def _memory(self) -> int:
        on_gpu = self.resources.device == "gpu"
        return self.resources.device_memory if on_gpu else self.resources.memory

    @property
    def _tile_pixels(self) -> int:
        return self._memory // _MEMORY_PER_TILE_PIXEL

    def _cell_pixels(self, halo: Shape = ()) -> int:
        resources = self.resources
        cores = resources.threads if resources.device == "cpu" else 1
        even = max(math.prod(self.space.shape) // (resources.workers * cores), _SMALL_CELL)
        usual = min(
            even,
            _LARGEST_CELL[resources.device],
            2 * self._memory // (_MEMORY_PER_CELL_PIXEL * cores),
        )
        with_halos = math.prod(max(_HALOS_IN_A_CELL * each, 1) for each in halo)
        return max(
            min(max(usual, with_halos), self._memory // _MEMORY_PER_CELL_PIXEL), _LEAST_CHUNK
        )

    def cell(self, halo: Shape = ()) -> Shape:
        """It is made of whole `chunks`."""
        return self._doubled(self.chunks(), self._cell_pixels(halo))

    def chunks(self, size: int = _CHUNK) -> Shape:
        size = min(size, self._cell_pixels())
        sides = dict(zip(self.space.axes, _CHUNKS[len(self.space.axes)], strict=True))
        block = [min(sides.get(axis, 1), length) for axis, length in enumerate(self.most)]
        while math.prod(block) > size:
            longest = block.index(max(block))
            block[longest] = ceil_div(block[longest], 2)
        return self._doubled(tuple(block), size)

    def _doubled(self, block: Shape, size: int) -> Shape:
        """Double the shortest side for as long as the block fits. Then add further groups to it."""
        sides, shape = list(block), self.space.shape

        def can_grow(axis: int) -> bool:
            longer = min(2 * sides[axis], shape[axis])
            fits = math.prod(sides) // sides[axis] * longer <= size
            return fits and sides[axis] < longer <= self.most[axis]

        for axes in (self.space.axes, self.space.others):
            while growing := [axis for axis in reversed(axes) if can_grow(axis)]:
                axis = min(growing, key=sides.__getitem__)
                sides[axis] = min(2 * sides[axis], shape[axis])
        return tuple(sides)

    def chunks_for_lines(self) -> Shape:
        """Chunks of which a row along any axis fits in one tile, as a distance transform needs."""
        size = _CHUNK
        while size > _LEAST_CHUNK:
            chunks = self.chunks(size)
            if all(self._bundle([axis], chunks) <= self._tile_pixels for axis in self.space.axes):
                break
            size //= 2
        return self.chunks(size)

    def stages(self, chunks: Shape) -> list[list[int]]:
        """The axes of each pass of a distance transform. It has several if its tiles allow."""
        device, stages = self.resources.device, list[list[int]]()
        for axis in reversed(self.space.axes):
            axes = [*stages[-1], axis] if stages else []
            is_cut = any(self.most[each] < self.space.shape[each] for each in axes)
            fits = self._bundle(axes, chunks) <= min(_LARGEST_SLAB[device], self._tile_pixels // 4)
            # One core takes at least a whole plane or volume, so those must be small.
            is_shared = (
                device == "gpu" or self._bundle(axes, (1,) * len(chunks)) <= self._cell_pixels()
            )
            if axes and fits and is_shared and not is_cut:
                stages[-1] = axes
            else:
                stages.append([axis])
        return stages

    def _bundle(self, axes: list[int], chunks: Shape) -> int:
        """The pixels of the smallest tile that holds whole lines along these axes."""
        return math.prod(self.space.shape[a] if a in axes else n for a, n in enumerate(chunks))

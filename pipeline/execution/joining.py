"""The tiles of one window on their way through `map_overlap`, and the blocks that wait for them."""

import functools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.dtypes import Array, is_cupy, namespace
from pipeline.core.geometry import Box, Shape
from pipeline.execution.crews import Crew
from pipeline.execution.graph import Fused, OnTile, TileGraphs, Window


class Block(NamedTuple):
    holder: str
    task: Any


class Front:
    """`owner` is the one worker that has this window to itself, or None if all share it."""

    def __init__(self, window: Window, order: Shape, function: OnTile, owner: str | None) -> None:
        self.window, self.owner = window, owner
        self.todo = deque(window.sweep(order))
        self._axis, self._function = order[0], function
        self._blocks: dict[Shape, Block] = {}
        self._waiting: dict[Shape, str] = {}  # tiles whose block is read, but that have not begun
        self._begun: set[Shape] = set()
        self._spent: defaultdict[Shape, list[Shape]] = defaultdict(list)

    @functools.cached_property
    def _graphs(self) -> TileGraphs:
        return TileGraphs(self.window, self._function)

    def holder(self, index: Shape) -> str | None:
        return self._blocks[index].holder if index in self._blocks else self.owner

    def keep_only(self, workers: Sequence[str]) -> None:
        """The blocks of any other are read again if they are needed."""
        self._blocks = {i: block for i, block in self._blocks.items() if block.holder in workers}
        self._waiting = {i: name for i, name in self._waiting.items() if name in workers}
        self.owner = self.owner if self.owner in workers else None

    def drop_blocks(self) -> None:
        self._blocks.clear()
        self._waiting.clear()

    def advance(self) -> None:
        """The first tile is dealt with, so some blocks have no more use."""
        index = self.todo.popleft()
        self._begun.add(index)
        self._waiting.pop(index, None)
        self._spent[self.window.last_neighbour(index)].append(index)
        for done in self._spent.pop(index, ()):
            self._blocks.pop(done, None)

    def start(
        self,
        crew: Crew,
        busy: dict[str, int],
        label: str,
        read: Callable[[Box], Callable[[], Array]],
    ) -> tuple[str, Any, set[str]]:
        """Submit the first tile: its worker, its task, and the others that it needs faces from.

        `busy` has the number of tiles in work for each worker that can be used.
        """
        # Dask leaves a traceback in a cycle while it builds a graph. That keeps this frame until
        # the garbage is collected, so no block may be among its variables.
        return self._submit(self._graphs.of(self.todo[0]), crew, busy, label, read)

    def _submit(
        self,
        graph: tuple[Any, Any, Any],
        crew: Crew,
        busy: dict[str, int],
        label: str,
        read: Callable[[Box], Callable[[], Array]],
    ) -> tuple[str, Any, set[str]]:
        index, (output, tasks, slicers) = self.todo[0], graph
        for needed in sorted(slicers, key=lambda other: (other != index, other)):
            if needed not in self._blocks:
                name = self.owner or self._place(needed, busy)
                if needed not in self._begun:
                    self._waiting[needed] = name
                task = crew.submit(name, "read", read(self.window.block(needed)))
                self._blocks[needed] = Block(name, task)
        worker = self._blocks[index].holder
        inputs, others = {}, set()
        for needed, slicer in slicers.items():
            block, key = self._blocks[needed], TileGraphs.block_key(needed)
            if block.holder == worker:
                inputs[key] = block.task
            else:
                face = _Leaving(Fused({slicer: tasks.pop(slicer)}, slicer, (key,)))
                inputs[slicer] = crew.submit(block.holder, "halo", face, block.task)
                others.add(block.holder)
        tile = _Arriving(Fused(tasks, output, tuple(inputs)))
        return worker, crew.submit(worker, f"overlap-{label}", tile, *inputs.values()), others

    def _place(self, index: Shape, busy: dict[str, int]) -> str:
        """The worker with the least to do. Of several, the one that has the block before this in
        the sweep: the face between those two is as a rule the largest.
        """
        waiting, axis = Counter(self._waiting.values()), self._axis
        before = self.holder((*index[:axis], index[axis] - 1, *index[axis + 1 :]))
        return min(busy, key=lambda name: (busy[name] + waiting[name], name != before))


@dataclass(frozen=True)
class _Leaving:
    """A face for another worker. It goes by the host, as a copy that does not keep the block."""

    face: Fused

    def __call__(self, block: Array) -> Array:
        face = self.face(block)
        return face.get() if is_cupy(face) else np.copy(face, subok=True)


@dataclass(frozen=True)
class _Arriving:
    """A tile, with the faces from other workers put where its own block is."""

    tile: Fused

    def __call__(self, *values: Array) -> Any:
        if resident := [value for value in values if is_cupy(value)]:
            values = tuple(map(namespace(resident[0]).asarray, values))
        return self.tile(*values)

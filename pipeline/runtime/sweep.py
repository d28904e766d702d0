"""Hand out a job's tiles a few at a time, so that nothing grows with the image."""

import functools
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.backends import gather
from pipeline.dtypes import Array, is_cupy, namespace
from pipeline.errors import RunError
from pipeline.geometry import Box, Shape, box_text, slices, whole
from pipeline.plan import Plan
from pipeline.runtime import gpus
from pipeline.runtime.crews import Crew
from pipeline.runtime.graph import Fused, TileGraphs, Window
from pipeline.runtime.work import Receipt, Work
from pipeline.storage import Source

_PATIENCE = 0.25  # seconds between looks at the workers
_WAIT_FOR_A_WORKER = 120
_MOST_LOSSES = 3  # of the worker that has one and the same tile


@dataclass(frozen=True)
class _Running:
    box: Box
    task: Any
    worker: str
    sources: frozenset[str]  # the workers that hold its neighbours' blocks
    joined: bool  # whether it goes through map_overlap


class Sweep:
    """`out` is where results go if they can be put there directly."""

    def __init__(
        self,
        source: Source,
        plan: Plan,
        work: Work,
        crew: Crew,
        on_tile: Callable[[Receipt], None],
        out: Array | None = None,
    ) -> None:
        self._source, self._plan, self._work = source, plan, work
        self._crew, self._on_tile, self._out = crew, on_tile, out
        self._label = "filter-and-write" if work.writer else "filter"
        self._running: dict[futures.Future[Receipt], _Running] = {}
        self._again: deque[Box] = deque()
        self._losses: Counter[Box] = Counter()
        self._blocks: dict[Shape, tuple[str, Any]] = {}  # of this window: the holder, and the task
        self._promised: dict[Shape, str] = {}  # tiles whose block is read, but that have not begun
        self.gave_up_overlap = False

    def run(self) -> None:
        try:
            for window in Window.all_of(self._plan):
                self._sweep(window)
            while self._running or self._again:
                self._start_again()
                self._collect()
        finally:
            for fetching in self._running:
                fetching.cancel()
            if self._running:
                self._crew.cancel(each.task for each in self._running.values())
            self._running.clear()
            self._blocks.clear()
            self._crew.close()

    def _sweep(self, window: Window) -> None:
        graphs = functools.cache(lambda: TileGraphs(window, self._function(may_split=False)))
        spent: defaultdict[Shape, list[Shape]] = defaultdict(list)
        for index in window.sweep(self._work.setting.order):
            self._start_again()
            box = window.tile(index)
            if self._by_overlap and not self._work.is_blank(box):
                self._start_joined(window, graphs(), index)
            else:
                self._start_alone(box)
            self._promised.pop(index, None)
            spent[window.last_neighbour(index)].append(index)
            for done in spent.pop(index, ()):
                self._blocks.pop(done, None)

    @property
    def _by_overlap(self) -> bool:
        return self._plan.route == "overlap" and not self.gave_up_overlap

    def _function(self, *, may_split: bool) -> Callable[..., Receipt]:
        return functools.partial(_filter, self._work, self._out, may_split)

    def _start_again(self) -> None:
        while self._again:
            self._start_alone(self._again.popleft())

    def _start_alone(self, box: Box) -> None:
        """The tile takes its halo from the input."""
        while not (free := [name for name in self._crew.workers() if self._has_room(name)]):
            self._collect()
        worker = min(free, key=self._loads().__getitem__)
        block = None if self._source.reader else self._pixels(self._work.chain.around(box))
        function = functools.partial(self._function(may_split=True), box, block)
        self._watch(box, self._crew.submit(worker, self._label, function), worker, set(), False)

    def _start_joined(self, window: Window, graphs: TileGraphs, index: Shape) -> None:
        """The tile takes its halo from its neighbours' blocks, where it is that holds its own."""
        output, tasks, slicers = graphs.of(index)
        while True:
            if not self._by_overlap:
                return self._start_alone(window.tile(index))
            present = self._crew.workers()
            holder = self._blocks[index][0] if index in self._blocks else ""
            if any(map(self._has_room, [holder] if holder in present else present)):
                break
            self._collect()

        self._blocks = {i: each for i, each in self._blocks.items() if each[0] in present}
        for needed in sorted(slicers, key=lambda other: (other != index, other)):
            if needed not in self._blocks:
                self._read(window, needed, present)
        worker = self._blocks[index][0]
        inputs, sources = {}, set()
        for needed, slicer in slicers.items():
            holder, block = self._blocks[needed]
            if holder == worker:
                inputs[graphs.block_key(needed)] = block
            else:
                face = Fused({slicer: tasks.pop(slicer)}, slicer, (graphs.block_key(needed),))
                inputs[slicer] = self._crew.submit(holder, "halo", _Leaving(face), block)
                sources.add(holder)
        fused = _Arriving(Fused(tasks, output, tuple(inputs)))
        task = self._crew.submit(worker, f"overlap-{self._label}", fused, *inputs.values())
        return self._watch(window.tile(index), task, worker, sources, True)

    def _read(self, window: Window, index: Shape, present: Sequence[str]) -> None:
        """On the worker with the least to do, or on one with little more that has the block before
        it in the sweep: the face between those two is as a rule the largest.
        """
        loads, axis = self._loads(), self._work.setting.order[0]
        worker = min(present, key=loads.__getitem__)
        before = self._blocks.get((*index[:axis], index[axis] - 1, *index[axis + 1 :]))
        if before and loads[before[0]] <= loads[worker] + min(loads[worker], 1):
            worker = before[0]
        box = window.block(index)
        if self._source.reader:
            read = functools.partial(self._work.read, box)
        else:
            read = functools.partial(_same, self._pixels(box))
        self._blocks[index] = worker, self._crew.submit(worker, "read", read)
        self._promised[index] = worker

    def _pixels(self, box: Box) -> Array:
        return gather(self._source.pixels, whole(self._source.shape), box)

    def _has_room(self, worker: str) -> bool:
        return sum(each.worker == worker for each in self._running.values()) < self._lanes

    @property
    def _lanes(self) -> int:
        return self._work.setting.lanes

    def _loads(self) -> Counter[str]:
        return Counter(
            [*(each.worker for each in self._running.values()), *self._promised.values()]
        )

    def _watch(self, box: Box, task: Any, worker: str, sources: set[str], joined: bool) -> None:
        running = _Running(box, task, worker, frozenset(sources), joined)
        self._running[self._crew.fetch(task)] = running

    def _collect(self) -> None:
        """Wait a little for tiles to end, and deal with whatever has happened."""
        if self._running:
            done, _ = futures.wait(self._running, _PATIENCE, futures.FIRST_COMPLETED)
            for fetching in done:
                self._settle(fetching, self._running.pop(fetching))
        present = set(self._crew.workers())
        for fetching, each in list(self._running.items()):
            if not present >= {each.worker, *each.sources}:
                fetching.cancel()
                self._crew.cancel([each.task])
                self._lost(self._running.pop(fetching))
        deadline = time.monotonic() + _WAIT_FOR_A_WORKER
        while not self._crew.workers():
            if time.monotonic() > deadline:
                raise RunError(f"The cluster had no usable worker for {_WAIT_FOR_A_WORKER} s.")
            time.sleep(_PATIENCE)

    def _settle(self, fetching: futures.Future[Receipt], each: _Running) -> None:
        try:
            receipt = fetching.result()
        except Exception as error:
            if type(error).__name__ == "KilledWorker":
                return self._lost(each)
            if not (each.joined and gpus.is_out_of_memory(error)):
                raise
            # Blocks that wait on the GPU cannot be cut up. A tile that reads its own halo can.
            self.gave_up_overlap = True
            self._blocks.clear()
            self._promised.clear()
            return self._again.append(each.box)
        return self._on_tile(receipt)

    def _lost(self, each: _Running) -> None:
        self._losses[each.box] += 1
        if self._losses[each.box] > _MOST_LOSSES:
            raise RunError(
                f"The worker with the tile {box_text(each.box)} was lost {_MOST_LOSSES + 1} times, "
                f"last {each.worker}. If it ran out of memory, set a lower memory budget."
            )
        self._again.append(each.box)


def _filter(work: Work, out: Array | None, may_split: bool, box: Box, block: Array) -> Receipt:
    return work.filter(box, block, None if out is None else out[slices(box)], may_split=may_split)


def _same(block: Array) -> Array:
    return block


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

"""Hand out a job's tiles a few at a time, so that nothing grows with the image."""

import functools
import math
import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass
from typing import Any

from pipeline.backends import gather
from pipeline.clusters import gpus
from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box, box_text, slices, whole
from pipeline.core.regions import Region
from pipeline.errors import RunError, brief
from pipeline.execution.crews import Crew, Vigil
from pipeline.execution.graph import Window
from pipeline.execution.joining import Front
from pipeline.execution.work import TileResult, Work
from pipeline.formats import Source
from pipeline.plan import Plan

_PATIENCE = 0.25  # seconds between looks at the workers
_MOST_LOSSES = 3  # of the worker that has one and the same tile

# Tiles in work on each worker, of all the jobs that this process runs side by side.
_load: Counter[str] = Counter()
_counting = threading.Lock()


@dataclass(frozen=True)
class _Running:
    box: Box
    worker: str
    task: Any
    others: set[str] | None  # those it gets faces from; None if it does not go through map_overlap

    @property
    def involved(self) -> set[str]:
        return {self.worker, *(self.others or ())}


class Sweep:
    """`out` is where results go if they can be put there directly. What is `done` is left out.

    A tile that cannot keep to the overlap route, because a worker has left, GPU memory has run out,
    an idle worker takes it over or a part of it is done, reads its own halo instead.
    """

    def __init__(
        self,
        source: Source,
        plan: Plan,
        work: Work,
        crew: Crew,
        on_tile: Callable[[TileResult], None],
        out: Array | None = None,
        done: Region | None = None,
        on_look: Callable[[list[Box]], None] = lambda running: None,
    ) -> None:
        self._source, self._work, self._crew = source, work, crew
        self._on_tile, self._out, self._done = on_tile, out, done or Region()
        self._label, self._on_look = work.label, on_look
        self._windows = (each for each in Window.all_of(plan) if self._done.missing(each.box))
        self._unstarted = plan.tiles * (1 - self._done.size / max(math.prod(plan.shape), 1))
        self._fronts: list[Front] = []
        self._workers: list[str] = []
        self._running: dict[futures.Future[TileResult], _Running] = {}
        self._busy: Counter[str] = Counter()
        self._again: deque[Box] = deque()
        self._losses: Counter[Box] = Counter()
        self.gave_up_overlap = False

    def run(self) -> None:
        finished = False
        try:
            self._look_at_workers()
            while True:
                while self._start_some():
                    pass
                if not self._running:
                    finished = True
                    return
                self._on_look([each.box for each in self._running.values()])
                self._collect()
                self._look_at_workers()
        finally:
            self._cancel(list(self._running))
            self._keep_fronts([])
            self._crew.close(stop=not finished)

    def _start_some(self) -> bool:
        """At most one tile of each window, so that no worker waits long for its first."""
        if not (free := self._free()):
            return False
        if self.gave_up_overlap and any(each.others is not None for each in self._running.values()):
            return False  # until they end, their blocks would crowd smaller tiles out
        if self._again:
            self._start_alone(self._again.popleft(), free[0])
            return True
        self._keep_fronts([front for front in self._fronts if front.todo])
        self._open_windows()
        started = [self._start_next(front) for front in self._fronts]
        return any(started) or self._take_over()

    def _keep_fronts(self, kept: list[Front]) -> None:
        """The others' blocks are freed now, whatever may still refer to those fronts."""
        for front in self._fronts:
            if front not in kept:
                front.drop_blocks()
        self._fronts = kept

    def _free(self) -> list[str]:
        """The workers that have room for a tile, the least busy first."""
        lanes = self._work.setting.lanes
        if len(self._workers) > 1 and self._work.setting.route != "overlap":
            # Or the first worker to come free would take all the last tiles.
            lanes = min(lanes, max(math.ceil(self._unstarted / len(self._workers)), 1))
        free = (name for name in self._workers if self._busy[name] < lanes)
        return sorted(free, key=lambda name: (self._busy[name], _load[name]))

    def _open_windows(self) -> None:
        setting = self._work.setting
        taken = {front.owner for front in self._fronts}
        for owner in self._workers if setting.private else [None]:
            if owner not in taken and (window := next(self._windows, None)):
                self._fronts.append(Front(window, setting.order, self._function(False), owner))

    def _start_next(self, front: Front) -> bool:
        box, holder = front.window.tile(front.todo[0]), front.holder(front.todo[0])
        if (missing := self._done.missing(box)) != [box]:
            self._again += missing
            front.advance()
            return True
        if not (free := [name for name in self._free() if holder in (name, None)]):
            return False
        alone = self._work.setting.route != "overlap" or self.gave_up_overlap
        if alone or self._work.is_blank(box):
            self._start_alone(box, free[0])
        else:
            busy = {name: self._busy[name] for name in self._workers}
            self._watch(_Running(box, *front.start(self._crew, busy, self._label, self._read)))
        front.advance()
        self._unstarted -= 1
        return True

    def _take_over(self) -> bool:
        """A worker for which no window is left takes the last tile of the longest."""
        owners = {front.owner for front in self._fronts}
        idle = [name for name in self._free() if name not in owners]
        if not (self._work.setting.private and idle and self._fronts):
            return False
        front = max(self._fronts, key=lambda each: len(each.todo))
        if len(front.todo) <= self._busy[idle[0]] + 1:
            return False
        for box in self._done.missing(front.window.tile(front.todo.pop())):
            self._start_alone(box, idle[0])
        return True

    def _start_alone(self, box: Box, worker: str) -> None:
        block = None if self._source.reader else self._pixels(self._work.chain.around(box))
        task = self._crew.submit(
            worker, self._label, functools.partial(self._function(True), box, block)
        )
        self._watch(_Running(box, worker, task, None))

    def _function(self, may_split: bool) -> Callable[..., TileResult]:
        return functools.partial(_filter, self._work, self._out, may_split)

    def _read(self, box: Box) -> Callable[[], Array]:
        if self._source.reader:
            return functools.partial(self._work.read, box)
        return functools.partial(_same, self._pixels(box))

    def _pixels(self, box: Box) -> Array:
        return gather(self._source.pixels, whole(self._source.shape), box)

    def _watch(self, running: _Running) -> None:
        self._running[self._crew.fetch(running.task)] = running
        self._count(running.worker, 1)

    def _count(self, worker: str, change: int) -> None:
        self._busy[worker] += change
        with _counting:
            _load[worker] += change

    def _forget(self, fetching: futures.Future[TileResult]) -> _Running:
        running = self._running.pop(fetching)
        self._count(running.worker, -1)
        return running

    def _cancel(self, which: list[futures.Future[TileResult]]) -> list[_Running]:
        cancelled = list(map(self._forget, which))
        if cancelled:
            self._crew.cancel(each.task for each in cancelled)
        return cancelled

    def _collect(self) -> None:
        done, _ = futures.wait(self._running, _PATIENCE, futures.FIRST_COMPLETED)
        for fetching in sorted(done, key=lambda each: each.exception() is not None):
            each = self._forget(fetching)
            try:
                receipt = fetching.result()
            except Exception as error:
                if type(error).__name__ == "KilledWorker":
                    self._lost(each)
                elif each.others is not None and gpus.is_out_of_memory(error):
                    self._give_up_overlap(each)
                elif self._on_gpus and self._crew.drop_broken(each.involved):
                    self._lost(each, f"Its CUDA context broke: {brief(error)}")
                else:
                    raise
            else:
                self._on_tile(receipt)

    @property
    def _on_gpus(self) -> bool:
        return self._work.device == "gpu"

    def _give_up_overlap(self, each: _Running) -> None:
        """Blocks that wait on the GPU cannot be cut up. A tile that reads its own halo can."""
        self.gave_up_overlap = True
        for front in self._fronts:
            front.drop_blocks()
        self._again.append(each.box)

    def _look_at_workers(self) -> None:
        vigil = Vigil()
        while not (present := list(self._crew.workers())):
            vigil.wait()
        if gone := set(self._workers) - set(present):
            stranded = [
                fetching for fetching, each in self._running.items() if gone & each.involved
            ]
            for each in self._cancel(stranded):
                self._lost(each)
            for front in self._fronts:
                front.keep_only(present)
        self._workers = present

    def _lost(self, each: _Running, cause: str = "") -> None:
        self._losses[each.box] += 1
        if self._losses[each.box] > _MOST_LOSSES:
            raise RunError(
                f"The worker with the tile {box_text(each.box)} was lost {_MOST_LOSSES + 1} times, "
                f"last {each.worker}. {cause or 'If it ran out of memory, lower --memory.'}"
            )
        self._again.append(each.box)


def _filter(work: Work, out: Array | None, may_split: bool, box: Box, block: Array) -> TileResult:
    return work.filter(box, block, None if out is None else out[slices(box)], may_split=may_split)


def _same(block: Array) -> Array:
    return block

"""Rounds on tiles that stay with their workers, and on a GPU in its memory.

Each worker has one task's result for the whole leg, its `Shelf`, and the tasks of a round depend on
that and on each other alone. So the scheduler forgets a round when it is over.
"""

import functools
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import Any

from pipeline.backends import Counts
from pipeline.clusters import gpus
from pipeline.core.geometry import Box, slices
from pipeline.errors import RunError
from pipeline.execution import execute
from pipeline.execution.crews import Vigil
from pipeline.execution.iteration import shelves
from pipeline.execution.iteration.engines import Engine, Passes
from pipeline.execution.iteration.shelves import Shelf
from pipeline.execution.iteration.states import Made
from pipeline.execution.work import TileResult, Work
from pipeline.formats import Source
from pipeline.plan.model import LoopPlan

_PATIENCE = 0.25  # seconds between looks at the workers


class WorkerLostError(RunError):
    """And its tiles with it."""


class Resident(Engine):
    streams = False

    def __init__(self, leg: LoopPlan, passes: Passes, state: Source) -> None:
        assert leg.resident
        self._plan, self._passes, self._state = passes.staffed(leg.resident), passes, state
        self.depth, self._work = leg.depth_of(leg.resident), Work.of(self._plan, state.reader)
        self._crew = execute.crew_for(self._plan, self._work, passes.client)
        self._shelves: dict[str, Any] = {}
        self._at = self._tried = 0  # sweeps since `state`
        self._is_busy = False

    def _open(self) -> None:
        grid, crew, vigil = self._plan._grid, self._crew, Vigil()
        while not (workers := self._passes.present(crew.workers())):
            vigil.wait()
        boxes = list(map(grid.box, grid.indices()))
        self._owners = {box: workers[n * len(workers) // len(boxes)] for n, box in enumerate(boxes)}
        self._moves = shelves.moves(self._work.chain, grid, self._owners)
        for name in dict.fromkeys(self._owners.values()):
            own = {pair: moves for pair, moves in self._moves.items() if name in pair}
            self._shelves[name] = crew.submit(name, "hold", functools.partial(Shelf, name, own))

        def load(box: Box) -> Any:
            pixels = None if self._state.reader else self._state.pixels[slices(box)]
            return self._submit(self._owners[box], "read", shelves.load, box, pixels)

        self._wait(map(load, boxes))

    def _submit(
        self, name: str, label: str, function: Callable[..., Any], *given: Any, needs: Any = ()
    ) -> Any:
        task = functools.partial(function, self._work, *given)
        return self._crew.submit(name, label, task, self._shelves[name], *needs)

    def sweep(self, count: int, weight: int) -> list[float]:
        if not self._shelves:
            self._open()
        watch, counts, at = self._passes.watch, list[Counts](), self._at

        def start(name: str) -> Any:
            senders = [sender for sender, taker in self._moves if taker == name != sender]
            faces = [self._submit(each, "halo", shelves.faces, at, name) for each in senders]
            return self._submit(
                name, self._work.label, shelves.sweep, at, count, senders, needs=faces
            )

        def add(receipts: list[TileResult]) -> None:
            for receipt in receipts:
                counts.append(receipt.counts)
                watch.add(receipt)

        watch.weight = weight
        self._wait(map(start, self._shelves), add)
        if self._passes.on_progress:
            self._passes.on_progress(*watch.progress)
        self._tried = at + count
        return list(Counts.total(counts).changes or [0.0] * count)

    def accept(self) -> None:
        self._at = self._tried

    def state(self) -> Made:
        made, self._passes.watch.weight = self._passes.states.new(), 0

        def add(receipt: TileResult) -> None:
            made.add(receipt)
            self._passes.watch.add(receipt)

        given = shelves.unload, self._at, made.writer
        self._wait(
            (self._submit(name, "write", *given, box) for box, name in self._owners.items()), add
        )
        return made

    def _wait(self, tasks: Iterable[Any], use: Callable[[Any], None] = lambda result: None) -> None:
        crew, self._is_busy = self._crew, True
        running = {crew.fetch(task): task for task in tasks}
        try:
            while running:
                self._passes.watch.see(list(self._owners))
                done, _ = futures.wait(running, _PATIENCE, futures.FIRST_COMPLETED)
                for ended in done:
                    del running[ended]
                    use(self._result(ended))
                # A worker that is retiring is still there, but starts no task.
                self._check_workers(
                    crew.workers() if done else self._passes.present(crew.workers())
                )
        finally:
            if running:
                crew.cancel(running.values())
        self._is_busy = False

    def _result(self, ended: futures.Future[Any]) -> Any:
        try:
            return ended.result()
        except Exception as error:
            if gpus.is_out_of_memory(error):
                raise
            is_broken = self._work.device == "gpu" and self._crew.drop_broken(set(self._shelves))
            if (
                is_broken
                or isinstance(error, shelves.EmptyError)
                or "KilledWorker" in repr(type(error))
            ):
                raise WorkerLostError(f"A worker was lost with its tiles: {error}") from error
            raise

    def _check_workers(self, present: Iterable[str]) -> None:
        if gone := self._shelves.keys() - set(present):
            raise WorkerLostError(f"Worker {min(gone)} was lost with its tiles.")

    def close(self) -> None:
        self._crew.cancel(self._shelves.values())
        self._shelves.clear()
        self._crew.close(stop=self._is_busy)

"""The two ways to carry out a round: as a pass from one state to the next, or on resident tiles.

Both can try a number of sweeps, `accept` the last try, and give the `state` that it has left.
"""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterable
from typing import Any

from pipeline.backends import Counts
from pipeline.core.geometry import Box, hull
from pipeline.diagnostics.meter import TileResult
from pipeline.diagnostics.passes import Role
from pipeline.execution.executor import TaskGraph, WorkerLostError
from pipeline.execution.iteration import resident_tiles
from pipeline.execution.iteration.resident_tiles import ResidentTiles
from pipeline.execution.iteration.states import State, States
from pipeline.execution.runner import Runner
from pipeline.execution.schedulers import Key
from pipeline.execution.work import Work
from pipeline.formats import Source
from pipeline.graph import origin
from pipeline.graph.evaluate import Block, demands, reads
from pipeline.plan import PassPlan
from pipeline.plan.model import LoopPlan
from pipeline.plan.rounds import copying, of_sweeps


def make_state(
    runner: Runner, states: States, plan: PassPlan, source: Source | None, role: Role
) -> State:
    """Run a pass into a new state. `source` takes the place of its input."""
    plan = dataclasses.replace(plan, pass_=plan.pass_.reading(source)) if source else plan
    made = states.new(plan.pass_.root.spec)
    runner.run_pass(plan, made.add, writers=made.writers, out=made.array, role=role)
    return made


class Streaming:
    def __init__(
        self, loop: LoopPlan, runner: Runner, states: States, source: Source | None
    ) -> None:
        assert loop.streaming
        self.plan, self._runner, self._states, self._source = loop.streaming, runner, states, source

    def sweep(self, count: int, weight: int) -> list[float]:
        """Try so many sweeps, and return the largest change in each."""
        plan = of_sweeps(self.plan, count, has_state=self._source is not None)
        self._made = make_state(
            self._runner, self._states, plan, self._source, Role("sweeps", weight)
        )
        return list(self._made.counts.changes or [0.0] * count)

    def accept(self) -> None:
        self._source = self._made.source()

    def state(self) -> State:
        return self._made

    def close(self) -> None:
        pass


class Resident:
    """Each worker keeps its tiles in one task's result for the whole loop.

    The tasks of a round depend only on those and on each other, so the scheduler forgets a round
    when it is over.
    """

    def __init__(
        self, loop: LoopPlan, runner: Runner, states: States, source: Source | None
    ) -> None:
        assert loop.resident
        pass_ = loop.resident.pass_.reading(source) if source else loop.resident.pass_
        self.plan = runner.earlier.completed(dataclasses.replace(loop.resident, pass_=pass_))
        self._runner, self._states, self._has_state = runner, states, source is not None
        work = Work.of(self.plan, runner.plan._name, (), runner.admission)
        self._work = dataclasses.replace(work, notes_gaps=states.are_stored and not loop.before)
        self._with_gaps: list[TileResult] = []
        self._at = self._tried = 0  # sweeps since `source`
        self._numbers = itertools.count()
        self._tasks: dict[Key, Any] = {}  # of the graph that is being built
        self._pins: dict[Key, str] = {}
        self._holders: dict[str, Key] = {}

    def _load(self) -> None:
        while not (workers := self._runner.executor.scheduler.workers()[0]):
            time.sleep(0.25)
        grid, first = self.plan.grid, of_sweeps(self.plan, 0, has_state=self._has_state)
        boxes = list(map(grid.box, grid.indices()))
        self._owners = {box: workers[n * len(workers) // len(boxes)] for n, box in enumerate(boxes)}
        self._moves = resident_tiles.moves(self.plan.pass_.root, grid, self._owners)
        for name in dict.fromkeys(self._owners.values()):
            own = {pair: moves for pair, moves in self._moves.items() if name in pair}
            self._holders[name] = self._add(
                name, "hold", functools.partial(ResidentTiles, name, own)
            )
        loads, work = {}, self._like(first)
        for box, name in self._owners.items():
            given = self._in_memory(box)
            loads[self._on(name, "read", resident_tiles.load, work, box, given)] = box

        def use(results: list[TileResult]) -> None:
            for result in results:
                self._with_gaps += [result] * bool(result.gaps)
                self._runner.monitor.add(result)

        self._run(loads, use, kept=list(self._holders.values()))

    def _in_memory(self, box: Box) -> list[Block]:
        """What a tile needs of the inputs that are arrays in this process, and of such a state."""
        root = self.plan.pass_.root
        fixed = zip(root.inputs[:-1], root.op.required(box), strict=False)
        needed = [each for node, held in fixed for each in reads(demands(node, held))]
        needed += [(root.inputs[-1], box)] * self._has_state
        arrays = ((node, held) for node, held in needed if not origin(node).reader)
        return [Block(node.key, held, origin(node).pixels_in(held)) for node, held in arrays]

    def _like(self, plan: PassPlan) -> Work:
        return dataclasses.replace(self._work, root=Work.of(plan, "").root)

    def sweep(self, count: int, weight: int) -> list[float]:
        if not self._holders:
            self._load()
        work, at, counts, outputs = self._work, self._at, list[Counts](), {}
        sweeping = self._like(of_sweeps(self.plan, count))
        for name in self._holders:
            senders = [sender for sender, taker in self._moves if taker == name != sender]
            faces = [self._on(s, "halo", resident_tiles.faces, work, at, name) for s in senders]
            given = resident_tiles.sweep, sweeping, at, count, senders
            own = (box for box, owner in self._owners.items() if owner == name)
            outputs[self._on(name, work.label, *given, needs=faces)] = functools.reduce(hull, own)

        def use(results: list[TileResult]) -> None:
            for result in results:
                counts.append(result.counts)
                self._runner.monitor.add(result)

        self._run(outputs, use, weight=weight)
        self._runner.monitor.tell()
        self._tried = at + count
        return list(Counts.total(counts).changes or [0.0] * count)

    def accept(self) -> None:
        self._at = self._tried

    def state(self) -> State:
        made = self._states.new(self.plan.pass_.root.spec)
        made.with_gaps += self._with_gaps
        work = Work.of(copying(self.plan), "", made.writers)
        work = dataclasses.replace(work, job=self._work.job)

        def use(result: TileResult) -> None:
            made.add(result)
            self._runner.monitor.add(result)

        given, owners = (resident_tiles.unload, work, self._at), self._owners.items()
        self._run({self._on(name, "write", *given, box): box for box, name in owners}, use)
        return made

    def close(self) -> None:
        self._runner.executor.release(self._holders.values())

    def _on(
        self, name: str, label: str, function: Callable[..., Any], *given: Any, needs: Any = ()
    ) -> Key:
        """Add a task that gets a worker's tiles, and then the results of `needs`."""
        return self._add(
            name, label, functools.partial(function, *given), self._holders[name], *needs
        )

    def _add(self, name: str, label: str, function: Callable[..., Any], *needs: Key) -> Key:
        from dask.task_spec import Task, TaskRef

        key = (f"{label}-{self._work.job}", next(self._numbers))
        self._tasks[key], self._pins[key] = Task(key, function, *map(TaskRef, needs)), name
        return key

    def _run(
        self,
        outputs: dict[Key, Box],
        use: Callable[[Any], None],
        kept: Iterable[Key] = (),
        weight: int = 0,
    ) -> None:
        """`weight` is the number of sweeps that the tasks add to the job's progress."""
        self._runner.monitor.begin(Role("sweeps", weight))
        graph = TaskGraph(self._tasks, outputs, self._pins, list(kept))
        self._tasks, self._pins = {}, {}
        try:
            self._runner.run_tasks([graph], self._work.job, lambda *_: len(outputs), use)
        except resident_tiles.EmptyError as error:
            raise WorkerLostError(f"A worker was lost with its tiles: {error}") from error

"""What carries out a round. Here: an ordinary job with a deep halo, from one state to the next."""

import abc
import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from pipeline.backends import Counts
from pipeline.diagnostics.monitor import Monitor
from pipeline.diagnostics.progress import OnProgress
from pipeline.execution import execute
from pipeline.execution.iteration.states import Made, States
from pipeline.execution.work import TileResult, Work
from pipeline.formats import Source
from pipeline.plan import Plan
from pipeline.plan.model import LoopPlan


@dataclass(frozen=True)
class Passes:
    """What all the passes of a job share."""

    client: Any
    states: States
    watch: Monitor
    on_progress: OnProgress | None

    def make(
        self,
        source: Source,
        plan: Plan,
        weight: int,
        sweeps: int | None = None,
        on_tile: Callable[[TileResult], None] = lambda receipt: None,
    ) -> Made:
        """A new state. Each of its pixels counts `weight` times in the job's progress."""

        def keep(receipt: TileResult) -> None:
            made.add(receipt)
            on_tile(receipt)

        made, self.watch.weight = self.states.new(), weight
        work = Work.of(plan, source.reader, made.writer)
        work = (
            work
            if sweeps is None
            else dataclasses.replace(work, chain=work.chain.of_sweeps(sweeps))
        )
        out = made.array if self.client is None else None
        execute.run(
            source,
            self.staffed(plan),
            work,
            self.client,
            keep,
            self.watch,
            self.on_progress,
            out=out,
        )
        return made

    def present(self, names: Iterable[str]) -> tuple[str, ...]:
        """Those of these workers that have not left, and are not about to."""
        return tuple(names if self.client is None else filter(self._staying().__contains__, names))

    def _staying(self) -> set[str]:
        workers = self.client.scheduler_info(n_workers=-1)["workers"]
        return {name for name, each in workers.items() if not each["status"].startswith("clos")}

    def staffed(self, plan: Plan) -> Plan:
        """For the workers that are `present`."""
        resources = plan._problem.resources
        resources = dataclasses.replace(resources, names=self.present(resources.names))
        return dataclasses.replace(
            plan, _problem=dataclasses.replace(plan._problem, resources=resources)
        )

    def is_staffed(self, leg: LoopPlan) -> bool:
        """Whether there are as many workers as it was planned for."""
        return len(self._staying()) >= leg.before._problem.resources.workers


class Engine(abc.ABC):
    streams: bool  # whether each round makes a state anyway
    depth: int

    @abc.abstractmethod
    def sweep(self, count: int, weight: int) -> list[float]:
        """Try so many sweeps, and give the largest change in each."""

    @abc.abstractmethod
    def accept(self) -> None:
        """The next round starts from the last that was tried."""

    @abc.abstractmethod
    def state(self) -> Made:
        """As the last accepted round has left it."""

    def close(self) -> None:  # noqa: B027
        pass


class Streaming(Engine):
    streams = True

    def __init__(self, leg: LoopPlan, passes: Passes, state: Source) -> None:
        assert leg.streaming
        self._plan, self._passes, self._state = leg.streaming, passes, state
        self.depth = leg.depth_of(leg.streaming)

    def sweep(self, count: int, weight: int) -> list[float]:
        counts = Counts()

        def add(receipt: TileResult) -> None:
            nonlocal counts
            counts = Counts.total((counts, receipt.counts))

        self._made = self._passes.make(self._state, self._plan, weight, count, add)
        return list(counts.changes or [0.0] * count)

    def accept(self) -> None:
        self._state = self._made.source()

    def state(self) -> Made:
        return self._made

"""Running the sweeps of a job, round by round. A round is the sweeps between two exchanges."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pipeline.clusters import gpus
from pipeline.diagnostics.monitor import Monitor
from pipeline.diagnostics.progress import OnProgress
from pipeline.execution import execute
from pipeline.execution.iteration.engines import Engine, Passes, Streaming
from pipeline.execution.iteration.resident import Resident, WorkerLostError
from pipeline.execution.iteration.states import Histories, States
from pipeline.formats import Source
from pipeline.plan import Plan
from pipeline.plan.model import LoopPlan

_SECONDS_BETWEEN_CHECKPOINTS = 60
_MOST_SHARE_FOR_CHECKPOINTS = 0.05
_MOST_LOSSES = 3


def run(
    source: Source,
    plan: Plan,
    client: Any,
    states: States,
    watch: Monitor,
    on_progress: OnProgress | None,
) -> tuple[Source, Histories]:
    """The input of the plan's own pass, and the changes in each sweep of each leg."""
    passes = Passes(client, states, watch, on_progress)
    state, histories = states.latest() or (source, [])
    watch.has_swept(histories, before_this_run=True)
    for number, leg in enumerate(plan._legs):
        if number == len(histories):
            made = passes.make(state, leg.before, weight=0)
            histories.append([])
            state = states.keep(made, histories)
        if number == len(histories) - 1:
            with execute.as_run_error():
                state = _Course(leg, passes, state, histories).run()
        watch.has_swept(histories)
    watch.weight = None
    return state, histories


@dataclass
class _Course:
    """`state` is the last checkpoint, and `histories` are as of that."""

    leg: LoopPlan
    passes: Passes
    state: Source
    histories: Histories

    def run(self) -> Source:
        stays, losses = self.leg.resident is not None, 0
        while not self.leg.sweeps.is_over(self.histories[-1]):
            engine: Callable[..., Engine] = Resident if stays else Streaming
            before = len(self.histories[-1])
            try:
                with contextlib.closing(engine(self.leg, self.passes, self.state)) as opened:
                    self._sweep(opened)
            except WorkerLostError:
                losses = 1 + losses * (len(self.histories[-1]) == before)
                stays = self.leg.streaming is None or (
                    self.passes.is_staffed(self.leg) and losses < 2
                )
                if losses > _MOST_LOSSES:
                    raise
            except MemoryError as error:
                if not (stays and self.leg.streaming and gpus.is_out_of_memory(error)):
                    raise
                stays, self.passes.watch.splits = False, self.passes.watch.splits + 1
        return self.state

    def _sweep(self, engine: Engine) -> None:
        primitive, passes, history = self.leg.sweeps, self.passes, [*self.histories[-1]]
        every = primitive.checkpoint if passes.states.are_stored and not engine.streams else None
        due = time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS
        while not primitive.is_over(history):
            passes.watch.has_swept([*self.histories[:-1], history])
            count = min(engine.depth, primitive.n - len(history))
            count = min(count, every - len(history) % every) if every else count
            changes = engine.sweep(count, weight=count)
            if (needed := primitive.needed(changes, len(history))) < count:
                changes = engine.sweep(needed, weight=0)
            engine.accept()
            history += changes
            now = time.monotonic()
            is_due = len(history) % every == 0 if every else now >= due
            if is_due or engine.streams or primitive.is_over(history):
                self.state = passes.states.keep(engine.state(), [*self.histories[:-1], history])
                self.histories[-1] = [*history]
                pause = (time.monotonic() - now) / _MOST_SHARE_FOR_CHECKPOINTS
                due = time.monotonic() + max(_SECONDS_BETWEEN_CHECKPOINTS, pause)

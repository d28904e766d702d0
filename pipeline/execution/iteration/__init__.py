"""Running loops, round by round. A round is the sweeps between two exchanges of halos."""

import contextlib
import dataclasses
import time
from dataclasses import dataclass

from pipeline.clusters import gpus
from pipeline.diagnostics.passes import EARLIER
from pipeline.execution.executor import WorkerLostError
from pipeline.execution.iteration.rounds import Resident, Streaming, make_state
from pipeline.execution.iteration.states import Histories, States
from pipeline.execution.runner import MOST_RESTARTS, Runner, as_run_error
from pipeline.formats import Source
from pipeline.plan import PassPlan
from pipeline.plan.model import LoopPlan

_SECONDS_BETWEEN_CHECKPOINTS = 60
_MOST_SHARE_FOR_CHECKPOINTS = 0.05


def run_earlier_passes(runner: Runner, states: States) -> tuple[PassPlan, Histories]:
    """Run the loops and any other passes that come before the main one.

    Returns that pass, ready to run, and the largest change in each sweep of each loop.
    """
    main, loops = runner.plan._main, runner.plan._loops
    if not loops:
        return runner.earlier.completed(main), []
    state, histories = states.latest() or (None, [])
    runner.monitor.has_swept(histories, before_this_run=True)
    for number, loop in enumerate(loops):
        runner.earlier.state = state
        if number == len(histories):
            histories.append([])
            if loop.before:
                made = make_state(runner, states, loop.before, state, EARLIER)
                state = states.keep(made, histories)
        if number == len(histories) - 1:
            with as_run_error():
                state = _Loop(loop, runner, states, state, histories).run()
        runner.monitor.has_swept(histories)
    assert state
    runner.earlier.state = state
    return runner.earlier.completed(
        dataclasses.replace(main, pass_=main.pass_.reading(state))
    ), histories


@dataclass
class _Loop:
    """`state` is the last checkpoint, if any, and `histories` end with the sweep that made it."""

    plan: LoopPlan
    runner: Runner
    states: States
    state: Source | None
    histories: Histories

    def run(self) -> Source:
        plan, stays, losses = self.plan, self.plan.resident is not None, 0
        while not plan.sweeps.is_over(self.histories[-1]):
            before, kind = len(self.histories[-1]), Resident if stays else Streaming
            try:
                with contextlib.closing(kind(plan, self.runner, self.states, self.state)) as rounds:
                    self._sweep(rounds)
            except WorkerLostError:
                losses = 1 + losses * (len(self.histories[-1]) == before)
                if losses > MOST_RESTARTS:
                    raise
                present = len(self.runner.executor.scheduler.workers()[0])
                is_staffed = present >= plan.usual.pass_.resources.workers
                stays = plan.streaming is None or (is_staffed and losses < 2)
            except MemoryError as error:
                if not (stays and plan.streaming and gpus.is_out_of_memory(error)):
                    raise
                stays = False
                self.runner.monitor.splits += 1
        assert self.state
        return self.state

    def _sweep(self, rounds: Resident | Streaming) -> None:
        sweeps, history, streams = (
            self.plan.sweeps,
            [*self.histories[-1]],
            isinstance(rounds, Streaming),
        )
        every = sweeps.checkpoint if self.states.are_stored and not streams else None
        due = time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS
        while not sweeps.is_over(history):
            self.runner.monitor.has_swept([*self.histories[:-1], history])
            count = min(rounds.plan.sweeps, sweeps.n - len(history))
            count = min(count, every - len(history) % every) if every else count
            changes = rounds.sweep(count, weight=count)
            if (needed := sweeps.needed(changes, len(history))) < count:
                changes = rounds.sweep(needed, weight=0)
            rounds.accept()
            history += changes
            now = time.monotonic()
            is_due = len(history) % every == 0 if every else now >= due
            if is_due or streams or sweeps.is_over(history):
                self.state = self.states.keep(rounds.state(), [*self.histories[:-1], history])
                self.histories[-1] = [*history]
                pause = (time.monotonic() - now) / _MOST_SHARE_FOR_CHECKPOINTS
                due = time.monotonic() + max(_SECONDS_BETWEEN_CHECKPOINTS, pause)

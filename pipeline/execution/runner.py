"""Running the passes of one job, on the current cluster or on this process's threads."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from pipeline.clusters import gpus
from pipeline.clusters.admission import Admission
from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box
from pipeline.core.regions import Region
from pipeline.diagnostics import tile_progress
from pipeline.diagnostics.meter import TileResult
from pipeline.diagnostics.monitor import Monitor
from pipeline.diagnostics.passes import FINDING, MAIN, Role
from pipeline.errors import PipelineError, RunError, brief
from pipeline.execution.earlier import EarlierPasses, KnownValues
from pipeline.execution.executor import Executor, Limit, TaskGraph, WorkerLostError
from pipeline.execution.schedulers import Poll, scheduler_for
from pipeline.execution.windows import task_graphs
from pipeline.execution.work import Work
from pipeline.graph import Read, Reduction
from pipeline.plan import PassPlan, Plan, sizing
from pipeline.plan.memory import keeps_blocks_on_gpu
from pipeline.plan.stand_ins import PendingStore, State
from pipeline.storage import Writer
from pipeline.storage.emptiness import warn_if_empty

MOST_RESTARTS = 3  # of a pass or a loop, with no progress between them
_BACKLOG = 128  # tiles for each worker of an adaptive cluster, which grows only if it sees them


class Runner:
    """Use it in a `with` block. Making one refuses the job if a worker cannot take part."""

    def __init__(
        self,
        plan: Plan,
        client: Any,
        monitor: Monitor,
        writer: Writer | None = None,
        known: KnownValues | None = None,
    ) -> None:
        self.plan, self.client, self.monitor = plan, client, monitor
        self.earlier = EarlierPasses(self, known or KnownValues())
        reads = (node.op for each in plan._passes for node in each.pass_.root.sources)
        found = (
            op.reader
            for op in reads
            if isinstance(op, Read) and not isinstance(op, State | PendingStore)
        )
        readers, resources = list(dict.fromkeys(filter(None, found))), plan._resources
        for reader in readers:
            warn_if_empty(reader)
        self.admission = None if client is None else Admission.of(readers, writer, resources)
        self.executor = Executor(scheduler_for(client, resources, self.admission))

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *_: object) -> None:
        if any(each.has_gpu_codecs for each in self.plan._passes):
            self.executor.scheduler.release_buffers()
        self.executor.scheduler.close()
        self.earlier.close()

    def run_pass(
        self,
        plan: PassPlan,
        use: Callable[[TileResult], None],
        *,
        writers: Sequence[Writer] = (),
        out: Array | None = None,
        done: Region | None = None,
        role: Role = MAIN,
        name: str | None = None,
    ) -> PassPlan:
        """Give the result of each tile that is not `done` to `use`, once and in this thread.

        If the pass had to go on with a leaner plan for lack of GPU memory, that plan is returned.
        """
        plan, done, restarts = self.earlier.completed(plan), Region(done.boxes() if done else ()), 0

        def on_tile(result: TileResult) -> None:
            nonlocal restarts
            use(result)
            done.add(result.box)
            restarts = 0
            self.monitor.add(result)
            self.monitor.tell()

        self.monitor.begin(role)
        self.monitor.tell()
        with as_run_error():
            while True:
                setting, resources = plan.setting, plan.pass_.resources
                work = Work.of(plan, name or self.plan._name, writers, self.admission)
                # A tile that reads its own halo can be split. Blocks that wait on a GPU cannot,
                # and neither can a tile's smaller levels or the buffers of a GPU's codecs.
                is_lean = not (
                    _has_waiting_blocks(plan) or setting.levels or setting.has_gpu_codecs
                )
                direct = out if resources.is_local else None
                function = functools.partial(work.run, out=direct, may_split=is_lean)
                try:
                    graphs = task_graphs(plan, work, function, done)
                    limit = functools.partial(_tiles_in_work, plan, done)
                    self.run_tasks(graphs, work.job, limit, on_tile, done)
                    return plan
                except WorkerLostError:
                    if (restarts := restarts + 1) > MOST_RESTARTS:
                        raise
                except MemoryError as error:
                    if is_lean or not gpus.is_out_of_memory(error):
                        raise
                    self.monitor.splits += 1
                    plan = dataclasses.replace(plan, setting=sizing.lean(plan.pass_, setting))

    def run_tasks(
        self,
        graphs: Iterable[TaskGraph],
        job: str,
        limit: Limit,
        use: Callable[[Any], None],
        done: Region | None = None,
    ) -> None:
        """Run task graphs, and tell the monitor how far the tiles are that are not yet `done`."""
        poll = Poll(self.executor.scheduler, functools.partial(tile_progress.shares, job))

        def on_wait(running: list[Box]) -> None:
            if (answers := poll.answers()) is None:
                return self.monitor.see(running, None)
            shares: dict[Box, float] = {}  # One worker may have read a tile that another computes.
            for box, share in (item for each in answers for item in each.items()):
                if not done or done.missing(box):
                    shares[box] = max(share, shares.get(box, 0))
            return self.monitor.see(running, shares)

        self.executor.run(graphs, job, limit, use, on_wait)

    def reduce(self, plan: PassPlan, role: Role = FINDING) -> Any:
        """Run the passes of a reduction, and return its value."""
        reduction, plan = plan.pass_.reduction, self.earlier.completed(plan)
        assert reduction

        def scan(each: Reduction, use: Callable[[Any], None]) -> None:
            def on_tile(result: TileResult) -> None:
                for summary in (result.summary, *result.counts.summaries):
                    if summary is not None:
                        use(summary)

            own = dataclasses.replace(plan, pass_=dataclasses.replace(plan.pass_, reduction=each))
            self.run_pass(own, on_tile, role=role, name="reduce")

        with self.monitor.passes.exactly(reduction.passes * math.prod(plan.pass_.shape)):
            return reduction.run(scan)


def _has_waiting_blocks(plan: PassPlan) -> bool:
    """Whether blocks wait on the device until `map_overlap` has joined them to their neighbours."""
    return plan.setting.route == "overlap" and keeps_blocks_on_gpu(plan.pass_)


def _tiles_in_work(plan: PassPlan, done: Region, workers: int, running: int) -> int:
    """How many tiles are handed to Dask at a time."""
    pass_, each = plan.pass_, plan.setting.tiles_at_once
    if _has_waiting_blocks(plan):
        return each * workers
    if pass_.resources.is_adaptive:
        return max(each, _BACKLOG) * workers
    # A worker's tiles share its cores, so they end together: with 3 at once, 7 tiles run as 3, 3
    # and 1. That last group is held back, or the first workers to come free would take all of it.
    last = (math.ceil(plan.grid.size / max(workers, 1)) - 1) % each + 1
    left = plan.grid.size * (1 - done.size / pass_.pixels(pass_.shape)) - running
    return workers * (last if workers > 1 and round(left) <= last * workers else each)


@contextlib.contextmanager
def as_run_error() -> Iterator[None]:
    try:
        yield
    except PipelineError:
        raise
    except Exception as error:
        raise RunError(f"The job failed: {type(error).__name__}: {brief(error)}") from error

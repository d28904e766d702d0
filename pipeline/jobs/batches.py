"""Runs many jobs on one cluster. Small jobs run side by side, and a failed job stops no other."""

import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import Any, Literal

from pipeline.diagnostics.report import Report
from pipeline.errors import ClusterError, DeviceError, OutputExistsError
from pipeline.jobs.job import Job
from pipeline.plan import Plan
from pipeline.plan.model import FOR_A_WORKER, MOST_AT_ONCE

Status = Literal["done", "skipped", "left alone", "failed", "planned", "not run"]


@dataclass(frozen=True)
class Outcome:
    """What became of one job of a batch."""

    job: Job
    status: Status
    report: Report | None = None
    error: Exception | None = None

    @classmethod
    def failure(cls, job: Job, error: Exception) -> "Outcome":
        status: Status = "left alone" if isinstance(error, OutputExistsError) else "failed"
        return cls(job, status, error=error)

    def figures(self, describe: Callable[[Exception], str]) -> dict[str, Any]:
        """Return the job's entry in the file of --report."""
        return {
            "input": str(self.job.input),
            "output": str(self.job.output),
            "status": self.status,
            **(dataclasses.asdict(self.report) if self.report else {}),
            **({"error": describe(self.error)} if self.error else {}),
        }


def settled(jobs: Sequence[Job], *, dry_run: bool) -> Iterator[Outcome]:
    """Yield the outcomes that are known before a cluster starts: skipped and refused jobs."""
    for job in jobs:
        try:
            if report := job.check(dry_run=dry_run):
                yield Outcome(job, "skipped", report)
        except Exception as error:
            yield Outcome.failure(job, error)


class Batch:
    """Runs the small jobs in a pool of threads, and then the large jobs one at a time.

    `run_large` runs a job that gets the whole cluster, and is called in the caller's thread.
    `on_outcome` is called with each job's outcome, from any thread.
    """

    def __init__(
        self, run_large: Callable[[Job, Plan], Report], on_outcome: Callable[[Outcome], None]
    ) -> None:
        self._run_large, self._on_outcome = run_large, on_outcome
        self._large: dict[Job, Plan] = {}
        self._stopped = threading.Event()

    def run(self, jobs: Sequence[Job], workers: int) -> None:
        """Run the jobs. If the cluster or the device is lost, the remaining jobs are not run."""
        width = min(FOR_A_WORKER * workers, MOST_AT_ONCE, len(jobs))
        with futures.ThreadPoolExecutor(width, "pipeline-batch") as pool:
            try:
                for started in [pool.submit(self._run_if_small, job, width) for job in jobs]:
                    started.result()
            except BaseException:
                self._stopped.set()
                raise
        for job in filter(self._large.__contains__, jobs):
            self._attempt(job, lambda job: self._run_large(job, self._large[job]))

    def _run_if_small(self, job: Job, width: int) -> None:
        """Run the job if `width` jobs of its size fit side by side, or else keep it for later."""

        def run(job: Job) -> Report | None:
            plan = job.plan()
            if 1 < width <= plan._at_once():
                return job.run(self._interrupt_if_stopped)
            self._large[job] = plan
            return None

        self._attempt(job, run)

    def _attempt(self, job: Job, run: Callable[[Job], Report | None]) -> None:
        if self._stopped.is_set():
            return
        try:
            report = run(job)
        except KeyboardInterrupt:
            if not self._stopped.is_set():
                raise
        except Exception as error:
            if isinstance(error, ClusterError | DeviceError):
                self._stopped.set()
            self._on_outcome(Outcome.failure(job, error))
        else:
            if report:
                self._on_outcome(Outcome(job, "done" if report.workers else "skipped", report))

    def _interrupt_if_stopped(self, done: int, total: int) -> None:
        """A progress callback that ends an unfinished job once the batch has been stopped."""
        if self._stopped.is_set() and done < total:
            raise KeyboardInterrupt

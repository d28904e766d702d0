"""Runs the jobs of a job file on one cluster, as one job on the dashboard."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pipeline.clusters.workers import current_client
from pipeline.diagnostics import dashboard
from pipeline.diagnostics.batch_monitor import BatchMonitor
from pipeline.diagnostics.progress import Tell
from pipeline.diagnostics.report import Report
from pipeline.diagnostics.watch import Audience, reason
from pipeline.errors import OutputExistsError
from pipeline.execution.planning import resources_for
from pipeline.jobs.batch_tables import BatchTable
from pipeline.jobs.job import Job
from pipeline.outputs.orders import Order, Result
from pipeline.outputs.streaming import ManyImages
from pipeline.plan import Plan
from pipeline.plan.model import task_name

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


@dataclass(eq=False)
class Batch:
    """`on_outcome` gets each job's outcome, and `on_plan` the plan of each large image."""

    title: str
    jobs: Sequence[Job]
    on_outcome: Callable[[Outcome], None]
    on_plan: Callable[[Job, Plan], None] = lambda job, plan: None
    # Before each job is checked: how many small images are left, if the others are like this one.
    on_opened: Callable[[int], None] = lambda small_images: None

    def __post_init__(self) -> None:
        self.outcomes = [Outcome(job, "not run") for job in self.jobs]
        place = self.jobs[0].table
        self.table = BatchTable(self.jobs, place) if place else None

    def needs_workers(self) -> bool:
        """Check the jobs up to the first that has work to do. The workers check the others."""
        has_work = any(map(self._has_work, range(len(self.jobs))))
        return has_work or bool(self.table and self._sound())

    def check_all(self) -> bool:
        """Check every job for a dry run, which changes nothing. Return whether any has work."""
        return sum(self._has_work(number, dry_run=True) for number in range(len(self.jobs))) > 0

    def plan_all(self) -> None:
        """Plan each job that has work to do, as if it had all the workers."""
        for number, job in enumerate(self.jobs):
            if self.outcomes[number].status == "not run":
                try:
                    if job.saves:
                        self.on_plan(job, job.opened().plan())
                    self.outcomes[number] = Outcome(job, "planned")
                except Exception as error:
                    self._record(number, Outcome.failure(job, error))

    def _has_work(self, number: int, *, dry_run: bool = False) -> bool:
        """If a job has none, its outcome is recorded: it is skipped or refused."""
        job, left = self.jobs[number], len(self.jobs) - number * (not dry_run)
        try:
            if self.table:  # A result that cannot be measured is refused before it is saved.
                job.object_parts(job.image()._node)
            if not job.saves:
                return True
            saving = job.opened()
            self.on_opened(saving.small_images * left)
            if not (report := saving.check(dry_run=dry_run)):
                return True
            outcome = Outcome(job, "skipped", report)
        except Exception as error:
            outcome = Outcome.failure(job, error)
        self._record(number, outcome)
        return False

    def run(self, tell: Tell | None = None) -> None:
        """Save the remaining images. If the cluster or the device is lost, that error is raised."""
        if not any(each.job.saves and each.status == "not run" for each in self.outcomes):
            return
        jobs, client, steps = self.jobs, current_client(), list(map(str, self.jobs[0].steps))
        monitor = BatchMonitor(
            self.title, "", [str(job.input) for job in jobs], steps, Audience(tell)
        )
        orders: dict[int, Order] = {}
        for number, outcome in enumerate(self.outcomes):
            if outcome.error:
                monitor.settle(number, "failed", reason(outcome.error))
            elif outcome.report:
                monitor.settle(number, "skipped")
            else:
                orders[number] = outcome.job

        def on_result(result: Result) -> None:
            job, report = jobs[result.number], result.report
            outcome = Outcome(job, "done" if report and report.workers else "skipped", report)
            self._record(
                result.number, Outcome.failure(job, result.error) if result.error else outcome
            )

        def on_alone(number: int, saving: Any) -> None:
            self.on_plan(jobs[number], saving.plan())

        with dashboard.watching(monitor, client, name := task_name(steps)):
            resources = resources_for(client, jobs[0].run_options, every_gpu=True)
            ManyImages(orders, client, monitor, on_result, on_alone).run(resources, name)

    def tabulate(self, tell: Tell) -> None:
        """Measure the images that have not failed, and write the table if none has."""
        assert self.table

        def on_measured(number: int, is_new: bool) -> None:
            if not (job := self.jobs[number]).saves:
                self._record(number, Outcome(job, "done" if is_new else "skipped"))

        def on_failed(number: int, error: Exception) -> None:
            self._record(number, Outcome(self.jobs[number], "failed", error=error))

        self.table.measure(self._sound(), tell, on_measured, on_failed)
        if len(self._sound()) == len(self.jobs):
            self.table.write()

    def _sound(self) -> list[int]:
        """The numbers of the jobs that have neither failed nor been refused."""
        return [number for number, outcome in enumerate(self.outcomes) if not outcome.error]

    def _record(self, number: int, outcome: Outcome) -> None:
        self.outcomes[number] = outcome
        self.on_outcome(outcome)

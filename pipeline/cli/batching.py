"""The command that runs a job file."""

import threading
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence

from pipeline.cli import report_file
from pipeline.cli.deployment import cluster, deployed
from pipeline.cli.running import given_options, run_with_progress
from pipeline.cli.terminal import (
    DONE,
    FAILED,
    REFUSED,
    describe,
    say,
    say_how_to_resume,
    show,
    show_error,
    show_traceback,
    status_of,
)
from pipeline.diagnostics.report import Report
from pipeline.errors import RunError
from pipeline.jobs import batches
from pipeline.jobs.batches import Batch, Outcome
from pipeline.jobs.job import Job
from pipeline.jobs.job_files import read_job_file
from pipeline.plan import Plan
from pipeline.util.text import duration_text, plural, shape_text


@deployed
def batch(arguments: Namespace) -> int:
    """filter the images that a job file names"""
    jobs = read_job_file(arguments.job, given_options(arguments))
    report_file.check(arguments, jobs)
    outcomes = {job: Outcome(job, "not run") for job in jobs}
    printing = threading.Lock()

    def record(outcome: Outcome) -> None:
        with printing:
            outcomes[outcome.job] = outcome
            if outcome.error:
                if arguments.debug:
                    show_traceback(outcome.error)
                show_error(f"error: {outcome.job.input}: {describe(outcome.error)}")
            elif outcome.report:
                show(outcome.report)

    def run_large(job: Job, plan: Plan) -> Report:
        say("input", job.input)
        return run_with_progress(job, plan)

    for outcome in batches.settled(jobs, dry_run=arguments.dry_run):
        record(outcome)
    try:
        if ready := [job for job in jobs if outcomes[job].status == "not run"]:
            with cluster(ready[0].options, arguments) as workers:
                if arguments.dry_run:
                    for job in ready:
                        record(_show_plan(job))
                else:
                    Batch(run_large, record).run(ready, workers)
    except KeyboardInterrupt:
        _summarise(list(outcomes.values()), arguments)
        raise
    errors = [outcome.error for outcome in outcomes.values() if outcome.error]
    _summarise(list(outcomes.values()), arguments)
    if any(isinstance(error, RunError) for error in errors):
        say_how_to_resume(arguments.words)
    has_result = any(each.report or each.status == "planned" for each in outcomes.values())
    if errors and not has_result and set(map(status_of, errors)) == {REFUSED}:
        return REFUSED
    return FAILED if errors else DONE


def _show_plan(job: Job) -> Outcome:
    say("input", job.input)
    try:
        show(job.plan())
    except Exception as error:
        return Outcome.failure(job, error)
    return Outcome(job, "planned")


def _summarise(outcomes: Sequence[Outcome], arguments: Namespace) -> None:
    """Print the table of outcomes, and write the file of --report."""
    counts = Counter(outcome.status for outcome in outcomes)
    rows = [("input", "status", "output", "shape", "time"), *map(_row, outcomes)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    show()
    for row in rows:
        show("  ".join(map(str.ljust, row, widths)).rstrip())
    tally = ", ".join(f"{count:,} {status}" for status, count in counts.items())
    show(f"{plural(len(outcomes), 'image')}: {tally}.")
    if not arguments.dry_run:
        images = [outcome.figures(describe) for outcome in outcomes]
        report_file.write(arguments.report, {"counts": counts, "images": images})


def _row(outcome: Outcome) -> tuple[str, ...]:
    job, report = outcome.job, outcome.report
    shape = f"{shape_text(report.shape)} {report.dtype}" if report else ""
    time = duration_text(report.seconds) if report and report.workers else ""
    return str(job.input), outcome.status, str(job.output), shape, time

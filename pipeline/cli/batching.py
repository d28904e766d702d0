"""The command that runs a job file."""

import functools
from argparse import Namespace
from collections import Counter

from pipeline.cli import report_file
from pipeline.cli.deployment import Cluster, deployed
from pipeline.cli.running import given_options
from pipeline.cli.terminal import (
    DONE,
    FAILED,
    REFUSED,
    describe,
    say,
    say_how_to_resume,
    show,
    show_failure,
    status_of,
)
from pipeline.diagnostics.progress import following
from pipeline.errors import PipelineError, RunError
from pipeline.jobs.batch_tables import BatchTable
from pipeline.jobs.batches import Batch, Outcome
from pipeline.jobs.job import Job
from pipeline.jobs.job_files import read_job_file
from pipeline.plan import Plan
from pipeline.util.text import duration_text, plural, printable, shape_text


@deployed
def batch(arguments: Namespace) -> int:
    jobs = read_job_file(arguments.job, given_options(arguments))
    report_file.check(arguments, jobs)
    work = Batch(str(arguments.job), jobs, functools.partial(_show_outcome, arguments), _show_plan)
    if work.table:
        work.table.check()
    lost: Exception | None = None
    try:
        with Cluster(jobs[0].options, arguments) as cluster:
            work.on_opened = cluster.expect
            if work.check_all() if arguments.dry_run else work.needs_workers():
                cluster.start()
                lost = _run(work, arguments)
    except KeyboardInterrupt:
        _summarise(work, arguments)
        raise
    errors = [outcome.error for outcome in work.outcomes if outcome.error]
    if lost and lost not in errors:
        errors.append(lost)
        show_failure(lost, debug=arguments.debug)
    _summarise(work, arguments)
    if any(isinstance(error, RunError) for error in errors):
        say_how_to_resume(arguments.words)
    has_result = any(each.status in ("done", "skipped", "planned") for each in work.outcomes)
    if errors and not has_result and set(map(status_of, errors)) == {REFUSED}:
        return REFUSED
    return FAILED if errors else DONE


def _run(work: Batch, arguments: Namespace) -> PipelineError | None:
    """Return the error that has ended the whole batch, if any."""
    try:
        if arguments.dry_run:
            work.plan_all()
        else:
            with following() as tell:
                work.run(tell)
            if work.table:
                with following() as tell:
                    work.tabulate(tell)
    except PipelineError as error:
        return error
    return None


def _show_outcome(arguments: Namespace, outcome: Outcome) -> None:
    if outcome.error:
        show_failure(outcome.error, f"{outcome.job.input}: ", debug=arguments.debug)
    elif outcome.report:
        show(outcome.report)


def _show_plan(job: Job, plan: Plan) -> None:
    say("input", job.input)
    show(plan)


def _summarise(work: Batch, arguments: Namespace) -> None:
    """Print the outcomes, and write the file of --report."""
    outcomes = work.outcomes
    counts = Counter(outcome.status for outcome in outcomes)
    rows = [("input", "status", "output", "shape", "time"), *map(_row, outcomes)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    show()
    for row in rows:
        show("  ".join(map(str.ljust, row, widths)).rstrip())
    tally = ", ".join(f"{count:,} {status}" for status, count in counts.items())
    show(f"{plural(len(outcomes), 'image')}: {tally}.")
    if work.table:
        show(printable(_fate_of(work.table, arguments)))
    if not arguments.dry_run:
        images = [outcome.figures(describe) for outcome in outcomes]
        report_file.write(arguments.report, {"counts": counts, "images": images})


def _fate_of(table: BatchTable, arguments: Namespace) -> str:
    place = table.file.place
    if arguments.dry_run:
        return f"Their objects would be listed in {place}."
    if table.rows is not None:
        return f"Wrote {plural(table.rows, 'object')} to {place}."
    return (
        f"This run has not written {place}, so any file there is an earlier one. "
        "What has been measured is kept for the next run."
    )


def _row(outcome: Outcome) -> tuple[str, ...]:
    job, report = outcome.job, outcome.report
    shape = f"{shape_text(report.shape)} {report.dtype}" if report else ""
    time = duration_text(report.seconds) if report and report.workers else ""
    return str(job.input), outcome.status, str(job.output), shape, time

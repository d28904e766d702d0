"""A job whose result is an array in this process."""

from typing import Any

from pipeline.backends import Counts
from pipeline.core.dtypes import Array
from pipeline.diagnostics import dashboard
from pipeline.diagnostics.progress import OnProgress
from pipeline.execution import execute, iteration
from pipeline.execution.iteration.states import Made, States
from pipeline.execution.work import Work
from pipeline.formats import Source
from pipeline.plan import Plan


def compute(
    source: Source,
    plan: Plan,
    client: Any,
    out: Array | None = None,
    on_progress: OnProgress | None = None,
    title: str | None = None,
) -> tuple[Array, Counts]:
    """The result, and the counts of the values that its dtype could not hold."""
    made = Made(execute.empty_result(plan) if out is None else out)
    execute.admit(plan, Work.of(plan, source.reader), client)
    with dashboard.watching(plan, title, client) as watch:
        if plan._legs:
            source, _ = iteration.run(source, plan, client, States(plan), watch, on_progress)
        work, direct = Work.of(plan, source.reader), made.array if client is None else None
        execute.run(source, plan, work, client, made.add, watch, on_progress, out=direct)
    return made.array, made.counts

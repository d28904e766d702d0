"""A job whose result is an array in this process."""

from typing import Any

from pipeline.backends import Counts
from pipeline.dtypes import Array
from pipeline.formats import Source
from pipeline.plan import Plan
from pipeline.progress import OnProgress
from pipeline.runtime import dashboard, execute, iteration
from pipeline.runtime.iteration.states import Made, States
from pipeline.runtime.work import Work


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

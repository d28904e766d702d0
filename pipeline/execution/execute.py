"""Run a job's tiles, on the current cluster or on this process's threads."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pipeline.core.dtypes import Array
from pipeline.core.regions import Region
from pipeline.diagnostics.monitor import Monitor
from pipeline.diagnostics.progress import OnProgress, in_notebook
from pipeline.errors import PipelineError, RunError, TooLargeError, brief
from pipeline.execution import admission, crews, dask_input
from pipeline.execution.sweep import Sweep
from pipeline.execution.work import TileResult, Work
from pipeline.formats import Source, is_dask
from pipeline.plan import Plan
from pipeline.storage.emptiness import warn_if_empty
from pipeline.util.text import size_text


def empty_result(plan: Plan) -> Array:
    try:
        return np.empty(plan.shape, plan.dtype)
    except (MemoryError, ValueError):
        size = size_text(math.prod(plan.shape) * plan.dtype.itemsize)
        raise TooLargeError(f"The result, of {size}, does not fit in memory. Use save.") from None


def admit(plan: Plan, work: Work, client: Any) -> None:
    warn_if_empty(work.reader)
    if client is not None:
        if in_notebook() and client.cluster is not None:
            admission.shield(client)
        admission.check_access(client, plan._problem.resources.names, work)


def run(
    source: Source,
    plan: Plan,
    work: Work,
    client: Any,
    keep: Callable[[TileResult], None],
    watch: Monitor,
    on_progress: OnProgress | None,
    *,
    out: Array | None = None,
    done: Region | None = None,
) -> bool:
    """Give the receipt of each tile that is not `done` to `keep`, once, in this thread.

    Returns whether the job had to leave the overlap route.
    """

    def on_tile(receipt: TileResult) -> None:
        keep(receipt)
        watch.add(receipt)
        if on_progress:
            on_progress(*watch.progress)

    for box in done.boxes() if done else ():
        watch.keep(box)
    if on_progress:
        on_progress(*watch.progress)
    with as_run_error():
        if is_dask(source.pixels):
            dask_input.run(source, plan, work, client, on_tile, watch.see)
            return False
        crew = crew_for(plan, work, client)
        sweep = Sweep(source, plan, work, crew, on_tile, out, done, watch.see)
        sweep.run()
        return sweep.gave_up_overlap


def crew_for(plan: Plan, work: Work, client: Any) -> crews.Crew:
    names = plan._problem.resources.names
    if client is None:
        return crews.Threads(names, work.job, plan.device == "gpu", work.setting.lanes)
    return crews.Cluster(client, names, work.job, functools.partial(admission.admit, client, work))


@contextlib.contextmanager
def as_run_error() -> Iterator[None]:
    try:
        yield
    except PipelineError:
        raise
    except Exception as error:
        raise RunError(f"The job failed: {type(error).__name__}: {brief(error)}") from error

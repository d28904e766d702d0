"""Run a job's tiles, on the current cluster or on this process's threads."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pipeline.dtypes import Array
from pipeline.errors import PipelineError, RunError, TooLargeError, brief
from pipeline.formats import Source, is_dask
from pipeline.geometry import slices
from pipeline.plan import Plan
from pipeline.progress import OnProgress
from pipeline.regions import Region
from pipeline.runtime import admission, crews, dashboard, dask_input
from pipeline.runtime.sweep import Sweep
from pipeline.runtime.watch import Watch
from pipeline.runtime.work import Receipt, Work
from pipeline.text import size_text


def compute(
    source: Source,
    plan: Plan,
    client: Any,
    out: Array | None = None,
    on_progress: OnProgress | None = None,
) -> Array:
    try:
        result = np.empty(plan.shape, plan.dtype) if out is None else out
    except (MemoryError, ValueError):
        size = size_text(math.prod(plan.shape) * plan.dtype.itemsize)
        raise TooLargeError(f"The result, of {size}, does not fit in memory. Use save.") from None

    def keep(receipt: Receipt) -> None:
        if receipt.pixels is not None:
            result[slices(receipt.box)] = receipt.pixels

    work = Work.of(plan, source.reader)
    admit(plan, work, client)
    with dashboard.watching(plan, "an array in memory", client) as watch:
        direct = result if client is None else None
        run(source, plan, work, client, keep, watch, on_progress, out=direct)
    return result


def admit(plan: Plan, work: Work, client: Any) -> None:
    if client is not None:
        admission.check_access(client, plan._problem.resources.names, work)


def run(
    source: Source,
    plan: Plan,
    work: Work,
    client: Any,
    keep: Callable[[Receipt], None],
    watch: Watch,
    on_progress: OnProgress | None,
    *,
    out: Array | None = None,
    done: Region | None = None,
) -> bool:
    """Give the receipt of each tile that is not `done` to `keep`, once, in this thread.

    Returns whether the job had to leave the overlap route.
    """

    def on_tile(receipt: Receipt) -> None:
        keep(receipt)
        watch.add(receipt)
        if on_progress:
            on_progress(watch.done, watch.total)

    def on_dask_tile(receipt: Receipt) -> None:
        on_tile(receipt)
        watch.see(())  # only Dask knows which are running

    for box in done.boxes() if done else ():
        watch.keep(box)
    if on_progress:
        on_progress(watch.done, watch.total)
    names = plan._problem.resources.names
    crew: crews.Crew
    with as_run_error():
        if is_dask(source.pixels):
            watch.see(())
            dask_input.run(source, plan, work, client, on_dask_tile)
            return False
        if client is None:
            crew = crews.Threads(names, work.job, plan.device == "gpu", work.setting.lanes)
        else:
            examine = functools.partial(admission.admit, client, work)
            crew = crews.Cluster(client, names, work.job, examine)
        sweep = Sweep(source, plan, work, crew, on_tile, out, done, watch.see)
        sweep.run()
        return sweep.gave_up_overlap


@contextlib.contextmanager
def as_run_error() -> Iterator[None]:
    try:
        yield
    except PipelineError:
        raise
    except Exception as error:
        raise RunError(f"The job failed: {type(error).__name__}: {brief(error)}") from error

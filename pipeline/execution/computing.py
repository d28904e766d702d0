"""Jobs that write nothing. They give a NumPy array, a lazy Dask array, or a reduction's value."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from pipeline.backends import Counts
from pipeline.core.dtypes import Array
from pipeline.core.spec import ImageSpec
from pipeline.diagnostics import dashboard
from pipeline.diagnostics.monitor import Monitor
from pipeline.diagnostics.passes import MAIN
from pipeline.diagnostics.progress import Tell
from pipeline.diagnostics.watch import Audience
from pipeline.execution import iteration
from pipeline.execution.earlier import KnownValues
from pipeline.execution.iteration.states import State, States, empty_result
from pipeline.execution.planning import RunOptions, plan_for
from pipeline.execution.runner import Runner
from pipeline.execution.windows import lazy_array
from pipeline.execution.work import Work
from pipeline.formats import Source
from pipeline.graph import Node, OpenOptions, Reduction, finished, opened, origin
from pipeline.plan import PassPlan, Plan
from pipeline.storage import Reader
from pipeline.storage.emptiness import warn_if_empty


def compute(
    graph: Node,
    client: Any,
    options: RunOptions,
    out: Array | None = None,
    tell: Tell | None = None,
    title: str = "",
    *,
    every_gpu: bool = True,
    known: KnownValues | None = None,
) -> tuple[Array, Counts]:
    """The result of a `finished` graph, and the counts of the values that its dtype lost.

    With a `title`, the dashboard shows it as a job.
    """
    plan = plan_for(graph, client, options, every_gpu=every_gpu)
    result = State(empty_result(plan.shape, plan.dtype) if out is None else out)
    with _running(plan, client, title, tell, known) as (runner, main):
        runner.run_pass(main, result.add, out=result.array)
    return masked(graph.spec, result.array, client), result.counts


def reduce(
    graph: Node,
    reduction: Reduction,
    client: Any,
    options: RunOptions,
    tell: Tell | None = None,
    title: str = "",
    known: KnownValues | None = None,
) -> Any:
    """The value of a reduction of a `finished` graph."""
    plan = plan_for(graph, client, options, reduction=reduction)
    with _running(plan, client, title, tell, known) as (runner, main):
        value = runner.reduce(main, MAIN)
        runner.monitor.finish()
    return value


@contextlib.contextmanager
def _running(
    plan: Plan, client: Any, title: str, tell: Tell | None, known: KnownValues | None
) -> Iterator[tuple[Runner, PassPlan]]:
    """Run all passes but the main one, and yield that."""
    monitor = Monitor(plan, title, "", Audience(tell))
    with (
        dashboard.watching(monitor, client, plan._name),
        Runner(plan, client, monitor, known=known) as runner,
    ):
        yield runner, iteration.run_earlier_passes(runner, States())[0]
        runner.earlier.check()


def lazy(graph: Node, client: Any, options: RunOptions, known: KnownValues | None = None) -> Any:
    """The result of a `finished` graph as a Dask array. Any reductions run now."""
    import dask.array as da

    plan = plan_for(graph, client, options, is_lazy=True)
    main, spec = plan._main, graph.spec
    if plan._earlier:
        with _running(plan, client, "", None, known) as (_, main):
            pass
    else:
        warn_if_empty(origin(graph).reader)
    result = lazy_array(main, Work.of(main, plan._name))
    if not (spec.holes and spec.holes.masked):
        return result
    valid = spec.valid
    valid = lazy(_mask(spec), client, RunOptions("cpu")) if isinstance(valid, Reader) else valid
    holes = da.broadcast_to(da.asarray(valid) == 0, result.shape).rechunk(result.chunks)
    return da.ma.masked_array(result, _with_new_holes(spec, holes, result))


def masked(spec: ImageSpec, result: Array, client: Any = None) -> Array:
    """The result as a masked array, if the input has a mask."""
    if not (spec.holes and spec.holes.masked):
        return result
    valid = spec.valid
    if isinstance(valid, Reader):
        valid, _ = compute(_mask(spec), client, RunOptions("cpu"))
    holes = np.broadcast_to(np.asarray(valid) == 0, result.shape).copy()
    return np.ma.MaskedArray(result, _with_new_holes(spec, holes, result))


def _mask(spec: ImageSpec) -> Node:
    return finished(opened(Source(spec.valid), OpenOptions(spec.axes)))


def _with_new_holes(spec: ImageSpec, holes: Any, result: Any) -> Any:
    """The input's mask, and the pixels that a derivative has marked as holes."""
    return holes if spec.is_masked else holes | (result != result) | (result == spec.nodata)

"""Run a job's graph, on the current cluster or on this process's threads."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.dtypes import Array
from pipeline.errors import PipelineError, RunError, TooLargeError, brief
from pipeline.geometry import Shape, slices
from pipeline.plan import Plan
from pipeline.runtime import fence, graph
from pipeline.storage import Layout, Output, Source
from pipeline.text import duration_text, plural, shape_text, size_text

# Told the pixels done and the pixels in all, at the start and after each tile.
OnProgress = Callable[[int, int], None]


@dataclass(frozen=True)
class Report:
    """What a finished `save` did. Printing it gives a one-line summary."""

    output: str
    shape: Shape
    dtype: str
    device: str
    workers: int
    tiles: int
    seconds: float
    clipped: int  # results beyond the range of an integer dtype
    nans: int  # NaN results that an integer dtype stores as 0

    def __str__(self) -> str:
        rate = math.prod(self.shape) * np.dtype(self.dtype).itemsize / self.seconds
        losses = (
            f"; {plural(count, 'pixel')} {fate}"
            for count, fate in ((self.clipped, "clipped"), (self.nans, "NaN, stored as 0"))
            if count
        )
        return (
            f"Wrote {self.output}: {shape_text(self.shape)} {self.dtype} in "
            f"{duration_text(self.seconds)} ({size_text(rate)}/s) on "
            f"{plural(self.workers, f'{self.device.upper()} worker')}{''.join(losses)}"
        )


def compute(source: Source, plan: Plan, client: Any) -> Array:
    try:
        result = np.empty(plan.shape, plan.dtype)
    except (MemoryError, ValueError):
        size = size_text(math.prod(plan.shape) * plan.dtype.itemsize)
        raise TooLargeError(f"The result, of {size}, does not fit in memory. Use save.") from None

    def keep(index: Shape, tile: Array) -> None:
        result[slices(plan._grid.box(index))] = tile

    lazy = graph.build(source.to_dask(plan._grid), plan)
    if source.on_gpu:
        lazy = lazy.map_blocks(graph.to_host, meta=np.empty((0,) * lazy.ndim, plan.dtype))
    _run(lazy, plan, client, keep)
    return result


def save(
    source: Source,
    plan: Plan,
    output: Output,
    layout: Layout,
    client: Any,
    on_progress: OnProgress | None,
) -> Report:
    started = time.perf_counter()
    total = math.prod(plan.shape)
    sums = dict.fromkeys(graph.RECEIPT.names or (), 0)

    def add(_: Shape, receipt: Array) -> None:
        for name in sums:
            sums[name] += receipt[name].item()
        if on_progress:
            on_progress(sums["pixels"], total)

    with output.writing(plan.shape, plan.dtype, layout) as writer:
        try:
            if on_progress:
                on_progress(0, total)
            _run(graph.build(source.to_dask(plan._grid), plan, writer), plan, client, add)
        except BaseException:
            fence.close(writer)
            if client is not None:
                with contextlib.suppress(Exception):  # the cluster may be what failed
                    client.run(fence.close, writer, on_error="ignore")
            raise
    return Report(
        output=str(output.shown),
        shape=plan.shape,
        dtype=plan.dtype.name,
        device=plan.device,
        workers=plan._resources.workers,
        tiles=plan.tiles,
        seconds=time.perf_counter() - started,
        clipped=sums["clipped"],
        nans=sums["nans"],
    )


def _run(lazy: Any, plan: Plan, client: Any, on_block: Callable[[Shape, Array], None]) -> None:
    """Give each block of `lazy` to `on_block`, once, in this thread."""
    with _as_run_error():
        if client is None:
            _run_on_threads(lazy, plan._lanes, on_block)
        else:
            _run_on_cluster(lazy, client, on_block)


@contextlib.contextmanager
def _as_run_error() -> Iterator[None]:
    try:
        yield
    except PipelineError:
        raise
    except Exception as error:
        raise RunError(f"The job failed: {type(error).__name__}: {brief(error)}") from error


def _run_on_threads(lazy: Any, threads: int, on_block: Callable[[Shape, Array], None]) -> None:
    import dask.threaded

    def after_task(key: Any, result: Array, _graph: Any, state: Any, _worker: Any) -> None:
        if isinstance(key, tuple) and key[0] == lazy.name:
            on_block(key[1:], result)
            state["cache"][key] = None  # or every block would be held until the last is done

    keys = lazy.__dask_keys__()
    tasks = lazy.__dask_optimize__(lazy.__dask_graph__(), keys)
    callbacks = [(None, None, None, after_task, None)]
    dask.threaded.get(tasks, keys, num_workers=threads, callbacks=callbacks)


def _run_on_cluster(lazy: Any, client: Any, on_block: Callable[[Shape, Array], None]) -> None:
    from distributed import as_completed, futures_of

    pending = {future.key: future for future in futures_of(client.persist(lazy))}
    try:
        for future in as_completed(list(pending.values()), loop=client.loop):
            on_block(future.key[1:], future.result())
            pending.pop(future.key).release()
    finally:
        if pending:
            with contextlib.suppress(Exception):  # the cluster may be what failed
                client.cancel(list(pending.values()))

"""Jobs on a Dask array. Only Dask knows what its blocks share, so it runs each window whole."""

import contextlib
import queue
from collections.abc import Callable
from typing import Any

import numpy as np

from pipeline.formats import Source
from pipeline.plan import Plan
from pipeline.runtime import crews, helpers
from pipeline.runtime.graph import Window
from pipeline.runtime.work import Receipt, Work

OnTile = Callable[[Receipt], None]


def run(source: Source, plan: Plan, work: Work, client: Any, on_tile: OnTile) -> None:
    meta = np.empty((0,) * len(plan.shape))  # of no account: a block is a receipt
    for number, window in enumerate(Window.all_of(plan)):
        name = f"{work.label}-{work.job}{number:x}"
        lazy = window.overlap(window.blocks_of(source, work), work.filter, name, meta)
        try:
            if client is None:
                _on_threads(lazy, plan._problem.resources.threads, on_tile)
            else:
                _on_cluster(lazy, client, on_tile)
        except BaseException:
            helpers.stop(work.job)
            if client is not None:
                crews.stop_on_workers(client, work.job)
            raise


def _on_threads(lazy: Any, threads: int, on_tile: OnTile) -> None:
    import dask.threaded

    def after_task(key: Any, result: Any, _graph: Any, state: Any, _worker: Any) -> None:
        if isinstance(key, tuple) and key[0] == lazy.name:
            on_tile(result)
            state["cache"][key] = None  # or every tile would be held until the last is done

    keys = lazy.__dask_keys__()
    tasks = lazy.__dask_optimize__(lazy.__dask_graph__(), keys)
    callbacks = [(None, None, None, after_task, None)]
    dask.threaded.get(tasks, keys, num_workers=threads, callbacks=callbacks)


def _on_cluster(lazy: Any, client: Any, on_tile: OnTile) -> None:
    from distributed import futures_of

    ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
    pending = {future.key: future for future in futures_of(client.persist(lazy))}
    vigil = crews.Vigil()
    for key, future in pending.items():
        future.add_done_callback(lambda _, key=key: ended.put(key))
    try:
        while pending:
            try:
                key = ended.get(timeout=1)
                on_tile(pending[key].result(timeout=crews.WAIT_FOR_A_WORKER * 10))
                pending.pop(key).release()
            except queue.Empty:
                vigil.check(len(client.nthreads()))
    finally:
        if pending:
            with contextlib.suppress(Exception):  # the cluster may be what failed
                client.cancel(list(pending.values()))

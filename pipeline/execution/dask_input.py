"""Jobs on a Dask array. Only Dask knows what its blocks share, so it runs each window whole."""

import contextlib
import functools
import queue
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pipeline.core.geometry import Box
from pipeline.execution import crews, helpers
from pipeline.execution.graph import Window
from pipeline.execution.work import TileResult, Work
from pipeline.formats import Source
from pipeline.plan import Plan

OnTile = Callable[[TileResult], None]
See = Callable[[Sequence[Box]], None]  # is given the tiles that are running

_SECONDS_BETWEEN_LOOKS = 0.5


def run(source: Source, plan: Plan, work: Work, client: Any, on_tile: OnTile, see: See) -> None:
    meta = np.empty((0,) * len(plan.shape))  # of no account: a block is a receipt
    for number, window in enumerate(Window.all_of(plan)):
        name = f"{work.label}-{work.job}{number:x}"
        lazy = window.overlap(window.blocks_of(source, work), work.filter, name, meta)
        try:
            if client is None:
                _on_threads(lazy, plan._problem.resources.threads, on_tile)
            else:
                look = functools.partial(_look, client, window, name, see)
                _on_cluster(lazy, client, on_tile, look)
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


def _look(client: Any, window: Window, name: str, see: See) -> None:
    """Dask fuses a tile's task with those before it, and puts their names before its own."""
    keys = (key for given in client.processing().values() for key in given)
    see([window.tile(k[1:]) for k in keys if isinstance(k, tuple) and str(k[0]).endswith(name)])


def _on_cluster(lazy: Any, client: Any, on_tile: OnTile, look: Callable[[], None]) -> None:
    from distributed import futures_of

    ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
    pending = {future.key: future for future in futures_of(client.persist(lazy))}
    vigil, due = crews.Vigil(), 0.0
    for key, future in pending.items():
        future.add_done_callback(lambda _, key=key: ended.put(key))
    try:
        while pending:
            if time.monotonic() >= due:
                look()
                due = time.monotonic() + _SECONDS_BETWEEN_LOOKS
            try:
                key = ended.get(timeout=_SECONDS_BETWEEN_LOOKS)
                on_tile(pending[key].result(timeout=crews.WAIT_FOR_A_WORKER * 10))
                pending.pop(key).release()
            except queue.Empty:
                vigil.check(len(client.nthreads()))
    finally:
        if pending:
            with contextlib.suppress(Exception):  # the cluster may be what failed
                client.cancel(list(pending.values()))

"""The helper threads that read, copy, encode and write for all the tiles that a worker has.

A Dask task only hands out such calls and waits for them. So the cores stay busy with a few large
tiles, however many threads Dask gave the worker.
"""

import functools
import os
import threading
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import Any, Self, TypeVar

from pipeline.errors import RunError
from pipeline.util.heap import reuse_freed_memory

T = TypeVar("T")
Call = Callable[[], None]

_thread = threading.local()
_stopped: set[str] = set()


def depth() -> int:
    """The number of jobs that this thread works within. A user's function may run its own job."""
    return int(getattr(_thread, "depth", 0))


def stop(job: str) -> None:
    """From now on, this process starts nothing more for `job`."""
    _stopped.add(job)


@functools.lru_cache(maxsize=64)
def _pools(gpu: int | None, depth: int) -> dict[int, futures.ThreadPoolExecutor]:
    return {}


def pool(gpu: int | None, threads: int, depth: int) -> futures.ThreadPoolExecutor:
    """The pool, with its threads' pinned buffers, is kept until another size is wanted.

    Each depth has its own, because the threads of the one above wait for it.
    """
    kept = _pools(gpu, depth)
    found = kept.get(threads)
    if found is None:
        reuse_freed_memory()
        kept.clear()
        mark = functools.partial(setattr, _thread, "depth", depth + 1)
        found = kept.setdefault(threads, futures.ThreadPoolExecutor(threads, "pipeline", mark))
    return found


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.cache_clear)


class Helpers:
    """Starts calls on a pool. None of them is still running when the `with` block has ended."""

    def __init__(self, executor: futures.Executor, job: str | None = None) -> None:
        self._executor, self._job = executor, job
        self._started: list[futures.Future[Any]] = []

    def start(self, call: Callable[..., T], *arguments: Any) -> futures.Future[T]:
        self._started.append(self._executor.submit(self._unless_stopped, call, *arguments))
        return self._started[-1]

    def _unless_stopped(self, call: Callable[..., T], *arguments: Any) -> T:
        if self._job in _stopped:
            raise RunError("The job was stopped.")
        return call(*arguments)

    def once(self, call: Callable[..., T], *arguments: Any) -> T:
        """Run one call and wait for it. What it returns is not kept here."""
        future = self.start(call, *arguments)
        result = future.result()
        self._started.remove(future)
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        started, self._started = self._started, []
        try:
            if kind is None:
                finish(started)
        finally:
            futures.wait([call for call in started if not call.cancel()])


def finish(calls: Iterable[futures.Future[T]]) -> list[T]:
    return [call.result() for call in calls]

"""The threads that read, copy, encode and write for all the tiles that a worker has in work.

A Dask task only hands out such jobs and waits for them. So the cores stay busy with a few large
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

_thread = threading.local()
_stopped: set[str] = set()


def depth() -> int:
    """How many jobs this thread works within. A user's function may run a job of its own."""
    return int(getattr(_thread, "depth", 0))


def stop(job: str) -> None:
    """From now on, this process starts nothing more for `job`."""
    _stopped.add(job)


@functools.lru_cache(maxsize=64)
def _pool(gpu: int | None, depth: int) -> dict[int, futures.ThreadPoolExecutor]:
    return {}


def pool(gpu: int | None, threads: int, depth: int) -> futures.ThreadPoolExecutor:
    """It outlives a job, and its threads' pinned buffers with it, until another size is wanted.

    Each depth has its own, since the threads of the one above wait for it.
    """
    kept = _pool(gpu, depth)
    found = kept.get(threads)
    if found is None:
        reuse_freed_memory()
        kept.clear()
        mark = functools.partial(setattr, _thread, "depth", depth + 1)
        found = kept.setdefault(threads, futures.ThreadPoolExecutor(threads, "pipeline", mark))
    return found


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


class Jobs:
    """None of these jobs is running once the `with` block has ended, well or badly."""

    def __init__(self, executor: futures.Executor, owner: str) -> None:
        self._executor, self._owner = executor, owner
        self._started: list[futures.Future[Any]] = []

    def start(self, job: Callable[..., T], *arguments: Any) -> futures.Future[T]:
        self._started.append(self._executor.submit(self._unless_stopped, job, *arguments))
        return self._started[-1]

    def _unless_stopped(self, job: Callable[..., T], *arguments: Any) -> T:
        if self._owner in _stopped:
            raise RunError("The job was stopped.")
        return job(*arguments)

    def once(self, job: Callable[..., T], *arguments: Any) -> T:
        """Run a job and wait for it. What it returns is not kept here."""
        future = self.start(job, *arguments)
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
            futures.wait([job for job in started if not job.cancel()])


def finish(jobs: Iterable[futures.Future[T]]) -> list[T]:
    return [job.result() for job in jobs]

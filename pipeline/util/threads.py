"""The helper threads that read, copy, encode and write for all the tiles that a worker has.

A Dask task only hands out such calls and waits for them. So the cores stay busy with a few large
tiles, however many threads Dask gave the worker.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from typing import Any, Self, TypeVar

from pipeline.errors import StoppedError
from pipeline.util.heap import reuse_freed_memory

T = TypeVar("T")
Call = Callable[[], None]

_KEPT_CALLS = 1024  # that have ended, before `Helpers` forgets them

_thread = threading.local()
_stopped: set[str] = set()


def depth() -> int:
    """The number of jobs that this thread works within. A user's function may run its own job."""
    return int(getattr(_thread, "depth", 0))


def stop(job: str) -> None:
    """From now on, this process starts nothing more for `job`."""
    _stopped.add(job)


def check_running(*jobs: str | None) -> None:
    if not _stopped.isdisjoint(jobs):
        raise StoppedError("The job was stopped.")


def called(call: Callable[..., T], *arguments: Any) -> futures.Future[T]:
    """Make a call in this thread, and return its outcome as a finished future."""
    future = futures.Future[T]()
    try:
        future.set_result(call(*arguments))
    except Exception as error:
        future.set_exception(error)
    return future


class ImagePool(futures.Executor):
    """Threads that each take a whole small image, and do its reading and writing themselves.

    A thread hands a call to another only if that one has no image, as at the end of a batch.
    """

    def __init__(self, threads: int, depth: int) -> None:
        self._idle, self._lock = threads, threading.Lock()
        self._threads = futures.ThreadPoolExecutor(threads, "pipeline", self._enter, (depth,))

    def _enter(self, depth: int) -> None:
        _thread.depth, _thread.pool = depth + 1, self

    def queue(self, call: Callable[..., T], *arguments: Any) -> futures.Future[T]:
        """Run the work of an image as soon as a thread is free."""
        with self._lock:
            self._idle -= 1
            future = self._threads.submit(call, *arguments)
        future.add_done_callback(self._release)
        return future

    def submit(self, call: Callable[..., T], /, *arguments: Any, **_: Any) -> futures.Future[T]:
        """Run a call on an idle thread. If there is none, run it now."""
        with self._lock:
            future = self._threads.submit(call, *arguments) if self._idle > 0 else None
            self._idle -= future is not None
        if future is None:
            return called(call, *arguments)
        future.add_done_callback(self._release)
        return future

    def _release(self, _: object) -> None:
        with self._lock:
            self._idle += 1


@functools.lru_cache(maxsize=64)
def _pools(*key: object) -> dict[int, Any]:
    return {}


def _kept(kind: Callable[[int, int], T], gpu: int | None, threads: int, depth: int) -> T:
    """A pool, with its threads' pinned buffers, is kept until another size is wanted.

    Each depth has its own, because the threads of the one above wait for it.
    """
    kept: dict[int, T] = _pools(kind, gpu, depth)
    found = kept.get(threads)
    if found is None:
        reuse_freed_memory()
        kept.clear()
        found = kept.setdefault(threads, kind(threads, depth))
    return found


def _helper_pool(threads: int, depth: int) -> futures.Executor:
    return futures.ThreadPoolExecutor(threads, "pipeline", setattr, (_thread, "depth", depth + 1))


def pool(gpu: int | None, threads: int, depth: int) -> futures.Executor:
    """The helpers of this thread. A thread of an `ImagePool` has the others of that pool."""
    return getattr(_thread, "pool", None) or _kept(_helper_pool, gpu, threads, depth)


def image_pool(gpu: int | None, threads: int, depth: int) -> ImagePool:
    return _kept(ImagePool, gpu, threads, depth)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.cache_clear)


class Helpers:
    """Starts calls on a pool. None of them is still running when the `with` block has ended."""

    def __init__(self, executor: futures.Executor, *jobs: str | None) -> None:
        """No further call starts once one of the `jobs` is stopped."""
        self._executor, self._jobs = executor, jobs
        self._started: list[futures.Future[Any]] = []
        self._most = _KEPT_CALLS

    def start(self, call: Callable[..., T], *arguments: Any) -> futures.Future[T]:
        if len(self._started) >= self._most:  # an inner pass can make any number of calls
            self._started = [c for c in self._started if not c.done() or c.exception()]
            self._most = 2 * len(self._started) + _KEPT_CALLS
        self._started.append(self._executor.submit(self._unless_stopped, call, *arguments))
        return self._started[-1]

    def _unless_stopped(self, call: Callable[..., T], *arguments: Any) -> T:
        check_running(*self._jobs)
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


@contextlib.contextmanager
def sharing(cores: int) -> Iterator[None]:
    """Within the block, this thread may spread its work over so many cores."""
    before, _thread.share = share(), max(cores, 1)
    try:
        yield
    finally:
        _thread.share = before


def share() -> int:
    return int(getattr(_thread, "share", 1))


def in_parallel(call: Callable[[T], None], items: Sequence[T], most: int | None = None) -> None:
    """Call a function with each item, on this thread's share of the cores.

    That is for a block which cannot be cut up, since its halo is deep. If there are few items, the
    calls can spread their own work over the cores that are left.
    """
    count = min(share(), len(items), most or len(items))
    if count <= 1:
        for item in items:
            call(item)
        return
    each = _thread, "share", share() // count
    with futures.ThreadPoolExecutor(count, "pipeline", setattr, each) as threads:
        list(threads.map(call, items))


def finish(calls: Iterable[futures.Future[T]]) -> list[T]:
    return [call.result() for call in calls]

"""Where tasks run: on this process's threads, or on a cluster whose workers come and go."""

import asyncio
import contextlib
import itertools
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from typing import Any, Protocol

from pipeline.clusters import gpus
from pipeline.errors import ClusterError, PipelineError, PipelineWarning, brief
from pipeline.execution import helpers
from pipeline.redaction import redact_error

_BETWEEN_ROLL_CALLS = 0.5  # seconds
_TO_STOP, _TO_RESTART, WAIT_FOR_A_WORKER = 3, 30, 60
_NO_SCHEDULER = "The connection to the scheduler was lost."
_quiet = threading.Lock()


class Vigil:
    """Ends a job that has had no worker for too long."""

    def __init__(self) -> None:
        self._last = time.monotonic()

    def check(self, workers: int) -> None:
        if workers:
            self._last = time.monotonic()
        elif time.monotonic() - self._last > WAIT_FOR_A_WORKER:
            raise ClusterError(f"The cluster had no usable worker for {WAIT_FOR_A_WORKER} s.")

    def wait(self) -> None:
        """For a moment, while there is none."""
        self.check(0)
        time.sleep(_BETWEEN_ROLL_CALLS / 2)


class Crew(Protocol):
    def workers(self) -> Sequence[str]:
        """Those that can take a task now."""

    def submit(self, worker: str, label: str, function: Callable[..., Any], *needs: Any) -> Any:
        """Run `function` on what the tasks `needs` return. Its result stays with the worker."""

    def fetch(self, task: Any) -> futures.Future[Any]:
        """The result, on its way to this process."""

    def cancel(self, tasks: Iterable[Any]) -> None: ...

    def drop_broken(self, workers: set[str]) -> bool:
        """Whether the CUDA context of one of these is broken. Such a one gets no more tasks."""

    def close(self, stop: bool) -> None:
        """`stop` ends the tasks that are running, too."""


class Threads:
    """A worker is the CPU, or one of the GPUs. It has `lanes` threads for each kind of task."""

    def __init__(self, names: Sequence[str], job: str, on_gpus: bool, lanes: int) -> None:
        self._names, self._job, self._on_gpus, self._lanes = names, job, on_gpus, lanes
        self._pools: dict[tuple[str, str], futures.ThreadPoolExecutor] = {}

    def workers(self) -> Sequence[str]:
        return self._names

    def submit(self, worker: str, label: str, function: Callable[..., Any], *needs: Any) -> Any:
        def run() -> Any:
            if self._on_gpus:
                gpus.use(gpus.number(worker))
            return function(*(need.result() for need in needs))

        if (worker, label) not in self._pools:
            self._pools[worker, label] = futures.ThreadPoolExecutor(self._lanes, label)
        return self._pools[worker, label].submit(run)

    def fetch(self, task: Any) -> futures.Future[Any]:
        future: futures.Future[Any] = task
        return future

    def cancel(self, tasks: Iterable[Any]) -> None:
        for task in tasks:
            task.cancel()

    def drop_broken(self, workers: set[str]) -> bool:
        if any(gpus.is_broken(gpus.number(name)) for name in workers):
            raise ClusterError(
                "The CUDA context is broken, and only a new process can make another. "
                "On a cluster, the worker would have been restarted."
            )
        return False

    def close(self, stop: bool) -> None:
        if stop:
            helpers.stop(self._job)
        for pool in self._pools.values():
            pool.shutdown(cancel_futures=True)


class Cluster:
    """A worker that joins gets tasks once `admit` has found nothing wrong with it."""

    def __init__(
        self, client: Any, names: Sequence[str], job: str, admit: Callable[[str], None]
    ) -> None:
        self._client, self._job, self._admit = client, job, admit
        self._fit, self._seen = list(names), set(names)
        self._trials: dict[str, futures.Future[None]] = {}
        self._examiner = futures.ThreadPoolExecutor(4, "pipeline-admit")
        self._called = time.monotonic()
        self._numbers = itertools.count()

    def workers(self) -> Sequence[str]:
        for name, trial in list(self._trials.items()):
            if trial.done():
                del self._trials[name]
                try:
                    trial.result()
                    self._fit.append(name)
                except PipelineError as error:
                    warnings.warn(f"{error} It gets no tiles.", PipelineWarning, stacklevel=1)
        if time.monotonic() - self._called > _BETWEEN_ROLL_CALLS:
            self._call_roll()
        return self._fit

    def _call_roll(self) -> None:
        if self._client.status != "running":
            raise ClusterError(_NO_SCHEDULER)
        present = set(self._client.nthreads())
        self._fit = [name for name in self._fit if name in present]
        for name in present - self._seen:
            self._trials[name] = self._examiner.submit(self._admit, name)
        self._seen, self._called = present, time.monotonic()

    def submit(self, worker: str, label: str, function: Callable[..., Any], *needs: Any) -> Any:
        import dask

        key = (f"{label}-{self._job}", next(self._numbers))
        # An image in this process's memory has no other way to the workers.
        with _quiet, dask.config.set({"distributed.admin.large-graph-warning-threshold": "1PB"}):
            return submit(self._client, function, *needs, key=key, workers=[worker])

    def fetch(self, task: Any) -> futures.Future[Any]:
        """It cannot be cancelled: Dask shares one request among all who fetch, and they would all
        fail. Cancelling the task ends it.
        """
        result: futures.Future[Any] = futures.Future()
        result.set_running_or_notify_cancel()

        async def deliver() -> None:
            try:
                result.set_result(await task)
            except (Exception, asyncio.CancelledError) as error:
                redact_error(error)  # a worker knows only the secrets that were sent to it
                connected = self._client.status == "running"
                result.set_exception(error if connected else ClusterError(_NO_SCHEDULER))

        asyncio.run_coroutine_threadsafe(deliver(), self._client.loop.asyncio_loop)
        return result

    def cancel(self, tasks: Iterable[Any]) -> None:
        with contextlib.suppress(Exception):  # the cluster may be what failed
            self._client.cancel(list(tasks))

    def drop_broken(self, workers: set[str]) -> bool:
        """Only a new process can make a new context, so the worker's nanny restarts it."""
        if not workers <= set(self._fit):
            return True
        replies = self._client.run(gpus.is_broken, workers=list(workers), on_error="return")
        broken = [name for name in workers if replies.get(name) is not False]
        for name in broken:
            self._fit.remove(name)
            self._examiner.submit(self._restart, name)
        return bool(broken)

    def _restart(self, name: str) -> None:
        try:
            self._client.restart_workers([name], timeout=_TO_RESTART)
            self._seen.discard(name)  # it may come back at the same address
        except Exception as error:
            text = f"Worker {name} has a broken CUDA context and was not restarted: {brief(error)}"
            warnings.warn(text, PipelineWarning, stacklevel=1)

    def close(self, stop: bool) -> None:
        self._examiner.shutdown(wait=False, cancel_futures=True)
        if stop:
            from distributed import Future

            # A notebook keeps the traceback, and that would keep blocks in the workers' memory.
            keys = [key for key in list(self._client.futures) if self._job in str(key)]
            self.cancel(Future(key, self._client) for key in keys)
            stop_on_workers(self._client, self._job)


def stop_on_workers(client: Any, job: str) -> None:
    """Dask cannot interrupt a task, so the tasks are asked to end."""

    async def ask() -> None:
        await client.run(helpers.stop, job, on_error="ignore")

    with contextlib.suppress(Exception):  # the cluster may be what failed
        client.sync(ask, callback_timeout=_TO_STOP)


def submit(client: Any, *arguments: Any, **options: Any) -> Any:
    try:
        return client.submit(*arguments, **options)
    except Exception:
        if client.status != "running":
            raise ClusterError(_NO_SCHEDULER) from None
        raise


def result(client: Any, task: Any) -> Any:
    """Of a task that any worker may run. It is not waited for once the cluster has none."""
    vigil = Vigil()
    while True:
        try:
            return task.result(timeout=1)
        except TimeoutError:
            if task.done():
                return task.result()
            if client.status != "running":
                raise ClusterError(_NO_SCHEDULER) from None
            vigil.check(len(client.nthreads()))

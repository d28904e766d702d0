"""The two places where tasks run: on a Dask cluster, or on this process's threads."""

import asyncio
import contextlib
import heapq
import itertools
import operator
import pickle
import threading
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent import futures
from importlib import import_module
from typing import Any, Protocol

import numpy as np

from pipeline.clusters import gpus
from pipeline.clusters.admission import Admission
from pipeline.clusters.roster import Roster
from pipeline.clusters.workers import check_connected
from pipeline.errors import ClusterError
from pipeline.internals.root_tasks import as_root
from pipeline.plan import Resources
from pipeline.redaction import redact_error
from pipeline.util import threads

Key = Any  # of a Dask task
Tasks = Mapping[Key, Any]  # `dask.task_spec` objects, each after those that it depends on

_TO_ANSWER = 3  # seconds
_configuring = threading.Lock()


class Scheduler(Protocol):
    def workers(self) -> tuple[Sequence[str], bool]:
        """The workers that are fit for the job, and whether any others have to be kept out."""

    def submit(self, tasks: Tasks, wanted: Sequence[Key], only_on: Sequence[str] = ()) -> None:
        """Start tasks. Later ones can depend on those that are `wanted` and not released."""

    def fetch(self, key: Key) -> futures.Future[Any]:
        """The result of a wanted task, on its way to this process."""

    def release(self, keys: Collection[Key]) -> None: ...

    def has_lost_a_worker(self) -> bool:
        """After a task has failed: whether a worker has turned out to be unfit for the job."""

    def abort(self, job: str) -> None:
        """Release every task, and ask those that are running to stop."""

    def release_buffers(self) -> None:
        """Free the buffers that the workers' threads keep on their GPUs."""

    def close(self) -> None: ...


class DaskCluster:
    """Dask's scheduler places the tasks, steals them, and reruns those of a lost worker."""

    def __init__(self, client: Any, resources: Resources, admission: Admission) -> None:
        self._client, self._admission = client, admission
        self._roster, self._futures = Roster(client, resources, admission), dict[Key, Any]()
        self._unfit_before: set[str] = set()

    @property
    def _on_gpus(self) -> bool:
        return self._admission.on_gpu

    def workers(self) -> tuple[Sequence[str], bool]:
        self._roster.update()
        return self._roster.fit, bool(self._roster.unfit)

    def submit(self, tasks: Tasks, wanted: Sequence[Key], only_on: Sequence[str] = ()) -> None:
        import dask

        check_connected(self._client)
        graph = {key: as_root(_sealed(task)) for key, task in tasks.items()}
        # An image in this process's memory has no other way to the workers than in the graph.
        quiet = {"distributed.admin.large-graph-warning-threshold": "1PB"}
        with _configuring, dask.config.set(quiet):
            started = self._client.get(graph, wanted, list(only_on), sync=False, fifo_timeout="0s")
        self._futures.update(zip(wanted, started, strict=True))

    def fetch(self, key: Key) -> futures.Future[Any]:
        """It cannot be cancelled, since Dask shares one request among all who fetch."""
        result: futures.Future[Any] = futures.Future()
        result.set_running_or_notify_cancel()

        async def deliver(task: Any) -> None:
            try:
                result.set_result(await task)
            except (Exception, asyncio.CancelledError) as error:
                redact_error(error)  # a worker knows only the secrets that were sent to it
                result.set_exception(error)

        loop = self._client.loop.asyncio_loop
        asyncio.run_coroutine_threadsafe(deliver(self._futures[key]), loop)
        return result

    def release(self, keys: Collection[Key]) -> None:
        for key in keys:
            if (future := self._futures.pop(key, None)) is not None:
                future.release()

    def has_lost_a_worker(self) -> bool:
        self._roster.update(at_once=True)
        is_broken = self._on_gpus and self._roster.restart_broken()
        return is_broken or not self._roster.unfit <= self._unfit_before

    def abort(self, job: str) -> None:
        """Dask cannot interrupt a task, so the tasks are asked to end."""
        self.release(list(self._futures))
        self._unfit_before = set(self._roster.unfit)
        self._tell_workers(threads.stop, job)

    def release_buffers(self) -> None:
        self._tell_workers(gpus.release_buffers)

    def close(self) -> None:
        self.release(list(self._futures))
        self._roster.close()
        if self._admission.gpu_limit:
            self._tell_workers(gpus.limit_pool, self._admission.token, None)

    def _tell_workers(self, function: Callable[..., None], *arguments: Any) -> None:
        async def tell() -> None:
            await self._client.run(function, *arguments, on_error="ignore")

        with contextlib.suppress(Exception):  # the cluster may be what failed
            self._client.sync(tell, callback_timeout=_TO_ANSWER)


def _sealed(task: Any) -> Any:
    """A task of this package in a form that is unpickled only as it runs.

    A worker that lacks the package then fails the task, where it would otherwise die of it.
    """
    from dask.task_spec import List, Task, TaskRef
    from distributed.protocol.pickle import dumps

    buffers: list[pickle.PickleBuffer] = []
    if b"pipeline." not in (pickled := dumps(task, buffer_callback=buffers.append)):
        return task
    data, *arrays = (
        np.frombuffer(each, np.uint8) for each in (pickled, *(b.raw() for b in buffers))
    )
    keys = tuple(task.dependencies)
    inputs = Task(None, dict, Task(None, zip, keys, List(*map(TaskRef, keys))))
    # Two threads that import different modules of a new package at once can break each other.
    steps = Task(None, import_module, "pipeline"), Task(None, pickle.loads, data, buffers=arrays)
    return Task(task.key, operator.call, Task(None, operator.getitem, List(*steps), 1), inputs)


class Threads:
    """Runs each task once its inputs are there, the oldest first, and on the least busy GPU."""

    def __init__(self, resources: Resources) -> None:
        self._names, self._on_gpus = resources.names, resources.device == "gpu"
        self._limit, self._busy = resources.gpu_limit, Counter[str]()
        self._pool = futures.ThreadPoolExecutor(max(resources.threads, 4) * 2 * resources.workers)
        self._futures: dict[Key, futures.Future[Any]] = {}
        self._unfinished: set[futures.Future[Any]] = set()
        self._ready: list[tuple[int, Any]] = []
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._limit_pools(self._limit)

    def workers(self) -> tuple[Sequence[str], bool]:
        return self._names, False

    def submit(self, tasks: Tasks, wanted: Sequence[Key], only_on: Sequence[str] = ()) -> None:
        new: dict[Key, futures.Future[Any]] = {}
        for key, task in tasks.items():
            inputs = {each: new.get(each) or self._futures[each] for each in task.dependencies}
            new[key] = self._start(task, inputs, only_on or self._names)
        self._futures.update((key, new[key]) for key in wanted)

    def _start(self, task: Any, inputs: Tasks, names: Sequence[str]) -> futures.Future[Any]:
        future: futures.Future[Any] = futures.Future()
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        # The list is emptied when the task is ready, or its inputs would keep its result alive.
        waiting = [(next(self._numbers), (task, inputs, names, future))] * (len(inputs) + 1)

        def arrived(_: object = None) -> None:
            with self._lock:
                entry = waiting.pop()
                if not waiting and not entry[1][-1].cancelled():
                    heapq.heappush(self._ready, entry)
                    self._pool.submit(self._run_oldest)

        for each in inputs.values():
            each.add_done_callback(arrived)
        arrived()
        return future

    def _run_oldest(self) -> None:
        with self._lock:
            task, inputs, names, future = heapq.heappop(self._ready)[1]
            name = min(names, key=self._busy.__getitem__)
            self._busy[name] += 1
        try:
            if future.set_running_or_notify_cancel():
                if self._on_gpus:
                    gpus.use(gpus.number(name))
                future.set_result(task({key: each.result() for key, each in inputs.items()}))
        except BaseException as error:
            future.set_exception(error)
        with self._lock:
            self._busy[name] -= 1

    def fetch(self, key: Key) -> futures.Future[Any]:
        return self._futures[key]

    def release(self, keys: Collection[Key]) -> None:
        for key in keys:
            self._futures.pop(key, None)

    def has_lost_a_worker(self) -> bool:
        if self._on_gpus and any(gpus.is_broken(gpus.number(name)) for name in self._names):
            raise ClusterError(
                "The CUDA context is broken, and only a new process can make another. "
                "On a cluster, the worker would have been restarted."
            )
        return False

    def abort(self, job: str) -> None:
        threads.stop(job)
        self._futures.clear()
        futures.wait([future for future in list(self._unfinished) if not future.cancel()])

    def release_buffers(self) -> None:
        for name in self._names:
            gpus.release_buffers(gpus.number(name))

    def close(self) -> None:
        self._futures.clear()
        self._pool.shutdown()
        self._limit_pools(None)

    def _limit_pools(self, size: int | None) -> None:
        for name in self._names if self._limit else ():
            gpus.limit_pool(str(id(self)), size, gpus.number(name))

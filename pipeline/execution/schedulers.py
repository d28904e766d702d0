"""The places where tasks run: on a Dask cluster, on this process's threads, or in the caller."""

import asyncio
import contextlib
import heapq
import itertools
import operator
import pickle
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent import futures
from importlib import import_module
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from pipeline.clusters import gpus
from pipeline.clusters.admission import Admission, shield
from pipeline.clusters.roster import Roster
from pipeline.clusters.workers import check_connected
from pipeline.diagnostics.progress import in_notebook
from pipeline.errors import ClusterError
from pipeline.internals.root_tasks import as_root
from pipeline.plan import Resources
from pipeline.redaction import redact_error
from pipeline.util import threads
from pipeline.util.interrupts import deferring_interrupts

T = TypeVar("T")
Key = Any  # of a Dask task
Tasks = Mapping[Key, Any]  # `dask.task_spec` objects, each after those that it depends on

_TO_ANSWER, _BETWEEN_POLLS, _POLL_PER_WORKER = 3, 0.4, 0.01  # seconds
_configuring = threading.Lock()


class Scheduler(Protocol):
    def workers(self) -> tuple[Sequence[str], bool]:
        """The workers that are fit for the job, and whether any others have to be kept out."""

    def submit(self, tasks: Tasks, wanted: Sequence[Key], only_on: Sequence[str] = ()) -> None:
        """Start tasks. Later ones can depend on those that are `wanted` and not released."""

    def fetch(self, key: Key) -> futures.Future[Any]:
        """The result of a wanted task, on its way to this process."""

    def release(self, keys: Collection[Key]) -> None: ...

    def ask(self, question: Callable[[], T]) -> futures.Future[list[T]]:
        """Call a quick function in each process that runs tasks. Those that fail are left out."""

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
        # A future that was not noted here could not be released. A notebook keeps an interrupt's
        # traceback, and with it such a future, whose result would then stay on its worker.
        with _configuring, deferring_interrupts(), dask.config.set(quiet):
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
        with deferring_interrupts():
            for key in keys:
                if (future := self._futures.pop(key, None)) is not None:
                    future.release()

    def ask(self, question: Callable[[], T]) -> futures.Future[list[T]]:
        async def replies(names: list[str]) -> list[T]:
            with contextlib.suppress(Exception):  # the job will notice a lost cluster by itself
                found = await self._client.run(question, workers=names, on_error="ignore")
                return list(found.values())
            return []

        if not self._roster.fit or self._client.status != "running":
            return threads.called(list)
        loop = self._client.loop.asyncio_loop
        return asyncio.run_coroutine_threadsafe(replies([*self._roster.fit]), loop)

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
    steps = (
        Task(None, import_module, "pipeline.api"),
        Task(None, pickle.loads, data, buffers=arrays),
    )
    return Task(task.key, operator.call, Task(None, operator.getitem, List(*steps), 1), inputs)


class _InProcess:
    """Keeps the results of tasks that run in this process, whose workers never change."""

    def __init__(self, resources: Resources) -> None:
        self._names, self._futures = resources.names, dict[Key, futures.Future[Any]]()

    def workers(self) -> tuple[Sequence[str], bool]:
        return self._names, False

    def fetch(self, key: Key) -> futures.Future[Any]:
        return self._futures[key]

    def release(self, keys: Collection[Key]) -> None:
        for key in keys:
            self._futures.pop(key, None)


class Threads(_InProcess):
    """Runs each task once its inputs are there, the oldest first, and on the least busy GPU."""

    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        self._on_gpus = resources.device == "gpu"
        self._limit, self._busy = resources.gpu_limit, Counter[str]()
        self._pool = futures.ThreadPoolExecutor(max(resources.threads, 4) * 2 * resources.workers)
        self._unfinished: set[futures.Future[Any]] = set()
        self._ready: list[tuple[int, Any]] = []
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._limit_pools(self._limit)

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

    def ask(self, question: Callable[[], T]) -> futures.Future[list[T]]:
        return threads.called(lambda: [question()])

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


class Inline(_InProcess):
    """Runs each task at once, in the thread that submits it. That is a thread of a stream."""

    def submit(self, tasks: Tasks, wanted: Sequence[Key], only_on: Sequence[str] = ()) -> None:
        def run(task: Any) -> Any:
            return task({each: known[each].result() for each in task.dependencies})

        known = dict(self._futures)
        for key, task in tasks.items():
            known[key] = threads.called(run, task)
        self._futures.update((key, known[key]) for key in wanted)

    def ask(self, question: Callable[[], T]) -> futures.Future[list[T]]:
        return threads.called(list)

    def has_lost_a_worker(self) -> bool:
        return False

    def abort(self, job: str) -> None:
        self._futures.clear()

    def release_buffers(self) -> None:
        pass

    def close(self) -> None:
        self._futures.clear()


def scheduler_for(client: Any, resources: Resources, admission: Admission | None) -> Scheduler:
    """Making a cluster's scheduler refuses the job if a worker cannot take part."""
    if client is None:
        return Inline(resources) if resources.stream else Threads(resources)
    assert admission
    if in_notebook() and client.cluster is not None:
        shield(client)
    return DaskCluster(client, resources, admission)


class Poll(Generic[T]):
    """Asks the workers a question twice a second, and never waits for them."""

    def __init__(self, scheduler: Scheduler, question: Callable[[], T]) -> None:
        self._scheduler, self._question = scheduler, question
        self._asked: futures.Future[list[T]] | None = None
        self._due = time.monotonic() + _BETWEEN_POLLS

    def answers(self) -> list[T] | None:
        """The workers' new answers, or None if there are none since the last call."""
        if self._asked is None and time.monotonic() >= self._due:
            self._asked = self._scheduler.ask(self._question)
        if self._asked is None or not self._asked.done():
            return None
        answers, self._asked = self._asked.result(), None
        self._due = time.monotonic() + max(_BETWEEN_POLLS, _POLL_PER_WORKER * len(answers))
        return answers

    def last_answers(self) -> list[T]:
        """Ask once more, and wait briefly for the answers."""
        with contextlib.suppress(Exception):
            return self._scheduler.ask(self._question).result(_TO_ANSWER)
        return []

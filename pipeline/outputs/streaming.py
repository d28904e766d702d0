"""Save many images: the small ones as one stream through the workers, and then the large ones.

A job of its own costs an image several round trips between the client and the workers, which take
longer than filtering a small one. In a stream the client only hands out paths, and collects the
results. `stream_tasks.py` has the workers' part.
"""

import dataclasses
import functools
import math
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pipeline.clusters.admission import Admission
from pipeline.core.geometry import Box
from pipeline.diagnostics.batch_monitor import BatchMonitor
from pipeline.diagnostics.watch import reason
from pipeline.errors import ClusterError, DeviceError, StoppedError, warn
from pipeline.execution.executor import Executor, TaskGraph, WorkerKilledError, WorkerLostError
from pipeline.execution.runner import MOST_RESTARTS, as_run_error
from pipeline.execution.schedulers import Poll, scheduler_for
from pipeline.outputs import stream_tasks
from pipeline.outputs.orders import Order, Result, drop_locals, received, record_id, saved_once
from pipeline.outputs.saving import SMALL
from pipeline.outputs.stream_tasks import News, Stream
from pipeline.plan import Resources
from pipeline.storage.marks import nearest_folders

# The fewest images on a worker at once, since they also wait for the disk or the network.
_LEAST_WIDTH, _LEAST_REMOTE_WIDTH = 2, 8
# With too few images to keep every worker busy, only those up to this size stay in one piece.
_IMAGES_PER_WORKER, _TINY = 2, 2**22
_TASK_SECONDS, _MOST_IN_A_TASK = 0.2, 256
_TASKS_PER_WORKER, _ADAPTIVE_BACKLOG = 2, 32  # an adaptive cluster grows only if it sees tasks


@dataclasses.dataclass(eq=False)
class ManyImages:
    """Saves the ordered images. One that fails stops no other.

    The callbacks run in the caller's thread. `on_result` gets each image's result, once.
    `on_alone` gets the number and the job of each image that is about to have all the workers.
    """

    orders: dict[int, Order]  # by their numbers in the monitor; each leaves when it has ended
    client: Any
    monitor: BatchMonitor
    on_result: Callable[[Result], None]
    on_alone: Callable[[int, Any], None] = lambda number, job: None

    def __post_init__(self) -> None:
        self._id, self._handed_back, self._answered = uuid.uuid4().hex, set[int](), 0

    def run(self, resources: Resources, name: str) -> None:
        """Raises an error only if the workers cannot do any more. `name` labels the tasks."""
        self.monitor.start(resources)
        self.monitor.see({})
        if len(self.orders) > 1:
            with as_run_error():
                self._stream(resources, name)
        for number in list(self.orders):
            self._run_alone(number)
        self.monitor.see({})

    def _stream(self, resources: Resources, name: str) -> None:
        admission, restarts = None, 0
        if self.client is not None:
            folders = nearest_folders(order.output for order in self.orders.values())
            admission = dataclasses.replace(Admission.of([], None, resources), folders=folders)
        executor = Executor(scheduler_for(self.client, resources, admission))
        try:
            while waiting := [number for number in self.orders if number not in self._handed_back]:
                answered = self._answered
                try:
                    stream = self._new_attempt(resources, admission)
                    self._run_tasks(executor, stream, waiting, resources, name)
                except WorkerKilledError as error:  # Alone, the guilty image fails by itself.
                    for number in waiting[error.box[0].start : error.box[0].stop]:
                        self._use(Result(number))
                # While Dask makes up for a lost worker, it may cancel a task that is still wanted.
                # That task's worker then stops the whole attempt.
                except (WorkerLostError, StoppedError):
                    restarts = 1 if self._answered > answered else restarts + 1
                    if restarts > MOST_RESTARTS:
                        raise
        finally:
            if resources.device == "gpu":
                executor.scheduler.release_buffers()
            executor.scheduler.close()

    def _new_attempt(self, resources: Resources, admission: Admission | None) -> Stream:
        first, workers = next(iter(self.orders.values())), resources.workers
        is_remote = first.input.is_remote or first.output.is_remote
        width = max(resources.threads, _LEAST_REMOTE_WIDTH if is_remote else _LEAST_WIDTH)
        per_thread = Resources(
            resources.device,
            resources.description,
            names=("",),
            threads=1,
            memory=resources.memory // width,
            device_memory=resources.device_memory // width,
            is_local=True,
            stream=uuid.uuid4().hex,
        )
        are_enough = workers == 1 or len(self.orders) >= _IMAGES_PER_WORKER * workers
        return Stream(self._id, per_thread, width, SMALL if are_enough else _TINY, admission)

    def _run_tasks(
        self,
        executor: Executor,
        stream: Stream,
        waiting: list[int],
        resources: Resources,
        name: str,
    ) -> None:
        poll = Poll(executor.scheduler, functools.partial(stream_tasks.news, stream.attempt))
        each = _ADAPTIVE_BACKLOG if resources.is_adaptive else _TASKS_PER_WORKER

        def use(results: Sequence[Result]) -> None:
            for result in results:
                self._use(result)

        def hear(answers: list[News]) -> dict[int, float]:
            use([result for news in answers for result in news.results])
            running = {n: image for news in answers for n, image in news.running.items()}
            for number, image in running.items():
                self.monitor.learn(number, image.size)
            return {n: image.share for n, image in running.items() if n not in self._handed_back}

        def on_wait(_: list[Box]) -> None:
            answers = poll.answers()
            self.monitor.see(None if answers is None else hear(answers))

        graphs = self._graphs(stream, waiting, resources.workers, f"{name}-images-{stream.attempt}")
        try:
            executor.run(graphs, stream.attempt, lambda workers, _: each * workers, use, on_wait)
        except BaseException:  # Some images of the unfinished tasks are done.
            hear(poll.last_answers())
            raise

    def _graphs(
        self, stream: Stream, waiting: list[int], workers: int, name: str
    ) -> Iterator[TaskGraph]:
        """A task takes enough images to fill a worker's threads, and to be worth sending."""
        from dask.task_spec import Task

        start, began, before = 0, time.perf_counter(), self._answered
        while left := len(waiting) - start:
            rate = (self._answered - before) / (time.perf_counter() - began) / workers
            size = min(max(stream.width, round(rate * _TASK_SECONDS)), _MOST_IN_A_TASK)
            size = min(size, math.ceil(min(len(waiting), 2 * left) / workers), left)
            places, key = range(start, start + size), (name, start)
            orders = ((waiting[place], self.orders[waiting[place]]) for place in places)
            images = [(number, order, order.input_stamp()) for number, order in orders]
            yield TaskGraph(
                {key: Task(key, functools.partial(stream.run, images))}, {key: (places,)}
            )
            start = places.stop

    def _use(self, result: Result) -> None:
        """A result can arrive twice: once as news, and once when its task ends."""
        if result.number not in self.orders or result.number in self._handed_back:
            return
        self._answered += 1
        if result.is_handed_back:
            self._handed_back.add(result.number)
            self.monitor.defer(result.number, result.size)
            return
        if result.usage:
            self.monitor.usage.include(result.usage)
        self._end(result)
        for message in result.warnings:
            warn(message)

    def _run_alone(self, number: int) -> None:
        order, result, callers_error = self.orders[number], Result(number), sys.exception()
        try:
            with self.monitor.alone(number) as audience:
                job = order.opened()
                result = result._replace(summary=order.summary(job), size=job.size)
                self.monitor.learn(number, job.size)
                self.on_alone(number, job)
                save = functools.partial(job.run, self.client, audience)
                report = saved_once(job.output, record_id(self._id, number), save)
        except Exception as error:
            if self.monitor.has_audience_failed:
                raise
            drop_locals(error, callers_error)
            self._end(result._replace(error=error))
            if isinstance(error, ClusterError | DeviceError):
                raise
        else:
            self._end(result._replace(report=report))

    def _end(self, result: Result) -> None:
        order, report, number = self.orders.pop(result.number), result.report, result.number
        if result.error:
            self.monitor.settle(number, "failed", reason(received(result.error)), result.size)
        else:
            is_done = report and report.workers
            self.monitor.settle(
                number, "done" if is_done else "skipped", "", result.size, result.seconds
            )
        report = report and dataclasses.replace(report, output=str(order.output))
        self.on_result(result._replace(report=report, usage=None))

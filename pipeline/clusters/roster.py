"""Which workers of a cluster are fit for a job, while they come and go."""

import contextlib
import time
import warnings
from concurrent import futures
from typing import Any

from pipeline.clusters import gpus
from pipeline.clusters.admission import Admission
from pipeline.clusters.workers import WorkerTimeout, list_workers
from pipeline.errors import PipelineError, PipelineWarning, brief
from pipeline.plan import Resources

_BETWEEN_ROLL_CALLS, _TO_RESTART = 0.5, 30  # seconds


class Roster:
    """A worker that joins becomes `fit` or `unfit` once it has been checked in the background."""

    def __init__(self, client: Any, resources: Resources, admission: Admission) -> None:
        """Refuse the job if a worker that it was planned for cannot take part."""
        # An adaptive cluster keeps a worker, or starts one, for as long as this result is wanted.
        self._demand = client.submit(int, pure=False) if resources.is_adaptive else None
        present = client.nthreads() if resources.is_adaptive else resources.names
        self.fit, self.unfit = [name for name in resources.names if name in present], set[str]()
        try:
            admission.check(client, self.fit)
        except BaseException:
            self._demand = None
            raise
        self._client, self._admission = client, admission
        self._checks: dict[str, futures.Future[None]] = {}
        self._background = futures.ThreadPoolExecutor(4, "pipeline-admit")
        self._timeout, self._called = WorkerTimeout(client, has_begun=True), time.monotonic()

    def update(self, *, at_once: bool = False) -> None:
        """With `at_once`, ask the scheduler now and wait for the checks of any newcomers."""
        if at_once or time.monotonic() - self._called > _BETWEEN_ROLL_CALLS:
            with contextlib.suppress(OSError):  # If the scheduler is gone, the client soon closes.
                self._call_roll()
            self._called = time.monotonic()
        for name in [name for name, check in self._checks.items() if at_once or check.done()]:
            try:
                self._checks.pop(name).result()
                self.fit.append(name)
            except PipelineError as error:
                self.unfit.add(name)
                warnings.warn(f"{error} It gets no tiles.", PipelineWarning, stacklevel=1)
        self._timeout.check(len(self.fit), has_refused=bool(self.unfit))

    def _call_roll(self) -> None:
        listed = list_workers(self._client).items()
        present = {name for name, each in listed if not each["status"].startswith("clos")}
        self.fit = [name for name in self.fit if name in present]
        self.unfit &= present
        for name in present - {*self.fit, *self.unfit, *self._checks}:
            check = self._admission.check_newcomer
            self._checks[name] = self._background.submit(check, self._client, name)

    def restart_broken(self) -> bool:
        """Whether any CUDA context is broken. Only a new process can make a new one."""
        replies = self._client.run(gpus.is_broken, workers=self.fit, on_error="return")
        broken = [name for name in self.fit if replies.get(name) is not False]
        for name in broken:
            self.fit.remove(name)
            self.unfit.add(name)
            self._background.submit(self._restart, name)
        return bool(broken)

    def _restart(self, name: str) -> None:
        try:
            self._client.restart_workers([name], timeout=_TO_RESTART)
            self.unfit.discard(name)  # it may come back at the same address
        except Exception as error:
            text = f"Worker {name} has a broken CUDA context and was not restarted: {brief(error)}"
            warnings.warn(text, PipelineWarning, stacklevel=1)

    def close(self) -> None:
        self._demand = None
        self._background.shutdown(wait=False, cancel_futures=True)

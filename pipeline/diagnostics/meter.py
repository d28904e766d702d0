"""What a worker has to tell of a job: where its time goes, and where the input has no file."""

import contextlib
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping

from pipeline.core.geometry import Box

STAGES = ("read", "upload", "kernel", "download", "encode", "write")
DECODED = "decoded"  # chunks


def worker_name(gpu: int | None) -> str:
    """That of the worker whose task this thread runs, as the plan has it."""
    with contextlib.suppress(KeyError, AttributeError):
        return str(sys.modules["distributed.worker"].thread_state.execution_state["worker"].address)
    return "cpu" if gpu is None else f"gpu {gpu}"


def tell_dask(figures: Mapping[str, float]) -> None:
    """For its fine performance metrics, which take what a task's own thread says."""
    if metrics := sys.modules.get("distributed.metrics"):
        for stage in figures.keys() & STAGES:
            metrics.context_meter.digest_metric(stage, figures[stage], "seconds")


class Meter:
    """Sums over all threads. Each stage is also an NVTX range, for Nsight Systems."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sums: defaultdict[str, float] = defaultdict(float)
        self.gaps: list[Box] = []

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        nvtx = getattr(sys.modules.get("cupy.cuda"), "nvtx", None)
        nvtx = nvtx if nvtx is not None and nvtx.available else None
        if nvtx:
            nvtx.RangePush(name)
        started = time.perf_counter()
        try:
            yield
        finally:
            self.add(name, time.perf_counter() - started)
            if nvtx:
                nvtx.RangePop()

    def add(self, name: str, amount: float) -> None:
        with self._lock:
            self._sums[name] += amount

    def take(self) -> dict[str, float]:
        """The sums since they were last taken."""
        with self._lock:
            sums, self._sums = self._sums, defaultdict(float)
        return dict(sums)

    def take_gaps(self) -> list[Box]:
        with self._lock:
            gaps = self.gaps[:]
            del self.gaps[: len(gaps)]  # others may be adding to it
        return gaps

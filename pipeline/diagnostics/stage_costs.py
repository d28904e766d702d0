"""What a pixel of one pass costs in each stage, as a worker has measured it so far."""

import threading
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Literal

from pipeline.util.transfers import Transfer

Stage = Literal["read", "kernel", "write"]
_MOVES: tuple[Stage, ...] = "read", "write"

# A GPU sets the pace if it has been at work for this share of the time, and for so many seconds.
_BUSY, _BUSY_SECONDS = 0.9, 2
# Seconds within which a pass usually starts its first write, and within which that usually ends.
_FIRST_WRITE, _SLOW_WRITE = 3, 1
_FIRST_WAVE = 0.25  # of the writes under way must be done, since they end in waves
_SLOW_READ = 3  # seconds for which a pass may wait for its first kernel


@dataclass(eq=False)
class StageCall:
    """A batch that is being read or written, or a block that is being computed."""

    stage: Stage
    pixels: float
    started: float
    transfer: Transfer = field(default_factory=Transfer)

    @property
    def done(self) -> float:
        return self.pixels * self.transfer.share


class Costs:
    """Costs are in seconds of one thread. Hold the `lock` to use any method."""

    def __init__(self, threads_per_gpu: int, *, writes: bool = False) -> None:
        """A GPU runs one kernel at a time, so a second of it is worth one of every thread."""
        self.gpu_weight = threads_per_gpu
        self.trial: float | None = None  # the seconds that the kernels took for a sample's pixel
        self.computing_since: float | None = None  # when the first real kernel was started
        self.lock = threading.Lock()
        self._began, self._writes = time.perf_counter(), writes
        self._has_read_slowly = False  # before the first kernel
        self._kernel_seconds = 0.0  # in which any kernel was running, up to `_changed`
        self._changed = self._began
        self._seconds, self._pixels = defaultdict[Stage, float](float), Counter[Stage]()
        self._running: set[StageCall] = set()

    def start(self, call: StageCall) -> None:
        if call.stage == "kernel":
            self._count_kernel_seconds()
            self.computing_since = self.computing_since or call.started
        self._running.add(call)

    def end(self, call: StageCall) -> None:
        now = time.perf_counter()
        if call.stage == "kernel":
            self._count_kernel_seconds()
        elif self.computing_since is None:
            self._has_read_slowly = self.until_slow < 0
        self._running.remove(call)
        self._seconds[call.stage] += now - call.started
        self._pixels[call.stage] += round(call.pixels)

    @property
    def until_slow(self) -> float:
        """The seconds until a wait for the first kernel counts as slow. It needs no lock."""
        return self._began + _SLOW_READ - time.perf_counter()

    @property
    def starts_slowly(self) -> bool:
        """Whether a slow store has held up the first kernel. That wait is part of the work."""
        return self.trial is not None or self._has_read_slowly

    @property
    def lacks_writes(self) -> bool:
        """Whether the pass has to write, and has not finished a write yet."""
        return self._writes and not self._pixels["write"]

    def per_pixel(self) -> dict[Stage, float]:
        """A stage is left out until some pixels are through it."""
        costs: dict[Stage, float] = {}
        for stage in () if self._is_gpu_busy else _MOVES:
            calls = [call for call in self._running if call.stage == stage]
            pixels = self._pixels[stage] + sum(call.done for call in calls)
            is_timed = pixels > _FIRST_WAVE * sum(call.pixels for call in calls)
            if stage == "write" and not is_timed and self._may_write_slowly:
                return {}  # What has been read and computed may be next to nothing of the job.
            if pixels:
                costs[stage] = self._spent(stage) / pixels
        if pixels := self._pixels["kernel"]:
            costs["kernel"] = self._seconds["kernel"] / pixels * self.gpu_weight
        elif self.trial is not None:
            costs["kernel"] = self.trial * self.gpu_weight
        return costs

    def _spent(self, stage: Stage) -> float:
        now = time.perf_counter()
        running = sum(now - call.started for call in self._running if call.stage == stage)
        return self._seconds[stage] + running

    @property
    def _may_write_slowly(self) -> bool:
        """Whether the pass is too young to have written, or its first writes are taking long."""
        now = time.perf_counter()
        starts = [call.started for call in self._running if call.stage == "write"]
        is_young = self._writes and now - self._began < _FIRST_WRITE
        return is_young or now - min(starts, default=now) > _SLOW_WRITE

    @property
    def _is_gpu_busy(self) -> bool:
        """If so, reads and writes spend their time waiting behind kernels, and cost nothing."""
        if self.gpu_weight == 1 or self.computing_since is None:
            return False
        self._count_kernel_seconds()
        seconds = self._changed - self.computing_since
        return self._kernel_seconds > max(_BUSY * seconds, _BUSY_SECONDS)

    def _count_kernel_seconds(self) -> None:
        before, self._changed = self._changed, time.perf_counter()
        if any(call.stage == "kernel" for call in self._running):
            self._kernel_seconds += self._changed - before

    def elapsed(self, times: dict[Stage, float]) -> float:
        """How long stages with these times take together.

        Stages that share the threads add up. A GPU's kernels run beside them, so only the longer
        of the two counts.
        """
        kernels, others = times["kernel"], times.get("read", 0) + times.get("write", 0)
        return max(kernels, others) if self.gpu_weight > 1 else kernels + others

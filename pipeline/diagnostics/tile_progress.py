"""How far a worker is within the tiles that it is running. The client asks twice a second."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import Literal

from pipeline.core.geometry import Box, size_of

Stage = Literal["read", "kernel", "write"]


class Costs:
    """The seconds that a pixel of one pass takes in each stage, as measured so far."""

    def __init__(self, threads_per_gpu: int) -> None:
        """A GPU runs one kernel at a time, while many threads read and write."""
        self._scale = {"kernel": threads_per_gpu}
        self._kernels_overlap = threads_per_gpu > 1
        self._seconds, self._pixels = dict[Stage, float](), Counter[Stage]()
        self.lock = threading.Lock()

    def add(self, stage: Stage, seconds: float, pixels: float) -> None:
        self._seconds[stage] = self._seconds.get(stage, 0) + seconds * self._scale.get(stage, 1)
        self._pixels[stage] += round(pixels)

    def per_pixel(self) -> dict[Stage, float]:
        return {stage: self._seconds[stage] / n for stage, n in self._pixels.items() if n}

    def elapsed(self, times: dict[Stage, float]) -> float:
        """How long stages with these times take together.

        Stages that share the threads add up. A GPU's kernels run beside them, so only the longer
        of the two counts. A sum would mislead there: a read that waits behind a kernel looks
        costly, and the reads that have run ahead would pass for much of the job.
        """
        kernels, others = times["kernel"], times.get("read", 0) + times.get("write", 0)
        return max(kernels, others) if self._kernels_overlap else kernels + others


class TileProgress:
    """Counts the pixels of one tile that have passed each stage."""

    def __init__(self, box: Box, costs: Costs) -> None:
        self.box, self._costs, self._done = box, costs, dict[Stage, float]()
        self._skipped = 0
        self.is_computing = False  # whether it has started its first kernel

    @contextlib.contextmanager
    def stage(self, name: Stage, pixels: float) -> Iterator[None]:
        started = time.perf_counter()
        self.is_computing |= name == "kernel"
        yield
        with self._costs.lock:
            self._costs.add(name, time.perf_counter() - started, pixels)
            self._done[name] = self._done.get(name, 0) + pixels

    def skip(self, box: Box) -> None:
        """Count a part of the tile that needs no work, because the input has no chunks there."""
        self._skipped += size_of(box)

    @property
    def share(self) -> float:
        """The share of the tile's time that has passed. It is 0 until a kernel has been timed."""
        with self._costs.lock:
            costs, size = self._costs.per_pixel(), max(size_of(self.box), 1)
            done = {stage: min(self._done.get(stage, 0) + self._skipped, size) for stage in costs}
        if "kernel" not in costs:
            return 0
        # A tile that is handed its input reads none of it.
        done["read"] = max(done.get("read", 0), done["kernel"])
        left = {stage: cost * (1 - done[stage] / size) for stage, cost in costs.items()}
        return 1 - self._costs.elapsed(left) / self._costs.elapsed(costs)


_running: dict[TileProgress, tuple[str, int]] = {}  # each with its job, and the id of its thread


@contextlib.contextmanager
def tracked(job: str, box: Box, costs: Costs) -> Iterator[TileProgress]:
    _running[tile := TileProgress(box, costs)] = job, threading.get_ident()
    try:
        yield tile
    finally:
        del _running[tile]


def shares(job: str) -> dict[Box, float]:
    """The share that is done of each tile that this process is computing for a job."""
    tiles = (tile for tile, (own, _) in _running.copy().items() if own == job)
    return {tile.box: tile.share for tile in tiles if tile.is_computing}


def pixels_by_thread() -> dict[int, float]:
    """For each thread that is running a tile, the pixels of it that are done."""
    return {thread: tile.share * size_of(tile.box) for tile, (_, thread) in _running.copy().items()}

"""How far a worker is within the tiles that it is running. The client asks twice a second."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from pipeline.core.geometry import Box, size_of
from pipeline.diagnostics.stage_costs import Costs, Stage, StageCall

_MOST_UNWRITTEN = 0.95  # of a tile may count as done before the cost of writing is known
_MOST_READ_AHEAD = 64  # tiles that are remembered between their read task and their own


class TileProgress:
    """Counts the pixels of one tile that have passed each stage."""

    def __init__(self, box: Box, costs: Costs, *, is_read: bool = False) -> None:
        """A tile `is_read` if its task is handed the input."""
        self.box, self._costs, self._calls = box, costs, set[StageCall]()
        self._done = defaultdict[Stage, float](float, read=size_of(box) * is_read)
        self._skipped, self._began = 0.0, time.perf_counter()
        self._is_computing = False  # whether it has started its first kernel
        self._share = 0.0

    @contextlib.contextmanager
    def stage(self, name: Stage, pixels: float) -> Iterator[None]:
        call, costs = StageCall(name, pixels, time.perf_counter()), self._costs
        self._is_computing |= name == "kernel"
        with costs.lock:
            costs.start(call)
            self._calls.add(call)
        try:
            with call.transfer.in_this_thread():
                yield
        finally:
            with costs.lock:
                costs.end(call)
                self._calls.remove(call)
                self._done[name] += pixels

    def skip(self, pixels: float) -> None:
        """Count a part of the tile that needs no work, because the input has no chunks there."""
        self._skipped += pixels

    @property
    def has_warmed_up(self) -> bool:
        """Whether it is computing, and the time before that went on imports and compiling."""
        return self._is_computing and not self._costs.starts_slowly

    @property
    def share(self) -> float:
        """The share of the tile's time that has passed. It stands still while costs are unknown."""
        with self._costs.lock:
            costs, done, calls = self._costs.per_pixel(), self._done.copy(), list(self._calls)
        if "kernel" not in costs:
            return self._share
        asked_for = done["read"] + sum(call.pixels for call in calls if call.stage == "read")
        for call in calls:
            done[call.stage] += call.done
        size = max(size_of(self.box), 1)
        whole = {stage: cost * size for stage, cost in costs.items()}
        left = {s: cost * max(size - done[s] - self._skipped, 0) for s, cost in costs.items()}
        if self._is_computing or (calls and done["read"]):
            waited, to_wait = self._first_wait(max(done["read"], 1) / max(asked_for, 1))
            whole["kernel"] += waited + to_wait
            left["kernel"] += to_wait
        share = 1 - self._costs.elapsed(left) / self._costs.elapsed(whole)
        self._share = min(share, _MOST_UNWRITTEN) if self._costs.lacks_writes else share
        return self._share

    def _first_wait(self, arrived: float) -> tuple[float, float]:
        """How long a slow store has kept a GPU from its first kernel, and how long it still will.

        That time adds to the kernels'. They start once the reads that have begun are over, and
        `arrived` is the share that is done of those.
        """
        costs = self._costs
        if costs.gpu_weight == 1 or not costs.starts_slowly:
            return 0, 0
        since = costs.computing_since
        waited = max((since or time.perf_counter()) - self._began, 0) * costs.gpu_weight
        return waited, 0 if since else waited * (1 / arrived - 1)


@dataclass(frozen=True)
class InnerProgress:
    """Counts the work of an inner pass towards its tile, each pixel with a `weight`."""

    tile: "TileProgress | InnerProgress"
    weight: float

    def stage(self, name: Stage, pixels: float) -> contextlib.AbstractContextManager[None]:
        return self.tile.stage(name, pixels * self.weight)

    def skip(self, pixels: float) -> None:
        self.tile.skip(pixels * self.weight)


_running: dict[TileProgress, tuple[str, int]] = {}  # each with its job, and the id of its thread
_read_ahead: dict[tuple[str, Box], TileProgress] = {}  # by job and box, from the oldest on
_lock = threading.Lock()


@contextlib.contextmanager
def tracked(job: str, tile: TileProgress, *, only_reads: bool = False) -> Iterator[TileProgress]:
    """Report on a tile while this block runs.

    With `map_overlap`, one task `only_reads` a tile, and another computes it once its neighbours
    are there too. The tile's reading is reported in between as well.
    """
    with _lock:
        _running[tile] = job, threading.get_ident()
        _read_ahead.pop((job, tile.box), None)
    try:
        yield tile
    finally:
        with _lock:
            del _running[tile]
            if only_reads:
                _read_ahead[job, tile.box] = tile
                if len(_read_ahead) > _MOST_READ_AHEAD:
                    del _read_ahead[next(iter(_read_ahead))]


def shares(job: str) -> dict[Box, float]:
    """The share that is done of each tile that this process has worked on for a job.

    A share of 0 means that the tile has warmed up. A tile that was only read here may
    have been finished elsewhere.
    """
    with _lock:
        tiles = [tile for (own, _), tile in _read_ahead.items() if own == job]
        tiles += [tile for tile, (own, _) in _running.items() if own == job]
    return {tile.box: share for tile in tiles if (share := tile.share) or tile.has_warmed_up}


def pixels_by_thread() -> dict[int, float]:
    """For each thread that is running a tile, the pixels of it that are done."""
    return {thread: tile.share * size_of(tile.box) for tile, (_, thread) in _running.copy().items()}

"""Collects the statistics of a running job, for the dashboard page and for the report."""

import itertools
import math
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pipeline.core.geometry import Box, shape_of
from pipeline.diagnostics.bottleneck import bottleneck
from pipeline.diagnostics.meter import (
    DECODED,
    DECODED_ON_GPU,
    ENCODED,
    ENCODED_ON_GPU,
    STAGES,
    TileResult,
)
from pipeline.plan import Plan
from pipeline.plan.drawing import shown_axes
from pipeline.util.text import plural, shape_text

_MAX_CELLS = 48  # along each side of the dashboard's map of finished tiles
_SECONDS_BETWEEN_POSTS = 0.4


class Monitor:
    """Tracks one job, and calls `post` with its statistics a few times a second and at the end."""

    def __init__(
        self, plan: Plan, title: str, post: Callable[[dict[str, Any]], None] | None
    ) -> None:
        self._plan, self._title, self._post = plan, title, post
        self._id, self._started, self._next_post = uuid.uuid4().hex, time.perf_counter(), 0.0
        self.total = math.prod(plan.shape)
        self.done = self.kept = self.tiles = self.splits = 0
        self.sums: defaultdict[str, float] = defaultdict(float)
        self._workers = {name: Counter[str]() for name in plan._resources.names}
        self.gpu_memory: dict[str, int] = {}  # the peak bytes in use on each worker's GPU
        self._gpu_memory_now: dict[str, tuple[int, int]] = {}  # the bytes in use, and the total
        self._running: Sequence[Box] = ()
        self._axes = shown_axes(plan._main.grid.counts, plan.axes)
        self._edges = [self._cell_edges(axis) for axis in self._axes]
        self._map = np.zeros([len(edges) - 1 for edges in self._edges])
        self._ended: float | None = None
        self._to_sweep = sum(each.sweeps.n * math.prod(each.sweeps.shape) for each in plan._loops)
        self._swept = self._swept_before = 0  # pixels, counted once for each sweep
        self._last_sweep = ""

    def _cell_edges(self, axis: int | None) -> Any:
        """Return the edges of the map's cells along an axis. Each is also an edge of a tile."""
        edges = np.cumsum([0, *((1,) if axis is None else self._plan._main.grid.lengths[axis])])
        return edges[np.unique(np.linspace(0, len(edges) - 1, _MAX_CELLS + 1).round().astype(int))]

    def _spans(self, box: Box) -> list[range]:
        return [range(1) if axis is None else box[axis] for axis in self._axes]

    def _mark_done(self, box: Box) -> None:
        if size := math.prod(shape_of(box)):
            shares = (
                np.diff(np.clip(edges, span.start, span.stop)) / len(span)
                for edges, span in zip(self._edges, self._spans(box), strict=True)
            )
            self._map += size * np.outer(*shares)
            self.done += size

    def keep(self, box: Box) -> None:
        """Count a region that an earlier run has finished."""
        self._mark_done(box)
        self.kept = self.done

    def add(self, result: TileResult, weight: int | None) -> None:
        """Count a finished tile.

        `weight` is None for a tile of the main pass. In an earlier pass, it is the number of sweeps
        that the tile adds to the progress, which can be 0.
        """
        if weight is None:
            self._mark_done(result.box)
            self.tiles += 1
        self._swept += (weight or 0) * math.prod(shape_of(result.box))
        self.splits += result.was_split
        own = self._workers.setdefault(result.worker, Counter())
        own.update(result.figures, tiles=1)
        for name, amount in result.figures.items():
            self.sums[name] += amount
        if result.gpu_memory:
            self._gpu_memory_now[result.worker] = result.gpu_memory
            most = max(self.gpu_memory.get(result.worker, 0), result.gpu_memory[0])
            self.gpu_memory[result.worker] = most

    def has_swept(self, histories: list[list[float]], *, before_this_run: bool = False) -> None:
        """Record the sweeps that `iterate` has done so far.

        `histories` has a list for each loop that has begun, with the largest change in each sweep.
        """
        done, self._swept, self._to_sweep = sum(map(len, histories)), 0, 0
        for loop, history in itertools.zip_longest(self._plan._loops, histories):
            sweeps, count = loop.sweeps, len(history or ())
            most = count if history and sweeps.is_over(history) else sweeps.n
            self._swept += count * math.prod(sweeps.shape)
            self._to_sweep += most * math.prod(sweeps.shape)
        self._swept_before = self._swept if before_this_run else self._swept_before
        if histories and histories[-1]:
            self._last_sweep = f"sweep {done:,} changed a pixel by {histories[-1][-1]:.3g}"

    @property
    def progress(self) -> tuple[int, int]:
        """The number of pixels done, and the total. Each sweep counts every pixel again."""
        return self.done + self._swept, self.total + self._to_sweep

    @property
    def is_complete(self) -> bool:
        return self.done == self.total

    @property
    def resumed(self) -> float:
        """The fraction of the work that earlier runs had done."""
        return (self.kept + self._swept_before) / max(self.progress[1], 1)

    def see(self, running: Sequence[Box]) -> None:
        """Note which tiles are running, and post the statistics if it is time to."""
        self._running = running
        if self._post and time.perf_counter() >= self._next_post:
            self._next_post = time.perf_counter() + _SECONDS_BETWEEN_POSTS
            self._post(self._figures("running"))

    def end(self, state: str) -> None:
        self._running, self._ended = (), time.perf_counter()
        if self._post:
            self._post(self._figures(state))

    @property
    def seconds(self) -> float:
        return (self._ended or time.perf_counter()) - self._started

    @property
    def bytes_per_second(self) -> float:
        pixels = self.progress[0] - self.kept - self._swept_before
        return pixels * self._plan.dtype.itemsize / self.seconds

    @property
    def worker_seconds(self) -> dict[str, dict[str, float]]:
        return {name: {s: float(own[s]) for s in STAGES} for name, own in self._workers.items()}

    @property
    def decodes(self) -> float:
        """How many times each input chunk that the job needs was decoded, on average."""
        first = self._plan._passes[0].pass_
        reader, held = first.source.reader, first.held(first.shape)
        boxes = (box for node, box in held if node is first.root.sources[0])
        return self.sums[DECODED] / max(sum(map(reader.chunks_in, boxes)) if reader else 0, 1)

    @property
    def codecs(self) -> str:
        """Where the chunks so far were decoded and encoded. A GPU may leave some to the CPU."""
        found = []
        for verb, by_gpu in ((DECODED, DECODED_ON_GPU), (ENCODED, ENCODED_ON_GPU)):
            if self._plan.device == "gpu" and self.sums[verb]:
                share = self.sums[by_gpu] / self.sums[verb]
                places = {0.0: "on the CPU", 1.0: "on the GPU"}
                mixed = f"{min(max(share, 0.01), 0.99):.0%} on the GPU and the rest on the CPU"
                found.append(f"{verb} {places.get(share, mixed)}")
        return ", ".join(found)

    @property
    def bottleneck(self) -> str:
        return bottleneck(self._plan, self.sums, self.seconds)

    def _figures(self, state: str) -> dict[str, Any]:
        plan, rate, names = self._plan, self.bytes_per_second, list(self._workers)
        lengths = [max(int(edges[-1]), 1) for edges in self._edges]
        cell_pixels = np.outer(*map(np.diff, self._edges)) * (self.total / math.prod(lengths))
        running = [
            [end for span in self._spans(box) for end in (span.start, span.stop)]
            for box in self._running
        ]
        done, total = self.progress
        return {
            "id": self._id,
            "title": self._title,
            "state": state,
            "image": f"{shape_text(plan.shape)} {plan.dtype}, axes {plan.axes}",
            "steps": plan._steps,
            "last_sweep": self._last_sweep,
            "device": plan._resources.description if plan.device == "gpu" else "CPU",
            "plan": _summary(plan),
            "codecs": self.codecs,
            "share": done / total if total else 1,
            "tiles": self.tiles,
            "seconds": self.seconds,
            "bytes_per_second": rate,
            "seconds_left": (total - done) * plan.dtype.itemsize / rate if rate else None,
            "bottleneck": self.bottleneck,
            "axes": ["" if axis is None else plan.axes[axis] for axis in self._axes],
            "is_deep": self._map.size < plan.tiles,
            "edges": [edges.tolist() for edges in self._edges],
            "map": (self._map / np.maximum(cell_pixels, 1)).round(2).tolist(),
            "running": running,
            "workers": [
                {
                    "name": name,
                    "tiles": self._workers[name]["tiles"],
                    "seconds": seconds,
                    "gpu_memory": self._gpu_memory_now.get(name),
                }
                for name, seconds in zip(names, self.worker_seconds.values(), strict=True)
            ],
        }


def _summary(plan: Plan) -> str:
    if plan._loops:
        sweeps = ". Then ".join(map(str, plan._loops))
        return f"Sweeps: {sweeps}. The map fills after the last"
    return f"{plural(plan.tiles, 'tile')} of {shape_text(plan.tile)}, by {plan.route}"

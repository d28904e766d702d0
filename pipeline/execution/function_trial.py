"""The calls that test a user's function on a worker, with noise in the range of a real sample."""

import contextlib
import math
import sys
import tracemalloc
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pipeline.clusters import gpus
from pipeline.core.dtypes import Array, array_module, on_host
from pipeline.core.geometry import grown, shape_of
from pipeline.graph.map_blocks import MapBlocks, box_under

_TOLERANCE = 1e-5  # of the result's largest value
_TOLERANCE_OF_SHAPES = 4e-3  # For another shape, a library may choose another low-precision kernel.
_MEASURED_PIXELS = 2**18  # enough that the function's fixed costs do not count as its pixels'
_LEAST_BYTES, _MOST_BYTES = 12, 2**20  # for each pixel
_UNKNOWN_RANGE = 0.0, 100.0

Spans = Mapping[str, range]


class Finding(NamedTuple):
    seam: str | None = None  # what is wrong with the halo
    memory: int | None = None  # as `map` takes it


@dataclass(frozen=True, eq=False)
class FunctionTrial:
    op: MapBlocks
    spans: Spans  # where the sample lies
    samples: Sequence[Array | None]  # of each input
    device: str

    def run(self) -> Finding:
        step = self.op.step
        with self._on_device():
            blocks = self._noise(self.spans, seed=0)
            result = self._call(blocks, self.spans)
            seams = (self._seam(letter, blocks, result) for letter in self._cut_axes())
            seam = None if step.blend is not None else next(filter(None, seams), None)
            if seam and _differs(self._call(blocks, self.spans), result, _TOLERANCE).any():
                seam = None  # The function is random, so no halo can be found.
            return Finding(seam, None if step.memory else self._memory())

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        if self.device == "cpu":
            yield
            return
        from pipeline.backends.cuda import transfer

        with transfer.kernels(gpus.current()):
            yield

    def _cut_axes(self) -> list[str]:
        grids = self.op.grids.items()
        return [a for a, grid in grids if (grid.count if grid.size else grid.length) > 1]

    def _noise(self, spans: Spans, seed: int) -> list[Array]:
        random, blocks = np.random.default_rng(seed), []
        for placement, sample in zip(self.op.placements, self.samples, strict=True):
            finite = np.zeros(0) if sample is None else sample[np.isfinite(sample)]
            low, high = (finite.min(), finite.max()) if finite.size else _UNKNOWN_RANGE
            values: Array = random.random(shape_of(box_under(placement, spans)), self.op.work)
            values = low + values * (high - low or _UNKNOWN_RANGE[1])
            is_whole = finite.size and high > low and (finite == np.rint(finite)).all()
            blocks.append((np.rint(values) if is_whole else values).astype(self.op.work))
        return blocks

    def _call(self, blocks: Sequence[Array], spans: Spans) -> Array:
        copies = [array_module(self.device).array(block) for block in blocks]
        result = self.op.call(copies, box_under(self.op.placements[0], spans))
        return on_host(result).astype(float)

    def _seam(self, letter: str, blocks: Sequence[Array], result: Array) -> str | None:
        """Change the pixels at one end of the sample, and see how far in the result changes."""
        grid, span, axis = self.op.grids[letter], self.spans[letter], self.op.axes.index(letter)
        others, count = self._noise(self.spans, seed=1), max((len(span) - 2 * grid.halo) // 4, 1)
        reach = 0
        for step in (1, -1):
            end, changed = slice(count) if step == 1 else slice(-count, None), []
            for index, block, other in zip(self._along(letter, end), blocks, others, strict=True):
                changed.append(block.copy())
                if index:
                    changed[-1][index] = other[index]
            differs = _differs(self._call(changed, self.spans), result, _TOLERANCE)
            places = np.flatnonzero(
                np.moveaxis(differs, axis, 0).reshape(len(span), -1).any(1)[::step]
            )
            reach = max(reach, int(places.max(initial=0)) + 1 - count)
        if reach > grid.halo:
            far = ", and perhaps at its whole block" * (reach + count == len(span))
            return (
                f"the halo is too narrow along {letter}, so the result will have seams. It is "
                f"{grid.halo}, and the function looks at least {reach} pixels far{far}."
            )
        return None if grid.size else self._cut(letter, blocks, result)

    def _cut(self, letter: str, blocks: Sequence[Array], result: Array) -> str | None:
        """Compare the sample's second half alone, in case the block's place or shape matters."""
        span, halo = self.spans[letter], self.op.grids[letter].halo
        if (start := (len(span) // 2 - halo - 1) | 1) < 1 or start + halo >= len(span):
            return None
        indices = self._along(letter, slice(start, None))
        halves = [block[index] for index, block in zip(indices, blocks, strict=True)]
        half = self._call(halves, {**self.spans, letter: span[start:]})
        before = (slice(None),) * self.op.axes.index(letter)
        pair = half[*before, halo:], result[*before, start + halo :]
        if not _differs(*pair, _TOLERANCE_OF_SHAPES).any():
            return None
        return (
            f"the halo is too narrow along {letter}, or the function depends on where its block "
            "starts, so the result will have seams. A network that pools needs block=."
        )

    def _along(self, letter: str, part: slice) -> list[tuple[slice, ...]]:
        """For each input, the index of a part along one axis. It is empty if that is broadcast."""
        return [
            (*(slice(None),) * each.axes.index(letter), part)
            if letter in each.axes and each.shape[each.axes.index(letter)] > 1
            else ()
            for each in self.op.placements
        ]

    def _memory(self) -> int:
        spans, grids = self.spans, self.op.grids
        if self.op.step.block is None:
            lengths = tuple(grid.length for grid in grids.values())
            shape = grown(tuple(map(len, spans.values())), lengths, _MEASURED_PIXELS)
            spans = dict(zip(grids, map(range, map(min, shape, lengths)), strict=True))
        blocks = [array_module(self.device).array(each) for each in self._noise(spans, seed=0)]
        measure = _host_peak if self.device == "cpu" else _gpu_peak
        peak = measure(lambda: self.op.call(blocks, box_under(self.op.placements[0], spans)))
        each = max(math.ceil(peak / blocks[0].size), _LEAST_BYTES)
        return each * blocks[0].size if self.op.step.block is not None else min(each, _MOST_BYTES)


def _differs(one: Array, other: Array, tolerance: float) -> Array:
    allowed = tolerance * np.abs(other[np.isfinite(other)]).max(initial=0)
    return ~np.isclose(one, other, rtol=0, atol=allowed, equal_nan=True)


def _host_peak(call: Callable[[], Any]) -> int:
    """The most bytes that NumPy and Python allocate during a call."""
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    try:
        before, earlier_peak = tracemalloc.get_traced_memory()
        call()
        peak = tracemalloc.get_traced_memory()[1]
        return peak - before if peak > earlier_peak else 0  # Another tracer's peak is left alone.
    finally:
        if not was_tracing:
            tracemalloc.stop()


def _gpu_peak(call: Callable[[], Any]) -> int:
    """The most bytes that CuPy and PyTorch allocate during a call."""
    import cupy

    sizes = [0]

    class Counter(cupy.cuda.MemoryHook):  # type: ignore[misc]
        name = "pipeline"

        def malloc_postprocess(self, **given: Any) -> None:
            sizes.append(sizes[-1] + given["mem_size"])

        def free_postprocess(self, **given: Any) -> None:
            sizes.append(sizes[-1] - given["mem_size"])

    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda := cuda if cuda and cuda.is_initialized() else None:
        cuda.reset_peak_memory_stats()
    before = cuda.memory_allocated() if cuda else 0
    with Counter():
        call()
    return max(sizes) + (int(cuda.max_memory_allocated()) - before if cuda else 0)

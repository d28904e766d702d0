"""What a worker does with one tile.

The tile is taken part by part. While one part is filtered, helper threads decode and upload what
the next needs, and download, encode and write the last.
"""

import contextlib
import functools
import math
import threading
import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from pipeline.backends import Counts, Device, filter_part, gather
from pipeline.clusters import gpus
from pipeline.core.chain import Chain
from pipeline.core.dtypes import Array, is_cupy
from pipeline.core.geometry import (
    Box,
    Shape,
    ceil_div,
    folded,
    pieces,
    round_up,
    shape_of,
    slices,
    within,
)
from pipeline.diagnostics.meter import Meter, tell_dask, worker_name
from pipeline.errors import DeviceMemoryError, RunError
from pipeline.execution import helpers, loading
from pipeline.execution.blank import Blank, is_predictable
from pipeline.execution.helpers import Jobs, finish
from pipeline.execution.host_site import Host, Job
from pipeline.plan import Plan, Setting
from pipeline.plan.memory import PARTS_IN_FLIGHT
from pipeline.storage import Reader, TileWriter, Writer
from pipeline.util.heap import unpooled
from pipeline.util.text import shape_text

if TYPE_CHECKING:
    from pipeline.execution.gpu_site import Gpu


_PARTS_AHEAD = 4  # whose pixels are on their way
_SMALLEST_SPLIT = 2**14  # pixels


class TileResult(NamedTuple):
    box: Box
    counts: Counts
    figures: dict[str, float]  # what the worker's meter has summed since its last receipt
    split: bool  # whether the tile was taken in smaller ones, for want of GPU memory
    pixels: Array | None  # the result, if there was no place for it
    written: int = 0  # a digest of the files
    gaps: Sequence[Box] = ()  # where the worker has found no file, since its last receipt
    worker: str = ""
    gpu_memory: tuple[int, int] | None = None  # in use, and in all


class _Shared:
    """What the tasks of one job share in one process, or on one GPU of it."""

    def __init__(self, lanes: int) -> None:
        self.meter = Meter()
        self.lanes = threading.Semaphore(lanes)
        self.alone = threading.Lock()  # once GPU memory has run out, one tile at a time
        self.halvings = 0
        self.lock = threading.Lock()
        self.blank: list[Blank | None] = []


_lock = threading.Lock()


@functools.lru_cache(maxsize=256)
def _shared(job: str, gpu: int | None, lanes: int) -> _Shared:
    return _Shared(lanes)


@dataclass(frozen=True, eq=False)
class Work:
    """Travels with every task, so it holds nothing that grows with the image."""

    chain: Chain
    device: Device
    setting: Setting
    reader: Reader | None
    writer: Writer | None
    label: str = "filter"  # of its tasks
    job: str = field(default_factory=lambda: uuid.uuid4().hex)
    depth: int = field(default_factory=helpers.depth)

    @classmethod
    def of(cls, plan: Plan, reader: Reader | None, writer: Writer | None = None) -> "Work":
        label = plan._name + "-and-write" * (writer is not None)
        return cls(plan._problem.chain, plan.device, plan._setting, reader, writer, label)

    def is_blank(self, box: Box, gaps: list[Box] | None = None) -> bool:
        """Whether the store holds nothing that `box` depends on."""
        if self.reader is None or not is_predictable(self.chain):
            return False
        return self.reader.absent(self.chain.around(box), gaps if self.writer else None)

    def read(self, box: Box, *, to_host: bool = False) -> Array:
        """The input's pixels in `box`, on the device that will filter them."""
        assert self.reader is not None
        self.reader.check()
        gpu = self._gpu(None)
        site = self._site(None if to_host else gpu, self._shared(gpu))
        with self._jobs(gpu) as jobs:
            block, filling = self._block(site, None, box, box, jobs)
            assert filling is not None
            filling.start(box)
        return block

    def filter_in_place(self, box: Box, block: Array) -> tuple[Array, Counts]:
        """The result of a CuPy block, which stays on its GPU."""
        held = self._held(box, block)
        with self._shared(self._gpu(block)).lanes:
            return filter_part(self.chain, block, held, box, "gpu", count=True)

    def filter_and_keep(self, box: Box, block: Array) -> tuple[Array, TileResult]:
        """The result of a block that is on the device already, and stays there."""
        held, gpu, counts = self._held(box, block), self._gpu(block), list[Counts]()
        site, parts = self._site(gpu, self._shared(gpu)), list(pieces(box, self.setting.part))
        result = site.allocate(shape_of(box), self.chain.dtype) if len(parts) > 1 else None
        with self._jobs(gpu) as jobs:
            for part in parts:
                values, own = site.filter(block, held, part, jobs)
                counts.append(own)
                if result is not None:
                    result[slices(within(part, box))] = values
        return values if result is None else result, self._receipt(gpu, box, Counts.total(counts))

    def _receipt(self, gpu: int | None, box: Box, counts: Counts) -> TileResult:
        meter = self._shared(gpu).meter
        tell_dask(figures := meter.take())
        where = worker_name(gpu), gpus.memory(gpu)
        return TileResult(box, counts, figures, False, None, 0, meter.take_gaps(), *where)

    def filter(
        self,
        box: Box,
        block: Array | None = None,
        out: Array | None = None,
        *,
        may_split: bool = True,
    ) -> TileResult:
        """Filter the tile `box`, and write it, or put it in `out`, or return it.

        `block` holds the tile with its halo. With none, that is read from the input.
        """
        held = self.chain.around(box) if block is None else self._held(box, block)
        if self.reader:
            self.reader.check()
        returned = None
        if out is None and self.writer is None:
            out = returned = unpooled(shape_of(box), self.chain.dtype)
        gpu = self._gpu(block)
        shared = self._shared(gpu)
        with shared.lanes:
            while True:
                halvings = shared.halvings
                portion = self._halved(halvings)
                with shared.alone if halvings else contextlib.nullcontext():
                    if halvings != shared.halvings:
                        continue
                    try:
                        counts, written = self._attempt(gpu, box, portion, block, held, out)
                        receipt = self._receipt(gpu, box, counts)
                        return receipt._replace(
                            split=halvings > 0, pixels=returned, written=written
                        )
                    except MemoryError as error:
                        if gpu is None or not gpus.is_out_of_memory(error):
                            raise
                        if not may_split or (halvings and portion == self._halved(halvings + 1)):
                            raise DeviceMemoryError(
                                f"The GPU ran out of memory on a tile of {shape_text(portion)}. "
                                "Free some, or use a smaller window or smaller chunks."
                            ) from None
                        shared.halvings = max(shared.halvings, halvings + 1)
                gpus.free_unused(gpu)

    def _attempt(
        self,
        gpu: int | None,
        box: Box,
        portion: Shape,
        block: Array | None,
        held: Box,
        out: Array | None,
    ) -> tuple[Counts, int]:
        shared = self._shared(gpu)
        site, counts = self._site(gpu, shared), list[Counts]()
        with self.writer.tile() if self.writer else contextlib.nullcontext() as writer:
            for each in pieces(box, portion):
                target = writer or out[slices(within(each, box))]  # type: ignore[index]
                with self._jobs(gpu) as jobs:
                    counts += self._parts(site, shared, each, block, held, target, jobs)
        return Counts.total(counts), writer.digest if writer else 0

    def _parts(
        self,
        site: Host,
        shared: _Shared,
        box: Box,
        given: Array | None,
        given_box: Box,
        target: TileWriter | Array,
        jobs: Jobs,
    ) -> Iterator[Counts]:
        def deliver(part: Box, result: Array) -> Iterator[Job]:
            if isinstance(target, TileWriter):
                return site.to_store(result, part, target)
            return site.to_memory(result, target[slices(within(part, box))])

        parts = []
        for part in pieces(box, self.setting.part):
            if self.is_blank(part, shared.meter.gaps) and (blank := self._blank(shared)):
                for job in self._blank_jobs(site, blank, part, box, target):
                    jobs.start(job)
            else:
                parts.append(part)
        if not parts:
            return

        held = self.chain.around(box)
        block, filling = self._block(site, given, given_box, held, jobs)
        leaving: deque[list[Future[None]]] = deque()
        arriving: deque[list[Future[None]]] = deque()
        for number, part in enumerate(parts):
            if filling:
                for coming in parts[number + len(arriving) : number + _PARTS_AHEAD]:
                    arriving.append(filling.start(self.chain.around(coming)))
                finish(arriving.popleft())
            if len(leaving) == PARTS_IN_FLIGHT:
                finish(leaving.popleft())
            result, counts = site.filter(block, held, part, jobs)
            leaving.append([jobs.start(job) for job in deliver(part, result)])
            del result
            yield counts

    def _block(
        self, site: Host, given: Array | None, given_box: Box, held: Box, jobs: Jobs
    ) -> tuple[Array, loading.Loading | None]:
        """An array for the pixels of `held` at `site`, and what fills it if they are not there."""
        chain, reader = self.chain, self.reader
        if given is None:
            assert reader is not None

            def read(piece: Box, target: Array) -> None:
                site.read(reader, folded(piece, chain.shape), target)

            block = site.allocate(shape_of(held), chain.source)
            spans = loading.along_chunks(held, self.setting.read_piece, chain.shape)
            return block, loading.Loading(block, held, spans, read, jobs)

        pixels = gather(given, given_box, held)
        if self.device == "cpu" or is_cupy(pixels):
            return pixels, None
        gpu: Gpu = site  # type: ignore[assignment]

        def upload(piece: Box, target: Array) -> None:
            gpu.upload(pixels[slices(within(piece, held))], target)

        block = gpu.allocate(shape_of(held), chain.source)
        spans = loading.evenly(held, gpu.piece(pixels, self.setting.read_piece))
        return block, loading.Loading(block, held, spans, upload, jobs)

    def _blank(self, shared: _Shared) -> Blank | None:
        assert self.reader is not None
        with shared.lock:
            if not shared.blank:
                shared.blank.append(Blank.of(self.chain, self.reader.fill, self.device))
            return shared.blank[0]

    def _blank_jobs(
        self, site: Host, blank: Blank, part: Box, box: Box, target: TileWriter | Array
    ) -> Iterator[Job]:
        def deliver(piece: Box) -> None:
            if isinstance(target, TileWriter):
                site.write(piece, blank.within(piece), target)
            else:
                target[slices(within(piece, box))] = blank.within(piece)

        if not (self.writer and self.writer.is_fill(blank.distinct(part))):
            for piece in pieces(part, self.setting.write_piece):
                yield functools.partial(deliver, piece)

    def _held(self, box: Box, block: Array) -> Box:
        held = self.chain.around(box)
        if block.shape != shape_of(held):
            raise RunError(
                f"A block has shape {block.shape} with its halo, not {shape_of(held)}. "
                "The Dask array's chunks do not match its blocks."
            )
        return held

    def _halved(self, times: int) -> Shape:
        """The tile with its longest side halved so many times, in whole chunks of the output."""
        tile = list(self.setting.tile)
        unit = self.writer.files.chunks if self.writer else (1,) * len(tile)
        for _ in range(times):
            halves = [round_up(ceil_div(n, 2), step) for n, step in zip(tile, unit, strict=True)]
            useful = [a for a, h in enumerate(self.chain.halo) if h <= halves[a] < tile[a]]
            if not useful or math.prod(tile) <= _SMALLEST_SPLIT:
                break
            axis = max(useful, key=lambda a: tile[a] / max(self.chain.halo[a], 0.1))
            tile[axis] = halves[axis]
        return tuple(tile)

    def _jobs(self, gpu: int | None) -> Jobs:
        return Jobs(helpers.pool(gpu, self.setting.threads, self.depth), self.job)

    def _gpu(self, block: Any) -> int | None:
        if self.device == "cpu":
            return None
        return int(block.device.id) if is_cupy(block) else gpus.current()

    def _shared(self, gpu: int | None) -> _Shared:
        with _lock:
            return _shared(self.job, gpu, self.setting.lanes)

    def _site(self, gpu: int | None, shared: _Shared) -> Host:
        if gpu is None:
            return Host(self.chain, self.setting, shared.meter, self.writer is not None)
        from pipeline.execution.gpu_site import Gpu

        return Gpu(self.chain, self.setting, shared.meter, self.writer is not None, gpu)

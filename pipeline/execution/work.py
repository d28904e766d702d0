"""What a worker does with one tile.

The tile is taken sub-tile by sub-tile. While one is computed, helper threads decode and upload what
the next ones need, and download, encode and write the one before.
"""

import contextlib
import dataclasses
import functools
import math
import threading
import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from pipeline.backends import Counts
from pipeline.clusters import gpus
from pipeline.clusters.admission import Admission
from pipeline.core.dtypes import Array, is_cupy
from pipeline.core.geometry import Box, Shape, ceil_div, pieces, round_up, shape_of
from pipeline.core.spec import ImageSpec
from pipeline.diagnostics.meter import Meter, TileResult
from pipeline.diagnostics.stage_costs import Costs
from pipeline.diagnostics.tile_progress import TileProgress, tracked
from pipeline.errors import DeviceMemoryError, RunError
from pipeline.execution import sinks
from pipeline.execution.cpu import Cpu
from pipeline.execution.loading import Inputs
from pipeline.execution.trial import Trial
from pipeline.graph import Node, Reduction, origin
from pipeline.graph.blank import Blank
from pipeline.graph.evaluate import Block, blank_result, demands, reads
from pipeline.plan import PassPlan, Setting
from pipeline.storage import Writer
from pipeline.util import threads
from pipeline.util.text import shape_text
from pipeline.util.threads import Helpers, finish

_SMALLEST_SPLIT = 2**14  # pixels
_LEAST_AHEAD = 2  # sub-tiles whose input is being read


class _Shared:
    """What the tasks of one pass share in one process, or on one GPU of it."""

    def __init__(self, tiles_at_once: int, threads_per_gpu: int, writes: bool) -> None:
        self.meter, self.slots = Meter(), threading.Semaphore(tiles_at_once)
        self.costs = Costs(threads_per_gpu, writes=writes)
        self.trial = Trial(self.costs)
        self.is_prepared = False  # whether a task has begun to compile the kernels
        self.alone = threading.Lock()  # once GPU memory has run out, one tile runs at a time
        self.halvings = 0
        self.blank: list[Blank | None] = []
        self.lock = threading.Lock()


_lock = threading.Lock()


@functools.lru_cache(maxsize=256)
def _shared(job: str, gpu: int | None, tiles_at_once: int, threads: int, writes: bool) -> _Shared:
    return _Shared(tiles_at_once, 1 if gpu is None else threads, writes)


@dataclass(frozen=True, eq=False)
class Work:
    """One pass as the workers see it. It travels with every task, so it does not hold the image."""

    root: Node
    levels: tuple[Node, ...]
    reduction: Reduction | None
    halo: Shape
    on_gpu: bool
    setting: Setting
    writers: tuple[Writer, ...]  # of the result, and of each of the levels
    label: str  # of its tasks
    admission: Admission | None = None
    stream: str | None = None  # as in `Resources`
    job: str = field(default_factory=lambda: uuid.uuid4().hex)
    depth: int = field(default_factory=threads.depth)

    @classmethod
    def of(
        cls,
        plan: PassPlan,
        name: str,
        writers: Sequence[Writer] = (),
        admission: Admission | None = None,
    ) -> "Work":
        def bare(node: Node) -> Node:
            spec = ImageSpec.plain(node.spec.shape, node.spec.dtype, node.spec.axes)
            return Node(node.op.for_workers(), node.inputs, spec, node.key)

        pass_, setting = plan.pass_, plan.setting
        nodes = [pass_.root.rewritten(bare)]
        for level in pass_.levels[: setting.levels]:
            nodes.append(bare(dataclasses.replace(level.node, inputs=(nodes[-1],))))
        on_gpu, label = pass_.resources.device == "gpu", name + "-and-write" * bool(writers)
        what = nodes[0], tuple(nodes[1:]), pass_.reduction, pass_.halo
        used = tuple(writers[: len(nodes)])
        return cls(*what, on_gpu, setting, used, label, admission, pass_.resources.stream)

    def is_absent(self, box: Box, gaps: list[Box] | None = None) -> bool:
        """Whether the store holds nothing that `box` depends on."""
        (source, *others), reader = self.root.sources, origin(self.root).reader
        if others or reader is None or not all(box):
            return False
        return all(reader.absent(each, gaps) for each in demands(self.root, box)[source])

    def is_on_gpu(self, blocks: Sequence[Block]) -> bool:
        return any(is_cupy(block.pixels) for block in blocks)

    def read(self, key: int, box: Box, tile: Box | None = None, *, to_host: bool = False) -> Array:
        """A source's pixels in `box`, on the device that will compute with them.

        If they are for a `tile` of the pass, they count towards its progress.
        """
        gpu = self._begin(())
        shared = self._shared(gpu)
        node = next(node for node in self.root.sources if node.key == key)
        with contextlib.ExitStack() as stack:
            progress = TileProgress(tile, shared.costs) if tile else self._untracked(box)
            if tile:
                stack.enter_context(tracked(self.job, progress, only_reads=True))
                stack.enter_context(self._trial(self._device(gpu, shared, progress), shared))
            device = self._device(None if to_host else gpu, shared, progress)
            helpers = stack.enter_context(self._helpers(gpu))
            inputs = Inputs(self.root, progress.box, [(node, box)], (), device, helpers)
            inputs.start({node: [box]})
        return inputs.blocks[0].pixels

    def run_in_place(self, box: Box, blocks: Sequence[Block]) -> TileResult:
        """Compute a tile from blocks that are on the device, and leave the result there."""
        gpu = self._begin(blocks)
        shared = self._shared(gpu)
        with shared.slots, self._helpers(gpu) as helpers:
            device = self._device(gpu, shared, self._untracked(box))
            pixels, counts = device.assemble(self.root, box, blocks, helpers)
        return shared.meter.result(gpu, box, counts)._replace(pixels=pixels)

    def run(
        self,
        box: Box,
        blocks: Sequence[Block] = (),
        out: Array | None = None,
        may_split: bool = True,
    ) -> TileResult:
        """Compute the tile `box` and write it, reduce it, put it in `out` or else return it.

        What `blocks` do not hold of its inputs is read. If GPU memory runs out and the tile
        `may_split`, it is taken in ever smaller portions.
        """
        gpu = self._begin(blocks)
        shared = self._shared(gpu)
        with shared.slots:
            while True:
                halvings = shared.halvings
                portion = self._halved(halvings)
                with shared.alone if halvings else contextlib.nullcontext():
                    if halvings != shared.halvings:
                        continue
                    try:
                        result = self._attempt(gpu, box, portion, blocks, out)
                        return result._replace(was_split=halvings > 0)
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
        self, gpu: int | None, box: Box, portion: Shape, blocks: Sequence[Block], out: Array | None
    ) -> TileResult:
        shared, counts = self._shared(gpu), list[Counts]()
        with contextlib.ExitStack() as stack:
            is_read = any(block.key == self.root.sources[0].key for block in blocks)
            progress = TileProgress(box, shared.costs, is_read=is_read)
            stack.enter_context(tracked(self.job, progress))
            device = self._device(gpu, shared, progress)
            if not is_read:
                stack.enter_context(self._trial(device, shared))
            sink: sinks.Sink
            if self.writers:
                writers = [stack.enter_context(writer.tile()) for writer in self.writers]
                sink = sinks.Store(device, box, (self.root, *self.levels), writers)
            elif self.reduction:
                sink = sinks.Reduce(self.reduction)
            else:
                sink = sinks.Memory(device, box, self.root.spec.dtype, out)
            for each in pieces(box, portion):
                with self._helpers(gpu) as helpers:
                    counts += self._sub_tiles(device, shared, each, blocks, sink, helpers)
            with self._helpers(gpu) as helpers:
                sink.finish(helpers)
        return shared.meter.result(gpu, box, Counts.total(counts))._replace(**sink.outcome())

    def _sub_tiles(
        self,
        device: Cpu,
        shared: _Shared,
        box: Box,
        given: Sequence[Block],
        sink: sinks.Sink,
        helpers: Helpers,
    ) -> Iterator[Counts]:
        sub_tiles = []
        for each in pieces(box, self.setting.sub_tile):
            is_absent = self.is_absent(each, shared.meter.gaps if self.writers else None)
            blank = self._blank(shared) if is_absent else None
            if blank and sink.put_blank(each, blank, helpers):
                device.progress.skip(each)
            else:
                sub_tiles.append(each)
        if not sub_tiles:
            return
        inputs = Inputs(self.root, box, reads(demands(self.root, box)), given, device, helpers)
        arriving: deque[list[Future[None]]] = deque()
        leaving: deque[list[Future[None]]] = deque()
        at_once = self.setting.sub_tiles_at_once
        for number, each in enumerate(sub_tiles):
            # The helpers take calls in order, so reads far ahead would hold up the writes.
            for coming in sub_tiles[number + len(arriving) : number + 2 * at_once]:
                if len(arriving) >= _LEAST_AHEAD and inputs.pending >= self.setting.threads:
                    break
                arriving.append(inputs.start(demands(self.root, coming)))
            if not (shared.is_prepared or self.stream):
                shared.is_prepared = True
                device.prepare(self.root, each, inputs.blocks)
            finish(arriving.popleft())
            if len(leaving) == at_once:
                finish(leaving.popleft())
            pixels, counts = device.compute(self.root, each, inputs.blocks, helpers)
            leaving.append(sink.put(each, pixels, helpers))
            del pixels
            yield counts

    def _trial(self, device: Cpu, shared: _Shared) -> contextlib.AbstractContextManager[None]:
        """A stream has many small images, whose number tells its progress."""
        if self.stream:
            return contextlib.nullcontext()
        return shared.trial.if_due(self.root, self.halo, device)

    def _blank(self, shared: _Shared) -> Blank | None:
        with shared.lock:
            if not shared.blank:
                shared.blank.append(blank_result(self.root, "gpu" if self.on_gpu else "cpu"))
            return shared.blank[0]

    def _halved(self, times: int) -> Shape:
        """The tile with its longest side halved so many times, in whole chunks of the output."""
        tile = list(self.setting.tile)
        unit = self.writers[0].files.chunks if self.writers else (1,) * len(tile)
        for _ in range(times):
            halves = [round_up(ceil_div(n, 2), step) for n, step in zip(tile, unit, strict=True)]
            useful = [a for a, halo in enumerate(self.halo) if halo <= halves[a] < tile[a]]
            if not useful or math.prod(tile) <= _SMALLEST_SPLIT:
                break
            axis = max(useful, key=lambda a: tile[a] / max(self.halo[a], 0.1))
            tile[axis] = halves[axis]
        return tuple(tile)

    def _begin(self, blocks: Sequence[Block]) -> int | None:
        """Check that this worker sees what it should, and return the GPU that the task runs on."""
        if self.admission:
            self.admission.check_here()
        for reader in filter(None, (origin(node).reader for node in self.root.sources)):
            reader.check()
        for _, box, pixels in blocks:
            if pixels.shape != shape_of(box):
                raise RunError(
                    f"A block has shape {pixels.shape} with its halo, not {shape_of(box)}. "
                    "The Dask array's chunks do not match its blocks."
                )
        on_device: list[Any] = [block.pixels for block in blocks if is_cupy(block.pixels)]
        if not self.on_gpu:
            return None
        return int(on_device[0].device.id) if on_device else gpus.current()

    def _helpers(self, gpu: int | None) -> Helpers:
        return Helpers(threads.pool(gpu, self.setting.threads, self.depth), self.job, self.stream)

    def _shared(self, gpu: int | None) -> _Shared:
        setting = self.setting
        with _lock:
            return _shared(
                self.job, gpu, setting.tiles_at_once, setting.threads, bool(self.writers)
            )

    @staticmethod
    def _untracked(box: Box) -> TileProgress:
        """For work that is counted only once its task has ended."""
        return TileProgress(box, Costs(1))

    def _device(self, gpu: int | None, shared: _Shared, progress: TileProgress) -> Cpu:
        sizes = [max(math.prod(node.spec.shape), 1) for node in (self.root, *self.levels)]
        saving = bool(self.writers), sum(sizes) / sizes[0]
        common = self.root.spec.shape, self.setting, shared.meter, *saving, progress
        if gpu is None:
            return Cpu(*common)
        from pipeline.execution.gpu import Gpu

        return Gpu(*common, gpu)

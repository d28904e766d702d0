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
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from pipeline.backends import Counts, projection
from pipeline.clusters import gpus
from pipeline.clusters.admission import Admission
from pipeline.core.dtypes import Array, is_cupy
from pipeline.core.geometry import (
    Box,
    Shape,
    ceil_div,
    cells,
    folded,
    pieces,
    round_up,
    shape_of,
    size_of,
)
from pipeline.diagnostics.meter import Meter, TileResult
from pipeline.diagnostics.stage_costs import Costs
from pipeline.diagnostics.tile_progress import InnerProgress, TileProgress, tracked
from pipeline.errors import DeviceMemoryError, RunError
from pipeline.execution import sinks
from pipeline.execution.cpu import Cpu
from pipeline.execution.loading import Inputs, read_ahead
from pipeline.execution.trial import Trial
from pipeline.graph import Node, Reduction, origin
from pipeline.graph.blank import Blank
from pipeline.graph.evaluate import Block, blank_result, demands, reads
from pipeline.graph.project import Project
from pipeline.plan import PassPlan, Setting
from pipeline.storage import Writer
from pipeline.util import threads
from pipeline.util.text import shape_text
from pipeline.util.threads import Helpers, finish

_SMALLEST_SPLIT = 2**14  # pixels


class _Shared:
    """What the tasks of one pass share in one process, or on one GPU of it."""

    def __init__(self, tiles_at_once: int, threads_per_gpu: int, writes: bool) -> None:
        self.meter, self.slots = Meter(), threading.Semaphore(tiles_at_once)
        self.costs = Costs(threads_per_gpu, writes=writes)
        self.trial = Trial(self.costs)
        self.prepared: set[int] = set()  # the roots whose kernels a task has begun to compile
        self.inner_passes = threading.RLock()  # those of one tile at a time fit in memory
        self.alone = threading.Lock()  # once GPU memory has run out, one tile runs at a time
        self.halvings = 0
        self.blanks: dict[int, Blank | None] = {}  # by the key of a root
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
    inner: Mapping[int, "Work"] = field(default_factory=dict)  # by the key of a staged node
    job: str = field(default_factory=lambda: uuid.uuid4().hex)
    notes_gaps: bool = False  # in the input, though it has no writers yet
    depth: int = field(default_factory=threads.depth)

    @classmethod
    def of(
        cls,
        plan: PassPlan,
        name: str,
        writers: Sequence[Writer] = (),
        admission: Admission | None = None,
    ) -> "Work":
        def of(plan: PassPlan, root: Node, levels: Any = (), writers: Any = ()) -> "Work":
            pass_, inner = plan.pass_, {}
            for staged in plan.inner:  # Their own graphs lack any values that were found since.
                node = next(node for node in root.nodes if node.key == staged.node.key)
                inner[node.key] = of(staged.plan, node.inputs[0] if staged.folds else node)
            what = root, levels, pass_.reduction, pass_.halo, pass_.resources.device == "gpu"
            stream = pass_.resources.stream
            return cls(*what, plan.setting, writers, label, admission, stream, inner, job)

        nodes = [plan.pass_.root.rewritten(Node.for_workers)]
        for level in plan.pass_.levels[: plan.setting.levels]:
            nodes.append(dataclasses.replace(level.node, inputs=(nodes[-1],)).for_workers())
        label, job = name + "-and-write" * bool(writers), uuid.uuid4().hex
        return of(plan, nodes[0], tuple(nodes[1:]), tuple(writers[: len(nodes)]))

    def is_absent(self, box: Box, gaps: list[Box] | None = None) -> bool:
        """Whether the store holds nothing that `box` depends on."""
        (source, *others), reader = self.root.sources, origin(self.root).reader
        if others or reader is None or not all(box):
            return False
        return all(reader.absent(each, gaps) for each in demands(self.root, box).get(source, ()))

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
        stays: bool = False,
    ) -> TileResult:
        """Compute the tile `box` and write it, reduce it, put it in `out` or else return it.

        What `blocks` do not hold of its inputs is read. If GPU memory runs out and the tile
        `may_split`, it is taken in ever smaller portions. If it `stays`, it is left on the device.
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
                        result = self._attempt(gpu, box, portion, blocks, out, stays)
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
        self,
        gpu: int | None,
        box: Box,
        portion: Shape,
        blocks: Sequence[Block],
        out: Array | None,
        stays: bool,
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
                sink = sinks.Reduce(device, self.reduction)
            elif stays:
                sink = sinks.OnDevice(device, box, self.root.spec.dtype)
            else:
                sink = sinks.Memory(device, box, self.root.spec.dtype, out)
            for each in pieces(box, portion):
                with self._helpers(gpu) as helpers:
                    counts += self._sub_tiles(device, shared, [each], blocks, sink, helpers)
            with self._helpers(gpu) as helpers:
                sink.finish(helpers)
        return shared.meter.result(gpu, box, Counts.total(counts))._replace(**sink.outcome())

    def _sub_tiles(
        self,
        device: Cpu,
        shared: _Shared,
        boxes: Iterable[Box],
        given: Sequence[Block],
        sink: sinks.Sink,
        helpers: Helpers,
    ) -> Iterator[Counts]:
        """Give the sub-tiles of these boxes to `sink`, in order. Each box has its own input."""

        def inputs_of(box: Box) -> Inputs:
            blocks = [*given]
            needed = reads(demands(self.root, box, self.inner), self.inner, given)
            staged = dict.fromkeys(
                (node, folded(lap, node.spec.shape))
                for node, held in needed
                for lap in (cells(held, node.spec.shape) if node.key in self.inner else ())
            )
            for node, own in staged:
                progress = InnerProgress(device.progress, size_of(box) / len(staged))
                notes_gaps = device.notes_gaps and node.sources[0] is self.root.sources[0]
                outer = dataclasses.replace(device, progress=progress, notes_gaps=notes_gaps)
                work = self.inner[node.key]
                blocks.append(work._inner_pass(node, own, outer, shared, given, helpers))
            return Inputs(self.root, box, needed, blocks, device, helpers)

        def to_compute() -> Iterator[tuple[Box, Box]]:
            for box in boxes:
                for each in pieces(box, self.setting.sub_tile):
                    blank = self._blank(each, device, shared)
                    if blank and sink.put_blank(each, blank, helpers):
                        device.progress.skip(size_of(each))
                    else:
                        yield box, each

        leaving: deque[list[Future[None]]] = deque()
        arriving = read_ahead(
            to_compute(), inputs_of, self.inner, self.setting, only_reads=bool(self.reduction)
        )
        for each, inputs, reading in arriving:
            if not (self.root.key in shared.prepared or self.stream):
                shared.prepared.add(self.root.key)
                device.prepare(self.root, each, inputs.blocks)
            finish(reading)
            if len(leaving) == self.setting.sub_tiles_at_once:
                finish(leaving.popleft())
            pixels, counts = device.compute(self.root, each, inputs.blocks, helpers)
            leaving.append(sink.put(each, pixels, helpers))
            del pixels, inputs
            yield counts

    def _inner_pass(
        self,
        node: Node,
        box: Box,
        outer: Cpu,
        shared: _Shared,
        given: Sequence[Block],
        helpers: Helpers,
    ) -> Block:
        """Build `box` of a staged node. The pieces are slabs of its input, or parts of itself."""
        op = node.op if isinstance(node.op, Project) and self.root is not node else None
        region = op.required(box)[0] if op else box
        pixels = size_of(region) * (projection.passes(op.method, op.source) if op else 1)
        progress = InnerProgress(outer.progress, 1 / pixels)
        device = dataclasses.replace(
            outer, shape=self.root.spec.shape, setting=self.setting, progress=progress
        )
        with shared.inner_passes:
            sink = (
                sinks.Projecting(device, op, box)
                if op
                else sinks.OnDevice(device, box, node.spec.dtype)
            )
            while True:
                parts = cells(region, self._halved(shared.halvings))
                deque(self._sub_tiles(device, shared, parts, given, sink, helpers), maxlen=0)
                if not sink.wants_more():
                    return Block(node.key, box, sink.outcome()["pixels"])

    def _trial(self, device: Cpu, shared: _Shared) -> contextlib.AbstractContextManager[None]:
        """A stream has many small images, whose number tells its progress."""
        if self.stream:
            return contextlib.nullcontext()
        return shared.trial.if_due(self.root, self.halo, device)

    def _blank(self, box: Box, device: Cpu, shared: _Shared) -> Blank | None:
        """The pixels around `box`, if they are known without computing them."""
        spec = self.root.spec
        if (value := self.root.op.constant_in(box)) is not None:
            return Blank.constant(value, spec.dtype, spec.shape)
        if not self.is_absent(box, shared.meter.gaps if device.notes_gaps else None):
            return None
        with shared.lock:
            if self.root.key not in shared.blanks:
                shared.blanks[self.root.key] = blank_result(
                    self.root, "gpu" if self.on_gpu else "cpu"
                )
            return shared.blanks[self.root.key]

    def _halved(self, times: int) -> Shape:
        """The tile with its longest side halved so many times, in whole chunks of the output."""
        tile = list(self.setting.tile)
        unit = self.writers[0].files.chunks if self.writers else (1,) * len(tile)
        unit = tuple(map(round_up, self.root.op.block or unit, unit))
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
        saving = bool(self.writers) or self.notes_gaps, sum(sizes) / sizes[0]
        common = self.root.spec.shape, self.setting, shared.meter, *saving, progress
        if gpu is None:
            return Cpu(*common)
        from pipeline.execution.gpu import Gpu

        return Gpu(*common, gpu)

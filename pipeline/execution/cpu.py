"""The CPU as the device that works on a tile: it gets pixels in, computes, and gets them out."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.backends import Counts, filter_block
from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import (
    Box,
    Shape,
    ceil_div,
    grown,
    pieces,
    round_up,
    shape_of,
    size_of,
    slices,
    within,
)
from pipeline.diagnostics.meter import DECODED, ENCODED, Meter
from pipeline.diagnostics.tile_progress import InnerProgress, TileProgress
from pipeline.graph import Node
from pipeline.graph.evaluate import Block, evaluate
from pipeline.graph.filter import rehearsable
from pipeline.plan import Setting
from pipeline.storage import Reader, TileWriter
from pipeline.storage.batches import Bytes, Encoded, Mask
from pipeline.storage.rows import has_data, to_rows
from pipeline.util.heap import unpooled
from pipeline.util.threads import Call, Helpers, finish, sharing

_SMALL_WINDOW = 2**18  # pixels; padding one pixel to a larger window could take long
_LEAST_PART = 2**20  # pixels that one thread reduces


@dataclass(frozen=True)
class Cpu:
    shape: Shape  # of the pass's result, which the setting's sizes are for
    setting: Setting
    meter: Meter
    notes_gaps: bool  # whether the job records where the input has no file
    pyramid_factor: float  # the pixels of a tile with its smaller levels, over those of the tile
    progress: TileProgress | InnerProgress

    def allocate(self, shape: Shape, dtype: DType) -> Array:
        return unpooled(shape, dtype)

    def has(self, pixels: Array) -> bool:
        """Whether it can compute with these pixels where they lie."""
        return True

    def batch(self, array: Array, usual: Shape) -> Shape:
        """How much of an array on the host to copy at a time."""
        return usual

    def upload(self, pixels: Array, target: Array) -> None:
        np.copyto(target, pixels)

    def paste(self, target: Array, box: Box, values: Array) -> None:
        """Set a box of an array on the device, and wait until that is done."""
        with self.kernels():
            target[slices(box)] = values

    def read(self, reader: Reader, box: Box, target: Array, is_main: bool) -> None:
        with self.meter.stage("read"):
            self.meter.add(DECODED, reader.read(box, target, self.gaps(is_main)) * is_main)

    def gaps(self, is_main: bool) -> list[Box] | None:
        """The list in which a read notes where its source has no file, if the job needs to know."""
        return self.meter.gaps if self.notes_gaps and is_main else None

    def prepare(self, node: Node, box: Box, blocks: Sequence[Block]) -> None:
        """Compile the kernels that `compute` will need. The blocks are still being read."""
        for chain in rehearsable(node):
            if math.prod(1 + 2 * halo for halo in chain.halo) <= _SMALL_WINDOW:
                pixel = np.zeros((1,) * len(chain.shape), chain.source)
                for stage in chain.stages:
                    pixel, _ = filter_block(stage, pixel, "cpu", count=stage is chain.stages[-1])

    def try_kernels(self, node: Node, box: Box, blocks: Sequence[Block]) -> None:
        """Compute a sample from blocks on the host, in this thread, and discard the result."""
        evaluate(node, box, blocks, "cpu")

    @contextlib.contextmanager
    def kernel_stage(self, node: Node, box: Box) -> Iterator[None]:
        """The smaller levels of a tile add to the cost of its kernels, but not to their pixels."""
        pixels = size_of(box) * (node.spec.shape == self.shape)
        with self.meter.stage("kernel"), self.progress.stage("kernel", pixels):
            yield

    def compute(
        self, node: Node, box: Box, blocks: Sequence[Block], helpers: Helpers
    ) -> tuple[Array, Counts]:
        """Compute a box of up to a sub-tile. Each helper thread takes a block of it."""

        def one(part: Box, result: Array | None = None) -> tuple[Array, Counts]:
            with self.kernel_stage(node, part), sharing(cores):
                values, counts = evaluate(node, part, blocks, "cpu")
                if result is None:
                    return values, counts
                result[slices(within(part, box))] = values
                return None, counts

        parts = list(pieces(box, self._scaled(self.setting.cpu_block, node)))
        cores = ceil_div(self.setting.threads, len(parts) * self.setting.tiles_at_once)
        if len(parts) == 1:
            return helpers.once(one, box)
        result = unpooled(shape_of(box), node.spec.dtype)
        done = finish([helpers.start(one, part, result) for part in parts])
        return result, Counts.total(counts for _, counts in done)

    def on_parts(
        self,
        function: Callable[[Array, Box], None],
        pixels: Array,
        box: Box,
        helpers: Helpers,
        whole_axis: int | None = None,
    ) -> None:
        """Call `function` on the pixels of a sub-tile, in parts that span any `whole_axis`."""
        least = [len(span) if axis == whole_axis else 1 for axis, span in enumerate(box)]
        size = max(size_of(box) // self.setting.threads, _LEAST_PART)
        parts = pieces(box, grown(least, shape_of(box), size))

        def one(part: Box) -> None:
            with self.meter.stage("kernel"):
                function(pixels[slices(within(part, box))], part)

        finish([helpers.start(one, part) for part in parts])

    @contextlib.contextmanager
    def kernels(self) -> Iterator[Any]:
        """Yield the array module, for work on the device that is done when the block ends."""
        yield np

    def assemble(
        self, node: Node, box: Box, blocks: Sequence[Block], helpers: Helpers
    ) -> tuple[Array, Counts]:
        """Compute a box of any size, sub-tile by sub-tile, into one array on the device."""
        parts = list(pieces(box, self._scaled(self.setting.sub_tile, node)))
        if len(parts) == 1:
            return self.compute(node, box, blocks, helpers)
        result, counts = self.allocate(shape_of(box), node.spec.dtype), []
        for part in parts:
            values, own = self.compute(node, part, blocks, helpers)
            self.paste(result, within(part, box), values)
            counts.append(own)
        return result, Counts.total(counts)

    def _scaled(self, size: Shape, node: Node) -> Shape:
        """A smaller level takes fewer pixels at a time, as each needs several of the one before."""
        if node.spec.shape == self.shape:
            return size
        lengths = zip(size, node.spec.shape, node.inputs[0].spec.shape, strict=True)
        return tuple(ceil_div(own, round(before / n)) for own, n, before in lengths)

    def to_memory(self, result: Array, target: Array) -> Iterator[Call]:
        yield functools.partial(np.copyto, target, result)

    def to_store(self, result: Array, box: Box, writer: TileWriter) -> Iterator[Call]:
        files = writer.writer.files

        def write(batch: Box, pixels: Array) -> None:
            with self.progress.stage("write", size_of(batch) / self.pyramid_factor):
                self.write(batch, pixels, writer)

        for batch in pieces(box, tuple(map(round_up, self.setting.write_batch, files.chunks))):
            yield functools.partial(write, batch, result[slices(within(batch, box))])

    def write(self, box: Box, pixels: Array, writer: TileWriter) -> None:
        """Encode and write a batch of pixels that are on the host."""
        with self.meter.stage("encode"):
            rows = to_rows(writer.writer.files, box, pixels)
            wanted = has_data(writer.writer.files, rows)
        self.write_rows(box, rows, wanted, writer)

    def write_rows(self, box: Box, rows: Bytes, wanted: Mask, writer: TileWriter) -> None:
        with self.meter.stage("encode"):
            encoded = writer.encode(rows, wanted)
        self.put(box, encoded, writer)

    def put(self, box: Box, encoded: Encoded, writer: TileWriter) -> None:
        with self.meter.stage("write"):
            writer.put(box, encoded)
        self.meter.add(ENCODED, int(encoded.present.sum()))

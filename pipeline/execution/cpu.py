"""The CPU as the device that works on a tile: it gets pixels in, computes, and gets them out."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.backends import Counts
from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import Box, Shape, ceil_div, pieces, round_up, shape_of, slices, within
from pipeline.diagnostics.meter import DECODED, Meter
from pipeline.graph import Node
from pipeline.graph.evaluate import Block, evaluate
from pipeline.plan import Setting
from pipeline.storage import Reader, TileWriter
from pipeline.util.heap import unpooled
from pipeline.util.threads import Call, Helpers, finish


@dataclass(frozen=True)
class Cpu:
    shape: Shape  # of the pass's result, which the setting's sizes are for
    setting: Setting
    meter: Meter
    notes_gaps: bool  # whether the job records where the input has no file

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
        target[slices(box)] = values

    def read(self, reader: Reader, box: Box, target: Array, is_main: bool) -> None:
        with self.meter.stage("read"):
            gaps = self.meter.gaps if self.notes_gaps and is_main else None
            self.meter.add(DECODED, reader.read(box, target, gaps) * is_main)

    def compute(
        self, node: Node, box: Box, blocks: Sequence[Block], helpers: Helpers
    ) -> tuple[Array, Counts]:
        """Compute a box of up to a sub-tile. Each helper thread takes a block of it."""

        def one(part: Box, result: Array | None = None) -> tuple[Array, Counts]:
            with self.meter.stage("kernel"):
                values, counts = evaluate(node, part, blocks, "cpu")
                if result is None:
                    return values, counts
                result[slices(within(part, box))] = values
                return None, counts

        parts = list(pieces(box, self._scaled(self.setting.cpu_block, node)))
        if len(parts) == 1:
            return helpers.once(one, box)
        result = unpooled(shape_of(box), node.spec.dtype)
        done = finish([helpers.start(one, part, result) for part in parts])
        return result, Counts.total(counts for _, counts in done)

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
        for batch in self.write_batches(box, writer):
            yield functools.partial(self.write, batch, result[slices(within(batch, box))], writer)

    def write_batches(self, box: Box, writer: TileWriter) -> Iterator[Box]:
        chunks = writer.writer.files.chunks
        return pieces(box, tuple(map(round_up, self.setting.write_batch, chunks)))

    def write(self, box: Box, pixels: Array, writer: TileWriter) -> None:
        encoded, most = [], writer.writer.chunks_per_write
        for cell, chunk in writer.chunks(box, pixels):
            with self.meter.stage("encode"):
                encoded.append((cell, writer.encode(chunk)))
            if len(encoded) == most:
                self._put(encoded, writer)
        if encoded:
            self._put(encoded, writer)

    def _put(self, encoded: list[tuple[Box, list[Any]]], writer: TileWriter) -> None:
        with self.meter.stage("write"):
            writer.put(encoded)
        encoded.clear()

"""A GPU as the device that works on a tile. Imported late, since it needs CuPy."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.backends import Counts
from pipeline.backends.cuda import transfer, zstd
from pipeline.core.dtypes import Array, DType, is_cupy
from pipeline.core.geometry import Box, Shape, cells, grown, pieces, shape_of, slices, whole, within
from pipeline.execution.cpu import Cpu
from pipeline.graph import Node
from pipeline.graph.evaluate import Block, evaluate
from pipeline.plan import sizing
from pipeline.storage import Reader, TileWriter
from pipeline.util.threads import Call, Helpers

_PINNED_BATCH = 2**26  # bytes; such a copy takes no buffer and no core


@dataclass(frozen=True)
class Gpu(Cpu):
    gpu: int

    def allocate(self, shape: Shape, dtype: DType) -> Array:
        return transfer.allocate(shape, dtype, self.gpu)

    def has(self, pixels: Array) -> bool:
        return is_cupy(pixels)

    def paste(self, target: Array, box: Box, values: Array) -> None:
        with transfer.kernels(self.gpu):
            super().paste(target, box, values)

    def read(self, reader: Reader, box: Box, target: Array, is_main: bool) -> None:
        """Decodes straight into pinned memory."""
        with transfer.lane(self.gpu) as lane:
            boxes, target = _stacked(box, target, reader.chunks)
            staged = lane.staging(target.shape, target.dtype)
            for each, pixels in zip(boxes, staged, strict=True):
                super().read(reader, each, pixels, is_main)
            with self.meter.stage("upload"):
                lane.upload(staged, target)

    def batch(self, array: Array, usual: Shape) -> Shape:
        if not transfer.is_pinned(array):
            return usual
        return grown((1,) * array.ndim, array.shape, _PINNED_BATCH // array.itemsize)

    def upload(self, pixels: Array, target: Array) -> None:
        with transfer.lane(self.gpu) as lane, self.meter.stage("upload"):
            if not transfer.is_pinned(pixels):
                staged = lane.staging(target.shape, target.dtype)
                np.copyto(staged, pixels)
                pixels = staged
            lane.upload(pixels, target)

    def compute(
        self, node: Node, box: Box, blocks: Sequence[Block], helpers: Helpers
    ) -> tuple[Array, Counts]:
        with self.meter.stage("kernel"), transfer.kernels(self.gpu):
            return evaluate(node, box, blocks, "gpu")

    def to_memory(self, result: Array, target: Array) -> Iterator[Call]:
        def download(region: tuple[slice, ...]) -> None:
            pixels = target[region]
            with transfer.lane(self.gpu) as lane, self.meter.stage("download"):
                direct = transfer.is_pinned(pixels)
                staged = pixels if direct else lane.staging(pixels.shape, result.dtype)
                lane.download(result[region], staged)
                if not direct:
                    np.copyto(pixels, staged)

        for batch in pieces(whole(target.shape), self.batch(target, self.setting.write_batch)):
            yield functools.partial(download, slices(batch))

    def to_store(self, result: Array, box: Box, writer: TileWriter) -> Iterator[Call]:
        def download(batch: Box) -> None:
            with transfer.lane(self.gpu) as lane:
                source = result[slices(within(batch, box))]
                boxes, source = _stacked(batch, source, writer.writer.files.chunks)
                staged = lane.staging(source.shape, source.dtype)
                with self.meter.stage("download"):
                    lane.download(source, staged)
                for each, pixels in zip(boxes, staged, strict=True):
                    self.write(each, pixels, writer)

        files = writer.writer.files  # a small level may have chunks that nvCOMP does not take
        is_aligned = math.prod(files.chunks) * files.dtype.itemsize % 4 == 0
        if self.setting.nvcomp and is_aligned and zstd.library():
            yield from self._frames_to_store(result, box, writer)
        else:
            for batch in self.write_batches(box, writer):
                yield functools.partial(download, batch)

    def _frames_to_store(self, result: Array, box: Box, writer: TileWriter) -> Iterator[Call]:
        files = writer.writer.files
        with self.meter.stage("encode"):
            encoded = zstd.encode(result, files.chunks, files.fill)
        frames = dict(zip(cells(box, files.chunks), encoded, strict=True))

        def download(batch: Box) -> None:
            with transfer.lane(self.gpu) as lane:
                for cell in cells(batch, files.chunks):
                    if (frame := frames[cell]) is not None:
                        staged = lane.staging(frame.shape, frame.dtype)
                        with self.meter.stage("download"):
                            lane.download(frame, staged)
                        with self.meter.stage("write"):
                            writer.put([(cell, writer.encode(staged, first=1))])

        for batch in self.write_batches(box, writer):
            yield functools.partial(download, batch)


def _stacked(box: Box, pixels: Array, chunk: Shape) -> tuple[list[Box], Array]:
    """A row of large chunks, as a view with a new first axis that counts them. Else a stack of one.

    Staged in that order, each chunk is contiguous, so a codec can work on it where it lies.
    """
    large = math.prod(chunk) * pixels.dtype.itemsize >= sizing.LARGE_CHUNK
    boxes = list(cells(box, chunk)) if large else [box]
    cut = [axis for axis, span in enumerate(box) if boxes[0][axis] != span]
    if len(cut) != 1 or len(set(map(shape_of, boxes))) > 1:
        return [box], pixels[None]
    (axis,), shape, view = cut, shape_of(boxes[0]), pixels.view()
    view.shape = (*shape[:axis], len(boxes), *shape[axis:])  # unlike reshape, it never copies
    return boxes, view.transpose(axis, *range(axis), *range(axis + 1, view.ndim))

"""A GPU as the place where a tile is worked on. Imported late, since it needs CuPy."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pipeline.backends import Counts, filter_part
from pipeline.backends.cuda import transfer, zstd
from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import Box, Shape, cells, grown, pieces, shape_of, slices, whole, within
from pipeline.execution.helpers import Jobs
from pipeline.execution.host_site import Host, Job
from pipeline.plan import sizing
from pipeline.storage import Reader, TileWriter

_PINNED_PIECE = 2**26  # bytes; such a copy takes no buffer and no core


@dataclass(frozen=True)
class Gpu(Host):
    gpu: int

    def allocate(self, shape: Shape, dtype: DType) -> Array:
        return transfer.allocate(shape, dtype, self.gpu)

    def read(self, reader: Reader, box: Box, target: Array) -> None:
        """Decodes straight into pinned memory."""
        with transfer.lane(self.gpu) as lane:
            boxes, target = _stacked(box, target, reader.chunks)
            staged = lane.staging(target.shape, target.dtype)
            for each, pixels in zip(boxes, staged, strict=True):
                super().read(reader, each, pixels)
            with self.meter.stage("upload"):
                lane.upload(staged, target)

    def piece(self, array: Array, usual: Shape) -> Shape:
        """How much of an array on the host to copy at a time."""
        if not transfer.is_pinned(array):
            return usual
        return grown((1,) * array.ndim, array.shape, _PINNED_PIECE // array.itemsize)

    def upload(self, pixels: Array, target: Array) -> None:
        with transfer.lane(self.gpu) as lane, self.meter.stage("upload"):
            if not transfer.is_pinned(pixels):
                staged = lane.staging(target.shape, target.dtype)
                np.copyto(staged, pixels)
                pixels = staged
            lane.upload(pixels, target)

    def filter(self, block: Array, held: Box, part: Box, jobs: Jobs) -> tuple[Array, Counts]:
        with self.meter.stage("kernel"), transfer.kernels(self.gpu):
            return filter_part(self.chain, block, held, part, "gpu", count=True)

    def to_memory(self, result: Array, target: Array) -> Iterator[Job]:
        def download(region: tuple[slice, ...]) -> None:
            pixels = target[region]
            with transfer.lane(self.gpu) as lane, self.meter.stage("download"):
                direct = transfer.is_pinned(pixels)
                staged = pixels if direct else lane.staging(pixels.shape, result.dtype)
                lane.download(result[region], staged)
                if not direct:
                    np.copyto(pixels, staged)

        for piece in pieces(whole(target.shape), self.piece(target, self.setting.write_piece)):
            yield functools.partial(download, slices(piece))

    def to_store(self, result: Array, part: Box, writer: TileWriter) -> Iterator[Job]:
        def download(piece: Box) -> None:
            with transfer.lane(self.gpu) as lane:
                source = result[slices(within(piece, part))]
                boxes, source = _stacked(piece, source, writer.writer.files.chunks)
                staged = lane.staging(source.shape, source.dtype)
                with self.meter.stage("download"):
                    lane.download(source, staged)
                for each, pixels in zip(boxes, staged, strict=True):
                    self.write(each, pixels, writer)

        if self.setting.nvcomp and zstd.library():
            yield from self._frames_to_store(result, part, writer)
        else:
            for piece in pieces(part, self.setting.write_piece):
                yield functools.partial(download, piece)

    def _frames_to_store(self, result: Array, part: Box, writer: TileWriter) -> Iterator[Job]:
        files = writer.writer.files
        with self.meter.stage("encode"):
            encoded = zstd.encode(result, files.chunks, files.fill)
        frames = dict(zip(cells(part, files.chunks), encoded, strict=True))

        def download(piece: Box) -> None:
            with transfer.lane(self.gpu) as lane:
                for cell in cells(piece, files.chunks):
                    if (frame := frames[cell]) is not None:
                        staged = lane.staging(frame.shape, frame.dtype)
                        with self.meter.stage("download"):
                            lane.download(frame, staged)
                        with self.meter.stage("write"):
                            writer.put(cell, writer.encode(staged, first=1))

        for piece in pieces(part, self.setting.write_piece):
            yield functools.partial(download, piece)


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

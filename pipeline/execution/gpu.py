"""A GPU as the device that works on a tile. Imported late, since it needs CuPy."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cupy
import numpy as np

from pipeline.backends import Counts
from pipeline.backends.cuda import codecs, launch, transfer
from pipeline.backends.cuda.codecs import moves
from pipeline.backends.cuda.codecs.chunks import GpuCodec
from pipeline.core.dtypes import Array, DType, is_cupy
from pipeline.core.geometry import Box, Shape, grown, pieces, slices, whole
from pipeline.diagnostics.meter import DECODED, DECODED_ON_GPU, ENCODED_ON_GPU
from pipeline.execution.cpu import Cpu
from pipeline.graph import Node
from pipeline.graph.evaluate import Block, evaluate
from pipeline.graph.filter import rehearsable
from pipeline.storage import Reader, TileWriter
from pipeline.storage.batches import Bytes, Mask, new_bytes
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.chunk_reader import ChunkReader
from pipeline.util import threads
from pipeline.util.threads import Call, Helpers
from pipeline.util.transfers import watched

_PINNED_BATCH = 2**26  # bytes; such a copy takes no buffer and no core
_SHARE = 2**23  # bytes of pixels, which a core encodes in some 50 ms


@dataclass(frozen=True)
class Gpu(Cpu):
    gpu: int

    def allocate(self, shape: Shape, dtype: DType) -> Array:
        return transfer.allocate(shape, dtype, self.gpu)

    def has(self, pixels: Array) -> bool:
        return is_cupy(pixels)

    @contextlib.contextmanager
    def kernels(self) -> Iterator[Any]:
        with transfer.kernels(self.gpu):
            yield cupy

    def on_parts(
        self,
        function: Callable[[Array, Box], None],
        pixels: Array,
        box: Box,
        helpers: Helpers,
        whole_axis: int | None = None,
    ) -> None:
        with self.meter.stage("kernel"), self.kernels():
            function(pixels, box)

    def read(self, reader: Reader, box: Box, target: Array, is_main: bool) -> None:
        with transfer.lane(self.gpu) as lane:
            if isinstance(reader, ChunkReader) and reader.batched_files:
                return self._read_chunks(lane, reader, box, target, is_main)
            super().read(reader, box, staged := lane.staging_like(target), is_main)
            with self.meter.stage("upload"):
                return lane.upload(staged, target)

    def _read_chunks(
        self, lane: transfer.Lane, reader: ChunkReader, box: Box, target: Array, is_main: bool
    ) -> None:
        """Decode a batch into rows, on the GPU or in pinned memory. The GPU then scatters them."""
        files, gaps = reader.batched_files, self.gaps(is_main)
        assert files
        rows = _rows(lane, files, box)
        on_gpu = self.setting.gpu_decodes and codecs.can_decode(files.compressor)
        with self.meter.stage("read"):
            pinned = functools.partial(lane.staging, usual=rows.size)
            encoded = reader.fetch(box, gaps, pinned if on_gpu else new_bytes)
            left = encoded.present
            if on_gpu or codecs.can_unshuffle(files.compressor):
                left = reader.decode_by(GpuCodec(lane, files).decode, encoded, rows)
            if left.any():
                if on_gpu:  # The staging buffer is needed for the rows now.
                    on_gpu, encoded = False, encoded._replace(data=encoded.data.copy())
                reader.decode(box, encoded, staged := lane.staging_like(rows))
                lane.send(staged, rows)
        with self.meter.stage("upload"):
            moves.scatter(lane, files, box, target, rows, encoded.present)
            lane.settle()
        self.meter.add(DECODED, count := int(encoded.present.sum()) * is_main)
        self.meter.add(DECODED_ON_GPU, count * on_gpu)

    def batch(self, array: Array, usual: Shape) -> Shape:
        if not transfer.is_pinned(array):
            return usual
        return grown((1,) * array.ndim, array.shape, _PINNED_BATCH // array.itemsize)

    def upload(self, pixels: Array, target: Array) -> None:
        with transfer.lane(self.gpu) as lane, self.meter.stage("upload"):
            if not transfer.is_pinned(pixels):
                staged = lane.staging_like(target)
                np.copyto(staged, pixels)
                pixels = staged
            lane.upload(pixels, target)

    def prepare(self, node: Node, box: Box, blocks: Sequence[Block]) -> None:
        """A kernel is specialised for its block, so this takes the real one, and launches none."""
        if rehearsable(node):
            with cupy.cuda.Device(self.gpu), cupy.cuda.Stream.null, launch.compiling_only():
                evaluate(node, box, blocks, "gpu")

    def try_kernels(self, node: Node, box: Box, blocks: Sequence[Block]) -> None:
        with transfer.kernels(self.gpu):
            uploaded = [block._replace(pixels=cupy.asarray(block.pixels)) for block in blocks]
            evaluate(node, box, uploaded, "gpu")

    def compute(
        self, node: Node, box: Box, blocks: Sequence[Block], helpers: Helpers
    ) -> tuple[Array, Counts]:
        with self.kernel_stage(node, box), transfer.kernels(self.gpu):
            return evaluate(node, box, blocks, "gpu")

    def to_memory(self, result: Array, target: Array) -> Iterator[Call]:
        def download(region: tuple[slice, ...]) -> None:
            pixels = target[region]
            with transfer.lane(self.gpu) as lane, self.meter.stage("download"):
                direct = transfer.is_pinned(pixels)
                staged = pixels if direct else lane.staging_like(result[region])
                lane.download(result[region], staged)
                if not direct:
                    np.copyto(pixels, staged)

        for batch in pieces(whole(target.shape), self.batch(target, self.setting.write_batch)):
            yield functools.partial(download, slices(batch))

    def write(self, box: Box, pixels: Array, writer: TileWriter) -> None:
        """Gather a batch into rows on the GPU. The CPU encodes those that the GPU leaves."""
        if not is_cupy(pixels):
            return super().write(box, pixels, writer)
        files = writer.writer.files
        with transfer.lane(self.gpu) as lane:
            rows = _rows(lane, files, box)
            with self.meter.stage("download"):
                wanted = moves.gather(lane, files, box, pixels, rows)
                lane.settle()
            if self.setting.gpu_encodes:
                with self.meter.stage("encode"):
                    any_size = writer.writer.is_temporary
                    encoded = GpuCodec(lane, files).encode(rows, wanted, any_size=any_size)
                self.put(box, encoded, writer)
                self.meter.add(ENCODED_ON_GPU, int(encoded.present.sum()))
                wanted = wanted & ~encoded.present
            if len(left := np.flatnonzero(wanted)):
                staged, span = lane.staging_like(rows), slice(left[0], left[-1] + 1)
                with self.meter.stage("download"):
                    lane.receive(rows[span], staged[span])
                if self.setting.gpu_encodes:
                    self._write_in_shares(box, staged, wanted, writer)
                else:
                    self.write_rows(box, staged, wanted, writer)
        return None

    def _write_in_shares(self, box: Box, rows: Bytes, wanted: Mask, writer: TileWriter) -> None:
        """A GPU's batch is so large that a job would end late if one core encoded what is left."""
        shares = (np.cumsum(wanted) - 1) * rows.shape[1] // _SHARE
        # This is a helper thread, so the pool is one level deeper than the one that it belongs to.
        pool = threads.pool(None, self.setting.threads, threads.depth())
        masks = [wanted & (shares == share) for share in np.unique(shares[wanted])]
        write = watched(functools.partial(self.write_rows, box, rows, writer=writer), len(masks))
        with Helpers(pool) as helpers:
            for mask in masks:
                helpers.start(write, mask)


def _rows(lane: transfer.Lane, files: ChunkFiles, box: Box) -> Array:
    return lane.on_device("rows", files.count(box) * files.chunk_bytes).reshape(
        -1, files.chunk_bytes
    )

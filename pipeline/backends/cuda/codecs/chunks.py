"""The GPU's `BatchCodec`. The host reads and writes the frames, and the GPU does the streams."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.backends.cuda.codecs import algorithm, can_decode, lz4, moves, size_check, zstd
from pipeline.backends.cuda.transfer import Lane
from pipeline.core.dtypes import Array
from pipeline.storage import cpu_codecs, frames
from pipeline.storage.batches import ABSENT, CHECKSUM_BYTES, Encoded, Mask, packed
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.frames import BloscFrame, Frame

_ENCODERS: Mapping[str | None, Any] = {"lz4": lz4, "zstd": zstd}


@dataclass(frozen=True)
class GpuCodec:
    """The rows are on the lane's GPU. It encodes into the lane's staging buffer."""

    lane: Lane
    files: ChunkFiles

    def decode(self, encoded: Encoded, rows: Array) -> Mask:
        """Blosc-LZ4 is in the staging buffer. Blosc-zstd is not, since the CPU decodes into it."""
        lane, size, done = self.lane, rows.shape[1], np.zeros(len(rows), bool)
        is_lz4 = can_decode(self.files.compressor)
        if not (frame := BloscFrame.of_batch(encoded, size, "lz4" if is_lz4 else "zstd")):
            return done
        found = frame.find_streams(encoded)
        places = found.numbers[:, None] * size + frame.offsets
        planes = lane.on_device("planes", rows.size) if frame.shuffles else rows
        if is_lz4:
            lane.send(
                encoded.data, source := lane.on_device("streams", len(encoded.data), rows.size)
            )
            streams = source.data.ptr + found.starts, found.lengths, planes.data.ptr + places
            sizes = lz4.decode(lane, *streams, frame.sizes)
        else:
            staged, every = lane.staging(rows.size), Encoded(encoded.data, *found[2:])
            sizes = cpu_codecs.decode_zstd_streams(every, staged.ctypes.data + places, frame.sizes)
            lane.send(staged, planes)
        if frame.shuffles:
            done[found.numbers] = ~found.is_plain
            moves.shuffle(lane, frame, rows, planes, done, back=True)
            plain = found.numbers[found.is_plain] * size
            moves.copy_ranges(lane, planes.data.ptr + plain, size, rows.data.ptr + plain)
        lane.settle()
        done[found.numbers] = (sizes.reshape(places.shape) == frame.sizes).all(1)
        return done

    def encode(self, rows: Array, wanted: Mask) -> Encoded:
        """It leaves out each chunk that the CPU would make clearly smaller."""
        lane, numbers = self.lane, np.flatnonzero(wanted)
        streams = _ENCODERS.get(algorithm(self.files.compressor))
        frame = streams and frames.as_the_cpu_writes(self.files)
        if not (len(numbers) and streams and frame and streams.takes(frame.sizes)):
            return Encoded.none(len(rows))
        planes = rows
        if isinstance(frame, BloscFrame) and frame.shuffles:
            planes = lane.on_device("planes", rows.size)
            moves.shuffle(lane, frame, rows, planes, wanted)
        sources = planes.data.ptr + numbers[:, None] * frame.size + frame.offsets
        sizes = np.tile(frame.sizes, len(numbers))
        room, places, lengths = streams.encode(lane, sources.ravel(), sizes)

        # A stream that has not shrunk is stored as it is. A frame that cannot do so is left out.
        has_shrunk = ((lengths >= 0) & (lengths < sizes)).reshape(sources.shape)
        sources = np.where(has_shrunk, room.data.ptr + places.reshape(sources.shape), sources)
        lengths = np.where(has_shrunk, lengths.reshape(sources.shape), frame.sizes)
        is_kept = size_check.is_ordinary(frame.totals(lengths), frame.size)
        if not is_kept.any():
            return Encoded.none(len(rows))
        return self._download(frame, rows, numbers[is_kept], sources[is_kept], lengths[is_kept])

    def _download(
        self, frame: Frame, rows: Array, numbers: Array, sources: Array, lengths: Array
    ) -> Encoded:
        """Bring over these chunks' streams, each to its place in a frame, and then the samples."""
        lane, totals = self.lane, frame.totals(lengths)
        check = size_check.Check(frame, lengths)
        starts, samples_at = packed(totals + CHECKSUM_BYTES), int((totals + CHECKSUM_BYTES).sum())
        samples = rows.data.ptr + numbers[check.chunks] * frame.size + check.offsets
        size = samples_at + len(samples) * frame.block
        together, data = lane.on_device("work", size, rows.size), lane.staging(size, rows.size)
        places = starts[:, None] + frame.places(lengths)
        moves.copy_ranges(
            lane,
            np.append(sources, samples),
            np.append(lengths, np.full(len(samples), frame.block)),
            together.data.ptr + np.append(places, np.arange(samples_at, size, frame.block)),
        )
        lane.receive(together, data)
        frame.write(Encoded(data, starts, totals), lengths)
        is_small = check.passes(self.files, data[samples_at:].reshape(-1, frame.block))
        encoded = Encoded.none(len(rows))._replace(data=data)
        encoded.starts[numbers], encoded.lengths[numbers] = (
            starts,
            np.where(is_small, totals, ABSENT),
        )
        return encoded

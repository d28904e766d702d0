"""The GPU's `BatchCodec`. The host reads and writes the frames, and the GPU does the streams."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.backends.cuda.codecs import algorithm, lz4, moves, size_check, zstd
from pipeline.backends.cuda.transfer import Lane
from pipeline.core.dtypes import Array
from pipeline.storage import frames
from pipeline.storage.batches import ABSENT, CHECKSUM_BYTES, Encoded, Mask, packed
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.frames import BloscFrame, Frame

_ENCODERS: Mapping[str | None, Any] = {"lz4": lz4, "zstd": zstd}


@dataclass(frozen=True)
class GpuCodec:
    """The encoded chunks are in the lane's pinned memory, and the rows are on its GPU."""

    lane: Lane
    files: ChunkFiles

    def decode(self, encoded: Encoded, rows: Array) -> Mask:
        lane, size, done = self.lane, rows.shape[1], np.zeros(len(rows), bool)
        if not (frame := BloscFrame.of_lz4(encoded, size)):
            return done
        found = frame.find_streams(encoded)
        source = lane.on_device("streams", len(encoded.data), rows.size)
        lane.send(encoded.data, source)
        planes = lane.on_device("planes", rows.size) if frame.shuffles else rows
        firsts = np.where(found.is_plain, rows.data.ptr, planes.data.ptr) + found.numbers * size
        targets = firsts[:, None] + frame.offsets
        sizes = lz4.decode(
            lane, source.data.ptr + found.starts, found.lengths, targets, frame.sizes
        )
        if frame.shuffles:
            done[found.numbers] = ~found.is_plain
            moves.shuffle(lane, frame, rows, planes, done, back=True)
        lane.settle()
        done[found.numbers] = (sizes.reshape(targets.shape) == frame.sizes).all(1)
        return done

    def encode(self, rows: Array, wanted: Mask) -> Encoded:
        """It leaves out each chunk that the CPU would make clearly smaller."""
        lane, codecs, numbers = self.lane, self.files.codecs, np.flatnonzero(wanted)
        assert codecs
        streams = _ENCODERS.get(algorithm(codecs.compressor))
        frame = streams and frames.as_the_cpu_writes(codecs, rows.shape[1], self.files.dtype)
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

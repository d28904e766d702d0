"""The GPU's `BatchCodec`. The host reads and writes the frames, and the GPU does the streams."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.backends.cuda.codecs import algorithm, can_decode, lz4, moves, size_check, zstd
from pipeline.backends.cuda.transfer import Lane
from pipeline.core.dtypes import Array
from pipeline.storage import cpu_codecs, frames
from pipeline.storage.batches import ABSENT, CHECKSUM_BYTES, Bytes, Encoded, Mask, packed
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.frames import BloscFrame
from pipeline.util.native import Integers, short_calls

_ENCODERS: Mapping[str, Any] = {"lz4": lz4, "zstd": zstd}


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
        planes = lane.on_device("planes", rows.size) if frame.shuffles else rows
        if is_lz4:
            source = lane.on_device("streams", len(encoded.data), rows.size)
            lane.send(encoded.data, source)
        with short_calls:
            found = frame.find_streams(encoded)
            places = found.numbers[:, None] * size + frame.offsets
        if is_lz4:
            streams = source.data.ptr + found.starts, found.lengths, planes.data.ptr + places
            sizes = lz4.decode(lane, *streams, frame.sizes)
        else:
            staged, every = lane.staging(rows.size), Encoded(encoded.data, *found[2:])
            sizes = cpu_codecs.decode_zstd_streams(every, staged.ctypes.data + places, frame.sizes)
            lane.send(staged, planes)
        if frame.shuffles:
            done[found.numbers] = ~found.is_plain
            moves.shuffle(lane, frame, rows, planes, done, back=True)
        if frame.shuffles and len(plain := found.numbers[found.is_plain] * size):
            moves.copy_ranges(lane, planes.data.ptr + plain, size, rows.data.ptr + plain)
        lane.settle()
        done[found.numbers] = (sizes.reshape(places.shape) == frame.sizes).all(1)
        return done

    def encode(self, rows: Array, wanted: Mask) -> Encoded:
        """It leaves out each chunk that the CPU would make clearly smaller."""
        lane, numbers, name = self.lane, np.flatnonzero(wanted), algorithm(self.files.compressor)
        frame = frames.as_the_cpu_writes(self.files) if name else None
        if not (len(numbers) and name and frame and _ENCODERS[name].takes(frame.sizes)):
            return Encoded.none(len(rows))
        planes = rows
        if isinstance(frame, BloscFrame) and frame.shuffles:
            planes = lane.on_device("planes", rows.size)
            moves.shuffle(lane, frame, rows, planes, wanted)
        sources = (planes.data.ptr + numbers * frame.size)[:, None] + frame.offsets
        sizes = np.tile(frame.sizes, len(numbers))
        room, places, lengths = _ENCODERS[name].encode(lane, sources.ravel(), sizes)

        with short_calls:
            # A stream that has not shrunk is stored as it is. Then a bare one is not ordinary.
            has_shrunk = ((lengths >= 0) & (lengths < sizes)).reshape(sources.shape)
            sources = np.where(has_shrunk, room.data.ptr + places.reshape(sources.shape), sources)
            lengths = np.where(has_shrunk, lengths.reshape(sources.shape), frame.sizes)
            totals = frame.totals(lengths)
            if not (kept := size_check.is_ordinary(totals, frame.size)).any():
                return Encoded.none(len(rows))
            numbers, sources, lengths, totals = (
                a[kept] for a in (numbers, sources, lengths, totals)
            )
            check = size_check.Check(frame, lengths, name)
            # Each stream goes to its place in a frame, and the samples follow the last frame.
            starts, end = packed(totals + CHECKSUM_BYTES), int((totals + CHECKSUM_BYTES).sum())
            samples = rows.data.ptr + numbers[check.chunks] * frame.size + check.offsets
            size, places = end + len(samples) * frame.block, frame.places(lengths)
            ranges = (
                np.append(sources, samples),
                np.append(lengths, np.full(len(samples), frame.block)),
                np.append(starts[:, None] + places, np.arange(end, size, frame.block)),
            )
        data = self._download(*ranges, size, rows.size)
        with short_calls:
            frame.write(Encoded(data, starts, totals), places, lengths)
        is_small = check.passes(self.files, data[end:].reshape(-1, frame.block))
        encoded = Encoded.none(len(rows))._replace(data=data)
        encoded.starts[numbers] = starts
        encoded.lengths[numbers] = np.where(is_small, totals, ABSENT)
        return encoded

    def _download(
        self, sources: Integers, lengths: Integers, places: Integers, size: int, usual: int
    ) -> Bytes:
        """Put ranges of device memory at these places in one buffer, and bring that to the host."""
        together, data = self.lane.on_device("work", size, usual), self.lane.staging(size, usual)
        moves.copy_ranges(self.lane, sources, lengths, together.data.ptr + places)
        self.lane.receive(together, data)
        return data

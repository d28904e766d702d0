"""The GPU's `BatchCodec`. The host works out where each stream lies, and the GPU does the rest."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.backends.cuda.codecs import algorithm, can_decode, lz4, moves, size_check, zstd
from pipeline.backends.cuda.transfer import Lane
from pipeline.core.dtypes import Array
from pipeline.storage import cpu_codecs, frames
from pipeline.storage.batches import CHECKSUM_BYTES, Bytes, Encoded, Mask, packed
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.frames import BloscFrame, Frame
from pipeline.util.native import Integers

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

        # A stream that has not shrunk is stored as it is. Only Blosc allows that, but any other
        # such chunk is not ordinary.
        has_shrunk = ((lengths >= 0) & (lengths < sizes)).reshape(sources.shape)
        sources = np.where(has_shrunk, room.data.ptr + places.reshape(sources.shape), sources)
        lengths = np.where(has_shrunk, lengths.reshape(sources.shape), frame.sizes)
        if not (kept := size_check.is_ordinary(frame.totals(lengths), frame.size)).any():
            return Encoded.none(len(rows))
        check = size_check.Check(frame, lengths[kept], name)
        samples = rows.data.ptr + numbers[kept][check.chunks] * frame.size + check.offsets
        framed, pixels = self._download(frame, sources[kept], lengths[kept], samples, rows.size)
        encoded = Encoded.none(len(rows))._replace(data=framed.data, has_checksums=True)
        encoded.starts[numbers[kept]] = framed.starts
        encoded.lengths[numbers[kept]] = framed.only(check.passes(self.files, pixels)).lengths
        return encoded

    def _download(
        self, frame: Frame, sources: Integers, lengths: Integers, samples: Integers, usual: int
    ) -> tuple[Encoded, Bytes]:
        """Make chunks of the streams, and bring them over in one copy with the samples."""
        lane, totals, places = self.lane, frame.totals(lengths), frame.places(lengths)
        starts, end = packed(totals + CHECKSUM_BYTES), int((totals + CHECKSUM_BYTES).sum())
        size = end + len(samples) * frame.block
        together, data = lane.on_device("framed", size, usual), lane.staging(size, usual)
        chunks = together.data.ptr + starts
        moves.copy_ranges(
            lane,
            np.append(sources, samples),
            np.append(lengths, np.full(len(samples), frame.block)),
            np.append(
                chunks[:, None] + places, together.data.ptr + np.arange(end, size, frame.block)
            ),
        )
        where, values = frame.words(places, lengths)
        moves.write_words(lane, (chunks[:, None] + where).ravel(), values.ravel())
        moves.append_checksums(lane, chunks, totals)
        lane.receive(together, data)
        return Encoded(data, starts, totals), data[end:].reshape(-1, frame.block)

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
        """For Blosc-LZ4, `encoded.data` must be the lane's staging buffer.

        For Blosc-zstd it must not be, since the CPU decodes the streams into that buffer.
        """
        lane, size, is_lz4 = self.lane, rows.shape[1], can_decode(self.files.compressor)
        if not (frame := BloscFrame.of_batch(encoded, size, "lz4" if is_lz4 else "zstd")):
            return np.zeros(len(rows), bool)
        planes = lane.on_device("planes", rows.size) if frame.shuffles else rows
        decode_streams = self._lz4_streams if is_lz4 else self._zstd_streams
        done, is_plain = decode_streams(frame, encoded, planes)
        if frame.shuffles:
            moves.shuffle(lane, frame, rows, planes, done & ~is_plain, back=True)
        if frame.shuffles and len(plain := np.flatnonzero(done & is_plain) * size):
            moves.copy_ranges(lane, planes.data.ptr + plain, size, rows.data.ptr + plain)
        lane.settle()
        return done

    def _lz4_streams(self, frame: BloscFrame, encoded: Encoded, planes: Array) -> tuple[Mask, Mask]:
        """Decode into `planes`. Return which chunks are done, and which were never shuffled."""
        lane, (done, is_plain) = self.lane, np.zeros((2, len(encoded.lengths)), bool)
        source = lane.on_device("streams", len(encoded.data), planes.size)
        lane.send(encoded.data, source)
        found = frame.find_streams(encoded)
        targets = planes.data.ptr + found.numbers[:, None] * frame.size + frame.offsets
        sources = source.data.ptr + found.starts
        sizes = lz4.decode(lane, sources, found.lengths, targets, frame.sizes)
        lane.settle()
        done[found.numbers] = (sizes.reshape(targets.shape) == frame.sizes).all(1)
        is_plain[found.numbers] = found.is_plain
        return done, is_plain

    def _zstd_streams(
        self, first: BloscFrame, encoded: Encoded, planes: Array
    ) -> tuple[Mask, Mask]:
        """The same for zstd. In one array, the GPU may have split blocks where the CPU has not."""
        staged = self.lane.staging(planes.size)
        done, is_plain = np.zeros((2, len(encoded.lengths)), bool)
        for frame in (first.with_split(False), first.with_split(True)):
            if (encoded.present & ~done).any():
                found = frame.find_streams(encoded)
                targets = staged.ctypes.data + found.numbers[:, None] * frame.size + frame.offsets
                streams = Encoded(encoded.data, found.starts, found.lengths)
                sizes = cpu_codecs.decode_zstd_streams(streams, targets, frame.sizes)
                done[found.numbers] = (sizes == frame.sizes).all(1)
                is_plain[found.numbers] = found.is_plain
        self.lane.send(staged, planes)
        return done, is_plain

    def encode(self, rows: Array, wanted: Mask, *, any_size: bool = False) -> Encoded:
        """Unless `any_size` will do, it leaves out each chunk that the CPU makes smaller."""
        lane, numbers, name = self.lane, np.flatnonzero(wanted), algorithm(self.files.compressor)
        if not (len(numbers) and name and (frame := _frame_for(self.files, name))):
            return Encoded.none(len(rows))
        planes = rows
        if isinstance(frame, BloscFrame) and frame.shuffles:
            planes = lane.on_device("planes", rows.size)
            moves.shuffle(lane, frame, rows, planes, wanted)
        sources = (planes.data.ptr + numbers * frame.size)[:, None] + frame.offsets
        sizes = np.tile(frame.sizes, len(numbers))
        room, places, lengths = _ENCODERS[name].encode(lane, sources.ravel(), sizes)

        # A stream that has not shrunk is stored as it is. Only Blosc allows that. Any other
        # chunk has just that one stream, so `is_ordinary` leaves it to the CPU.
        has_shrunk = ((lengths >= 0) & (lengths < sizes)).reshape(sources.shape)
        sources = np.where(has_shrunk, room.data.ptr + places.reshape(sources.shape), sources)
        lengths = np.where(has_shrunk, lengths.reshape(sources.shape), frame.sizes)
        totals, check, samples = frame.totals(lengths), None, numbers[:0]
        kept = totals < frame.size if any_size else size_check.is_ordinary(totals, frame.size)
        if not kept.any():
            return Encoded.none(len(rows))
        if not any_size:
            check = size_check.Check(frame, lengths[kept], name)
            samples = rows.data.ptr + numbers[kept][check.chunks] * frame.size + check.offsets
        framed, pixels = self._download(frame, sources[kept], lengths[kept], samples, rows.size)
        encoded = Encoded.none(len(rows))._replace(data=framed.data, has_checksums=True)
        encoded.starts[numbers[kept]] = framed.starts
        framed = framed.only(check.passes(self.files, pixels)) if check else framed
        encoded.lengths[numbers[kept]] = framed.lengths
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
        sample_targets = together.data.ptr + np.arange(end, size, frame.block)
        moves.copy_ranges(
            lane,
            np.append(sources, samples),
            np.append(lengths, np.full(len(samples), frame.block)),
            np.append(chunks[:, None] + places, sample_targets),
        )
        where, values = frame.words(places, lengths)
        moves.write_words(lane, (chunks[:, None] + where).ravel(), values.ravel())
        moves.append_checksums(lane, chunks, totals)
        lane.receive(together, data)
        return Encoded(data, starts, totals), data[end:].reshape(-1, frame.block)


def _frame_for(files: ChunkFiles, name: str) -> Frame | None:
    """The CPU's frame, if this encoder takes its streams.

    The CPU leaves the blocks of Blosc-zstd whole. Split, each byte of an item gets entropy codes of
    its own, which wins back much of what nvCOMP's quicker search loses.
    """
    frame = frames.as_the_cpu_writes(files)
    choices = [frame] if frame else []
    if name == "zstd" and isinstance(frame, BloscFrame) and frame.shuffles:
        choices.insert(0, frame.with_split(True))
    return next((each for each in choices if _ENCODERS[name].takes(each.sizes)), None)

"""How an encoded chunk is divided into streams, on which a GPU can work side by side.

A Blosc chunk has a header, the start of each block, and then the blocks. A block is shuffled, and
may be split into one stream for each byte of an item. Each stream follows its length. All numbers
are 32 bits. This is the format of c-blosc 1, and no number in a chunk is trusted here.
"""

import functools
import json
import struct
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.dtypes import DType
from pipeline.core.geometry import ceil_div
from pipeline.storage.batches import Encoded, Mask, packed
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.codecs import BLOSC_HEADER, Codecs
from pipeline.util.native import Integers

_HEADER = struct.Struct("<BBBBII")  # two versions, flags, typesize, size and block; then the length
_VERSIONS = 2, 1
_SHUFFLE, _PLAIN, _BITSHUFFLE, _UNSPLIT = 0x01, 0x02, 0x04, 0x10  # flags
_FORMATS = {"lz4": 1, "zstd": 4}  # in the top three flags
_FEWEST_SPLIT = 128  # items in a block
_SMALLEST_BLOCK = 2**12  # bytes, unless it is the whole chunk; smaller ones are left to the CPU
_WORD = 4


@dataclass(frozen=True)
class Frame:
    """The frame of a codec without blocks, whose chunk is one bare stream.

    Wherever a method takes the `lengths` of encoded streams, they have a row for each chunk.
    """

    size: int  # of the decoded chunk
    block: int
    header_bytes = 0

    @cached_property
    def sizes(self) -> Integers:
        """The decoded size of each stream."""
        return np.array([self.size])

    @cached_property
    def offsets(self) -> Integers:
        """Where each stream starts in the decoded chunk, before that is unshuffled."""
        return packed(self.sizes)

    def block_totals(self, lengths: Integers) -> Integers:
        """The bytes that each block adds to its encoded chunk."""
        return lengths

    def totals(self, lengths: Integers) -> Integers:
        return np.asarray(self.header_bytes + self.block_totals(lengths).sum(1))

    def places(self, lengths: Integers) -> Integers:
        """Where each stream starts in its encoded chunk."""
        return np.zeros_like(lengths)

    def words(self, places: Integers, lengths: Integers) -> tuple[Integers, Integers]:
        """The places and values of the 32-bit numbers around streams that are at `places`."""
        return places[:, :0], lengths[:, :0]


class Streams(NamedTuple):
    """The streams of some chunks of a batch, with a row for each of those chunks."""

    numbers: Integers
    is_plain: Mask  # whether a chunk is stored as it is, and so is not shuffled either
    starts: Integers  # in the batch's buffer
    lengths: Integers


@dataclass(frozen=True)
class BloscFrame(Frame):
    flags: int
    typesize: int
    header_bytes = BLOSC_HEADER

    @classmethod
    def of(cls, header: Any, size: int) -> "BloscFrame | None":
        """Return None unless the header is a usual one, for a chunk of `size` bytes."""
        *versions, flags, typesize, stated, block = _HEADER.unpack_from(header)
        is_usual = (
            (*versions, stated) == (*_VERSIONS, size)
            and flags & 0x0F & ~_PLAIN in (0, _SHUFFLE, _BITSHUFFLE)
            and typesize in (1, 2, 4, 8)
            and size % typesize == block % typesize == 0
            and min(_SMALLEST_BLOCK, size) <= block <= size
        )
        return _shared(size, block, flags & ~_PLAIN, typesize) if is_usual else None

    @classmethod
    def of_batch(cls, encoded: Encoded, size: int, holding: str) -> "BloscFrame | None":
        """The frame of a batch's first chunk, if that is usual and is `holding` "lz4" or "zstd"."""
        numbers = np.flatnonzero(encoded.lengths >= BLOSC_HEADER)
        frame = cls.of(encoded.chunk(numbers[0]), size) if len(numbers) else None
        return frame if frame and frame.flags >> 5 == _FORMATS[holding] else None

    @property
    def shuffles_bits(self) -> bool:
        return bool(self.flags & _BITSHUFFLE)

    @property
    def shuffles(self) -> bool:
        return self.shuffles_bits or (bool(self.flags & _SHUFFLE) and self.typesize > 1)

    @property
    def _splits(self) -> int:
        """The number of streams in a full block. A shorter last block always has one."""
        is_split = not self.flags & _UNSPLIT and self.block // self.typesize >= _FEWEST_SPLIT
        return self.typesize if is_split else 1

    def with_split(self, is_split: bool) -> "BloscFrame":
        """The same frame, with a stream for each byte of an item or one for the whole block."""
        is_split &= self.block // self.typesize >= _FEWEST_SPLIT  # Blosc2 would refuse the flag
        flags = self.flags & ~_UNSPLIT if is_split else self.flags | _UNSPLIT
        return _shared(self.size, self.block, flags, self.typesize)

    @cached_property
    def sizes(self) -> Integers:
        full, rest = divmod(self.size, self.block)
        return np.repeat([self.block // self._splits, rest], [full * self._splits, rest > 0])

    @cached_property
    def _header(self) -> Integers:
        """Its words, without the length."""
        header = _HEADER.pack(*_VERSIONS, self.flags, self.typesize, self.size, self.block)
        return np.frombuffer(header, "<u4").astype(np.int64)

    @cached_property
    def _table(self) -> Integers:
        """Where the start of each block is stated."""
        return BLOSC_HEADER + _WORD * np.arange(ceil_div(self.size, self.block))

    def block_totals(self, lengths: Integers) -> Integers:
        firsts = np.arange(0, len(self.sizes), self._splits)
        return np.add.reduceat(lengths + _WORD, firsts, axis=1) + _WORD

    def places(self, lengths: Integers) -> Integers:
        return np.asarray(self._table[-1] + _WORD + np.cumsum(lengths + _WORD, axis=1) - lengths)

    def words(self, places: Integers, lengths: Integers) -> tuple[Integers, Integers]:
        front = self._table[-1] // _WORD + 1  # the words of the header and the table
        where, values = np.empty((2, len(places), front + len(self.sizes)), np.int64)
        where[:, :front], where[:, front:] = _WORD * np.arange(front), places - _WORD
        values[:, :3], values[:, 3] = self._header, places[:, -1] + lengths[:, -1]
        values[:, 4:front], values[:, front:] = where[:, front :: self._splits], lengths
        return where, values

    def find_streams(self, encoded: Encoded) -> Streams:
        """Leave out each chunk that has another frame, or a stream that does not lie within it."""
        end_of_table = int(self._table[-1]) + _WORD
        numbers = np.flatnonzero(encoded.lengths >= end_of_table)
        firsts, totals = encoded.starts[numbers, None], encoded.lengths[numbers, None]
        header = encoded.words(firsts + _WORD * np.arange(4))
        is_plain = (header[:, 0] & _PLAIN << 16) != 0
        header[:, 0] &= ~(_PLAIN << 16)
        is_sound = (header[:, :3] == self._header).all(1) & (header[:, 3] == totals[:, 0])

        starts, lengths = np.zeros((2, len(numbers), len(self.sizes)), np.int64)
        following = encoded.words(firsts + self._table)
        for split in range(self._splits):
            own = np.s_[:, split :: self._splits]
            stated_at = following[:, : starts[own].shape[1]]
            starts[own] = stated_at + _WORD
            lengths[own] = encoded.words(firsts + np.minimum(stated_at, totals - _WORD))
            following = starts[own] + lengths[own]
        is_inside = (starts > end_of_table) & (lengths > 0) & (starts + lengths <= totals)
        is_sound &= np.where(is_plain, totals[:, 0] == BLOSC_HEADER + self.size, is_inside.all(1))
        starts[is_plain], lengths[is_plain] = BLOSC_HEADER + self.offsets, self.sizes
        return Streams(*(each[is_sound] for each in (numbers, is_plain, firsts + starts, lengths)))


_shared = functools.lru_cache(maxsize=64)(BloscFrame)  # so that its tables are made once


def as_the_cpu_writes(files: ChunkFiles) -> Frame | None:
    """The frame that the CPU's encoder gives these chunks, or None if it is an unusual one."""
    if files.compressor and files.compressor["id"] == "blosc":
        return _blosc_frame(json.dumps(files.compressor), files.chunk_bytes, files.dtype)
    return Frame(files.chunk_bytes, files.chunk_bytes)


@functools.lru_cache(maxsize=64)
def _blosc_frame(config: str, size: int, dtype: DType) -> BloscFrame | None:
    """Blosc chooses the blocks by the level, the codec and the item size, so it is asked."""
    encoded = Codecs([json.loads(config)]).encode(np.zeros(size // dtype.itemsize, dtype))
    return BloscFrame.of(encoded, size)

"""A batch of chunks, as encoded bytes and as pixels, and the codecs that turn one into the other.

A batch is all the chunks that a box touches, in C order. As pixels it is an array of *rows*: one
row of bytes for each chunk, padded to the chunk's full shape.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pipeline.core.dtypes import Array
from pipeline.util.native import Integers

Mask = NDArray[np.bool_]
Bytes = NDArray[np.uint8]
Allocate = Callable[[int], Bytes]

ABSENT = -1
CHECKSUM_BYTES = 4
MOST_CHUNKS = 4096  # in a batch, so that the tables of tiny chunks stay small too


def new_bytes(size: int) -> Bytes:
    return np.empty(size, np.uint8)


def packed(lengths: Integers) -> Integers:
    """Where each of these lengths starts if they follow each other."""
    return np.cumsum(lengths).reshape(lengths.shape) - lengths


class Encoded(NamedTuple):
    """Encoded chunks in one host buffer. An encoder leaves room for a checksum after each."""

    data: Bytes
    starts: Integers
    lengths: Integers  # `ABSENT` for a chunk that is not here
    has_checksums: bool = False  # whether that room holds them already

    @classmethod
    def empty(cls, lengths: Integers, allocate: Allocate, spare: int = 0) -> "Encoded":
        """Room for chunks of these lengths, each followed by `spare` bytes."""
        room = np.where(lengths == ABSENT, 0, lengths + spare)
        return cls(allocate(int(room.sum())), packed(room), lengths)

    @classmethod
    def none(cls, count: int) -> "Encoded":
        return cls.empty(np.full(count, ABSENT), new_bytes)

    @classmethod
    def of(cls, chunks: Sequence[Any], allocate: Allocate, spare: int = 0) -> "Encoded":
        """Copy separate buffers into one. None stands for an absent chunk."""
        arrays = [None if each is None else np.frombuffer(each, np.uint8) for each in chunks]
        lengths = np.array([ABSENT if each is None else len(each) for each in arrays], np.int64)
        encoded = cls.empty(lengths, allocate, spare)
        for number, array in enumerate(arrays):
            if array is not None:
                encoded.chunk(number)[:] = array
        return encoded

    @property
    def present(self) -> Mask:
        return np.asarray(self.lengths != ABSENT)

    @property
    def addresses(self) -> Integers:
        return self.data.ctypes.data + self.starts

    def chunk(self, number: Any) -> Bytes:
        return self.data[self.starts[number] :][: self.lengths[number]]

    def only(self, wanted: Mask) -> "Encoded":
        return self._replace(lengths=np.where(wanted, self.lengths, ABSENT))

    def words(self, places: Integers) -> Integers:
        """The little-endian 32-bit numbers at these places in `data`."""
        return np.asarray(self._word_at_each_byte()[places], np.int64)

    def set_words(self, places: Integers, values: Any) -> None:
        self._word_at_each_byte()[places] = values

    def _word_at_each_byte(self) -> Array:
        return np.ndarray(max(len(self.data) - 3, 0), "<u4", self.data, 0, (1,))


class BatchCodec(Protocol):
    """A compressor on the CPU or on a GPU. The rows are on its device.

    It may leave out any chunk, such as a damaged one. A slower and more general codec then takes
    that chunk: the CPU after the GPU, and numcodecs after the C libraries. `ChunkReader` calls
    numcodecs for one chunk at a time and raises its errors, so they are the same on every device.
    """

    def decode(self, encoded: Encoded, rows: Array) -> Mask:
        """Decode chunks into their rows, and return which ones are done."""

    def encode(self, rows: Array, wanted: Mask) -> Encoded:
        """Encode the wanted rows."""

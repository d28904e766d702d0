"""A Zarr array as a set of files: which file holds which pixels, and how they are encoded."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import Box, Shape, ceil_div, cell_index, cells, cut_at_multiples, folded
from pipeline.storage.codecs import BYTE_CODECS, Codecs, most_encoded, numcodecs_config
from pipeline.storage.folders import File, Folder, within_limit

NO_CHUNK = 2**64 - 1  # marks an absent chunk in a shard's index
_INDEX_CODECS = Codecs([{"id": "crc32c"}])


@dataclass(frozen=True, eq=False)
class ChunkFiles:
    """The chunk or shard files of one array. They are numbered through their grid in C order."""

    folder: Folder
    shape: Shape
    dtype: DType
    chunks: Shape
    shards: Shape | None
    fill: Any  # None if a v2 array states none
    keys: tuple[str, str]  # a key's prefix, and the separator between its indices
    codecs: Codecs | None  # None if only zarr-python can decode the files
    order: Shape | None = None  # the order of the axes in the files, if it differs from `shape`

    @classmethod
    def of(cls, array: Any, folder: Folder) -> "ChunkFiles":
        """Describe an array that zarr-python has opened, and has therefore validated."""
        first = array.metadata.encode_chunk_key((0,))
        separator = array.metadata.encode_chunk_key((0, 0))[len(first)]
        return cls(
            folder,
            array.shape,
            array.dtype.newbyteorder("="),
            tuple(max(length, 1) for length in array.chunks),
            array.shards,
            array.fill_value,
            (first[:-1], separator),
            _plain_codecs(array),
        )

    def turned(self, order: Shape | None) -> "ChunkFiles":
        """Return these files as seen by an image whose axes are stored transposed by `order`."""
        if order is None:
            return self
        back = tuple(np.argsort(order).tolist())
        return dataclasses.replace(dataclasses.replace(self, order=back).as_stored(), order=order)

    def as_stored(self) -> "ChunkFiles":
        shape, chunks = self._stored(self.shape), self._stored(self.chunks)
        shards = self.shards and self._stored(self.shards)
        return dataclasses.replace(self, shape=shape, chunks=chunks, shards=shards, order=None)

    def _stored(self, each: Shape) -> Shape:
        return each if self.order is None else tuple(each[axis] for axis in self.order)

    @property
    def unit(self) -> Shape:
        return self.shards or self.chunks

    @cached_property
    def counts(self) -> Shape:
        return tuple(map(ceil_div, self.shape, self.unit))

    @cached_property
    def most_bytes(self) -> int:
        """The largest size that an encoded chunk may have."""
        return most_encoded(math.prod(self.chunks) * self.dtype.itemsize)

    def key(self, cell: Box) -> str:
        """Return the key of the file that holds the first pixel of `cell`.

        If `cell` has only the leading axes, return the key of the folder for those.
        """
        prefix, separator = self.keys
        indices = self._stored(cell_index(cell, self.unit[: len(cell)]))
        return prefix + separator.join(map(str, indices))

    def number_of(self, key: str) -> int | None:
        """Return the number of the file `key`, or None if it is not one of the array's files."""
        prefix, separator = self.keys
        indices, number = key[len(prefix) :].split(separator), 0
        if not key.startswith(prefix) or len(indices) != len(self.shape):
            return None
        if self.order:
            indices = [indices[self.order.index(axis)] for axis in range(len(indices))]
        for index, count in zip(indices, self.counts, strict=True):
            if not index.isdecimal() or str(int(index)) != index or int(index) >= count:
                return None
            number = number * count + int(index)
        return number

    def cell(self, number: int) -> Box:
        """Return the box of pixels that file `number` holds."""
        places = zip(np.unravel_index(number, self.counts), self.unit, self.shape, strict=True)
        return tuple(range(n)[int(index) * step :][:step] for index, step, n in places)

    def maybe_stored(self, box: Box, known: Box = ()) -> Iterator[Box]:
        """Split `box` at file boundaries, and skip the parts whose folder does not exist."""
        if len(known) == len(box):
            yield known
        elif not known or self.keys[1] != "/" or (self.folder / self.key(known)).exists():
            for span in cut_at_multiples(box[len(known)], self.unit[len(known)]):
                yield from self.maybe_stored(box, (*known, span))

    def new_index(self) -> Array:
        """Return an empty shard index, which has an offset and a length for each chunk."""
        return np.full(
            (*self._stored(tuple(map(ceil_div, self.unit, self.chunks))), 2), NO_CHUNK, "<u8"
        )

    def place(self, cell: Box) -> Shape:
        """Return the position, in its shard's index, of the chunk that holds `cell`."""
        return self._stored(cell_index(folded(cell, self.unit), self.chunks))

    def read_index(self, shard: File) -> Array:
        index = self.new_index()
        size = index.nbytes + 4
        if shard.size < size:
            raise ValueError("it is too short for a shard")
        _INDEX_CODECS.decode(shard.read(shard.size - size, size), index)
        return index

    def encoded(self, cell: Box, gaps: list[Box]) -> Iterator[tuple[Box, Any]]:
        """Yield each chunk's part of `cell` with its encoded bytes, or with None if it is absent.

        `cell` must lie within one file. If that file is missing, `cell` is appended to `gaps`.
        """
        if not self.shards:
            if (data := self.folder.read(self.key(cell), self.most_bytes)) is None:
                gaps.append(cell)
            yield cell, data
            return
        with self.folder.opened(self.key(cell)) as file:
            if file is None:
                gaps.append(cell)
                yield cell, None
                return
            index = self.read_index(file)
            for part in cells(cell, self.chunks):
                offset, length = index[self.place(part)].tolist()
                if offset == length == NO_CHUNK:
                    yield part, None
                elif offset + length > file.size:
                    raise ValueError("it is too short for a shard with this index")
                else:
                    yield part, file.read(offset, within_limit(length, self.most_bytes))

    @staticmethod
    def encode_index(index: Array) -> Any:
        return _INDEX_CODECS.encode(index)


def _plain_codecs(array: Any) -> Codecs | None:
    """Return the array's codecs if a decoded chunk is plain C-order, native-endian pixels."""
    metadata = array.metadata
    if metadata.zarr_format == 2:
        if array.filters or metadata.order != "C" or not array.dtype.isnative:
            return None
        stated = [codec.get_config() for codec in array.compressors]
    else:
        stated = [codec.to_dict() for codec in metadata.codecs]
        if [codec["name"] for codec in stated] == ["sharding_indexed"]:
            shard = stated[0]["configuration"]
            first, *checks = shard["index_codecs"]
            usual = _is_plain(first) and [check["name"] for check in checks] == ["crc32c"]
            if not usual or shard["index_location"] != "end":
                return None
            stated = list(shard["codecs"])
        if not _is_plain(stated.pop(0)):
            return None
    configs = [numcodecs_config(codec) for codec in stated]
    return Codecs(configs) if all(config["id"] in BYTE_CODECS for config in configs) else None


def _is_plain(codec: Any) -> bool:
    native = "little" if np.little_endian else "big"
    return bool(
        codec["name"] == "bytes" and codec.get("configuration", {}).get("endian", native) == native
    )

"""A Zarr array as a set of files: which file holds which pixels, and how they are encoded."""

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import (
    Box,
    Shape,
    ceil_div,
    cell_groups,
    cell_index,
    cell_indices,
    cells,
    cut_at_multiples,
    folded,
    shape_of,
    size_of,
    slices,
    within,
)
from pipeline.storage.batches import MOST_CHUNKS
from pipeline.storage.codecs import BYTE_CODECS, Codecs, Compressor, most_encoded, numcodecs_config
from pipeline.storage.faults import retry
from pipeline.storage.folders import Entry, File, Folder
from pipeline.storage.separators import spellings
from pipeline.util.native import Integers

T = TypeVar("T")

NO_CHUNK = 2**64 - 1  # marks an absent chunk in a shard's index
_BATCH_BYTES = 2**24  # for a caller that has no plan, or asks for more than a plan's batch
_ONLY_DIGITS = str.maketrans("c/.", "   ")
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
    separators: str = ""  # those to try in turn for each key, if it is not known which is in use
    unit_axes: Shape = ()  # where the stored array has further axes, each of length 1

    @classmethod
    def of(cls, array: Any, folder: Folder, separators: str = "") -> "ChunkFiles":
        """Describe an array that zarr-python has opened, and has therefore validated.

        `separators` overrides the metadata, and comes from `separators.in_use`.
        """
        first = array.metadata.encode_chunk_key((0,))
        separator = array.metadata.encode_chunk_key((0, 0))[len(first)]
        return cls(
            folder,
            array.shape,
            array.dtype.newbyteorder("="),
            tuple(max(length, 1) for length in array.chunks),
            array.shards,
            array.fill_value,
            (first[:-1], separators[:1] or separator),
            _plain_codecs(array),
            separators=separators if len(separators) > 1 else "",
        )

    def turned(self, order: Shape | None) -> "ChunkFiles":
        """Return these files as seen by an image whose axes are stored transposed by `order`."""
        if order is None:
            return self
        back = tuple(np.argsort(order).tolist())
        return dataclasses.replace(dataclasses.replace(self, order=back).as_stored(), order=order)

    def as_stored(self) -> "ChunkFiles":
        if self.order is None:
            return self
        shape, chunks = self._stored(self.shape), self._stored(self.chunks)
        shards = self.shards and self._stored(self.shards)
        return dataclasses.replace(self, shape=shape, chunks=chunks, shards=shards, order=None)

    def _stored(self, each: tuple[T, ...]) -> tuple[T, ...]:
        return each if self.order is None else tuple(each[axis] for axis in self.order)

    @property
    def unit(self) -> Shape:
        return self.shards or self.chunks

    @cached_property
    def counts(self) -> Shape:
        return tuple(map(ceil_div, self.shape, self.unit))

    @cached_property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * self.dtype.itemsize

    @property
    def compressor(self) -> Compressor:
        return self.codecs.compressor if self.codecs else None

    @property
    def most_bytes(self) -> int:
        """The largest size that an encoded chunk may have."""
        return most_encoded(self.chunk_bytes)

    @property
    def padding(self) -> Array:
        """The value of an absent chunk, and of a chunk's pixels outside the image."""
        return np.array(0 if self.fill is None else self.fill, self.dtype)

    def chunk_grid(self, box: Box) -> Box:
        """The indices of the chunks that `box` touches."""
        return cell_indices(box, self.chunks)

    def count(self, box: Box) -> int:
        return size_of(self.chunk_grid(box))

    def batches(self, box: Box) -> Iterable[Box]:
        """Cut `box` between chunks, into parts that can be held at once. They are in C order."""
        most = max(min(_BATCH_BYTES // self.chunk_bytes, MOST_CHUNKS), 1)
        if all(box) and self.count(box) <= most:
            return [box]
        return cell_groups(box, self.chunks, most)

    def keys_in(self, box: Box) -> list[str]:
        """The keys of the files that `box` touches, in C order."""
        prefix, separator = self.keys
        *outer, last = (list(map(str, span)) for span in cell_indices(box, self.unit))
        if self.order or self.unit_axes:
            every = itertools.product(*outer, last)
            return [prefix + separator.join(self._key_parts(self._stored(i))) for i in every]
        heads = (prefix + separator.join((*each, "")) for each in itertools.product(*outer))
        return [head + index for head in heads for index in last]

    def numbers_in(self, box: Box) -> Integers:
        """The numbers of those files."""
        return np.ravel_multi_index(np.ix_(*cell_indices(box, self.unit)), self.counts).ravel()

    def key(self, cell: Box) -> str:
        """Return the key of the file that holds the first pixel of `cell`.

        If `cell` has only the leading axes, return the key of the folder for those.
        """
        prefix, separator = self.keys
        indices = self._stored(cell_index(cell, self.unit[: len(cell)]))
        return prefix + separator.join(self._key_parts(map(str, indices)))

    def _key_parts(self, indices: Iterable[str]) -> list[str]:
        parts = list(indices)
        for axis in self.unit_axes:
            parts[axis:axis] = ["0"] * (axis <= len(parts))
        return parts

    def find(self, key: str, action: Callable[[str], T | None]) -> T | None:
        """Call `action` with each name that the file `key` may have, until it finds the file."""
        for name in spellings(key, self.separators):
            if (found := action(name)) is not None:
                return found
        return None

    def entry(self, key: str) -> Entry | None:
        return self.find(key, lambda name: retry((self.folder / name).entry))

    def numbers_of(self, keys: Sequence[str]) -> Integers:
        """The number of the file with each key, or -1 for a key that is not the array's."""
        (prefix, separator), index = self.keys, "(?:0|[1-9][0-9]{0,17})"
        parts = self._key_parts([index] * len(self.shape))
        form = re.compile(re.escape(prefix) + re.escape(separator).join(parts))
        is_key = np.fromiter(map(bool, map(form.fullmatch, keys)), bool, len(keys))
        text = " ".join(itertools.compress(keys, is_key.tolist())).translate(_ONLY_DIGITS)
        stored = np.fromstring(text, np.int64, sep=" ").reshape(-1, len(parts))
        stored = np.delete(stored, self.unit_axes, axis=1) if self.unit_axes else stored
        indices = stored[:, np.argsort(self.order or range(len(self.shape)))]
        strides = [math.prod(self.counts[axis + 1 :]) for axis in range(len(self.shape))]
        numbers = np.full(len(keys), -1)
        numbers[is_key] = np.where((indices < self.counts).all(1), indices @ strides, -1)
        return numbers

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

    def entries(self, index: Array, cell: Box) -> Array:
        """A view of a shard's index, for the chunks that `cell` touches in that shard."""
        back = np.argsort(self.order or range(len(cell))).tolist()
        return index.transpose(*back, -1)[slices(self.chunk_grid(folded(cell, self.unit)))]

    def by_shard(self, box: Box) -> Iterator[tuple[str, Box, Integers]]:
        """For each shard in `box`: its key, its part of `box`, and its rows in the batch."""
        grid = self.chunk_grid(box)
        numbers = np.arange(size_of(grid)).reshape(shape_of(grid))
        for cell in cells(box, self.unit):
            yield self.key(cell), cell, numbers[slices(within(self.chunk_grid(cell), grid))].ravel()

    def read_index(self, shard: File) -> Array:
        index = self.new_index()
        size = index.nbytes + 4
        if shard.size < size:
            raise ValueError("it is too short for a shard")
        _INDEX_CODECS.decode(shard.read(shard.size - size, size), index)
        return index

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

"""Fetch the encoded bytes of a batch of chunks, from files of their own or from shards."""

import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box, cells
from pipeline.errors import ReadError
from pipeline.storage import many_files, waiting
from pipeline.storage.batches import ABSENT, Allocate, Encoded, new_bytes, packed
from pipeline.storage.chunk_files import NO_CHUNK, ChunkFiles
from pipeline.storage.disk import Disk
from pipeline.storage.faults import retry, wrap_errors
from pipeline.storage.folders import File, within_limit
from pipeline.util.native import Integers

# One request to a remote store takes in gaps of this many bytes, and ends near this size.
_WIDEST_GAP, _REQUEST_BYTES = 2**18, 2**23


class _Shard(NamedTuple):
    index: Array
    size: int
    remote: File | None  # kept, since to open it again would take a request


class _Ranges(NamedTuple):
    """Parts of a shard, in the order of the file, and their places in a batch's buffer."""

    key: str
    offsets: Integers
    sizes: Integers
    starts: Integers

    def cut(self, firsts: Integers) -> Iterator["_Ranges"]:
        columns = (np.split(column, firsts[1:]) for column in self[1:])
        return (_Ranges(self.key, *each) for each in zip(*columns, strict=True))

    def firsts(self, gap: int, most: int) -> Integers:
        """Where the groups of ranges begin that lie within `gap` bytes of each other."""
        gaps = self.offsets[1:] - (self.offsets + self.sizes)[:-1]
        is_apart = (gaps < 0) | (gaps > gap) | (np.diff(self.offsets // most) != 0)
        return np.flatnonzero(np.append(True, is_apart))

    def joined(self) -> "_Ranges":
        """With neighbours as one range."""
        firsts = self.firsts(0, _REQUEST_BYTES)
        sizes = np.add.reduceat(self.sizes, firsts)
        return _Ranges(self.key, self.offsets[firsts], sizes, self.starts[firsts])


class Fetcher:
    """It reads each shard's index once, so it must not outlive the task that it serves."""

    def __init__(self, files: ChunkFiles) -> None:
        self._files, self._folder = files, files.folder
        self._shards: dict[str, _Shard | None] = {}
        self._locks: dict[str, threading.Lock] = {}

    def fetch(self, box: Box, gaps: list[Box], allocate: Allocate = new_bytes) -> Encoded:
        """The chunks that `box` touches. Its parts that have no file are appended to `gaps`."""
        if self._files.shards:
            return self._from_shards(box, gaps, allocate)
        keys, folder, most = self._files.keys_in(box), self._folder, self._files.most_bytes

        def read(key: str) -> bytes | None:
            with wrap_errors(ReadError, "read", folder, key):
                return retry(folder.read, key, most)

        at_once = isinstance(folder, Disk) and many_files.read(str(folder), keys, most, allocate)
        encoded = at_once or Encoded.of(
            waiting.for_each(read, keys, remote=folder.is_remote), allocate
        )
        if not encoded.present.any():
            gaps.append(box)
        elif not encoded.present.all():
            every = zip(cells(box, self._files.chunks), encoded.present.tolist(), strict=True)
            gaps += [cell for cell, is_present in every if not is_present]
        return encoded

    def _from_shards(self, box: Box, gaps: list[Box], allocate: Allocate) -> Encoded:
        files, is_remote = self._files, self._folder.is_remote
        parts = list(files.by_shard(box))
        shards = waiting.for_each(self._shard, [key for key, *_ in parts], remote=is_remote)
        starts, lengths = np.zeros(files.count(box), np.int64), np.full(files.count(box), ABSENT)
        wanted, total = list[_Ranges](), 0
        for (key, cell, numbers), shard in zip(parts, shards, strict=True):
            if shard is None:
                gaps.append(cell)
                continue
            entries = files.entries(shard.index, cell).reshape(-1, 2)
            stored = np.flatnonzero((entries != NO_CHUNK).any(1))
            if len(stored := stored[np.argsort(entries[stored, 0])]):
                with wrap_errors(ReadError, "read", self._folder, key):
                    offsets, sizes = _checked(entries[stored], shard.size, files.most_bytes)
                own = _Ranges(key, offsets, sizes, total + packed(sizes))
                starts[numbers[stored]], lengths[numbers[stored]] = own.starts, sizes
                wanted.append(own.joined())
                total += int(sizes.sum())
        encoded = Encoded(allocate(total), starts, lengths)
        if isinstance(self._folder, Disk):
            wanted = [each for each in wanted if not self._read_at_once(each, encoded)]
        requests = [
            request
            for each in wanted
            for request in each.cut(each.firsts(_WIDEST_GAP, _REQUEST_BYTES))
        ]
        waiting.for_each(lambda each: self._request(each, encoded), requests, remote=is_remote)
        return encoded

    def _shard(self, key: str) -> _Shard | None:
        def read() -> _Shard | None:
            with self._folder.opened(key) as file:
                kept = file if self._folder.is_remote else None
                return _Shard(self._files.read_index(file), file.size, kept) if file else None

        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._shards:
                with wrap_errors(ReadError, "read", self._folder, key):
                    self._shards[key] = retry(read)
            return self._shards[key]

    def _read_at_once(self, ranges: _Ranges, into: Encoded) -> bool:
        path, targets = f"{self._folder}/{ranges.key}", into.data.ctypes.data + ranges.starts
        return many_files.read_ranges(path, ranges.offsets, ranges.sizes, targets)

    def _request(self, ranges: _Ranges, into: Encoded) -> None:
        """Read the ranges as one, with the gaps between them."""
        first, shard = int(ranges.offsets[0]), self._shards[ranges.key]
        size = int(ranges.offsets[-1] + ranges.sizes[-1]) - first

        def read() -> bytes:
            if shard and shard.remote:
                return shard.remote.read(first, size)
            with self._folder.opened(ranges.key) as file:
                return file.read(first, size) if file else b""

        with wrap_errors(ReadError, "read", self._folder, ranges.key):
            if len(data := np.frombuffer(retry(read), np.uint8)) != size:
                raise ValueError("it has changed while it was read")
        for offset, length, start in zip(*ranges[1:], strict=True):
            into.data[start : start + length] = data[offset - first :][:length]


def _checked(entries: Array, shard_size: int, most: int) -> tuple[Integers, Integers]:
    """The offsets and lengths in these entries of an index, if they lie within the shard."""
    if (entries > shard_size).any() or (entries.sum(1) > shard_size).any():
        raise ValueError("it is too short for a shard with this index")
    offsets, sizes = entries.astype(np.int64).T
    within_limit(int(sizes.max()), most)
    return offsets, sizes

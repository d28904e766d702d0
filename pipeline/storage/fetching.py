"""Fetch the encoded bytes of a batch of chunks, from files of their own or from shards."""

import contextlib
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
from pipeline.util.transfers import watched

# A request to a remote store ends near this size. It takes in a gap that is no longer than the
# range before it, so a fetch holds at most twice the bytes that it needs.
_REQUEST_BYTES = 2**23
_TRIES = 3  # for shards that are replaced while they are read


class _Shard(NamedTuple):
    index: Array
    size: int
    version: object
    remote: File | None  # kept, since to open it again would take a request


class _Ranges(NamedTuple):
    """Parts of a shard, in the order of the file, and their places in a batch's buffer."""

    key: str
    offsets: Integers
    sizes: Integers
    starts: Integers

    def requests(self) -> Iterator["_Ranges"]:
        firsts = self.firsts(self.sizes[:-1])
        columns = (np.split(column, firsts[1:]) for column in self[1:])
        return (_Ranges(self.key, *each) for each in zip(*columns, strict=True))

    def firsts(self, widest: Integers | int) -> Integers:
        """Where the groups of ranges begin whose gaps are no wider than that."""
        gaps = self.offsets[1:] - (self.offsets + self.sizes)[:-1]
        is_apart = (gaps < 0) | (gaps > widest) | (np.diff(self.offsets // _REQUEST_BYTES) != 0)
        return np.flatnonzero(np.append(True, is_apart))

    def joined(self) -> "_Ranges":
        """With neighbours as one range."""
        firsts = self.firsts(0)
        sizes = np.add.reduceat(self.sizes, firsts)
        return _Ranges(self.key, self.offsets[firsts], sizes, self.starts[firsts])


class Fetcher:
    """It serves one task, and remembers each shard's index for as long as that file stays."""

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
                return self._files.find(key, lambda name: retry(folder.read, name, most))

        is_many = isinstance(folder, Disk) and len(keys) > 1
        at_once = is_many and many_files.read(str(folder), keys, most, allocate)
        encoded = at_once or Encoded.of(
            waiting.for_each(watched(read, len(keys)), keys, remote=folder.is_remote), allocate
        )
        if not encoded.present.any():
            gaps.append(box)
        elif not encoded.present.all():
            every = zip(cells(box, self._files.chunks), encoded.present.tolist(), strict=True)
            gaps += [cell for cell, is_present in every if not is_present]
        return encoded

    def _from_shards(self, box: Box, gaps: list[Box], allocate: Allocate) -> Encoded:
        """A task that runs twice replaces its shards, and their chunks may be in another order."""
        parts, is_remote = list(self._files.by_shard(box)), self._folder.is_remote
        keys = [key for key, *_ in parts]
        for _ in range(_TRIES):
            shards = waiting.for_each(self._shard, keys, remote=is_remote)
            encoded, every = (
                self._by_indices(parts, shards, allocate),
                zip(keys, shards, strict=True),
            )
            if not any(replaced := waiting.for_each(self._is_replaced, every, remote=is_remote)):
                gaps += [
                    cell for (_, cell, _), shard in zip(parts, shards, strict=True) if not shard
                ]
                return encoded
        with wrap_errors(ReadError, "read", self._folder, keys[replaced.index(True)]):
            raise ValueError("it has changed while it was read")

    def _is_replaced(self, known: tuple[str, _Shard | None]) -> bool:
        """If so, its index is forgotten."""
        key, shard = known

        def version() -> object:
            with self._folder.opened(key) as file:
                return file and file.version

        with wrap_errors(ReadError, "read", self._folder, key):
            if shard is None or shard.version is None or retry(version) == shard.version:
                return False
        with self._locks[key]:
            self._shards.pop(key, None)
        return True

    def _by_indices(
        self,
        parts: list[tuple[str, Box, Integers]],
        shards: list[_Shard | None],
        allocate: Allocate,
    ) -> Encoded:
        files, count = self._files, sum(len(numbers) for *_, numbers in parts)
        starts, lengths = np.zeros(count, np.int64), np.full(count, ABSENT)
        wanted, total = list[tuple[_Ranges, File | None]](), 0
        for (key, cell, numbers), shard in zip(parts, shards, strict=True):
            if shard is None:
                continue
            entries = files.entries(shard.index, cell).reshape(-1, 2)
            stored = np.flatnonzero((entries != NO_CHUNK).any(1))
            if len(stored := stored[np.argsort(entries[stored, 0])]):
                with wrap_errors(ReadError, "read", self._folder, key):
                    offsets, sizes = _checked(entries[stored], shard.size, files.most_bytes)
                own = _Ranges(key, offsets, sizes, total + packed(sizes))
                starts[numbers[stored]], lengths[numbers[stored]] = own.starts, sizes
                wanted.append((own.joined(), shard.remote))
                total += int(sizes.sum())
        encoded = Encoded(allocate(total), starts, lengths)
        if self._folder.is_remote:
            requests = [(each, file) for ranges, file in wanted for each in ranges.requests()]

            def read(request: tuple[_Ranges, File | None]) -> None:
                self._read(*request, encoded)

            waiting.for_each(watched(read, len(requests)), requests, remote=True)
        else:
            count = sum(len(ranges.sizes) for ranges, _ in wanted)
            for ranges, _ in wanted:
                self._read(ranges, None, encoded, count)
        return encoded

    def _shard(self, key: str) -> _Shard | None:
        def read() -> _Shard | None:
            with self._folder.opened(key) as file:
                if file is None:
                    return None
                kept = file if self._folder.is_remote else None
                return _Shard(self._files.read_index(file), file.size, file.version, kept)

        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._shards:
                with wrap_errors(ReadError, "read", self._folder, key):
                    self._shards[key] = retry(read)
            return self._shards[key]

    def _read(
        self, ranges: _Ranges, remote: File | None, into: Encoded, batch_total: int = 0
    ) -> None:
        folder, targets = self._folder, into.data.ctypes.data + ranges.starts
        path, (key, offsets, sizes, _) = f"{folder}/{ranges.key}", ranges
        if isinstance(folder, Disk) and many_files.read_ranges(
            path, offsets, sizes, targets, batch_total
        ):
            return

        def read() -> None:
            with contextlib.nullcontext(remote) if remote else folder.opened(key) as file:
                for request in ranges.requests():
                    _request(file, request, into)

        with wrap_errors(ReadError, "read", folder, key):
            retry(read)


def _request(file: File | None, ranges: _Ranges, into: Encoded) -> None:
    """Read the ranges as one, with the gaps between them."""
    first = int(ranges.offsets[0])
    size = int(ranges.offsets[-1] + ranges.sizes[-1]) - first
    if len(data := np.frombuffer(file.read(first, size) if file else b"", np.uint8)) != size:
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

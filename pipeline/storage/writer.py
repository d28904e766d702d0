"""Write the chunk files of a new Zarr array."""

import contextlib
import itertools
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent import futures
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box
from pipeline.errors import StoreError
from pipeline.storage import cpu_codecs, listing, many_files, waiting
from pipeline.storage.batches import Bytes, Encoded, Mask, packed
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.disk import Disk
from pipeline.storage.faults import retry, wrap_errors
from pipeline.storage.files import write
from pipeline.storage.folders import Folder
from pipeline.storage.rows import has_data
from pipeline.util.native import Integers
from pipeline.util.transfers import watched

PERMIT = "permit"  # a file that exists in `scratch` for as long as the job may write
PERMIT_SECONDS = 1.0  # how long a task may write to an object store after it last saw the permit
_SENDING_BYTES = 2**24  # the most that one tile has in flight to a remote store


def check_permit(scratch: Folder) -> None:
    """Fail unless this process can see the job's folder, and the job is still running."""
    with wrap_errors(StoreError, "write in", scratch):
        if retry(scratch.read, PERMIT, 1) is None:
            raise ValueError("there is no such folder")


@dataclass(frozen=True, eq=False)
class Writer:
    """Writes an array's files from any worker.

    Each file is written atomically, so a task that dies or runs twice corrupts nothing.

    A task can outlive its job. On a disk each file is first written in `scratch`, so none can
    appear once that folder is gone. In an object store a task stops when it no longer finds the
    permit there.
    """

    files: ChunkFiles
    scratch: Folder
    is_temporary: bool = False  # If so, speed matters more than the size of the files.

    def check(self) -> None:
        check_permit(self.scratch)

    def try_out(self) -> None:
        self.check()
        with wrap_errors(StoreError, "write in", self.scratch):
            # Google Cloud Storage allows only one write a second to each name.
            retry(self.scratch.put, f"trial-{uuid.uuid4().hex}", b"1", self.scratch)

    def is_fill(self, pixels: Array) -> bool:
        """Return whether these pixels can be left out, since they all equal the fill value."""
        return not has_data(self.files, np.ascontiguousarray(pixels).reshape(1, -1))[0]

    @contextlib.contextmanager
    def tile(self) -> Iterator["TileWriter"]:
        """Yield a writer for a tile of whole files. They are durable once the block succeeds."""
        tile = TileWriter(self)
        tile.check_permit()
        try:
            yield tile
            tile.finish()
        except BaseException:
            futures.wait([each for each in tile.sending if not each.cancel()])
            for shard in tile.shards.values():
                with contextlib.suppress(OSError):
                    Path(shard.temporary).unlink()
            raise


@dataclass
class _Shard:
    temporary: str
    index: Array
    size: int = 0


@dataclass
class TileWriter:
    """Writes the chunks of one tile. They may come in any order, from many threads at once."""

    writer: Writer
    shards: dict[str, _Shard] = field(default_factory=dict)
    sending: deque[futures.Future[None]] = field(default_factory=deque)
    _digests: list[int] = field(default_factory=list)
    _a_key_in: dict[str, str] = field(default_factory=dict)  # each folder that has to be synced
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _permit_lock: threading.Lock = field(default_factory=threading.Lock)
    _permit_expires: float = float("-inf")

    def check_permit(self) -> None:
        with self._permit_lock:
            if (now := time.monotonic()) >= self._permit_expires:
                self.writer.check()
                self._permit_expires = now + PERMIT_SECONDS

    def encode(self, rows: Bytes, wanted: Mask) -> Encoded:
        """Encode the wanted rows of a batch on the CPU."""
        files = self.writer.files
        assert files.codecs, "every layout that an output can get has plain codecs"
        with wrap_errors(StoreError, "write in", files.folder):
            codec = cpu_codecs.for_cpu(files.codecs, files.as_stored().chunks, files.dtype)
            return codec.encode(rows, wanted)

    def put(self, box: Box, encoded: Encoded) -> None:
        """Add the checksums, and write the chunks of a batch that are present."""
        files = self.writer.files
        if files.codecs and files.codecs.has_checksum:
            encoded = cpu_codecs.with_checksums(encoded)
        if files.shards:
            for key, cell, numbers in files.by_shard(box):
                if encoded.present[numbers].any():
                    with wrap_errors(StoreError, "write", files.folder, key):
                        self._append(key, cell, encoded, numbers)
        elif (here := encoded.present).any():
            keys = list(itertools.compress(files.keys_in(box), here.tolist()))
            self._put_files(keys, folders := many_files.folders(keys), encoded)
            self._note(folders, files.numbers_in(box)[here], encoded.lengths[here])

    def _put_files(self, keys: list[str], folders: Collection[str], encoded: Encoded) -> None:
        folder, scratch = self.writer.files.folder, self.writer.scratch
        is_many = len(keys) >= many_files.MANY
        if (
            is_many
            and isinstance(folder, Disk)
            and folder.put_many(keys, folders, encoded, scratch)
        ):
            return

        def send(chunk: tuple[str, int]) -> None:
            key, data = chunk[0], encoded.chunk(chunk[1])
            # A remote write is asynchronous and the caller reuses its buffer, so it is copied.
            self._send(
                key, len(data), folder.put, data.tobytes() if folder.is_remote else data, scratch
            )

        counted = watched(send, len(keys))
        for chunk in zip(keys, np.flatnonzero(encoded.present).tolist(), strict=True):
            counted(chunk)

    def _append(self, key: str, cell: Box, encoded: Encoded, numbers: Integers) -> None:
        """Add these chunks of a batch to their shard, in one write."""
        files, here = self.writer.files, encoded.present[numbers]
        starts, lengths = encoded.starts[numbers[here]], encoded.lengths[numbers[here]]
        with self._lock:
            if key not in self.shards:
                self.shards[key] = _Shard(self.writer.scratch.temporary(), files.new_index())
            shard = self.shards[key]
            offset, shard.size = shard.size, shard.size + int(lengths.sum())
        entries = files.entries(shard.index, cell)
        entries[here.reshape(entries.shape[:-1])] = np.stack([offset + packed(lengths), lengths], 1)
        firsts = np.flatnonzero(np.append(True, starts[1:] != (starts + lengths)[:-1]))
        runs = zip(starts[firsts].tolist(), np.add.reduceat(lengths, firsts).tolist(), strict=True)
        data = encoded.data.data
        retry(write, shard.temporary, [data[start : start + size] for start, size in runs], offset)

    def _note(self, folders: Mapping[str, str], numbers: Any, sizes: Any) -> None:
        self._digests.append(listing.digest(numbers, sizes))
        self._a_key_in.update(folders)

    def _send(self, key: str, size: int, put: Callable[..., None], *what: Any) -> None:
        """Write one file. To a remote store this is asynchronous, with a few files in flight."""
        folder = self.writer.files.folder

        def attempt() -> None:
            if folder.is_remote:
                self.check_permit()
            put(key, *what)

        def send() -> None:
            with wrap_errors(StoreError, "write", folder, key):
                retry(attempt)

        if not folder.is_remote:
            return send()
        with self._lock:
            self.sending.append(waiting.pool().submit(send))
            most = min(waiting.AT_ONCE, _SENDING_BYTES // max(size, 1))
            oldest = self.sending.popleft() if len(self.sending) > most else None
        if oldest:
            oldest.result()
        return None

    def finish(self) -> None:
        files = self.writer.files
        for key, shard in self.shards.items():
            with wrap_errors(StoreError, "write", files.folder, key):
                index = files.encode_index(shard.index)
                # This is not retried: after a failed fsync, the next reports success for lost data.
                write(shard.temporary, index, shard.size, sync=True)
            size = shard.size + memoryview(index).nbytes
            self._send(key, size, files.folder.put_file, shard.temporary)
            self._note(many_files.folders([key]), files.numbers_of([key]), [size])
        for sending in self.sending:
            sending.result()
        with wrap_errors(StoreError, "write in", files.folder):
            retry(files.folder.settle, self._a_key_in.values())

    @property
    def digest(self) -> int:
        """A digest of the numbers and sizes of the files that were written."""
        return listing.total(self._digests)

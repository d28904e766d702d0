"""Write the chunk files of a new Zarr array."""

import contextlib
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box, cells, shape_of, slices, whole, within
from pipeline.errors import StoreError
from pipeline.storage import listing, waiting
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.faults import retry, wrap_errors
from pipeline.storage.files import write
from pipeline.storage.folders import Folder

PERMIT = "permit"  # a file that exists in `scratch` for as long as the job may write
PERMIT_SECONDS = 1.0  # how long a task may write to an object store after it last saw the permit
GATHERED_BYTES, _GATHERED_CHUNKS = 2**23, 32  # the most that a thread appends to a shard at once
_SENDING_BYTES = 2**24  # the most that one tile has in flight to a remote store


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

    def check(self) -> None:
        """Fail unless this process can see the job's folder, and the job is still running."""
        with wrap_errors(StoreError, "write in", self.scratch):
            if retry(self.scratch.read, PERMIT, 1) is None:
                raise ValueError("there is no such folder")

    def try_out(self) -> None:
        self.check()
        with wrap_errors(StoreError, "write in", self.scratch):
            retry(self.scratch.put, "trial", b"1", self.scratch)

    @property
    def chunks_per_write(self) -> int:
        """How many chunks to pass to `TileWriter.put` at once. Each call waits for the GIL."""
        size = math.prod(self.files.chunks) * self.files.dtype.itemsize
        return max(min(GATHERED_BYTES // size, _GATHERED_CHUNKS), 1) if self.files.shards else 1

    def is_fill(self, pixels: Array) -> bool:
        """Return whether all pixels equal the fill value, so that their chunk can be left out.

        With no fill value, an absent chunk is undefined, so every chunk is written.
        """
        if self.files.fill is None:
            return False
        bits = pixels.view(f"u{pixels.itemsize}")
        fill = np.array(self.files.fill, pixels.dtype).view(bits.dtype)
        return bool(bits.flat[0] == fill == bits.flat[-1] and bits.min() == fill == bits.max())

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
    _sizes: dict[str, int] = field(default_factory=dict)  # the size of each file written
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _permit_lock: threading.Lock = field(default_factory=threading.Lock)
    _permit_expires: float = float("-inf")

    def check_permit(self) -> None:
        with self._permit_lock:
            if (now := time.monotonic()) >= self._permit_expires:
                self.writer.check()
                self._permit_expires = now + PERMIT_SECONDS

    def chunks(self, box: Box, pixels: Array) -> Iterator[tuple[Box, Array]]:
        """Yield the chunks that need writing, each contiguous and padded to its full shape."""
        files = self.writer.files
        for cell in cells(box, files.chunks):
            chunk = pixels[slices(within(cell, box))]
            if self.writer.is_fill(chunk):
                continue
            if chunk.shape != files.chunks:
                full = np.full(files.chunks, 0 if files.fill is None else files.fill, files.dtype)
                full[slices(whole(shape_of(cell)))] = chunk
                chunk = full
            yield cell, np.ascontiguousarray(chunk.transpose(files.order) if files.order else chunk)

    def encode(self, data: Array, first: int = 0) -> list[Any]:
        """Encode a chunk. With `first=1`, the first codec has been applied already."""
        codecs = self.writer.files.codecs
        assert codecs is not None, "every layout that an output can get has plain codecs"
        return codecs.encode_in_parts(data, first)

    def put(self, chunks: Sequence[tuple[Box, list[Any]]]) -> None:
        """Write encoded chunks. Those that share a shard are appended to it in one call."""
        files, scratch = self.writer.files, self.writer.scratch
        by_key = defaultdict(list)
        for cell, parts in chunks:
            by_key[files.key(cell)].append((cell, parts, sum(memoryview(p).nbytes for p in parts)))
        for key, own in by_key.items():
            encoded = [part for _, parts, _ in own for part in parts]
            if not files.shards:
                # A remote write is asynchronous and the caller reuses its buffer, so it is copied.
                data = b"".join(encoded) if files.folder.is_remote else encoded
                self._send(key, own[0][2], files.folder.put, data, scratch)
                continue
            with wrap_errors(StoreError, "write", files.folder, key):
                with self._lock:
                    if key not in self.shards:
                        self.shards[key] = _Shard(scratch.temporary(), files.new_index())
                    shard = self.shards[key]
                    start = shard.size
                    for cell, _, size in own:
                        shard.index[files.place(cell)] = shard.size, size
                        shard.size += size
                retry(write, shard.temporary, encoded, start)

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
            self._sizes[key] = size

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
        for sending in self.sending:
            sending.result()
        with wrap_errors(StoreError, "write in", files.folder):
            retry(files.folder.settle, self._sizes)

    @property
    def digest(self) -> int:
        """A digest of the numbers and sizes of the files that were written."""
        numbers = [self.writer.files.number_of(key) or 0 for key in self._sizes]
        return listing.digest(numbers, list(self._sizes.values()))

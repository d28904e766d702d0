"""Writing the chunk files of a new Zarr array."""

import contextlib
import itertools
import os
import threading
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.dtypes import Array
from pipeline.errors import StoreError, brief
from pipeline.geometry import Box, cells, shape_of, slices, whole, within
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.files import write


@dataclass(frozen=True, eq=False)
class Writer:
    """Travels to the workers. Each file is made in `scratch` and renamed into place, so a task
    that dies or runs twice tears nothing. Neither folder is made anew if it has gone.
    """

    files: ChunkFiles
    scratch: Path
    shown: Path

    def check(self) -> None:
        """Fail unless this process can write here."""
        with self.naming():
            self.files.check()
            trial = self.scratch / uuid.uuid4().hex
            trial.touch()
            trial.unlink()

    def is_fill(self, pixels: Array) -> bool:
        """Whether these pixels need no file. With no fill value, an absent chunk is undefined."""
        if self.files.fill is None:
            return False
        bits = pixels.view(f"u{pixels.itemsize}")
        fill = np.array(self.files.fill, pixels.dtype).view(bits.dtype)
        return bool(bits.flat[0] == fill == bits.flat[-1] and bits.min() == fill == bits.max())

    @contextlib.contextmanager
    def tile(self) -> Iterator["TileWriter"]:
        """For the chunks of some whole files. Shards appear when the body has ended well."""
        tile = TileWriter(self)
        try:
            yield tile
            with self.naming():
                for path, shard in tile.shards.items():
                    write(shard.temporary, self.files.encode_index(shard.index), shard.size)
                    self.publish(shard.temporary, path)
        except BaseException:
            for shard in tile.shards.values():
                with contextlib.suppress(OSError):
                    Path(shard.temporary).unlink()
            raise

    def publish(self, temporary: str, path: str) -> None:
        try:
            os.replace(temporary, path)  # noqa: PTH105 (for each chunk, a Path costs too much)
        except FileNotFoundError:
            folder = self.files.folder
            for name in Path(path).relative_to(folder).parts[:-1]:
                folder /= name
                folder.mkdir(exist_ok=True)
            Path(temporary).replace(path)

    @contextlib.contextmanager
    def naming(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise StoreError(f"Cannot write {self.shown}: {brief(error)}") from error


@dataclass
class _Shard:
    temporary: str
    index: Array
    size: int = 0


@dataclass
class TileWriter:
    """Takes chunks in any order, from many threads at once."""

    writer: Writer
    shards: dict[str, _Shard] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _name: str = field(default_factory=lambda: uuid.uuid4().hex)
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def _temporary(self) -> str:
        return f"{self.writer.scratch}/{self._name}-{next(self._numbers)}"

    def chunks(self, box: Box, pixels: Array) -> Iterator[tuple[Box, Array]]:
        """The chunks that need writing, each contiguous and padded to its full shape."""
        files = self.writer.files
        for cell in cells(box, files.chunks):
            chunk = pixels[slices(within(cell, box))]
            if self.writer.is_fill(chunk):
                continue
            if chunk.shape != files.chunks:
                full = np.full(files.chunks, 0 if files.fill is None else files.fill, files.dtype)
                full[slices(whole(shape_of(cell)))] = chunk
                chunk = full
            yield cell, np.ascontiguousarray(chunk)

    def encode(self, data: Array, first: int = 0) -> Any:
        """A chunk through the codecs. If `first` is 1, the first has been applied."""
        codecs = self.writer.files.codecs
        assert codecs is not None, "every layout that an output can get has plain codecs"
        with self.writer.naming():
            return codecs.encode(data, first)

    def put(self, cell: Box, encoded: Any) -> None:
        writer, path = self.writer, self.writer.files.path(cell)
        with writer.naming():
            if not writer.files.shards:
                temporary = self._temporary()
                write(temporary, encoded)
                writer.publish(temporary, path)
                return
            size = memoryview(encoded).nbytes
            with self._lock:
                if path not in self.shards:
                    self.shards[path] = _Shard(self._temporary(), writer.files.new_index())
                shard = self.shards[path]
                offset, shard.size = shard.size, shard.size + size
                shard.index[writer.files.place(cell)] = offset, size
            write(shard.temporary, encoded, offset)

"""Presents a folder to zarr-python as a read-only store.

This module is imported late, because importing zarr is slow.
"""

import asyncio
import functools
from collections.abc import AsyncIterator, Iterable
from typing import Any

from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store
from zarr.storage import WrapperStore

from pipeline.storage import streams, zarr_metadata
from pipeline.storage.faults import retry
from pipeline.storage.folders import Folder, within_limit
from pipeline.storage.separators import spellings

_DEFAULT_LIMIT = 2**28  # This is enough for metadata and coordinates.


class FolderStore(Store):
    """Refuses to read over `limit` bytes at once, as a zip or an HTTP reply may be compressed."""

    supports_writes = supports_deletes = False

    def __init__(self, folder: Folder, limit: int = _DEFAULT_LIMIT) -> None:
        super().__init__(read_only=True)
        self._folder, self._limit = folder, limit

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FolderStore) and other._folder == self._folder

    def __str__(self) -> str:
        return str(self._folder)

    @property
    def supports_listing(self) -> bool:
        return self._folder.can_list

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if key.rpartition("/")[2] in (*zarr_metadata.OPENING, ".zattrs"):
            read = functools.partial(self._folder.read_optional, key, zarr_metadata.MOST_BYTES)
        else:
            read = functools.partial(retry, self._read, key, byte_range)
        data = await asyncio.to_thread(read)
        return None if data is None else prototype.buffer.from_bytes(data)

    def _read(self, key: str, byte_range: Any) -> bytes | None:
        """Read a file or a range of it, or return `None` if the file is absent.

        Missing bytes raise an error, since zarr-python would take an empty result for an absent
        chunk and silently fill it.
        """
        if byte_range is None:
            if (data := self._folder.read(key, self._limit)) == b"":
                raise ValueError("it is empty")
            return data
        with self._folder.opened(key) as file:
            if file is None:
                return None
            if isinstance(byte_range, RangeByteRequest):
                start, length = byte_range.start, byte_range.end - byte_range.start
            elif isinstance(byte_range, OffsetByteRequest):
                start, length = byte_range.offset, max(file.size - byte_range.offset, 0)
            else:
                start, length = max(file.size - byte_range.suffix, 0), byte_range.suffix
            return streams.exactly(file, start, within_limit(length, self._limit))

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[Any]) -> list[Any]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread((self._folder / key).entry) is not None

    async def set(self, key: str, value: Any) -> None:
        raise ValueError(f"{self} is open for reading only")

    async def delete(self, key: str) -> None:
        raise ValueError(f"{self} is open for reading only")

    async def list(self) -> AsyncIterator[str]:
        async for key in self.list_prefix(""):
            yield key

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for entry in self._folder.entries():
            if entry.key.startswith(prefix):
                yield entry.key

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in (self._folder / prefix).children():
            yield name


class Respelled(WrapperStore[Store]):
    """Looks for the chunks of the v2 array at `path` with each of `separators` in turn."""

    def __init__(self, store: Store, separators: str, path: str) -> None:
        super().__init__(store)
        self._separators, self._start = separators, f"{path}/".lstrip("/")

    def _names(self, key: str) -> list[str]:
        names = spellings(key.removeprefix(self._start), self._separators)
        return [self._start + name for name in names]

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        for name in self._names(key):
            if (data := await super().get(name, prototype, byte_range)) is not None:
                return data
        return None

    async def exists(self, key: str) -> bool:
        return any([await self._store.exists(name) for name in self._names(key)])

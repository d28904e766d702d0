"""Presents a folder to zarr-python as a read-only store.

This module is imported late, because importing zarr is slow.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any

from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store

from pipeline.storage import streams, zarr_metadata
from pipeline.storage.faults import retry
from pipeline.storage.folders import Folder, within_limit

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
        data = await asyncio.to_thread(retry, self._read, key, byte_range)
        return None if data is None else prototype.buffer.from_bytes(data)

    def _read(self, key: str, byte_range: Any) -> bytes | None:
        """Read a file or a range of it, or return `None` if the file is absent.

        Missing bytes raise an error, since zarr-python would take an empty result for an absent
        chunk and silently fill it.
        """
        if byte_range is None:
            is_metadata = key.rpartition("/")[2] in (*zarr_metadata.OPENING, ".zattrs")
            data = self._folder.read(key, zarr_metadata.MOST_BYTES if is_metadata else self._limit)
            if data == b"" and not is_metadata:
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

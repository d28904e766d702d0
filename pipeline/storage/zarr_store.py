"""A folder as a store for zarr-python to read. Imported late."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any

from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store

from pipeline.storage import streams, zarr_metadata
from pipeline.storage.faults import retry
from pipeline.storage.folders import Folder, within_limit

_MOST_BYTES = 2**28  # for a reader that states no limit: enough for metadata and coordinates


class FolderStore(Store):
    """It refuses to read over `most` bytes at once, which a zip or a server may have to unpack."""

    supports_writes = supports_deletes = False

    def __init__(self, folder: Folder, most: int = _MOST_BYTES) -> None:
        super().__init__(read_only=True)
        self._folder, self._most = folder, most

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

    def _read(self, key: str, wanted: Any) -> bytes | None:
        """zarr-python would take an empty answer for a shard or a chunk that is absent."""
        if wanted is None:
            is_metadata = key.rpartition("/")[2] in (*zarr_metadata.OPENING, ".zattrs")
            data = self._folder.read(key, zarr_metadata.MOST_BYTES if is_metadata else self._most)
            if data == b"" and not is_metadata:
                raise ValueError("it is empty")
            return data
        with self._folder.opened(key) as file:
            if file is None:
                return None
            if isinstance(wanted, RangeByteRequest):
                start, length = wanted.start, wanted.end - wanted.start
            elif isinstance(wanted, OffsetByteRequest):
                start, length = wanted.offset, max(file.size - wanted.offset, 0)
            else:
                start, length = max(file.size - wanted.suffix, 0), wanted.suffix
            return streams.exactly(file, start, within_limit(length, self._most))

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[Any]) -> list[Any]:
        return [await self.get(key, prototype, wanted) for key, wanted in key_ranges]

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

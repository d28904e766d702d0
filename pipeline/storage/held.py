"""A folder in this process's memory, for the tiles of a small TIFF or PNG until it is assembled."""

import contextlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NoReturn

from pipeline.storage.folders import Entry, File, Folder


@dataclass(frozen=True)
class _HeldFile:
    data: bytes
    version = None

    @property
    def size(self) -> int:
        return len(self.data)

    def read(self, offset: int, length: int) -> bytes:
        return self.data[offset : offset + length]


@dataclass(frozen=True, eq=False)
class Held(Folder):
    """It is reached only by keys and subfolders, and has no place among other folders."""

    shown: str  # for messages
    _files: dict[str, bytes] = field(default_factory=dict)
    _subfolders: dict[str, "Held"] = field(default_factory=dict)

    def __truediv__(self, name: str) -> "Held":
        return self._subfolders.setdefault(name, Held(self.shown))

    def __str__(self) -> str:
        return self.shown

    @property
    def is_remote(self) -> bool:
        return False

    @property
    def name(self) -> str:
        return self.shown

    @property
    def parent(self) -> "Held":
        return self

    def resolved(self) -> "Held":
        return self

    def exists(self) -> bool:
        return True

    def entry(self) -> None:
        return None

    def opened(self, key: str) -> AbstractContextManager[File | None]:
        return contextlib.nullcontext(_HeldFile(self._files[key]) if key in self._files else None)

    def entries(self) -> Iterator[Entry]:
        yield from (Entry(key, len(data), 0, 0) for key, data in self._files.items())
        for name, folder in self._subfolders.items():
            yield from (Entry(f"{name}/{e.key}", e.size, 0, 0) for e in folder.entries())

    def put(self, key: str, data: Any, scratch: Folder) -> None:
        self._files[key] = bytes(data)

    def settle(self, keys: Iterable[str]) -> None:
        pass

    def remove(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._files.pop(key, None)

    def _unsupported(self, *_: object) -> NoReturn:
        raise TypeError(f"{self} is held in memory, and has no path.")

    zarr_store = temporary = put_file = _unsupported  # type: ignore[assignment]

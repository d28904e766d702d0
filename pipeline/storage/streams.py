"""Open a file in any store, for ranged reads or as a stream that other libraries can parse."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

from pipeline.storage.faults import retry
from pipeline.storage.folders import File, Folder

_BUFFER = 2**16


@contextlib.contextmanager
def opened(place: Folder) -> Iterator[File]:
    with contextlib.ExitStack() as stack:
        file = retry(lambda: stack.enter_context(place.parent.opened(place.name)))
        if file is None:
            raise ValueError("there is no such file")
        yield file


def exactly(file: File, offset: int, length: int) -> bytes:
    """Read `length` bytes at `offset`, and raise `ValueError` if the file is too short."""
    data = retry(file.read, offset, length) if offset + length <= file.size else b""
    if len(data) != length:
        raise ValueError(f"it is cut short: {file.size:,} bytes, of at least {offset + length:,}")
    return data


@contextlib.contextmanager
def streamed(place: Folder) -> Iterator[io.BufferedReader]:
    with opened(place) as file:
        yield io.BufferedReader(_Raw(file, place.name), _BUFFER)


class _Raw(io.RawIOBase):
    def __init__(self, file: File, name: str) -> None:
        self._file, self._place, self.name = file, 0, name

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._place = max(offset + (0, self._place, self._file.size)[whence], 0)
        return self._place

    def readall(self) -> bytes:
        return self._take(self._file.size)

    def readinto(self, target: Any) -> int:
        data = self._take(len(target))
        target[: len(data)] = data
        return len(data)

    def _take(self, most: int) -> bytes:
        length = min(most, self._file.size - self._place)
        data = exactly(self._file, self._place, length) if length > 0 else b""
        self._place += len(data)
        return data

"""Files by as few system calls as can be.

Each call gives up the GIL and queues for it again. With many threads that, and not the codecs, is
what limits a worker; Python's file objects make twice the calls.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from pipeline.errors import brief

_BINARY = getattr(os, "O_BINARY", 0)


class File:
    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._place = descriptor, 0
        self.size = os.fstat(descriptor).st_size

    def read(self, offset: int, length: int) -> bytes:
        if offset < 0 or offset + length > self.size:
            raise ValueError("it is too short for a shard with this index")
        if offset != self._place:
            os.lseek(self._descriptor, offset, os.SEEK_SET)
        data = os.read(self._descriptor, length)
        while len(data) < length and (more := os.read(self._descriptor, length - len(data))):
            data += more
        self._place = offset + len(data)
        return data


@contextlib.contextmanager
def opened(path: str) -> Iterator[File | None]:
    """None if there is no such file. An error while it is open gets its name."""
    descriptor = None
    try:
        with contextlib.suppress(FileNotFoundError):
            descriptor = os.open(path, os.O_RDONLY | _BINARY)
        yield None if descriptor is None else File(descriptor)
    except Exception as error:
        raise ValueError(f"{path}: {brief(error)}") from error
    finally:
        if descriptor is not None:
            os.close(descriptor)


def is_missing(path: str) -> bool:
    """Unlike `os.path.exists`, this does not take a lack of permission for absence."""
    try:
        os.stat(path)  # noqa: PTH116
    except FileNotFoundError:
        return True
    return False


def write(path: str, data: Any, offset: int = 0) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | _BINARY, 0o666)
    try:
        if offset:
            os.lseek(descriptor, offset, os.SEEK_SET)
        rest = memoryview(data).cast("B")
        while rest:
            rest = rest[os.write(descriptor, rest) :]
    finally:
        os.close(descriptor)

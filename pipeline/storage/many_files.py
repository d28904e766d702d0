"""Read and write many local files at once, on Linux, with no Python call for each file.

These are the system calls of `files.py`, made for a whole batch at a time. At any surprise a
function here gives up. The caller then takes the files one by one, which retries what can be
retried and names the file that fails.
"""

import contextlib
import ctypes
import errno
import functools
import os
import stat
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pipeline.core.dtypes import Array
from pipeline.storage.batches import ABSENT, Allocate, Encoded
from pipeline.util.native import Integers, addresses, call_each

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _STATX_BASIC_STATS = -100, 0x100, 0x7FF
_TIME = [("seconds", "i8"), ("nanoseconds", "u4")]
_STATX = np.dtype(  # the same on every architecture
    {
        "names": ["mode", "inode", "size", "changed", "modified"],
        "formats": ["u2", "u8", "i8", _TIME, _TIME],
        "offsets": [28, 32, 40, 96, 112],
        "itemsize": 256,
    }
)


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None) if sys.platform == "linux" and sys.maxsize > 2**32 else None
    return libc if hasattr(libc, "statx") else None


@functools.cache
def _function(name: str) -> int:
    return ctypes.cast(_libc()[name], ctypes.c_void_p).value or 0


def _call(name: str, *arguments: Any) -> Integers:
    """Make a system call for each item. Those that fail give minus their errno."""
    results = call_each(_function(name), *arguments, errno=_errno_location()())
    return results if name in ("pread", "pwrite") else results.astype(np.int32).astype(np.int64)


@functools.cache
def _errno_location() -> Any:
    return ctypes.PYFUNCTYPE(ctypes.c_void_p)(_function("__errno_location"))


class _Paths:
    """C strings, which stay valid for as long as this object lives."""

    def __init__(self, folder: str, names: Sequence[str]) -> None:
        text = os.fsencode(folder + f"\0{folder}".join(names) + "\0")
        self._text = np.frombuffer(text, np.uint8)
        starts = np.append(0, np.flatnonzero(self._text == 0)[:-1] + 1)
        self.addresses: Integers = self._text.ctypes.data + starts


@functools.cache
def _open_at_once() -> int:
    """How many files a thread may have open, so that all threads stay far below the limit."""
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return min(max(limit // (4 * max(os.cpu_count() or 1, 16)), 1), 256)


@contextlib.contextmanager
def _opened(paths: Integers, flags: int) -> Iterator[Integers]:
    """Any call fails on the descriptor of a file that did not open."""
    descriptors = _call("open", paths, flags | os.O_CLOEXEC, 0o666)
    try:
        yield descriptors
    finally:
        _call("close", descriptors[descriptors >= 0])


def _sync(files: Integers) -> bool:
    return not _call("fsync", files).any()


def _groups(count: int) -> Iterator[slice]:
    return (slice(start, start + _open_at_once()) for start in range(0, count, _open_at_once()))


def _status(paths: Integers, flags: int = 0) -> tuple[Integers, Any]:
    about = np.zeros(len(paths), _STATX)
    return _call("statx", _AT_FDCWD, paths, flags, _STATX_BASIC_STATS, addresses(about)), about


def status(folder: str, keys: Sequence[str]) -> list[Array] | None:
    """The files' sizes, modification times, inodes and change times. Times are in nanoseconds."""
    if not _libc():
        return None
    paths = _Paths(f"{folder}/", keys)
    errors, about = _status(paths.addresses)
    modified, changed = (
        about[time]["seconds"] * 10**9 + about[time]["nanoseconds"]
        for time in ("modified", "changed")
    )
    columns = about["size"], modified, about["inode"], changed
    return None if errors.any() else [each.astype(np.uint64) for each in columns]


def read(folder: str, keys: Sequence[str], most: int, allocate: Allocate) -> Encoded | None:
    """Read whole files of up to `most` bytes each. Those that do not exist are absent."""
    if not _libc():
        return None
    paths = _Paths(f"{folder}/", keys)
    errors, about = _status(paths.addresses)
    found = errors == 0
    is_usual = (about["mode"] & 0o170000 == stat.S_IFREG) & (about["size"] <= most)
    # A link that leads nowhere is not an absent file.
    is_absent = _status(paths.addresses[~found], _AT_SYMLINK_NOFOLLOW)[0] == -errno.ENOENT
    if not (is_usual[found].all() and is_absent.all()):
        return None
    # Each read asks for a byte more than the file should have, which shows if it has grown.
    encoded = Encoded.empty(np.where(found, about["size"], ABSENT), allocate, spare=1)
    sources, targets, sizes = paths.addresses[found], encoded.addresses[found], about["size"][found]
    for some in _groups(len(sources)):
        with _opened(sources[some], os.O_RDONLY) as files:
            if (_call("pread", files, targets[some], sizes[some] + 1, 0) != sizes[some]).any():
                return None
    return encoded


def read_ranges(path: str, offsets: Integers, sizes: Integers, targets: Integers) -> bool:
    """Read parts of one file to these addresses."""
    if not _libc():
        return False
    name = _Paths(path, [""])
    with _opened(name.addresses, os.O_RDONLY) as file:
        return bool((_call("pread", file, targets, sizes, offsets) == sizes).all())


def write(folder: str, keys: Sequence[str], encoded: Encoded, temporary: str) -> bool:
    """Write a file for each chunk that is present. The keys' folders must exist.

    Each is written under a name that starts with `temporary`, synced, and then renamed.
    """
    if not _libc():
        return False
    drafts = _Paths(temporary, [f"-{number}" for number in range(len(keys))])
    paths, here = _Paths(f"{folder}/", keys), encoded.present
    sources, sizes = encoded.addresses[here], encoded.lengths[here]
    for some in _groups(len(keys)):
        with _opened(drafts.addresses[some], os.O_WRONLY | os.O_CREAT | os.O_EXCL) as files:
            is_whole = (_call("pwrite", files, sources[some], sizes[some], 0) == sizes[some]).all()
            is_durable = is_whole and _sync(files)
        if not is_durable or _call("rename", drafts.addresses[some], paths.addresses[some]).any():
            _call("unlink", drafts.addresses[some])
            return False
    return True

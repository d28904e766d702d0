"""Read and write many local files at once, on Linux, with no Python call for each file.

These are the system calls of `files.py`, made for a whole batch at a time. At any surprise a
function here gives up. The caller then takes the files one by one, which retries what can be
retried and names the file that fails.
"""

import contextlib
import ctypes
import errno
import functools
import itertools
import os
import stat
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from pipeline.core.dtypes import Array
from pipeline.storage.batches import ABSENT, Allocate, Encoded, Mask
from pipeline.storage.files import UNSUPPORTED
from pipeline.util.native import Integers, addresses, call_each

MANY = 4  # files; fewer are as quickly handled one by one
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _STATX_BASIC_STATS = -100, 0x100, 0x7FF
_NO_REPLACE = 1
_KIND = 0o170000  # the bits of a mode that tell a file from a folder
_OUT_OF_SIGHT = errno.ENOENT, errno.ENOTDIR, errno.EACCES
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
    return libc if hasattr(libc, "statx") and hasattr(libc, "renameat2") else None


@functools.cache
def _function(name: str) -> int:
    return ctypes.cast(_libc()[name], ctypes.c_void_p).value or 0


def _call(name: str, *arguments: Any, batch_total: int = 0) -> Integers:
    """Make a system call for each item. Those that fail give minus their errno.

    With `batch_total`, the calls count as progress of a batch that takes that many in all.
    """
    results = call_each(
        _function(name), *arguments, errno=_errno_location()(), batch_total=batch_total
    )
    return results if name in ("pread", "pwrite") else results.astype(np.int32).astype(np.int64)


@functools.cache
def _errno_location() -> Any:
    return ctypes.PYFUNCTYPE(ctypes.c_void_p)(_function("__errno_location"))


class _Paths:
    """C strings, which stay valid for as long as this object lives."""

    def __init__(self, folder: str, names: Sequence[str]) -> None:
        text = os.fsencode(folder + f"\0{folder}".join(names) + "\0")
        self._text = np.frombuffer(text, np.uint8)
        self.addresses: Integers = np.full(max(len(names), 1), self._text.ctypes.data)
        self.addresses[1:] += (self._text == 0).nonzero()[0][:-1] + 1


@functools.cache
def _open_at_once() -> int:
    """How many files a thread may have open, so that all threads stay far below the limit."""
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return min(max(limit // (4 * max(os.cpu_count() or 1, 16)), 1), 1024)


@contextlib.contextmanager
def _opened(paths: Integers, flags: int) -> Iterator[Integers]:
    """Any call fails on the descriptor of a file that did not open."""
    descriptors = _call("open", paths, flags | os.O_CLOEXEC, 0o666)
    try:
        yield descriptors
    finally:
        _call("close", descriptors[descriptors >= 0])


def _sync(files: Integers, batch_total: int = 0) -> Integers:
    """Return each file's errno, or 0. A file system that cannot sync at all is no error."""
    errors = -_call("fsync", files, batch_total=batch_total)
    return errors * ~np.isin(errors, UNSUPPORTED) if errors.any() else errors


def _groups(count: int) -> Iterator[slice]:
    return (slice(start, start + _open_at_once()) for start in range(0, count, _open_at_once()))


def _status(paths: Integers, flags: int = 0) -> tuple[Integers, Any]:
    about = np.zeros(len(paths), _STATX)
    return _call("statx", _AT_FDCWD, paths, flags, _STATX_BASIC_STATS, addresses(about)), about


def status(folder: str, keys: Sequence[str]) -> tuple[Mask, list[Array]]:
    """Which of the files exist, and their sizes, modification times, inodes and change times.

    Times are in nanoseconds. Unlike the other functions here, it raises an error at a surprise.
    """
    if not _libc():
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    # NFS remembers that a file was absent, until its folder is opened again.
    above = _Paths(f"{folder}/", folders_above(keys))
    for some in _groups(len(above.addresses)):
        with _opened(above.addresses[some], os.O_RDONLY | os.O_DIRECTORY):
            pass
    paths = _Paths(f"{folder}/", keys)
    errors, about = _status(paths.addresses)
    for code in set((-errors).tolist()) - {0, *_OUT_OF_SIGHT}:
        raise OSError(code, os.strerror(code), f"{folder}/{keys[(errors == -code).argmax()]}")
    modified, changed = (
        about[time]["seconds"] * 10**9 + about[time]["nanoseconds"]
        for time in ("modified", "changed")
    )
    exists = (errors == 0) & (about["mode"] & _KIND != stat.S_IFDIR)
    return exists, [about["size"], modified, about["inode"], changed]


def read(folder: str, keys: Sequence[str], most: int, allocate: Allocate) -> Encoded | None:
    """Read whole files of up to `most` bytes each. Those that do not exist are absent."""
    if not _libc():
        return None
    paths = _Paths(f"{folder}/", keys)
    errors, about = _status(paths.addresses)
    found = errors == 0
    is_usual = (about["mode"] & _KIND == stat.S_IFREG) & (about["size"] <= most)
    # A link that leads nowhere is not an absent file.
    absent = paths.addresses[~found]
    has_links = len(absent) and (_status(absent, _AT_SYMLINK_NOFOLLOW)[0] != -errno.ENOENT).any()
    if has_links or not is_usual[found].all():
        return None
    # Each read asks for a byte more than the file should have, which shows if it has grown.
    encoded = Encoded.empty(np.where(found, about["size"], ABSENT), allocate, spare=1)
    sources, targets, sizes = paths.addresses[found], encoded.addresses[found], about["size"][found]
    for some in _groups(len(sources)):
        with _opened(sources[some], os.O_RDONLY) as files:
            got = _call("pread", files, targets[some], sizes[some] + 1, 0, batch_total=len(sources))
            if (got != sizes[some]).any():
                return None
    return encoded


def read_ranges(
    path: str, offsets: Integers, sizes: Integers, targets: Integers, batch_total: int
) -> bool:
    """Read parts of one file to these addresses. Their batch has `batch_total` parts in all."""
    if not _libc():
        return False
    name = _Paths(path, [""])
    with _opened(name.addresses, os.O_RDONLY) as file:
        got = _call("pread", file, targets, sizes, offsets, batch_total=batch_total)
        return bool((got == sizes).all())


def folders(keys: Iterable[str]) -> dict[str, str]:
    """The folders that hold these keys, each with one of its keys."""
    return {key.rpartition("/")[0]: key for key in keys}


def folders_above(keys: Iterable[str]) -> list[str]:
    """The folders on the paths to these keys, each before those within it."""
    found = set[str]()
    while keys := folders(filter(None, keys)).keys() - found:
        found |= keys
    return sorted(found)


def write(
    root: str, keys: Sequence[str], folders: Collection[str], encoded: Encoded, temporary: str
) -> bool:
    """Write a file for each chunk that is present. The parents of their `folders` must exist.

    The files of each folder are written in a draft folder, whose path starts with `temporary`, and
    synced. If the real folder does not exist yet, the draft becomes it. Otherwise each file is
    moved, which is slower: Linux moves only one thing at a time between the folders of a disk.
    """
    if not _libc():
        return False
    parts = [key.rpartition("/") for key in keys]
    names = {folder: f"-{n}/" for n, folder in enumerate(folders)}
    draft_folders = _Paths(temporary, list(names.values()))
    drafts = _Paths(temporary, [names[folder] + name for folder, _, name in parts])
    is_left = np.ones(len(names), bool)
    try:
        if _call("mkdir", draft_folders.addresses, 0o777).any() or not _fill(drafts, encoded):
            return False
        real_folders, is_below = _Paths(f"{root}/", list(names)), np.array(list(names)) != ""
        old, new = draft_folders.addresses[is_below], real_folders.addresses[is_below]
        is_left[is_below] = _call("renameat2", _AT_FDCWD, old, _AT_FDCWD, new, _NO_REPLACE) != 0
        if not is_left.any():
            return True
        # Some file systems, such as NFS, refuse every such rename, so the folder may be missing.
        _call("mkdir", real_folders.addresses[is_left & is_below], 0o777)
        left, paths = set(itertools.compress(names, is_left)), _Paths(f"{root}/", keys)
        moving = np.array([folder in left for folder, _, _ in parts])
        return not _call("rename", drafts.addresses[moving], paths.addresses[moving]).any()
    finally:
        if _call("rmdir", draft_folders.addresses[is_left]).any():
            _call("unlink", drafts.addresses)
            _call("rmdir", draft_folders.addresses)


def _fill(drafts: _Paths, encoded: Encoded) -> bool:
    sources, sizes = encoded.addresses[encoded.present], encoded.lengths[encoded.present]
    for some in _groups(len(sources)):
        with _opened(drafts.addresses[some], os.O_WRONLY | os.O_CREAT | os.O_EXCL) as files:
            is_whole = (_call("pwrite", files, sources[some], sizes[some], 0) == sizes[some]).all()
            if not is_whole or _sync(files, len(sources)).any():
                return False
    return True


def sync_folders(root: str, keys: Sequence[str]) -> bool:
    """Make the entries of these folders durable. A failure raises, since a retry would pass."""
    if not _libc():
        return False
    paths = _Paths(f"{root}/", keys)
    for some in _groups(len(keys)):
        with _opened(paths.addresses[some], os.O_RDONLY) as opened:
            if (opened < 0).any():
                return False
            if error := int(_sync(opened).max()):
                raise OSError(error, os.strerror(error))
    return True

"""A place where files live, on a disk or in an object store. A key is a path within it."""

import abc
import contextlib
import itertools
import os
import stat
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from pipeline.core.dtypes import Array
from pipeline.storage import files, many_files
from pipeline.storage.batches import Encoded

T = TypeVar("T")

_TABLE_ROWS = 2048
_MAX_HOPS = 40  # symbolic links that are followed in a row
_MAX_DEPTH = 34  # levels of folders that are walked, since links can form a cycle


class File(Protocol):
    @property
    def size(self) -> int: ...

    def read(self, offset: int, length: int) -> bytes: ...


class Entry(NamedTuple):
    key: str
    size: int
    stamp: int  # changes when the file is written again
    modified: float  # seconds since 1970
    identity: int = 0  # on a disk, distinguishes files of the same size and time


class Entries(NamedTuple):
    """Many files, with a column for each field of `Entry`. The integers are modulo 2**64."""

    key: Sequence[str]
    size: Array
    stamp: Array
    modified: Array
    identity: Array

    @classmethod
    def of(cls, entries: Sequence[Entry]) -> "Entries":
        keys, sizes, stamps, times, identities = zip(*entries, strict=True)
        size, stamp, identity = (
            np.array([number % 2**64 for number in each], np.uint64)
            for each in (sizes, stamps, identities)
        )
        return cls(keys, size, stamp, np.array(times), identity)

    def at(self, number: int) -> Entry:
        return Entry(self.key[number], *(column[number].item() for column in self[1:]))


def in_tables(entries: Iterable[Entry]) -> Iterator[Entries]:
    return map(Entries.of, _batches(iter(entries)))


def _batches(items: Iterator[T]) -> Iterator[list[T]]:
    return iter(lambda: list(itertools.islice(items, _TABLE_ROWS)), [])


class Folder(abc.ABC):
    """A path on a disk, in an object store or on a server. It may also name a file.

    It is pickled to the workers. Its `str` holds no credentials.
    """

    can_list = True

    @property
    def is_remote(self) -> bool:
        return True

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @abc.abstractmethod
    def resolved(self) -> "Folder":
        """Return this place as an absolute path with no links, which is valid in any process."""

    @abc.abstractmethod
    def __truediv__(self, name: str) -> "Folder": ...

    @property
    @abc.abstractmethod
    def parent(self) -> "Folder":
        """The enclosing folder. The root is its own parent."""

    @abc.abstractmethod
    def zarr_store(self) -> Any:
        """Return a read-only store for zarr-python."""

    @abc.abstractmethod
    def exists(self) -> bool: ...

    @abc.abstractmethod
    def entry(self) -> Entry | None:
        """Return this place's entry if it is a file, and otherwise None."""

    def is_file(self) -> bool:
        """Return whether this is a file. Raise `OSError` if the store's answer is ambiguous."""
        return self.entry() is not None

    @abc.abstractmethod
    def opened(self, key: str) -> AbstractContextManager[File | None]:
        """Open the file `key` for reading. The context yields None if there is no such file.

        A remote file holds no resource, so it can still be read after the context has ended.
        """

    def read(self, key: str, most: int) -> bytes | None:
        with self.opened(key) as file:
            return file.read(0, within_limit(file.size, most)) if file else None

    @abc.abstractmethod
    def entries(self) -> Iterator[Entry]:
        """Yield every file below this folder, at any depth, where there is permission to look."""

    def tables(self) -> Iterator[Entries]:
        """Yield the same files as `entries`, many at a time."""
        return in_tables(self.entries())

    def children(self) -> list[str]:
        """Return the names of the files and folders directly in this folder."""
        return sorted({entry.key.partition("/")[0] for entry in self.entries()})

    @abc.abstractmethod
    def temporary(self) -> str:
        """Return a new local path for a file that `put_file` will then move to this store."""

    @abc.abstractmethod
    def put(self, key: str, data: Any, scratch: "Folder") -> None:
        """Write a file atomically. It is durable only after `settle`."""

    @abc.abstractmethod
    def put_file(self, key: str, temporary: str) -> None: ...

    @abc.abstractmethod
    def settle(self, keys: Iterable[str]) -> None: ...

    @abc.abstractmethod
    def remove(self, keys: Iterable[str]) -> None: ...

    def write(self, key: str, data: Any) -> None:
        self.put(key, data, self)
        self.settle([key])

    def create(self, key: str, data: bytes) -> None:
        """Write a file only if none of that name exists. Otherwise raise an `OSError`."""
        raise PermissionError(f"{self} can only be read")

    def copy(self, key: str, target: "Folder") -> None:
        """Copy a file to the same key in `target` on the server side. Only object stores can."""
        raise NotImplementedError

    def make(self, within: "Folder") -> None:  # noqa: B027
        """Create this folder, if the store needs that. `within` is not recreated if it has gone."""

    def link_targets(self) -> Iterator["Folder"]:
        """Yield each symbolic link on the way to this folder or its files, and where each leads.

        The parents of the yielded paths hold no links.
        """
        return iter(())

    def lineage(self) -> Iterator["Folder"]:
        """Yield this folder, and then each of its ancestors."""
        yield self
        if self.parent != self:
            yield from self.parent.lineage()


def within_limit(size: int, most: int) -> int:
    if size > most:
        raise ValueError(f"it is over {most:,} bytes, the most that such a file can have")
    return size


@dataclass(frozen=True)
class Disk(Folder):
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> "Disk":
        return Disk(self.path / name)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> "Disk":
        return Disk(self.path.parent)

    @property
    def is_remote(self) -> bool:
        return False

    def resolved(self) -> "Disk":
        return Disk(Path(os.path.realpath(self.path)))

    def zarr_store(self) -> Any:
        import zarr

        return zarr.storage.LocalStore(self.path.absolute(), read_only=True)

    def exists(self) -> bool:
        try:
            return not files.is_missing(str(self.path))
        except NotADirectoryError:
            return False

    def entry(self) -> Entry | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if stat.S_ISREG((about := self.path.stat()).st_mode):
                return _entry(self.name, about)
        return None

    def children(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return sorted(path.name for path in self.path.iterdir())
        return []

    def opened(self, key: str) -> AbstractContextManager[File | None]:
        return files.opened(f"{self.path}/{key}")

    def entries(self) -> Iterator[Entry]:
        return _entries(self.walk())

    def tables(self) -> Iterator[Entries]:
        for some in _batches(self.walk()):
            keys = [key for key, found in some if not found.is_dir()]
            if keys and (about := many_files.status(str(self), keys)):
                size, modified, inode, changed = about
                yield Entries(keys, size, modified, modified / 1e9, _identity(inode, changed))
            else:
                yield from in_tables(_entries(some))

    def walk(self, prefix: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
        """Yield every file, folder and link below `prefix`.

        Links are followed, as a reader would.
        """
        gone = FileNotFoundError, PermissionError, NotADirectoryError
        with contextlib.suppress(*gone), os.scandir(f"{self.path}/{prefix}") as listing:
            for found in listing:
                yield prefix + found.name, found
                if found.is_dir() and prefix.count("/") < _MAX_DEPTH and not _is_cycle(found):
                    yield from self.walk(f"{prefix}{found.name}/")

    def link_targets(self) -> Iterator["Disk"]:
        seen: set[Path] = set()
        links = (self.path / key for key, found in self.walk() if found.is_symlink())
        for path in itertools.chain([self.path.absolute()], links):
            yield from map(Disk, _links_on_path(path, seen))

    def make(self, within: Folder) -> None:
        if self != within and self != self.parent and not self.exists():
            self.parent.make(within)
            self.path.mkdir(exist_ok=True)
            files.sync_folder(self.path.parent)

    def temporary(self) -> str:
        return f"{self.path}/tmp-{uuid.uuid4().hex}"

    def put(self, key: str, data: Any, scratch: Folder) -> None:
        temporary = scratch.temporary()
        try:
            files.write(temporary, data, sync=True)
            self.put_file(key, temporary)
        except BaseException:
            with contextlib.suppress(OSError):
                Path(temporary).unlink()
            raise

    def put_many(self, keys: Sequence[str], encoded: Encoded, scratch: Folder) -> bool:
        """Try to `put` all the chunks that are present at once, and return whether that worked."""
        try:
            for key in {key.rpartition("/")[0]: key for key in keys}.values():
                self._make_parent(key)
        except OSError:
            return False
        return many_files.write(str(self), keys, encoded, scratch.temporary())

    def create(self, key: str, data: bytes) -> None:
        path = self.path / key
        path.touch(exist_ok=False)
        try:
            files.write(str(path), data)
        except OSError:
            path.unlink()
            raise

    def put_file(self, key: str, temporary: str) -> None:
        """Rename `temporary` to `key`, creating any subfolders but never this folder itself."""
        try:
            os.replace(temporary, f"{self.path}/{key}")  # noqa: PTH105 (a Path costs too much)
        except FileNotFoundError:
            self._make_parent(key)
            Path(temporary).replace(self.path / key)

    def _make_parent(self, key: str) -> None:
        """It tries the innermost folder first, since in a colour image each chunk has its own."""
        if parent := key.rpartition("/")[0]:
            try:
                (self.path / parent).mkdir(exist_ok=True)
            except FileNotFoundError:
                self._make_parent(parent)
                (self.path / parent).mkdir(exist_ok=True)

    def settle(self, keys: Iterable[str]) -> None:
        folders = set()
        for key in keys:
            while key:
                key = key.rpartition("/")[0]
                folders.add(key)
        for folder in folders:
            files.sync_folder(f"{self.path}/{folder}")

    def remove(self, keys: Iterable[str]) -> None:
        keys = list(keys)
        for key in keys:
            (self.path / key).unlink(missing_ok=True)
        self.settle(keys)


def _entries(walked: Iterable[tuple[str, os.DirEntry[str]]]) -> Iterator[Entry]:
    for key, found in walked:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            if not found.is_dir():
                yield _entry(key, found.stat())


def _entry(key: str, about: os.stat_result) -> Entry:
    identity = _identity(about.st_ino, about.st_ctime_ns) % 2**64
    return Entry(key, about.st_size, about.st_mtime_ns, about.st_mtime_ns / 1e9, identity)


def _identity(inode: Any, changed: Any) -> Any:
    """A file's identity comes from its inode and its change time, which programs cannot set."""
    return inode * 0x9E3779B97F4A7C15 + changed * 0xBF58476D1CE4E5B9


def _is_cycle(found: os.DirEntry[str]) -> bool:
    here = Path(found.path)
    return found.is_symlink() and here.parent.resolve().is_relative_to(here.resolve())


def _links_on_path(path: Path, seen: set[Path], hops: int = 0) -> Iterator[Path]:
    for step in (*reversed(path.parents), path):
        if step not in seen and hops < _MAX_HOPS:
            seen.add(step)
            if step.is_symlink():
                link = Path(os.path.realpath(step.parent), step.name)
                yield from (link, Path(os.path.realpath(link)))
                yield from _links_on_path(link.parent / link.readlink(), seen, hops + 1)

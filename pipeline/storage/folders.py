"""A place where files live, on a disk or in an object store. A key is a path within it."""

import abc
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from pipeline.core.dtypes import Array
from pipeline.storage.faults import is_refusal, retry

T = TypeVar("T")

MAY_BE_ABSENT = "A store that may not be listed also answers so for a file that it does not have"


class File(Protocol):
    @property
    def size(self) -> int: ...

    @property
    def version(self) -> object:
        """What differs once the file is replaced. None if a read would notice that by itself."""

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

    def absolute(self, directory: Path) -> "Folder":
        """Return the place that this one means to a process with that working directory."""
        return self

    @abc.abstractmethod
    def __truediv__(self, name: str) -> "Folder": ...

    @property
    @abc.abstractmethod
    def parent(self) -> "Folder":
        """The enclosing folder. The root is its own parent."""

    def as_input(self) -> "Folder":
        """Return this place, having found out whether we may list it. Outputs must be listable."""
        return self

    def zarr_store(self) -> Any:
        """Return a read-only store for zarr-python."""
        from pipeline.storage.zarr_store import FolderStore

        return FolderStore(self)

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

    def look_for(self, key: str, action: Callable[[str], T | None]) -> T | None:
        """Return `action(key)` for a file that may well be absent. It must not be a chunk.

        A store that may not be listed often denies access to any name that it does not have. If
        it also denies a made-up name of the same kind, the file counts as absent.
        """
        try:
            return retry(action, key)
        except Exception as error:
            if self.can_list or not is_refusal(error):
                raise
            if _is_refused(action, f"{key}-{uuid.uuid4().hex}"):
                return None
            raise

    def read_optional(self, key: str, most: int) -> bytes | None:
        """Read a metadata file as `look_for` describes, with retries."""
        return self.look_for(key, lambda name: self.read(name, most))

    @abc.abstractmethod
    def entries(self) -> Iterator[Entry]:
        """Yield every file below this folder, at any depth, where there is permission to look."""

    def children(self) -> list[str]:
        """Return the names of the files and folders directly in this folder."""
        return sorted({entry.key.partition("/")[0] for entry in self.entries()})

    @abc.abstractmethod
    def temporary(self) -> str:
        """Return a new local path for a file that `put_file` will then move to this store."""

    @abc.abstractmethod
    def put(self, key: str, data: Any, scratch: "Folder") -> None:
        """Write a file atomically. It is durable only after `settle`."""

    def put_all(self, documents: Mapping[str, bytes], scratch: "Folder") -> None:
        """`put` several small files. In an object store they appear in order."""
        for key, data in documents.items():
            retry(self.put, key, data, scratch)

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
        yield (folder := self)
        while (parent := folder.parent) != folder:
            yield (folder := parent)


def _is_refused(action: Callable[[str], object], key: str) -> bool:
    try:
        retry(action, key)
    except Exception as error:
        if is_refusal(error):
            return True
        raise
    return False


def within_limit(size: int, most: int) -> int:
    if size > most:
        raise ValueError(f"it is over {most:,} bytes, the most that such a file can have")
    return size

"""A folder or a file on a disk."""

import contextlib
import itertools
import os
import stat
import uuid
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.storage import files, many_files
from pipeline.storage.batches import Encoded, Mask
from pipeline.storage.folders import Entries, Entry, File, Folder

_MAX_HOPS = 40  # symbolic links that are followed in a row
_MAX_DEPTH = 34  # levels of folders that are walked, since links can form a cycle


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
        for key, found in self.walk():
            with contextlib.suppress(FileNotFoundError, PermissionError):
                if not found.is_dir():
                    yield _entry(key, found.stat())

    def look_up(self, keys: Sequence[str]) -> tuple[Mask, Entries]:
        """Return which of these files exist and can be seen, and a row for every key."""
        exists, columns = many_files.status(str(self), keys)
        size, modified, inode, changed = (each.astype("uint64") for each in columns)
        return exists, Entries(keys, size, modified, columns[1] / 1e9, _identity(inode, changed))

    def walk(self) -> Iterator[tuple[str, os.DirEntry[str]]]:
        """Yield every file, folder and link below this folder. It follows links, as readers do."""
        gone, prefixes = (FileNotFoundError, PermissionError, NotADirectoryError), [""]
        while prefixes:
            prefix = prefixes.pop()
            with contextlib.suppress(*gone), os.scandir(f"{self.path}/{prefix}") as listing:
                for found in listing:
                    yield prefix + found.name, found
                    if found.is_dir() and prefix.count("/") < _MAX_DEPTH and not _is_cycle(found):
                        prefixes.append(f"{prefix}{found.name}/")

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

    def put_many(
        self, keys: Sequence[str], folders: Collection[str], encoded: Encoded, scratch: Folder
    ) -> bool:
        """Try to `put` all the chunks that are present at once, and return whether that worked.

        `folders` are those that hold the keys.
        """
        try:
            for folder in many_files.folders(folders).values():
                self._make_parent(folder)
        except OSError:
            return False
        return many_files.write(str(self), keys, folders, encoded, scratch.temporary())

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
        folders = many_files.folders_above(keys)
        if len(folders) < many_files.MANY or not many_files.sync_folders(str(self), folders):
            for folder in folders:
                files.sync_folder(f"{self.path}/{folder}")

    def remove(self, keys: Iterable[str]) -> None:
        keys = list(keys)
        for key in keys:
            (self.path / key).unlink(missing_ok=True)
        self.settle(keys)


def _entry(key: str, about: os.stat_result) -> Entry:
    identity = _identity(about.st_ino, about.st_ctime_ns) % 2**64
    return Entry(key, about.st_size, about.st_mtime_ns, about.st_mtime_ns / 1e9, identity)


def _identity(inode: Any, changed: Any) -> Any:
    """A file's identity comes from its inode and its change time, which programs cannot set."""
    return inode * 0x9E3779B97F4A7C15 + changed * 0xBF58476D1CE4E5B9


def _is_cycle(found: os.DirEntry[str]) -> bool:
    here = Path(found.path) if found.is_symlink() else None
    return bool(here and here.parent.resolve().is_relative_to(here.resolve()))


def _links_on_path(path: Path, seen: set[Path], hops: int = 0) -> Iterator[Path]:
    for step in (*reversed(path.parents), path):
        if step not in seen and hops < _MAX_HOPS:
            seen.add(step)
            if step.is_symlink():
                link = Path(os.path.realpath(step.parent), step.name)
                yield from (link, Path(os.path.realpath(link)))
                yield from _links_on_path(link.parent / link.readlink(), seen, hops + 1)

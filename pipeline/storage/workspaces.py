"""Where an unfinished output is kept: the hidden folder .NAME.partial beside its place.

The array gets its metadata last, so until then it opens in no reader. On a disk it grows in that
folder and is moved into place. An object store cannot move it, so there it grows in place.
The same goes for a group. A file is put together at the end, from an array in that folder.
"""

import abc
import contextlib
import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

from pipeline.errors import OutputExistsError
from pipeline.storage import claims, files, metadata
from pipeline.storage.faults import patiently
from pipeline.storage.folders import Disk, Folder
from pipeline.storage.writer import PERMIT

RECORD, STATE = "record.json", "state-"  # the start of a checkpoint's name
_OWN = re.compile(
    r"lock|lease|record\.json|array|old|(done|scratch|state|trash|tmp)-[\w-]+|\.nfs\w+"
)
_LONGEST_NAME = 200  # bytes
_MOST_JOURNAL_BYTES = 2**30


class Workspace(abc.ABC):
    """Everything but `check` and `claimed` is for the holder of the claim."""

    least_gap: float  # seconds between entries of the journal

    def __init__(self, place: Folder) -> None:
        name = place.name
        if len(os.fsencode(name)) > _LONGEST_NAME:
            name = f"{name[:40]}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}"
        self.place, self.folder = place, place.parent / f".{name}.partial"
        self.scratch = self.folder / f"scratch-{uuid.uuid4().hex}"
        self.array = place
        self.is_complete = False
        self._claim: claims.Claim
        self._journal = ""  # this run's

    @staticmethod
    def of(place: Folder, *, for_file: bool = False) -> "Workspace":
        if isinstance(place, Disk):
            return _OnDisk(place)
        return _BesideObject(place) if for_file else _InBucket(place)

    def check(self) -> None:
        """Refuse a folder of this name that no job made."""
        if (stranger := self._stranger()) is not None:
            raise OutputExistsError(
                f"{self.folder} is where this job would keep its work, but {stranger}. "
                "Move it away, or choose another output."
            )

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Afterwards the folder stays only if it has a record."""
        try:
            self._claim = self._take()
        except claims.Taken as holder:
            raise OutputExistsError(
                f"Another job ({holder}) is writing {self.place}. Wait for it, or stop it."
            ) from None
        try:
            yield
        finally:
            self._leave()

    def begin(self) -> None:
        """Shut out the tasks of earlier runs, and let in those of this one."""
        self.end()
        runs = (name.split("-")[1] for name in self._names("done-"))
        self._journal = f"done-{max(map(int, filter(str.isdecimal, runs)), default=0) + 1:06}"
        self._permit()

    def check_claim(self) -> None:
        self._claim.check()

    def journal(self) -> Iterator[bytes]:
        """The lines of every run, the newest first."""
        for key in sorted(self._names("done-"), reverse=True):
            yield from reversed((self.folder.read(key, _MOST_JOURNAL_BYTES) or b"").splitlines())

    @abc.abstractmethod
    def append(self, line: bytes) -> None:
        """Add to the journal, durably."""

    @abc.abstractmethod
    def end(self) -> None:
        """Dask cannot interrupt a task. One that is still at work fails after this."""

    @abc.abstractmethod
    def clear(self) -> None:
        """Forget all work."""

    @abc.abstractmethod
    def drop_states(self, but: str | None = None) -> None: ...

    def make_room(self) -> None:  # noqa: B027
        """For a new array, which has a record by now."""

    def complete(self, documents: Mapping[str, bytes]) -> None:
        """Give the array its metadata."""
        self.check_claim()
        for key, data in documents.items():
            patiently(self.array.put, key, data, self.scratch)
            self.array.settle([key])
        self.is_complete = True

    @abc.abstractmethod
    def publish(self) -> None:
        """Put the complete array in its place, and forget the work."""

    def publish_file(self, temporary: str) -> None:
        """Put this file in the place, and forget the work."""
        self.check_claim()
        patiently(self.place.parent.put_file, self.place.name, temporary)
        self.place.parent.settle([self.place.name])
        self.clear()

    @abc.abstractmethod
    def _permit(self) -> None: ...

    @abc.abstractmethod
    def _names(self, start: str) -> list[str]: ...

    @abc.abstractmethod
    def _stranger(self) -> str | None: ...

    @abc.abstractmethod
    def _take(self) -> claims.Claim: ...

    @abc.abstractmethod
    def _leave(self) -> None: ...


class _OnDisk(Workspace):
    least_gap = 0.05

    def __init__(self, place: Disk) -> None:
        super().__init__(place)
        self.array = self.folder / "array"
        self._path, self._target = Path(str(self.folder)), place.path
        self._length = 0  # of this run's journal

    def _names(self, start: str) -> list[str]:
        return [path.name for path in self._path.iterdir() if path.name.startswith(start)]

    def _stranger(self) -> str | None:
        if not self.folder.exists():
            return None
        if self._path.is_symlink() or not self._path.is_dir():
            return "it is not a plain folder"
        with contextlib.suppress(FileNotFoundError):  # its job has just ended
            names = [name for name in self._names("") if not name.startswith(".nfs")]
            for name in names:
                if not _OWN.fullmatch(name) or claims.LOCK not in names:
                    return f"it holds {name}"
        for key, found in Disk(self._path).walk():
            if found.is_symlink() and not key.startswith(("old/", "trash-")):
                return f"it holds the link {key}"
        return None

    def _take(self) -> claims.Claim:
        for _ in range(9):
            with contextlib.suppress(FileNotFoundError):  # its last holder is just leaving
                new = [each for each in (self._path, *self._path.parents) if not each.exists()]
                self._path.mkdir(parents=True, exist_ok=True)
                for each in new:
                    files.sync_folder(each.parent)
                claim = claims.lock(self._path / claims.LOCK) or claims.Lease(self.folder)
                self._put_back()
                return claim
        raise claims.Taken("just started")

    def _put_back(self) -> None:
        """The old output, if a job ended between moving it away and moving the new one in."""
        if (self._path / "old").exists() and not self.place.exists():
            (self._path / "old").rename(self._target)

    def _leave(self) -> None:
        with contextlib.suppress(OSError):
            if set(self._names("")) <= {claims.LOCK, claims.LEASE}:
                (self._path / claims.LOCK).unlink()
        self._claim.release()
        with contextlib.suppress(OSError):
            self._path.rmdir()

    def _permit(self) -> None:
        (self._path / "array").mkdir(exist_ok=True)
        (self._path / self.scratch.name).mkdir()
        files.write(f"{self.scratch}/{PERMIT}", b"")

    def end(self) -> None:
        self._discard(*self._names("scratch-"), *self._names("tmp-"), *self._names("trash-"))

    def append(self, line: bytes) -> None:
        key = self._journal
        files.write(f"{self.folder}/{key}", line + b"\n", self._length, sync=True)
        if not self._length:
            self.folder.settle([key])
        self._length += len(line) + 1

    def clear(self) -> None:
        self._put_back()
        self.folder.remove([RECORD, *self._names("done-")])
        self.end()
        self._discard("array", "old", *self._names(STATE))

    def drop_states(self, but: str | None = None) -> None:
        self._discard(*set(self._names(STATE)) - {but or ""})

    def publish(self) -> None:
        self.end()
        array = self._path / "array"
        if not (self.place.exists() and files.exchange(array, self._target)):
            self._discard("old")
            try:
                if self.place.exists():
                    self._target.rename(self._path / "old")
                array.rename(self._target)
            finally:
                self._put_back()
        files.sync_folder(self._target.parent)
        self.clear()

    def _discard(self, *names: str) -> None:
        """Renamed first, so that nobody can add to it and no half of it opens as an array."""
        for name in names:
            path, trash = self._path / name, self._path / f"trash-{uuid.uuid4().hex}"
            if path.is_dir():
                for opening in metadata.OPENING:
                    with contextlib.suppress(OSError):
                        (path / opening).unlink()
                with contextlib.suppress(OSError):  # on a full disk, even a name can be too much
                    path = path.rename(trash)
                shutil.rmtree(path, ignore_errors=name != "array" or path == trash)
            else:
                path.unlink(missing_ok=True)


class _InBucket(Workspace):
    least_gap = 0.5

    def __init__(self, place: Folder) -> None:
        super().__init__(place)
        self._entries = 0

    def _names(self, start: str) -> list[str]:
        return [entry.key for entry in self.folder.entries() if entry.key.startswith(start)]

    def _stranger(self) -> str | None:
        strangers = (key for key in self._names("") if not _OWN.fullmatch(key.split("/")[0]))
        return next((f"it holds {key}" for key in strangers), None)

    def _take(self) -> claims.Claim:
        return claims.Lease(self.folder)

    def _leave(self) -> None:
        self._claim.release()

    def _permit(self) -> None:
        self.scratch.write(PERMIT, b"1")

    def end(self) -> None:
        self.folder.remove(self._names("scratch-"))

    def append(self, line: bytes) -> None:
        self.folder.write(f"{self._journal}-{self._entries:09}", line + b"\n")
        self._entries += 1

    def clear(self) -> None:
        """The record goes last: it alone shows that chunks with no metadata are a job's."""
        self.folder.remove(self._names("done-"))
        self.end()
        self.drop_states()
        if (
            self.folder.read(RECORD, metadata.MOST_BYTES)
            and metadata.attributes(self.array) is None
        ):
            self.make_room()
        self.folder.remove([RECORD])

    def drop_states(self, but: str | None = None) -> None:
        self.folder.remove(key for key in self._names(STATE) if key.split("/")[0] != but)

    def make_room(self) -> None:
        keys = [entry.key for entry in self.array.entries()]
        self.array.remove(key for key in keys if key in metadata.OPENING)
        self.array.remove(key for key in keys if key not in metadata.OPENING)

    def publish(self) -> None:
        self.clear()


class _BesideObject(_InBucket):
    def __init__(self, place: Folder) -> None:
        super().__init__(place)
        self.array = self.folder / "array"

"""The workspace of an unfinished output: the hidden folder .NAME.partial beside its final place.

A Zarr output gets its metadata last, so no reader can open it before it is complete. On a disk it
is written in the workspace and then renamed. An object store cannot rename, so there it is written
in place if the place is empty. Otherwise it is written in the workspace, and swapped in by copying.

A TIFF or a PNG is assembled at the end, from an array in the workspace.
"""

import abc
import contextlib
import functools
import hashlib
import itertools
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from pipeline.errors import ClaimedError, OutputExistsError
from pipeline.storage import claims, files, writer, zarr_metadata
from pipeline.storage.disk import Disk
from pipeline.storage.faults import retry
from pipeline.storage.folders import Folder
from pipeline.storage.swaps import Swap, remove_all
from pipeline.storage.writer import PERMIT

RECORD, STATE = "record.json", "state-"  # STATE is the prefix of a checkpoint's name
STORED = "stored-"  # the prefix of an image that one pass leaves for another
_STAGING = "staging"  # in an object store, this file names the folder that the array is written in
_OWN = re.compile(
    r"lock|lease|record\.json|array|old|staging|swap|\.nfs\w+"
    r"|(array|beat|done|lease|scratch|state|stored|trash|tmp)-[\w-]+"
)
_TRANSIENT = "scratch-", "tmp-", "trash-"  # what lasts no longer than one run
_LONGEST_NAME = 200  # bytes
_MAX_JOURNAL_BYTES = 2**30


class Workspace(abc.ABC):
    """A job's unfinished output, record and journal.

    Only the holder of the claim may change them.
    """

    least_gap: float  # the shortest time between journal entries, in seconds

    def __init__(self, place: Folder) -> None:
        name = place.name
        if len(os.fsencode(name)) > _LONGEST_NAME:
            name = f"{name[:40]}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}"
        self.place, self.folder = place, place.parent / f".{name}.partial"
        self.scratch = self.folder / f"scratch-{uuid.uuid4().hex}"
        self.array = self.folder / "array"  # where the output is written
        self.is_complete = False
        self.is_new = False  # whether it is claimed, and is known to have held nothing before
        self.has_finished_swap = False  # whether this job finished an earlier job's swap
        self._lock: claims.Lock | None = None
        self._lease: claims.Lease | None = None
        self._journal = ""  # the name of this run's journal

    @staticmethod
    def of(place: Folder, *, for_file: bool = False) -> "Workspace":
        if isinstance(place, Disk):
            return _OnDisk(place)
        return _InBucket(place, for_file)

    def check(self, *, has_begun: bool = False) -> None:
        """Refuse an existing folder of the workspace's name that no job has made."""
        if foreign := self._foreign_content() or (None if has_begun else self._foreign_link()):
            raise OutputExistsError(
                f"{self.folder} is where this job would keep its work, but {foreign}. "
                "Move it away, or choose another output."
            )

    def _foreign_link(self) -> str | None:
        """Describe a link through which the job would write outside the workspace, if any."""
        return None

    def has_work_in_place(self) -> bool:
        """Return whether the output's place holds an unfinished job's chunks, not an old output."""
        return False

    def is_swapping(self) -> bool:
        """Return whether a job has begun to swap its result in, and has not yet cleaned up."""
        return False

    def find_array(self) -> None:  # noqa: B027
        """Set `array` to the folder that the unfinished job was writing in."""

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the claim, after repairing whatever a killed job left half done.

        On exit the folder is removed, unless it holds work.
        """
        try:
            try:
                self._acquire()
            except claims.Taken as holder:
                raise ClaimedError(
                    f"Another job ({holder}) is writing {self.place}. Wait for it, or stop it."
                ) from None
            self._recover()
            yield
        finally:
            self._release()

    def reset(self) -> None:
        """Discard all work, and choose `array` for a new job."""
        self.clear()

    def begin(self) -> None:
        """Start a run: revoke the write permits of earlier runs, and issue one for this run."""
        runs: list[str] = []
        if not self.is_new:
            self.end()
            runs = [name.split("-")[1] for name in self._names("done-")]
        self.is_new = False
        self._journal = f"done-{max(map(int, filter(str.isdecimal, runs)), default=0) + 1:06}"
        self._issue_permit()

    def check_claim(self) -> None:
        for claim in (self._lock, self._lease):
            if claim:
                claim.check()

    def journal(self) -> Iterator[bytes]:
        """Yield the journal lines of every run, newest first."""
        for key in sorted(self._names("done-"), reverse=True):
            yield from reversed((self.folder.read(key, _MAX_JOURNAL_BYTES) or b"").splitlines())

    @abc.abstractmethod
    def append(self, line: bytes) -> None:
        """Append a line to the journal, durably."""

    @abc.abstractmethod
    def end(self) -> None:
        """Revoke the write permit, so that tasks that Dask cannot interrupt fail instead."""

    @abc.abstractmethod
    def clear(self) -> None:
        """Discard all work."""

    def drop_states(self, but: str | None = None) -> None:
        self._discard(*set(self._names(STATE)) - {but or ""})

    def drop_stored(self, is_spent: Callable[[str], bool]) -> None:
        self._discard(*filter(is_spent, self._names(STORED)))

    def add(self, documents: Mapping[str, bytes]) -> None:
        """Write these files to the array's folder, durably."""
        self.check_claim()
        self.array.put_all(documents, self.scratch)
        self.array.settle(documents)

    def complete(self, documents: Mapping[str, bytes]) -> None:
        """Write the metadata that makes the output readable, durably and in order."""
        self.check_claim()
        for key, data in documents.items():
            retry(self.array.put, key, data, self.scratch)
            self.array.settle([key])
        self.is_complete = True

    @abc.abstractmethod
    def publish(self) -> None:
        """Move the complete array to its final place, and clear the workspace."""

    def publish_file(self, temporary: str) -> None:
        """Move the file `temporary` to the final place, and clear the workspace."""
        self.check_claim()
        retry(self.place.parent.put_file, self.place.name, temporary)
        self.place.parent.settle([self.place.name])
        self.clear()

    @abc.abstractmethod
    def _discard(self, *names: str) -> None: ...

    @abc.abstractmethod
    def _issue_permit(self) -> None: ...

    @abc.abstractmethod
    def _names(self, start: str) -> list[str]: ...

    @abc.abstractmethod
    def _foreign_content(self) -> str | None: ...

    @abc.abstractmethod
    def _acquire(self) -> None: ...

    @abc.abstractmethod
    def _recover(self) -> None: ...

    @abc.abstractmethod
    def _release(self) -> None: ...


class _OnDisk(Workspace):
    least_gap = 0.05

    def __init__(self, place: Disk) -> None:
        super().__init__(place)
        self._disk, self._length = Disk(str(self.folder)), 0  # bytes in this run's journal

    @functools.cached_property
    def _path(self) -> Path:
        return self._disk.path

    def _names(self, start: str | tuple[str, ...]) -> list[str]:
        return [name for name in os.listdir(self._disk.text) if name.startswith(start)]

    def _foreign_content(self) -> str | None:
        if not self.folder.exists():
            return None
        if self._path.is_symlink() or not self._path.is_dir():
            return "it is not a plain folder"
        with contextlib.suppress(FileNotFoundError):  # its job has just ended
            names = [name for name in self._names("") if not name.startswith(".nfs")]
            for name in names:
                if not _OWN.fullmatch(name) or claims.LOCK not in names:
                    return f"it holds {name}"
        return None

    def _foreign_link(self) -> str | None:
        for key, found in self._disk.walk():
            if found.is_symlink() and not key.startswith(("old/", "trash-")):
                return f"it holds the link {key}"
        return None

    def _acquire(self) -> None:
        """Take a lock and a lease, since some network file systems lock within one machine only."""
        for _ in range(9):
            with contextlib.suppress(FileNotFoundError):  # the last holder is removing the folder
                absent = itertools.takewhile(lambda each: not each.exists(), self._disk.lineage())
                for each in reversed(list(absent)):
                    files.make_folder(str(each))
                    files.sync_folder(str(each.parent))
                self._lock = claims.lock(self._path / claims.LOCK)
                break
        else:
            raise claims.Taken("just started")
        self._lease = claims.Lease(self._disk, has_lock=bool(self._lock))
        self.is_new = set(self._names("")) <= {claims.LOCK, claims.LEASE}

    def _recover(self) -> None:
        """Put the old output back if it was moved away and the new one was not moved in."""
        if (self.folder / "old").exists() and not self.place.exists():
            (self._path / "old").rename(str(self.place))

    def _release(self) -> None:
        if self._lease:
            self._lease.release()
        with contextlib.suppress(OSError):
            if (self._lock or self._lease) and self._names("") == [claims.LOCK]:
                files.remove(str(self.folder / claims.LOCK))
        if self._lock:
            self._lock.release()
        self._lock = self._lease = None
        with contextlib.suppress(OSError):
            self._path.rmdir()

    def _issue_permit(self) -> None:
        files.make_folder(str(self.array))
        os.mkdir(str(self.scratch))
        files.write(f"{self.scratch}/{PERMIT}", b"")

    def end(self) -> None:
        self._discard(*self._names(_TRANSIENT))

    def append(self, line: bytes) -> None:
        key = self._journal
        files.write(f"{self.folder}/{key}", line + b"\n", self._length, sync=True)
        if not self._length:
            self.folder.settle([key])
        self._length += len(line) + 1

    def clear(self) -> None:
        self._recover()
        names = self._names("")
        if stated := [name for name in names if name.startswith((RECORD, "done-"))]:
            self.folder.remove(sorted(stated, reverse=True))  # the record first
        for starts in (_TRANSIENT, ("array",), ("old", STATE, STORED)):
            self._discard(*(name for name in names if name.startswith(starts)))

    def publish(self) -> None:
        self.check_claim()
        self.end()
        array, target = self._path / "array", Path(str(self.place))
        if not (self.place.exists() and files.exchange(array, target)):
            self._discard(*self._names("old"))
            try:
                if self.place.exists():
                    target.rename(self._path / "old")
                array.rename(target)
            finally:
                self._recover()
        files.sync_folder(str(self.place.parent))
        self.clear()

    def _discard(self, *names: str) -> None:
        """Delete files and folders from the workspace.

        A folder loses its metadata and is renamed first, so that no task can add to it and no
        reader can open what is left of it.
        """
        for name in names:
            path, trash = self._path / name, self._path / f"trash-{uuid.uuid4().hex}"
            if os.path.isdir(path):
                for opening in () if name.startswith("scratch-") else zarr_metadata.OPENING:
                    with contextlib.suppress(OSError):
                        os.unlink(f"{path}/{opening}")
                with contextlib.suppress(OSError):  # on a full disk, even a rename can fail
                    path = path.rename(trash)
                shutil.rmtree(path, ignore_errors=name != "array" or path == trash)
            else:
                path.unlink(missing_ok=True)


class _InBucket(Workspace):
    least_gap = 0.5

    def __init__(self, place: Folder, for_file: bool) -> None:
        super().__init__(place)
        self._is_for_file = for_file
        # The array is written here unless the file `staging` names another folder.
        self._usual = self.array = self.array if for_file else place
        self._entries = 0

    def has_work_in_place(self) -> bool:
        return (
            not self._is_for_file
            and self._read(RECORD) is not None
            and self._read(_STAGING) is None
            and zarr_metadata.attributes(self.place) is None
        )

    def is_swapping(self) -> bool:
        return self._swap.has_begun()

    def find_array(self) -> None:
        staged = self._read(_STAGING)
        self.array = self.folder / staged.decode() if staged else self._usual

    @property
    def _swap(self) -> Swap:
        return Swap(self.folder, self.array, self.place, self.check_claim)

    def _read(self, key: str) -> bytes | None:
        return retry(self.folder.read, key, zarr_metadata.MOST_BYTES)

    def _names(self, start: str) -> list[str]:
        return [name for name in retry(self.folder.children) if name.startswith(start)]

    def _foreign_content(self) -> str | None:
        return next((f"it holds {n}" for n in self._names("") if not _OWN.fullmatch(n)), None)

    def _acquire(self) -> None:
        self._lease = claims.Lease(self.folder)

    def _recover(self) -> None:
        self.find_array()
        if self._swap.has_begun() and self._swap.resume():
            self.has_finished_swap = True
            self.clear()
        elif self.array == self.place and self._read(RECORD) and not self.has_work_in_place():
            self.clear()  # the place holds a finished output, which no job may write in

    def _release(self) -> None:
        if self._lease:
            self._lease.release()
        self._lease = None

    def reset(self) -> None:
        """Clear the workspace. Any job but the first gets a new folder, unknown to late tasks."""
        is_first = not (self._is_for_file or self._names(RECORD) or self.place.exists())
        self.clear()
        self.array = self.place if is_first else self.folder / f"array-{uuid.uuid4().hex}"

    def _issue_permit(self) -> None:
        if self.array != self._usual:
            retry(self.folder.write, _STAGING, self.array.name.encode())
        retry(self.scratch.write, PERMIT, b"1")

    def end(self) -> None:
        self._discard(*self._names("scratch-"))

    def append(self, line: bytes) -> None:
        self.folder.write(f"{self._journal}-{self._entries:09}", line + b"\n")
        self._entries += 1

    def clear(self) -> None:
        """Remove chunks in place before the record, since only it shows that they are a job's."""
        self.folder.remove(self._names("done-"))
        self.end()
        if self.has_work_in_place():
            # Each image of a plate has a permit of its own.
            self.place.remove(e.key for e in self.place.entries() if e.key.endswith(f"/{PERMIT}"))
            time.sleep(writer.PERMIT_SECONDS)
            remove_all(self.place)
        self.folder.remove([RECORD])
        self._discard(*self._names("array"), *self._names(STATE), *self._names(STORED))
        self.folder.remove([_STAGING])
        self._swap.forget()

    def publish(self) -> None:
        if self.array != self.place:
            self._swap.run()
        self.clear()

    def _discard(self, *names: str) -> None:
        for name in names:
            remove_all(self.folder / name)

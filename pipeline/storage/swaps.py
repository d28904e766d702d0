"""Replace a Zarr output in an object store, which cannot rename, by copying a staged one over it.

The old metadata is removed before any chunk changes, and the new metadata is copied after the last
one, so no reader can open a mixture. The staged output stays whole until the swap is over, and a
note beside it lets the next job finish a swap that was interrupted.
"""

import errno
import itertools
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from pipeline.errors import StoreError
from pipeline.storage import waiting, zarr_metadata
from pipeline.storage.faults import retry
from pipeline.storage.folders import Folder

# Compressed JSON: the new output's `attributes` and number of `files`, and old files to `remove`.
_NOTE = "swap"
_MAX_NOTE_BYTES = 2**30
_BATCH = 1000  # files between two checks of the claim


@dataclass(frozen=True)
class Swap:
    workspace: Folder
    staged: Folder
    place: Folder
    check_claim: Callable[[], None]

    def has_begun(self) -> bool:
        return retry((self.workspace / _NOTE).entry) is not None

    def run(self) -> None:
        new = _sizes(self.staged)
        old = [key for key in _sizes(self.place) if _is_metadata(key) or key not in new]
        note = {"attributes": _attributes(self.staged), "files": len(new), "remove": old}
        self.check_claim()
        retry(self.workspace.write, _NOTE, zlib.compress(json.dumps(note).encode()))
        self._replace(old, new)

    def resume(self) -> bool:
        """Finish an interrupted swap, and return whether the new output is in place.

        The swap is abandoned if the old output is still whole, or if both outputs are gone.
        """
        data = retry(self.workspace.read, _NOTE, _MAX_NOTE_BYTES)
        note = json.loads(zlib.decompress(data or b""))
        if _attributes(self.place) == note["attributes"]:
            return True
        is_whole = len(new := _sizes(self.staged)) == note["files"]
        if zarr_metadata.attributes(self.place) is not None or not (
            is_whole or self.place.exists()
        ):
            self.forget()
            return False
        if not is_whole:
            raise StoreError(
                f"A job was stopped while it replaced {self.place}, and files of its result in "
                f"{self.workspace} have since been removed. Delete both, and run the job again."
            )
        self._replace(note["remove"], new)
        return True

    def forget(self) -> None:
        retry(self.workspace.remove, [_NOTE])

    def _replace(self, old: list[str], new: dict[str, int]) -> None:
        chunks = [key for key in new if not _is_metadata(key)]
        for keys in self._batches(_in_removal_order(old)):
            retry(self.place.remove, keys)
        self._copy([chunks])
        retry(self._check_arrived, chunks, new)
        self._copy(_in_copying_order(filter(_is_metadata, new)))

    def _copy(self, stages: Iterable[list[str]]) -> None:
        for keys in self._batches(stages):
            waiting.for_each(
                lambda key: retry(self.staged.copy, key, self.place), keys, remote=True
            )

    def _check_arrived(self, keys: list[str], sizes: dict[str, int]) -> None:
        """Check that the copies are complete, since Azure may answer before it has made one."""
        found = _sizes(self.place)
        for key in keys:
            if found.get(key) != sizes[key]:
                raise OSError(errno.EAGAIN, f"the copy of {key} is not complete")

    def _batches(self, stages: Iterable[list[str]]) -> Iterator[list[str]]:
        for keys in stages:
            for start in range(0, len(keys), _BATCH):
                self.check_claim()
                yield keys[start : start + _BATCH]


def remove_all(folder: Folder) -> None:
    """Empty a folder, metadata first, so that no array in it can be opened with chunks missing."""
    for keys in _in_removal_order(_sizes(folder)):
        retry(folder.remove, keys)


def _in_removal_order(keys: Iterable[str]) -> list[list[str]]:
    """Group keys for removal: metadata from the top down, and then all other files."""
    return _stages(
        keys, lambda key: (0, key.count("/"), _is_main(key)) if _is_metadata(key) else (1,)
    )


def _in_copying_order(keys: Iterable[str]) -> list[list[str]]:
    """Group metadata keys for copying, from the bottom up."""
    return _stages(keys, lambda key: (-key.count("/"), _is_main(key)))


def _stages(keys: Iterable[str], rank: Callable[[str], tuple[int, ...]]) -> list[list[str]]:
    return [list(stage) for _, stage in itertools.groupby(sorted(keys, key=rank), rank)]


def _is_metadata(key: str) -> bool:
    return key.rpartition("/")[2] in zarr_metadata.OPENING


def _is_main(key: str) -> bool:
    """Return False for consolidated metadata, which is both removed and copied first.

    The main metadata file then shows how far a swap has got.
    """
    return not key.endswith(".zmetadata")


def _sizes(folder: Folder) -> dict[str, int]:
    return retry(lambda: {entry.key: entry.size for entry in folder.entries()})


def _attributes(folder: Folder) -> str:
    """Return a folder's attributes, which hold the id of the job that wrote them.

    They are returned as text for comparison, since NaN does not equal itself.
    """
    return json.dumps(zarr_metadata.attributes(folder))

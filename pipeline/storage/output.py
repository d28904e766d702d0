"""A place to save to, checked against everything that saving there could harm."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence

from pipeline.errors import AccessError, InvalidValueError, OutputExistsError
from pipeline.storage import metadata
from pipeline.storage.faults import naming
from pipeline.storage.folders import Disk, Folder
from pipeline.storage.places import Place, locate
from pipeline.storage.workspaces import RECORD, Workspace

# Beside its chunks, an array's folder holds its metadata and what file browsers leave behind.
WEIGHTS_FILE = re.compile(r"weights-[0-9a-f]{16}\.npy")
_OWN = re.compile(
    rf"zarr\.json|\.zarray|\.zattrs|{WEIGHTS_FILE.pattern}|(.*/)?(\.DS_Store|Thumbs\.db)"
)
_ANY_CHUNK = re.compile(r"(c/)?\d+([./]\d+)*")
_LONGEST_NAME = 255


class Output:
    def __init__(self, place: Place, inputs: Sequence[Folder], *, overwrite: bool) -> None:
        self.shown = locate(place)
        self.folder = self.shown.resolved()
        self.overwrite, self._inputs = overwrite, inputs
        self.workspace = Workspace.of(self.folder)
        with self.naming():
            for source in inputs:
                self.check_apart_from(source)
        name = self.shown.name.lower()
        if not name.endswith(".zarr") or name.endswith(".ome.zarr"):
            raise InvalidValueError(
                f"Cannot write {self.shown}: only a plain Zarr array is supported so far. "
                "End the name in .zarr (not .ome.zarr)."
            )
        if len(os.fsencode(self.folder.name)) > _LONGEST_NAME:
            raise InvalidValueError(f"The output's name is too long: over {_LONGEST_NAME} bytes.")

    def check_apart_from(self, source: Folder, real: Folder | None = None) -> None:
        """`real` is a place that `source` depends on, by default its own."""
        real = real or source.resolved()
        if _within(real, self.folder):
            relation = "is" if _within(self.folder, real) else "holds"
        elif _within(self.folder, real):
            relation = "is inside"
        elif _within(real, self.workspace.folder):
            relation = "would keep its unfinished work around"
        else:
            return
        raise InvalidValueError(
            f"The output {self.shown} {relation} the input {source}. Choose another path."
        )

    def check(self) -> None:
        """Refuse unless the place is free, or may be made so."""
        with self.naming():
            if isinstance(self.folder, Disk):
                self._check_parent(self.folder)
            self.workspace.check()
            taken = self.folder.exists()
            if taken and not self._is_unfinished():
                if not self.overwrite:
                    raise OutputExistsError(
                        f"The output {self.shown} exists. Choose another path, or use --overwrite "
                        "(overwrite=True in Python, overwrite: true in a job file)."
                    )
                self._check_replaceable(_chunk_key(self.folder))
            elif taken:
                self._check_replaceable(_ANY_CHUNK)
            if taken or self.workspace.folder.exists():
                self._check_links()

    def _is_unfinished(self) -> bool:
        """Whether what is in the place is a job's work so far."""
        workspace = self.workspace
        return (
            workspace.array == self.folder
            and metadata.attributes(self.folder) is None
            and metadata.document(workspace.folder, RECORD) is not None
        )

    def _check_parent(self, place: Disk) -> None:
        folder = next(parent for parent in place.path.parents if os.path.lexists(parent))
        if not folder.is_dir():
            raise AccessError(f"Cannot write {self.shown}: {folder} is not a folder.")
        if not os.access(folder, os.W_OK | os.X_OK):
            raise AccessError(f"Cannot write {self.shown}: no permission to write in {folder}.")
        if os.path.ismount(place.path):
            raise AccessError(
                f"Cannot write {self.shown}: it is a mount point. Name a place in it."
            )

    def _check_replaceable(self, chunk_key: re.Pattern[str] | None) -> None:
        """Only an empty folder, or a Zarr array with nothing else in it, may be replaced."""
        objection = None
        if isinstance(self.folder, Disk) and not self.folder.path.is_dir():
            objection = "it is a file, not a Zarr array"
        for key in () if objection else _contents(self.folder):
            if chunk_key is None:
                objection = "it is not a Zarr array"
            elif not (_OWN.fullmatch(key) or chunk_key.fullmatch(key)):
                objection = f"it also holds {key}"
            if objection:
                break
        if objection:
            raise OutputExistsError(
                f"Will not overwrite {self.shown}: {objection}. Move it away yourself."
            )

    def _check_links(self) -> None:
        """An input may consist of links to the files that are about to be replaced."""
        for source in self._inputs:
            for target in source.link_targets():
                self.check_apart_from(source, target)

    def naming(self) -> contextlib.AbstractContextManager[None]:
        return naming(AccessError, "write", self.shown)


def _within(inner: Folder, outer: Folder) -> bool:
    """By identity too, for disks that ignore letter case and for folders mounted twice."""
    if outer in inner.lineage():
        return True
    if not (isinstance(inner, Disk) and isinstance(outer, Disk) and outer.path.exists()):
        return False
    places = inner.path, *inner.path.parents
    return any(place.exists() and place.samefile(outer.path) for place in places)


def _contents(folder: Folder) -> Iterator[str]:
    """The keys of the files and the links."""
    if not isinstance(folder, Disk):
        yield from (entry.key for entry in folder.entries())
        return
    for key, found in folder.walk():
        if not (found.is_dir(follow_symlinks=False) and os.access(found, os.R_OK | os.X_OK)):
            yield key


def _chunk_key(folder: Folder) -> re.Pattern[str] | None:
    """What the chunks of the array in `folder` are called; None if there is no array."""
    for name in metadata.OPENING:
        with contextlib.suppress(TypeError, LookupError, AttributeError):
            stated = metadata.document(folder, name) or {}
            keys = stated.get("chunk_key_encoding", {})
            prefix = ["c"] if keys.get("name") == "default" else []
            chosen = keys.get("configuration", {}).get("separator")
            separator = chosen or stated.get("dimension_separator") or ("/" if prefix else ".")
            parts = prefix + [r"\d+"] * len(stated["shape"])
            return re.compile(re.escape(separator).join(parts) or "0")
    return None

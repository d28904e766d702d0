"""A place to save to, checked against everything that saving there could harm."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from pipeline.errors import AccessError, InvalidValueError, OutputExistsError
from pipeline.storage import metadata, streams
from pipeline.storage.faults import naming
from pipeline.storage.folders import Disk, Folder
from pipeline.storage.places import Place, locate
from pipeline.storage.read_only import ReadOnly
from pipeline.storage.workspaces import RECORD, Workspace

# Beside its chunks, an array's folder holds its metadata and what file browsers leave behind.
WEIGHTS_FILE = re.compile(r"weights-[0-9a-f]{16}\.npy")
_OWN = re.compile(
    rf"zarr\.json|\.zarray|\.zattrs|{WEIGHTS_FILE.pattern}|(.*/)?(\.DS_Store|Thumbs\.db)"
)
_ANY_CHUNK = re.compile(r"(c/)?\d+([./]\d+)*")
_GROUP_METADATA = re.compile(r"\.zgroup|\.zmetadata|METADATA\.ome\.xml")
_SIDECARS = ".msk", ".ovr", ".aux.xml"
_LONGEST_NAME = 255

Kind = Literal["zarr", "ome-zarr", "tiff", "ome-tiff", "png"]
SUFFIXES: Mapping[str, Kind] = {
    ".ome.zarr": "ome-zarr",
    ".zarr": "zarr",
    **dict.fromkeys((".ome.tif", ".ome.tiff"), "ome-tiff"),
    **dict.fromkeys((".tif", ".tiff"), "tiff"),
    ".png": "png",
}
TIFF_STARTS, PNG_START = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), b"\x89PNG"
RECORD_ATTRIBUTE = "halo_pipeline"


def kind_of(place: Folder) -> Kind:
    for suffix, kind in SUFFIXES.items():
        if place.name.lower().endswith(suffix):
            return kind
    raise InvalidValueError(
        f"Cannot write {place}: end the name in .zarr, .ome.zarr, .tif, .ome.tif or .png."
    )


class Output:
    """Its name decides its kind, unless it is an image within a plate or a series."""

    def __init__(
        self, place: Place, inputs: Sequence[Folder], *, overwrite: bool, kind: Kind | None = None
    ) -> None:
        self.shown = locate(place)
        if isinstance(self.shown, ReadOnly):
            raise InvalidValueError(f"Cannot write {self.shown}: it can only be read.")
        self.folder = self.shown.resolved()
        self.overwrite, self._inputs = overwrite, inputs
        self.workspace = Workspace.of(self.folder)
        with self.naming():
            for source in inputs:
                self.check_apart_from(source)
        self._is_inner = kind is not None
        self.kind = kind or kind_of(self.shown)
        self.is_file = "zarr" not in self.kind
        self.workspace = Workspace.of(self.folder, for_file=self.is_file)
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
            self._check_sidecars()
            taken = self.folder.exists()
            if taken and not self._is_unfinished():
                if not self.overwrite:
                    raise OutputExistsError(
                        f"The output {self.shown} exists. Choose another path, or use --overwrite "
                        "(overwrite=True in Python, overwrite: true in a job file)."
                    )
                self._refuse(self._objection())
            elif taken and not self._is_unfinished_group():
                self._refuse(_stranger(self.folder, _ANY_CHUNK))
            if taken or self.workspace.folder.exists():
                self._check_links()

    def _check_sidecars(self) -> None:
        for suffix in _SIDECARS if self.is_file else ():
            if (sidecar := self.folder.parent / (self.folder.name + suffix)).entry():
                raise OutputExistsError(
                    f"GDAL would take {sidecar} for a part of the new {self.shown}. Remove it."
                )

    def _is_unfinished(self) -> bool:
        """Whether what is in the place is a job's work so far."""
        workspace = self.workspace
        return (
            workspace.array == self.folder
            and metadata.attributes(self.folder) is None
            and metadata.document(workspace.folder, RECORD) is not None
        )

    def _is_unfinished_group(self) -> bool:
        stated = (metadata.document(self.workspace.folder, RECORD) or {}).get("output")
        return isinstance(stated, dict) and bool(stated.get("format"))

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

    def _objection(self) -> str | None:
        """Only an image of the output's own kind, with nothing else in it, may be replaced."""
        folder = self.folder
        if self.is_file:
            name, starts = ("PNG", PNG_START) if self.kind == "png" else ("TIFF", TIFF_STARTS)
            if not folder.entry():
                return f"it is not a {name} file"
            with streams.opened(folder) as file:
                is_one = not file.size or file.read(0, 4).startswith(starts)
            return None if is_one else f"it is not a {name} file"
        if folder.entry() or (isinstance(folder, Disk) and not folder.path.is_dir()):
            return "it is a file, not a Zarr array"
        chunk_key, stated = _chunk_key(folder), metadata.attributes(folder) or {}
        ome = {"ome", "multiscales", "plate", "well", "bioformats2raw.layout"}
        marks = ome if self.kind == "ome-zarr" else {RECORD_ATTRIBUTE}
        if chunk_key is None and marks & stated.keys():
            # Whatever else an output of ours holds, it has from its input.
            models = [each for source in self._inputs for each in (source, source.parent)]
            return _stranger_in_group(folder) or (
                None if self._is_inner else _added(folder, models)
            )
        return _stranger(folder, chunk_key)

    def _refuse(self, objection: str | None) -> None:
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


def _stranger(folder: Folder, chunk_key: re.Pattern[str] | None) -> str | None:
    for key in _contents(folder):
        if chunk_key is None:
            return "it is not a Zarr array"
        if not (_OWN.fullmatch(key) or chunk_key.fullmatch(key)):
            return f"it also holds {key}"
    return None


def _stranger_in_group(folder: Folder) -> str | None:
    keys = list(_contents(folder))
    paths = (key.rpartition("/") for key in keys)
    nodes = {path: _chunk_key(folder / path) for path, _, name in paths if name in metadata.OPENING}
    for key in keys:
        path, _, rest = key.rpartition("/")
        if _OWN.fullmatch(rest) or _GROUP_METADATA.fullmatch(rest):
            continue
        while path and path not in nodes:
            path = path.rpartition("/")[0]
        chunk_key = nodes.get(path)
        if not (chunk_key and chunk_key.fullmatch(key[len(path) + 1 :])):
            return f"it also holds {key}"
    return None


def _added(group: Folder, models: Sequence[Folder], path: str = "") -> str | None:
    """A member that is neither a level of an image nor in any of `models`."""
    stated, levels = metadata.attributes(group / path) or {}, set[str]()
    with contextlib.suppress(LookupError, TypeError, AttributeError):
        pyramids = stated.get("ome", stated)["multiscales"]
        levels = {level["path"].split("/")[0] for each in pyramids for level in each["datasets"]}
    for name in sorted(set((group / path).children()) - levels):
        if _OWN.fullmatch(name) or _GROUP_METADATA.fullmatch(name):
            continue
        member = f"{path}/{name}".lstrip("/")
        if not (having := [model for model in models if _has(model / member)]):
            return f"it also holds {member}, which the input has not"
        if not _chunk_key(group / member) and (found := _added(group, having, member)):
            return found
    return None


def _has(member: Folder) -> bool:
    with contextlib.suppress(OSError):
        return metadata.attributes(member) is not None or member.exists()
    return False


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

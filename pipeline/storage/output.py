"""The destination of a save, and the checks that keep saving there from destroying any data."""

import contextlib
import os
import stat
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from pipeline.errors import AccessError, InvalidValueError, OutputExistsError, StoreError
from pipeline.storage import contents, streams, zarr_metadata
from pipeline.storage.buckets import Bucket
from pipeline.storage.contents import RECORD_ATTRIBUTE as RECORD_ATTRIBUTE
from pipeline.storage.contents import WEIGHTS_FILE as WEIGHTS_FILE
from pipeline.storage.disk import Disk
from pipeline.storage.faults import retry, wrap_errors
from pipeline.storage.folders import Folder
from pipeline.storage.label_places import LabelPlace
from pipeline.storage.places import Place, locate
from pipeline.storage.read_only import ReadOnly
from pipeline.storage.side_files import stale_sidecar
from pipeline.storage.workspaces import RECORD, Workspace

_LONGEST_NAME = 255

Kind = Literal["zarr", "ome-zarr", "xr-zarr", "tiff", "ome-tiff", "png"]
SUFFIXES: Mapping[str, Kind] = {
    ".ome.zarr": "ome-zarr",
    ".xr.zarr": "xr-zarr",
    ".zarr": "zarr",
    **dict.fromkeys((".ome.tif", ".ome.tiff"), "ome-tiff"),
    **dict.fromkeys((".tif", ".tiff"), "tiff"),
    ".png": "png",
}
TIFF_STARTS, PNG_START = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), b"\x89PNG"


def kind_of(place: Folder) -> Kind:
    for suffix, kind in SUFFIXES.items():
        if place.name.lower().endswith(suffix):
            return kind
    raise InvalidValueError(
        f"Cannot write {place}: end the name in .zarr, .ome.zarr, .xr.zarr, .tif, .ome.tif or .png."
    )


def label_place(place: Folder) -> LabelPlace | None:
    return LabelPlace.of(place, has_suffix=place.name.lower().endswith(tuple(SUFFIXES)))


class Output:
    """A place to save to. Its suffix decides its format, unless it is a label image's place.

    Only an image within a plate or a series is given its `kind`, since it has no suffix.
    """

    def __init__(
        self, place: Place, inputs: Sequence[Folder], *, overwrite: bool, kind: Kind | None = None
    ) -> None:
        self.shown = locate(place)
        if isinstance(self.shown, ReadOnly):
            raise InvalidValueError(f"Cannot write {self.shown}: it can only be read.")
        self.folder = self.shown.resolved()
        self.overwrite, self._inputs = overwrite, inputs
        self.workspace = Workspace.of(self.folder)
        with self.wrap_errors():
            self.labels = None if kind else label_place(self.shown)
            for source in inputs:
                self.check_apart_from(source)
        copied_from = () if self.labels else inputs  # A label image copies no members.
        self._contents = contents.Contents(self.folder, None if kind else copied_from)
        self.kind: Kind = kind or ("ome-zarr" if self.labels else kind_of(self.shown))
        self.is_file = "zarr" not in self.kind
        self.workspace = Workspace.of(self.folder, for_file=self.is_file)
        if len(os.fsencode(self.folder.name)) > _LONGEST_NAME:
            raise InvalidValueError(f"The output's name is too long: over {_LONGEST_NAME} bytes.")

    def check_apart_from(self, source: Folder, real: Folder | None = None) -> None:
        """Refuse an output or workspace that overlaps the input `source`.

        `real` is a place that `source` depends on, such as a link's target. By default it is
        `source` itself. Only a label image may lie inside an input, if its own image does.
        """
        real = real or source.resolved()
        if _within(real, self.folder):
            relation = "is" if _within(self.folder, real) else "holds"
        elif _within(self.folder, real):
            if self.labels and _within(self.labels.image.resolved(), real):
                return
            relation = "is inside"
        elif _within(real, self.workspace.folder):
            relation = "would keep its unfinished work around"
        else:
            return
        raise InvalidValueError(
            f"The output {self.shown} {relation} the input {source}. Choose another path."
        )

    def check(self, *, has_begun: bool = False) -> None:
        """Refuse the output unless its place is free, or holds only what this job may replace.

        Once the job `has_begun`, the workspace is its own, and is not searched for links again.
        """
        with self.wrap_errors():
            if isinstance(self.folder, Disk):
                self._check_parent(self.folder)
            if self.labels:
                self.labels.check_list()
            self.workspace.check(has_begun=has_begun)
            self._check_sidecars()
            taken = self.folder.exists()
            if taken and self.workspace.has_work_in_place():
                self._refuse(self._own_contents().added_to_unfinished(self._is_unfinished_group()))
            elif taken and not self._is_half_swapped():
                if not self.overwrite:
                    raise OutputExistsError(
                        f"The output {self.shown} exists. Choose another path, or use --overwrite "
                        "(overwrite=True in Python, overwrite: true in a job file)."
                    )
                self._refuse(self._objection() or _protection(self.folder))
            if taken or (not has_begun and self.workspace.folder.exists()):
                self._check_links()

    def finish_swap(self) -> None:
        """Finish publishing an earlier job's complete result, if that job was interrupted."""
        with self.wrap_errors():
            if self.workspace.is_swapping():
                with self.workspace.claimed():  # taking the claim finishes the swap
                    pass

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the claim on the output, and run the last checks before any work starts."""
        try:
            with self.workspace.claimed():
                if self.folder.exists():
                    self.check()  # again, since another job may have finished in the meantime
                    self._probe()
                yield
        finally:
            if self.labels:
                self.labels.remove_if_empty()

    def add_to_list(self) -> None:
        """List a label image that is in its place. Any other output needs nothing more."""
        if self.labels:
            with wrap_errors(StoreError, "list the finished label image", self.shown):
                self.labels.add_to_list()

    def _probe(self) -> None:
        """Write a small file beside the old output, look for it through the inputs, and remove it.

        This detects an input that is the output under another name, such as its HTTP address or a
        mounted bucket. It also shows whether an object store lets the old output be replaced.
        """
        # A bucket that was taken from a Zarr array lacks its endpoint and credentials.
        sources = [each for each in self._inputs if not isinstance(each, Bucket)]
        if not any(each.is_remote for each in (self.folder, *sources)):
            return
        around = {
            place: source
            for source in sources
            for real in (source.resolved(), *source.link_targets())
            for place in real.lineage()
        }
        home = self.folder
        if self.is_file:
            home, name = self.workspace.folder, self.folder.name
            around = {at.parent / home.name: of for at, of in around.items() if at.name == name}
        token = uuid.uuid4().hex
        key, data = f"{contents.PROBE}{token}", token.encode()
        retry(home.write, key, data)
        try:
            for place, source in around.items():
                if _holds(place, key, data):
                    raise InvalidValueError(
                        f"The output {self.shown} is or holds the input {source}, under another "
                        "name. Choose another path."
                    )
        finally:
            retry(home.remove, [key])

    def _check_sidecars(self) -> None:
        for file in dict.fromkeys((self.shown, self.folder)) if self.is_file else ():
            if sidecar := stale_sidecar(file, self._inputs):
                raise OutputExistsError(
                    f"GDAL and other readers would apply {sidecar} to the new {self.shown}. "
                    "Move it away, or give the output another name."
                )

    def _is_half_swapped(self) -> bool:
        return self.workspace.is_swapping() and zarr_metadata.attributes(self.folder) is None

    def _is_unfinished_group(self) -> bool:
        stated = (zarr_metadata.document(self.workspace.folder, RECORD) or {}).get("output")
        return isinstance(stated, dict) and bool(stated.get("format"))

    def _check_parent(self, place: Disk) -> None:
        folder = next(filter(os.path.lexists, map(str, place.parent.lineage())))
        if not os.path.isdir(folder):
            raise AccessError(f"Cannot write {self.shown}: {folder} is not a folder.")
        if not os.access(folder, os.W_OK | os.X_OK):
            raise AccessError(f"Cannot write {self.shown}: no permission to write in {folder}.")
        if place.exists() and os.path.ismount(place.text):
            raise AccessError(
                f"Cannot write {self.shown}: it is a mount point. Name a place in it."
            )

    def _objection(self) -> str | None:
        """Return why the existing output may not be replaced, or None if it may.

        Only an image of the output's own kind, with nothing else in it, may be replaced.
        """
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
        ome = {"ome", "multiscales", "plate", "well", "bioformats2raw.layout"}
        record = (zarr_metadata.attributes(folder) or {}).get(RECORD_ATTRIBUTE)
        lists_variables = isinstance(record, str) and f'"{contents.MEMBERS}": {{' in record
        found = self._own_contents() if lists_variables else self._contents
        return found.added(ome if self.kind == "ome-zarr" else {RECORD_ATTRIBUTE})

    def _own_contents(self) -> contents.Contents:
        """The variables of an xarray store have originals only if it is made from another store."""
        is_from_files = (
            self.kind == "zarr" and self._inputs and all(p.entry() for p in self._inputs)
        )
        is_made = is_from_files or self.kind == "xr-zarr"
        return contents.Contents(self.folder, None) if is_made else self._contents

    def _refuse(self, objection: str | None) -> None:
        if objection:
            raise OutputExistsError(
                f"Will not overwrite {self.shown}: {objection}. Move it away yourself."
            )

    def _check_links(self) -> None:
        """Refuse an input that has symbolic links to files that are about to be replaced."""
        for source in self._inputs:
            for target in source.link_targets():
                self.check_apart_from(source, target)

    def wrap_errors(self) -> contextlib.AbstractContextManager[None]:
        return wrap_errors(AccessError, "write", self.shown)


def _within(inner: Folder, outer: Folder) -> bool:
    """Return whether `inner` is `outer` or lies within it.

    On a disk, inodes are compared too, for case-insensitive names and folders that are mounted
    twice.
    """
    around = list(inner.lineage())
    if outer in around:
        return True
    if not (isinstance(outer, Disk) and (wanted := outer.status())):
        return False
    found = (place.status() for place in around if isinstance(place, Disk))
    return any(os.path.samestat(about, wanted) for about in filter(None, found))


def _holds(place: Folder, key: str, data: bytes) -> bool:
    with contextlib.suppress(Exception):  # a server may refuse, or answer with a web page
        return place.read(key, len(data)) == data
    return False


def _protection(old: Folder) -> str | None:
    """Return why an old output on a disk is protected from removal, or None if it is not."""
    if not isinstance(old, Disk):
        return None
    folders = (old.path / key for key, found in old.walk() if found.is_dir(follow_symlinks=False))
    opening = (old.path / name for name in zarr_metadata.OPENING if (old / name).entry())
    for path in (old.path, *opening, *folders):
        if not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
            return f"{'it' if path == old.path else path} is read-only"
    parent = old.path.parent.stat()
    owners = 0, parent.st_uid, old.path.stat().st_uid
    if parent.st_mode & stat.S_ISVTX and os.geteuid() not in owners:
        return "it belongs to another user"
    return None

"""Read a series of files, with one plane each, as one image."""

import dataclasses
import glob
import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box, ceil_div
from pipeline.core.metadata import NODATA_BY_BAND, PALETTE
from pipeline.errors import InvalidValueError, PipelineError, ReadError
from pipeline.formats.geotiff import STATISTICS
from pipeline.formats.ome_xml import HEIGHT
from pipeline.formats.pictures import PictureReader
from pipeline.formats.source import UNUSABLE_POSITION, Source
from pipeline.storage import Disk, Folder, Reader, waiting
from pipeline.storage.reader import head
from pipeline.util.text import natural_key, plural, shape_text

_MAX_CHECKED = 1000  # planes that are checked on opening; the rest are checked when read

Opener = Callable[[Folder], Source]


class StackReader(Reader):
    def __init__(self, place: Folder, files: list[Folder], first: Source, opener: Opener) -> None:
        assert first.reader
        self.folder, self.name, self._opener = place, str(place), opener
        self.shape, self.dtype = (len(files), *first.shape), first.dtype
        self.chunks, self.makes_copies = (1, *first.reader.chunks), first.reader.makes_copies
        self._meaning, self._files = _meaning(first), files
        self.description = hashlib.sha256(str([file.name for file in files]).encode()).hexdigest()

    def plane(self, number: int) -> Reader:
        file = self._files[number]
        source = self._opener(file)
        if (source.shape, source.dtype) != (self.shape[1:], self.dtype):
            raise InvalidValueError(
                f"{file} is {shape_text(source.shape)} {source.dtype}, but {self._files[0].name} "
                f"is {shape_text(self.shape[1:])} {self.dtype}. Name the planes by a pattern, "
                "as in z*.tif."
            )
        if source.valid is not None or _meaning(source) != self._meaning:
            raise InvalidValueError(
                f"{file} has a mask, a palette or a nodata value of its own, which a stack cannot."
            )
        if isinstance(reader := source.reader, PictureReader):
            reader.is_shared = False
        assert reader
        return reader

    def read(self, box: Box, out: Array, gaps: list[Box] | None = None) -> int:
        try:
            return sum(
                self.plane(n).read(box[1:], each) for n, each in zip(box[0], out, strict=True)
            )
        except PipelineError as error:  # this is a failure of a running job, not a refusal
            raise ReadError(str(error)) from error

    def fingerprint(self) -> str:
        with self.wrap_errors():
            ends = (head(file.parent, file.name) for file in (self._files[0], self._files[-1]))
            return hashlib.sha256(b"".join(ends)).hexdigest()

    def places(self) -> list[Folder]:
        return self._files


def _meaning(source: Source) -> tuple[str, bytes]:
    """Return the nodata value and the palette, on which all the planes must agree."""
    palette = source.metadata.extras.get(PALETTE) if source.metadata.categorical else None
    nodata = source.metadata.extras.get(NODATA_BY_BAND, repr(source.metadata.nodata))
    return nodata, b"" if palette is None else palette.tobytes()


def planes_in(folder: Folder, suffixes: tuple[str, ...]) -> list[Folder]:
    names = (n for n in folder.children() if n.lower().endswith(suffixes) and n[0] != ".")
    return [folder / name for name in sorted(names, key=natural_key)]


def planes_like(pattern: Folder) -> list[Folder]:
    if not isinstance(pattern, Disk):
        return []
    paths = sorted(glob.glob(str(pattern), recursive=True), key=natural_key)  # noqa: PTH207
    return [file for path in paths if (file := Disk(Path(path))).entry()]


def _check_order(place: Folder, names: list[str]) -> None:
    """Refuse names whose order depends on whether a dot or a dash is part of a number."""
    common = len(os.path.commonprefix(names).rstrip("0123456789."))  # noqa: RUF071
    numbers = [re.fullmatch(r"(-?\d+(?:\.\d+)?)\D*", name[common:]) for name in names]
    read = [float(found[1]) for found in numbers if found]
    if len(read) == len(names) and read != sorted(read):
        raise InvalidValueError(
            f"The names in {place} have signs or decimals, so their order is in doubt. "
            "Number the planes 0, 1, 2 and so on."
        )


def open_stack(place: Folder, files: list[Folder], opener: Opener) -> Source:
    first = opener(files[0])
    assert first.reader
    if len(files) > 1 and set(files) <= set(first.reader.places()):
        return first  # they are the files of one OME-TIFF
    _check_order(place, [str(file) for file in files])
    reader, metadata = StackReader(place, files, first, opener), first.metadata
    checked = range(0, len(files), ceil_div(len(files), _MAX_CHECKED))
    waiting.for_each(reader.plane, checked[:: 1 + 99 * place.is_remote], remote=False)
    letter = next((each for each in "ztc" if each not in (metadata.names or ())), "i")
    names = metadata.names and (letter, *metadata.names)
    if metadata.names is None and len(first.shape) == 3:
        names = (*"zyx", "c") if first.shape[-1] in (3, 4) else tuple("tzyx")
    if HEIGHT in metadata.extras and letter == "z":  # the first file gives no distance along z
        extras = {k: each for k, each in metadata.extras.items() if k != HEIGHT}
        extras[UNUSABLE_POSITION] = None
        metadata = dataclasses.replace(metadata, position=None, extras=extras)
    note = f"{plural(len(files), 'file')}, {files[0].name} to {files[-1].name}, are the axis "
    metadata = dataclasses.replace(
        metadata,
        format=f"a stack of {metadata.format} files",
        names=names,
        spacing=metadata.spacing and (None, *metadata.spacing),
        position=metadata.position and (0.0, *metadata.position),
        levels=(),
        record=None,
        # The statistics are those of the first file alone.
        extras={k: None if k == STATISTICS else each for k, each in metadata.extras.items()},
        notes=(*metadata.notes, f"{note}{(names or 'z')[0]}; set axes if that is wrong."),
    )
    return Source(reader, metadata=metadata)

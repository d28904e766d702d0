"""Makes the reader for an HDF5 dataset, however and wherever its values are stored."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.core import dtypes
from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box, Shape
from pipeline.errors import InvalidValueError
from pipeline.formats.hdf5 import hdf5_filters
from pipeline.formats.hdf5.hdf5_chunks import (
    ChunksReader,
    LibraryReader,
    fill_of,
    filters_of,
    stored_dtype,
)
from pipeline.formats.hdf5.hdf5_files import Files, Found
from pipeline.formats.mosaic import Indices, Member, Mosaic, Piece
from pipeline.formats.raw import RawReader, read_raw, row_chunks
from pipeline.storage import Folder, Reader, streams
from pipeline.storage.reader import FileReader, Rearranged, entry_of

_MOST_NESTED = 4  # virtual datasets that are made of virtual datasets


def dataset_reader(files: Files, found: Found, folder: Folder) -> Reader:
    """Return the reader of a dataset. `folder` is the path by which the user can open it again."""
    return Member(reader_of(files, found), folder, [files.file, *files.others])


def codec_of(dataset: Any) -> str:
    names = (hdf5_filters.NAMES.get(each, f"filter {each}") for each in filters_of(dataset))
    return "virtual" if dataset.is_virtual else "+".join(names) or "none"


def reader_of(files: Files, found: Found, depth: int = 0) -> Reader:
    import h5py

    dataset = found.node
    if not isinstance(dataset, h5py.Dataset):
        raise ValueError(f"{found.path} is not a dataset")
    dtype = stored_dtype(dataset)
    dtypes.supported(dtype, "The image's dtype")
    if dataset.is_virtual:
        return _virtual(files, found, depth)
    if not dataset.shape:
        raise InvalidValueError(f"{found.file}{found.path} has no axes, so it is not an image.")
    # A type may have padding bits or an unusual kind of float, which the library converts.
    is_plain = dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True)
    if dataset.external:
        if not is_plain:
            raise ValueError(f"{found.path} has an unusual number type in external storage")
        return _ExternalReader(files, found)
    if is_plain and dataset.chunks and ChunksReader.suits(dataset):
        return ChunksReader(found)
    is_contiguous = dataset.id.get_create_plist().get_layout() == h5py.h5d.CONTIGUOUS
    if is_plain and is_contiguous and dataset.id.get_storage_size():
        return RawReader(found.file, dataset.id.get_offset(), dataset.shape, dtype)
    return LibraryReader(found)


class _Segments(NamedTuple):
    """Parts of files, each an offset and a length, that are read as one `File`."""

    parts: Sequence[tuple[Folder, int, int]]
    size: int
    version: object = None

    def read(self, offset: int, length: int) -> bytes:
        found = []
        for place, start, size in self.parts:
            first, last = max(offset, 0), min(offset + length, size)
            if first < last:
                with streams.opened(place) as file:
                    found.append(streams.exactly(file, start + first, last - first))
            offset -= size
        return b"".join(found)


class _ExternalReader(FileReader):
    """Reads a dataset whose bytes are in raw files."""

    makes_copies = True

    def __init__(self, files: Files, found: Found) -> None:
        shape, self._stored = found.node.shape, stored_dtype(found.node)
        super().__init__(found.file, shape, self._stored, row_chunks(shape, self._stored))
        parts, left = [], math.prod(shape) * self.dtype.itemsize
        for name, offset, most in found.node.external:
            if size := min(most, left):
                file = files.named_by(found.file, name)
                if (has := entry_of(file).size) < offset + size:
                    needed = f"{has:,} bytes, of at least {offset + size:,}"
                    raise ValueError(f"{file} is cut short: {needed}")
                parts.append((file, offset, size))
                left -= size
        self._segments = _Segments(parts, sum(size for *_, size in parts))

    def read(self, box: Box, out: Array, gaps: list[Box] | None = None) -> int:
        with self.wrap_errors():
            read_raw(self._segments, 0, self.shape, self._stored, box, out, is_batch=True)
        return self.chunks_in(box)


def _virtual(files: Files, found: Found, depth: int) -> Reader:
    """The library would read a source that is missing or too small as the fill value."""
    dataset, name = found.node, f"the virtual dataset {found.path}"
    if depth > _MOST_NESTED:
        raise ValueError(f"{name} is made of itself, or of too many layers of others")
    stated, dtype, pieces = dataset.id.get_create_plist(), stored_dtype(dataset), []
    mappings = range(stated.get_virtual_count())
    targets = [_selected(stated.get_virtual_vspace(number), name) for number in mappings]
    shape = dataset.shape
    for number, target in enumerate(targets):
        target = tuple(map(range, shape)) if target is None else target
        if not all(target):
            continue
        file, path = (
            text.replace("%%", "%")
            for text in (stated.get_virtual_filename(number), stated.get_virtual_dsetname(number))
        )
        place = found.file if file == "." else files.named_by(found.file, file)
        with files.find(path, place) as each:
            reader = reader_of(files, each, depth + 1)
        if not np.can_cast(reader.dtype, dtype):
            raise ValueError(f"{name} is {dtype.name}, but {file}:{path} is {reader.dtype}")
        source = _selected(stated.get_virtual_srcspace(number), name)
        source = tuple(map(range, reader.shape)) if source is None else source
        if (piece := _piece(reader, source, target)) is None:
            raise ValueError(f"{file}:{path}, of shape {reader.shape}, does not fit in {name}")
        pieces.append(piece)
    return Mosaic(found.file, shape, dtype, pieces, fill_of(dataset))


def _selected(space: Any, name: str) -> Indices | None:
    """The indices of a selection along each axis, or None if it is the whole dataset."""
    from h5py import h5s

    if (kind := space.get_select_type()) in (h5s.SEL_ALL, h5s.SEL_NONE):
        return None if kind == h5s.SEL_ALL else (range(0),)
    if kind != h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        raise ValueError(f"{name} has an irregular selection, which is not supported")
    found: list[Sequence[int]] = []
    for start, stride, count, block in zip(*space.get_regular_hyperslab(), strict=True):
        if h5s.UNLIMITED in (count, block):
            raise ValueError(f"{name} grows with its sources, which is not supported")
        if count == 1 or stride == block:
            found.append(range(start, start + count * block))
        else:
            firsts = range(start, start + count * stride, stride)
            found.append(firsts if block == 1 else [n + i for n in firsts for i in range(block)])
    return tuple(found)


def _piece(reader: Reader, source: Indices, target: Indices) -> Piece | None:
    """Give the source the axes of the target. Return None if their shapes are not alike."""
    if len(source) != len(reader.shape) or not all(source):
        return None
    if any(each[-1] >= length for each, length in zip(source, reader.shape, strict=True)):
        return None
    if list(map(len, source)) == list(map(len, target)):
        return Piece(reader, source, target)
    if [len(e) for e in source if len(e) > 1] != [len(e) for e in target if len(e) > 1]:
        return None
    shape: Shape = tuple(map(len, target))
    whole = Piece(reader, source, tuple(range(len(each)) for each in source))
    cut = Mosaic(reader.places()[0], tuple(map(len, source)), reader.dtype, [whole])
    return Piece(Rearranged(cut, shape), tuple(map(range, shape)), target)

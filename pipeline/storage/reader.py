"""Reading regions of a stored image into memory that the caller owns."""

import abc
import contextlib
import hashlib
import os
import platform
import threading
from collections.abc import Sequence

import numpy as np

from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import (
    Box,
    Selection,
    Shape,
    cell_indices,
    shape_of,
    size_of,
    slices,
)
from pipeline.errors import ReadError
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.faults import retry, wrap_errors
from pipeline.storage.folders import Entry, Folder
from pipeline.storage.listing import Listing, Stamp

NO_VALIDATORS = (
    "the input's server sends neither ETag nor Last-Modified, so a change would go unnoticed"
)
_SAMPLE_BYTES = 4096


class Reader(abc.ABC):
    """Reads regions of a stored image.

    A reader is sent to the workers, so it holds no open file and nothing that grows with the image.
    """

    name: str
    shape: Shape
    dtype: DType
    chunks: Shape  # the shape of the smallest block that can be decoded
    folder: Folder | None = None  # the location from which the image can be reopened
    files: ChunkFiles | None = None  # the chunk files, if the image is a Zarr array
    description = ""  # a digest of the metadata that affects the pixels
    fill: float = 0
    makes_copies = False  # whether a read may buffer its whole region, not just one chunk
    is_probed = False  # whether `listing` needs one request per chunk file

    @abc.abstractmethod
    def read(self, box: Box, out: Array, gaps: list[Box] | None = None) -> int:
        """Read the pixels of `box` into `out`, and return how many chunks were decoded.

        The regions that have no chunk file are appended to `gaps`.
        """

    @property
    def batched_files(self) -> ChunkFiles | None:
        """The chunk files, if this is a `ChunkReader` that can hand over their encoded bytes."""
        return None

    def for_task(self) -> "Reader":
        """Return a reader for one task's reads, which may remember what it learns of the files."""
        return self

    def check(self) -> None:  # noqa: B027
        """Raise an error unless this process sees the same image that was opened."""

    def fingerprint(self) -> str:
        """Return a digest of sampled bytes, which usually tells images of one layout apart."""
        return ""

    def absent(self, box: Box, gaps: list[Box] | None = None) -> bool:
        """Return whether the store is known to have no data in `box`, which may wrap around.

        If so, the regions that have no chunk file are appended to `gaps`.
        """
        return False

    def places(self) -> list[Folder]:
        """Return the input's locations, which no output may overwrite."""
        return [self.folder] if self.folder else []

    def listing(
        self, stop: threading.Event | None = None, boxes: Sequence[Box] | None = None
    ) -> Listing | Stamp:
        """List the image's files. If each needs a request, only those in `boxes` are checked."""
        return Stamp(map(entry_of, self.places()))

    def why_changes_are_hidden(self) -> str | None:
        """Return why `listing` might miss a change to the pixels, or None if it cannot."""
        unlisted = (place for place in self.places() if not place.can_list)
        return None if all(entry_of(place).stamp for place in unlisted) else NO_VALIDATORS

    def chunks_in(self, box: Box) -> int:
        return size_of(cell_indices(box, self.chunks))

    def wrap_errors(self, *key: str) -> contextlib.AbstractContextManager[None]:
        return wrap_errors(ReadError, "read", self.name, *key)


class FileReader(Reader):
    """Reads an image that is stored in a single file."""

    def __init__(self, file: Folder, shape: Shape, dtype: DType, chunks: Shape) -> None:
        self.file, self.folder, self.name, self.entry = file, file, str(file), entry_of(file)
        self.shape, self.dtype, self.chunks = shape, dtype.newbyteorder("="), chunks
        self._opened_by = _process()

    def check(self) -> None:
        now, was = entry_of(self.file), self.entry
        # A worker may have its own copy of the file, with another inode.
        is_replaced = now.identity != was.identity and self._opened_by == _process()
        if is_replaced or (now.size, now.stamp) != (was.size, was.stamp):
            raise ReadError(f"{self.name} has changed since it was opened.")

    def why_changes_are_hidden(self) -> str | None:
        return None if self.file.can_list or self.entry.stamp else NO_VALIDATORS

    def fingerprint(self) -> str:
        with self.wrap_errors():
            return hashlib.sha256(retry(head, self.file.parent, self.file.name)).hexdigest()

    def places(self) -> list[Folder]:
        return [self.file]


class Wrapped(Reader):
    """The base class of readers that present a changed view of another reader's image."""

    def __init__(self, inner: Reader) -> None:
        self.inner, self.name, self.folder = inner, inner.name, inner.folder
        self.shape, self.dtype, self.chunks = inner.shape, inner.dtype, inner.chunks
        self.description, self.makes_copies = inner.description, inner.makes_copies
        self.is_probed = inner.is_probed

    def check(self) -> None:
        self.inner.check()

    def fingerprint(self) -> str:
        return self.inner.fingerprint()

    def places(self) -> list[Folder]:
        return self.inner.places()

    def listing(
        self, stop: threading.Event | None = None, boxes: Sequence[Box] | None = None
    ) -> Listing | Stamp:
        return self.inner.listing(stop, boxes)

    def why_changes_are_hidden(self) -> str | None:
        return self.inner.why_changes_are_hidden()


class _Cut(Wrapped):
    def __init__(self, inner: Reader, box: Box) -> None:
        super().__init__(inner)
        self._box, self.shape = box, shape_of(box)

    def read(self, box: Box, out: Array, gaps: list[Box] | None = None) -> int:
        there = tuple(own[part] for own, part in zip(self._box, slices(box), strict=True))
        return self.inner.read(there, out)


def selected(reader: Reader, selection: Selection) -> Reader:
    """Return a reader of the selected part of another reader's image."""
    return Rearranged(_Cut(reader, selection.box), selection.shape)


class Rearranged(Wrapped):
    """A view of `inner` with axes of length one added or dropped, and the others in `order`."""

    def __init__(self, inner: Reader, shape: Shape, order: Sequence[int] | None = None) -> None:
        super().__init__(inner)
        long = [axis for axis in order or range(len(inner.shape)) if inner.shape[axis] != 1]
        own = [axis for axis, length in enumerate(shape) if length != 1]
        if [shape[axis] for axis in own] != [inner.shape[axis] for axis in long]:
            raise ValueError(f"its shape is {inner.shape}, not {shape}")
        self.shape, self._own = shape, dict(sorted(zip(long, own, strict=True)))
        chunks = {axis: inner.chunks[of] for of, axis in self._own.items()}
        self.chunks = tuple(chunks.get(axis, 1) for axis in range(len(shape)))

    def read(self, box: Box, out: Array, gaps: list[Box] | None = None) -> int:
        own, axes = self._own, range(len(self.inner.shape))
        short = [axis for axis in range(out.ndim) if axis not in own.values()]
        view = out.transpose(*own.values(), *short)[..., *[0] * len(short)]
        view = np.expand_dims(view, [axis for axis in axes if axis not in own])
        return self.inner.read(tuple(box[own[a]] if a in own else range(1) for a in axes), view)


def _process() -> tuple[str, int]:
    return platform.node(), os.getpid()


def entry_of(file: Folder) -> Entry:
    with wrap_errors(ReadError, "read", file):
        if (entry := retry(file.entry)) is None:
            raise ValueError("there is no such file")
    return entry


def head(folder: Folder, key: str) -> bytes:
    with folder.opened(key) as file:
        return b"%d" % file.size + file.read(0, min(file.size, _SAMPLE_BYTES)) if file else b""

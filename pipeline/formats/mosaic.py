"""Readers that put an image together from other readers, and from the files that those need."""

import bisect
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import Box, Shape, cell_groups, shape_of
from pipeline.errors import ReadError
from pipeline.storage import Folder, Reader
from pipeline.storage.reader import FileReader, Wrapped, entry_of

Indices = tuple[Sequence[int], ...]  # for each axis, in rising order
_STRIDED_PIXELS = 2**18  # that are read at a time, to pick from


class Piece(NamedTuple):
    """The pixels of `reader` at `source` are those of the mosaic at `target`."""

    reader: Reader
    source: Indices
    target: Indices


class Mosaic(FileReader):
    """An image that `file` describes as pieces. A later piece covers an earlier one."""

    def __init__(
        self, file: Folder, shape: Shape, dtype: DType, pieces: Sequence[Piece], fill: float = 0
    ) -> None:
        chunks = tuple(map(min, pieces[0].reader.chunks, shape)) if pieces else (1,) * len(shape)
        super().__init__(file, shape, dtype, tuple(max(length, 1) for length in chunks))
        self._pieces, self.fill = pieces, fill
        self._bounds = np.array(
            [[(each[0], each[-1] + 1) for each in piece.target] for piece in pieces], np.int64
        ).reshape(-1, len(shape), 2)
        self.makes_copies = any(piece.reader.makes_copies for piece in pieces)

    def read(self, box: Box, out: Array, gaps: list[Box] | None = None) -> int:
        starts, stops = np.array([(span.start, span.stop) for span in box]).T
        touches = (self._bounds[..., 0] < stops) & (self._bounds[..., 1] > starts)
        parts = [_part(self._pieces[int(n)], box) for n in np.flatnonzero(touches.all(axis=1))]
        if not any(tuple(map(len, part.target)) == out.shape for part in parts):
            out[...] = self.fill
        return sum(_read(part, out) for part in parts if all(map(len, part.target)))


def _between(wanted: Indices, box: Box) -> list[slice]:
    """The places in each sequence of the indices that are within `box`."""
    return [
        slice(bisect.bisect_left(each, span.start), bisect.bisect_left(each, span.stop))
        for each, span in zip(wanted, box, strict=True)
    ]


def _picked(indices: Indices, places: Sequence[slice], corner: Box | None = None) -> Indices:
    """Those places of the `indices`, counted from the `corner` of a box if there is one."""
    picked = [each[place] for each, place in zip(indices, places, strict=True)]
    shifts = [span.start for span in corner] if corner else [0] * len(picked)
    return tuple(
        range(each.start - by, each.stop - by, each.step)
        if isinstance(each, range)
        else [index - by for index in each]
        for each, by in zip(picked, shifts, strict=True)
    )


def _part(piece: Piece, box: Box) -> Piece:
    """The part of a piece that lies in `box`, with its target relative to that."""
    places = _between(piece.target, box)
    return Piece(piece.reader, _picked(piece.source, places), _picked(piece.target, places, box))


def _read(piece: Piece, out: Array) -> int:
    reader, source, target = piece
    hull = tuple(range(each[0], each[-1] + 1) for each in source)
    steps = tuple(slice(e.start, e.stop, e.step) for e in target if isinstance(e, range))
    if shape_of(hull) == tuple(map(len, source)) and len(steps) == len(target):
        return reader.read(hull, out[steps])
    count, most = 0, max(_STRIDED_PIXELS // math.prod(reader.chunks), 1)
    for group in cell_groups(hull, reader.chunks, most):
        places = _between(source, group)
        if all(place.start < place.stop for place in places):
            pixels = np.empty(shape_of(group), reader.dtype)
            count += reader.read(group, pixels)
            out[np.ix_(*_picked(target, places))] = pixels[np.ix_(*_picked(source, places, group))]
    return count


class Member(Wrapped):
    """An image that is opened as `folder`, and whose pixels depend on all of `files`."""

    def __init__(self, inner: Reader, folder: Folder, files: Iterable[Folder]) -> None:
        super().__init__(inner)
        self.folder, self.name, self.fill = folder, str(folder), inner.fill
        self._files = {file: entry_of(file) for file in dict.fromkeys(files)}

    def read(self, box: Box, out: Array, gaps: list[Box] | None = None) -> int:
        return self.inner.read(box, out)

    def check(self) -> None:
        self.inner.check()
        for file, was in self._files.items():
            if entry_of(file)[1:3] != was[1:3]:
                raise ReadError(f"{file} has changed since it was opened.")

    def places(self) -> list[Folder]:
        return list(self._files)

    def listing(self, *_: Any, **__: Any) -> Any:
        return Reader.listing(self)

    def why_changes_are_hidden(self) -> str | None:
        return Reader.why_changes_are_hidden(self)

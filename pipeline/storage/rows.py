"""Rearrange the pixels of a box into rows, one for each chunk, and back, on the CPU."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box, shape_of
from pipeline.storage.batches import Bytes, Mask
from pipeline.storage.chunk_files import ChunkFiles


def in_place(files: ChunkFiles, box: Box, pixels: Array) -> Bytes | None:
    """The pixels as a single row, if they are exactly one chunk as it is stored."""
    is_chunk = pixels.shape == files.chunks and files.count(box) == 1 and files.order is None
    is_plain = pixels.flags.c_contiguous and pixels.dtype == files.dtype
    return pixels.reshape(1, -1).view(np.uint8) if is_chunk and is_plain else None


def to_rows(files: ChunkFiles, box: Box, pixels: Array) -> Bytes:
    if (rows := in_place(files, box, pixels)) is not None:
        return rows
    rows = np.empty((files.count(box), files.chunk_bytes), np.uint8)
    if rows.size > pixels.nbytes:
        rows.view(files.dtype)[...] = files.padding
    for in_rows, in_box in _views(files, box, rows, pixels):
        in_rows[...] = in_box
    return rows


def from_rows(files: ChunkFiles, box: Box, rows: Bytes, pixels: Array) -> None:
    for in_rows, in_box in _views(files, box, rows, pixels):
        in_box[...] = in_rows


def has_data(files: ChunkFiles, rows: Array) -> Mask:
    """Which rows need writing, because they hold other bits than the fill value's.

    With no fill value an absent chunk is undefined, so then all of them do.
    """
    if files.fill is None:
        return np.ones(len(rows), bool)
    fill = files.padding.view(f"u{files.dtype.itemsize}")
    bits = rows.view(fill.dtype)
    found = (bits[:, 0] != fill) | (bits[:, -1] != fill)
    return np.asarray(found if found.all() else (bits.min(1) != fill) | (bits.max(1) != fill))


def _views(
    files: ChunkFiles, box: Box, rows: Bytes, pixels: Array
) -> Iterator[tuple[Array, Array]]:
    """Yield views of the same pixels in the rows and in the box, which together cover the box.

    Each axis of the image becomes two axes of a view: which chunk, and where in that chunk.
    """
    counts, axes = shape_of(files.chunk_grid(box)), range(len(box))
    chunks = rows.view(files.dtype).reshape(*counts, *files.as_stored().chunks)
    inner = (len(box) + (files.order or axes).index(axis) for axis in axes)
    chunks = chunks.transpose([each for pair in zip(axes, inner, strict=True) for each in pair])
    for parts in itertools.product(*map(_parts, box, files.chunks)):
        in_rows = chunks[tuple(each for which, where, _ in parts for each in (which, where))]
        yield in_rows, pixels[tuple(part for *_, part in parts)].reshape(in_rows.shape)


def _parts(span: range, step: int) -> list[tuple[slice, slice, slice]]:
    """Cut a span into the end of a chunk, whole chunks, and the start of a chunk.

    Each part gives its chunks, the place within each of them, and its place in the span.
    """
    lead = span.start % step
    head = min(-lead % step, len(span))
    edges, parts = (0, head, head + (len(span) - head) // step * step, len(span)), []
    for start, stop in itertools.pairwise(edges):
        if start < stop:
            first, at = divmod(lead + start, step)
            count = math.ceil((stop - start) / step)
            where = slice(at, at + (stop - start) // count)
            parts.append((slice(first, first + count), where, slice(start, stop)))
    return parts

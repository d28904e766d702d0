"""Rearrange bytes on a GPU. These functions only queue their work on the lane."""

import math

import numpy as np
from numpy.typing import ArrayLike

from pipeline.backends.cuda.codecs.launching import launch
from pipeline.backends.cuda.kernel import WIDEST_ACCESS, by_value
from pipeline.backends.cuda.transfer import Lane
from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box, ceil_div, shape_of
from pipeline.storage.batches import Mask
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.frames import BloscFrame
from pipeline.util.native import Integers

_THREADS, _ITEMS, _MOST_AXES = 256, 4096, 32  # as in the kernels


def gather(lane: Lane, files: ChunkFiles, box: Box, pixels: Array, rows: Array) -> Mask:
    """Fill `rows` from `pixels`. When the lane settles, the result marks those with data."""
    return _move_rows("gather_rows", lane, files, box, pixels, rows, files.fill is None)


def scatter(
    lane: Lane, files: ChunkFiles, box: Box, pixels: Array, rows: Array, present: Mask
) -> None:
    """Fill `pixels` from the rows that are present, and elsewhere with the fill value."""
    _move_rows("scatter_rows", lane, files, box, pixels, rows, present)


def _move_rows(
    name: str, lane: Lane, files: ChunkFiles, box: Box, pixels: Array, rows: Array, marks: ArrayLike
) -> Mask:
    counts, item = shape_of(files.chunk_grid(box)), files.dtype.itemsize
    axes = [
        [chunk, counts[a], math.prod(counts[a + 1 :]), box[a].start % chunk, len(box[a]), stride]
        for a in files.order or range(len(box))
        for chunk, stride in [(files.chunks[a], pixels.strides[a])]
        if chunk > 1 or counts[a] > 1
    ] or [[1, 1, 1, 0, 1, item]]
    *outer, (chunk, count, apart, lead, length, stride) = axes
    word = item
    if stride == item:  # then several pixels can move as one word, if everything is aligned to it
        sizes = chunk * item, lead * item, length * item, *(axis[-1] for axis in outer)
        word = math.gcd(WIDEST_ACCESS, pixels.data.ptr, *sizes)
        step = word // item
        axes[-1] = [chunk // step, count, apart, lead // step, length // step, word]
    layout = np.zeros(5 + 6 * _MOST_AXES, np.int64)
    layout[:2].view(files.dtype)[...] = files.padding
    layout[2 : 5 + 6 * len(axes)] = word, rows.shape[1] // word, len(axes), *np.ravel(axes)
    table = _marks(lane, "rows", marks, len(rows))
    addresses = pixels.data.ptr, rows.data.ptr, table.ctypes.data
    blocks = len(rows) * ceil_div(rows.shape[1] // word, _ITEMS)
    launch("rows.cu", name, blocks, _THREADS, *addresses, by_value(layout))
    return table


def shuffle(
    lane: Lane, frame: BloscFrame, rows: Array, planes: Array, which: Mask, *, back: bool = False
) -> None:
    """Shuffle some of the rows into `planes` as the frame states, or go `back` from there."""
    items = frame.size // frame.typesize
    how = by_value([frame.typesize, items, frame.block // frame.typesize, frame.shuffles_bits])
    addresses = rows.data.ptr, planes.data.ptr, _marks(lane, "planes", which, len(rows)).ctypes.data
    name, blocks = "unshuffle" if back else "shuffle", len(rows) * ceil_div(items, _ITEMS)
    launch("blosc.cu", name, blocks, _THREADS, *addresses, how)


def copy_ranges(lane: Lane, sources: ArrayLike, sizes: ArrayLike, targets: ArrayLike) -> None:
    ranges = lane.table("ranges", sources, sizes, targets)
    launch("frames.cu", "copy_ranges", len(ranges), _THREADS, ranges.ctypes.data)


def write_words(lane: Lane, targets: Integers, values: Integers) -> None:
    """Write little-endian numbers of 32 bits to these addresses."""
    words, blocks = lane.table("words", targets, values), ceil_div(len(targets), _THREADS)
    launch("frames.cu", "write_words", blocks, _THREADS, words.ctypes.data, len(words))


def append_checksums(lane: Lane, sources: Integers, sizes: Integers) -> None:
    """Write the CRC-32C of each range of bytes directly after it."""
    ranges = lane.table("summed ranges", sources, sizes, sources + sizes)
    launch("frames.cu", "write_checksums", len(ranges), _THREADS, ranges.ctypes.data)


def _marks(lane: Lane, name: str, values: ArrayLike, count: int) -> Mask:
    marks: Mask = lane.on_host(f"marks of {name}", count).view(bool)
    marks[...] = values
    return marks

"""Reads the chunks of an HDF5 dataset.

Only one thread at a time can be in h5py. So it is just asked where the chunks lie, once in each
process, and they are read and decoded here. It decodes only the filters that are not the usual.
"""

import array
import functools
import math
import threading
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import (
    Box,
    box_text,
    ceil_div,
    cell_groups,
    cell_indices,
    folded,
    round_up,
    shape_of,
    slices,
    within,
)
from pipeline.errors import brief
from pipeline.formats.hdf5 import hdf5_files, hdf5_filters
from pipeline.formats.hdf5.hdf5_files import Found
from pipeline.formats.raw import read_raw, row_chunks
from pipeline.storage import Folder, streams, waiting
from pipeline.storage.batches import MOST_CHUNKS, Encoded, packed
from pipeline.storage.codecs import most_encoded
from pipeline.storage.folders import Entry, File, within_limit
from pipeline.storage.layout import check_limits
from pipeline.storage.reader import FileReader
from pipeline.util.native import Integers
from pipeline.util.transfers import watched

_GROUP_BYTES = 2**20  # Smaller chunks are decoded together, up to this size.
_GAP_BYTES = 2**12  # between two chunks that are read at once
_LARGE_BYTES = 2**22  # An uncompressed chunk above this size is read by rows.
_index_lock = threading.Lock()


def stored_dtype(dataset: Any) -> DType:
    """The dataset's dtype, in its byte order. Booleans and enumerations are their integers."""
    return np.dtype("uint8" if dataset.dtype == bool else dataset.dtype.str)


def fill_of(dataset: Any) -> Any:
    """The value of the parts that were never written."""
    from h5py import h5d

    stated = dataset.id.get_create_plist()
    is_filled = stated.get_fill_time() != h5d.FILL_TIME_NEVER and stated.fill_value_defined()
    return np.array(dataset.fillvalue if is_filled else 0, stored_dtype(dataset)).item()


def filters_of(dataset: Any) -> tuple[int, ...]:
    stated = dataset.id.get_create_plist()
    return tuple(stated.get_filter(number)[0] for number in range(stated.get_nfilters()))


class _DatasetReader(FileReader):
    def __init__(self, found: Found) -> None:
        dataset, self._stored = found.node, stored_dtype(found.node)
        chunks = dataset.chunks or row_chunks(dataset.shape, self._stored)
        super().__init__(found.file, dataset.shape, self._stored, chunks)
        self._path, self.fill, self._filters = found.path, fill_of(dataset), filters_of(dataset)
        if self._filters:
            check_limits(chunks, None, self.dtype, "Save the input with smaller {}.")

    def _by_library(self, box: Box, out: Array) -> None:

        with hdf5_files.opened(self.file) as root:
            dataset = root[self._path]
            # The library takes kilobytes for each chunk of a selection.
            for group in cell_groups(box, self.chunks, MOST_CHUNKS // 8):
                out[slices(within(group, box))] = dataset[slices(group)]


class LibraryReader(_DatasetReader):
    """Has h5py read the dataset, which works for any filter that it has, in one thread."""

    makes_copies = True

    def __init__(self, found: Found) -> None:
        import h5py

        super().__init__(found)
        if missing := [each for each in self._filters if not h5py.h5z.filter_avail(each)]:
            raise ValueError(
                f"it needs HDF5 filter {missing[0]}, which neither h5py nor hdf5plugin has. "
                "Set HDF5_PLUGIN_PATH to the folder of its plugin"
            )

    def read(self, box: Box, out: Array, gaps: list[Box] | None = None) -> int:
        with self.wrap_errors():
            self._by_library(box, out)
        return self.chunks_in(box)


class _Index(NamedTuple):
    """The chunks that are stored, sorted by their number in C order."""

    numbers: Integers
    offsets: Integers
    lengths: Integers
    skipped: Integers  # a bit for each filter that was not applied


@functools.lru_cache(maxsize=256)
def _index(file: Folder, entry: Entry, path: str) -> _Index:
    """Locate a dataset's chunks. `entry` is in the cache's key, so a changed file is reread."""
    found = array.array("q")
    with hdf5_files.opened(file) as root:
        dataset = root[path]
        shape, chunks = dataset.shape, dataset.chunks
        counts = tuple(map(ceil_div, shape, chunks))

        def add(chunk: Any) -> None:
            number = 0
            for start, step, count in zip(chunk.chunk_offset, chunks, counts, strict=True):
                if start >= step * count:  # left from when the dataset was larger
                    return
                number = number * count + start // step
            found.extend((number, chunk.byte_offset, chunk.size, chunk.filter_mask))

        dataset.id.chunk_iter(add)
    table = np.frombuffer(found, np.int64).reshape(-1, 4)
    order = np.argsort(table[:, 0], kind="stable")
    return _Index(*(column[order] for column in table.T))


class ChunksReader(_DatasetReader):
    """Reads chunks with the usual filters directly."""

    def __init__(self, found: Found) -> None:
        super().__init__(found)
        self._chunk, self._size = self.chunks, math.prod(self.chunks) * self.dtype.itemsize
        self._counts = tuple(map(ceil_div, self.shape, self._chunk))
        self._by_rows = not self._filters and self._size > _LARGE_BYTES
        if self._by_rows:
            self.chunks = row_chunks(self._chunk, self.dtype)
        self.makes_copies = self.file.is_remote or self._by_rows

    @staticmethod
    def suits(dataset: Any) -> bool:
        # If the only unlimited axis is not the first, the library may misplace the chunks that it
        # lists (seen in HDF5 2.0).
        is_listed = dataset.maxshape.count(None) != 1 or dataset.maxshape[0] is None
        filters = filters_of(dataset)
        if hdf5_filters.BITSHUFFLE in filters:
            _, settings, _ = dataset.id.get_create_plist().get_filter_by_id(hdf5_filters.BITSHUFFLE)
            if not hdf5_filters.is_usual_bitshuffle(
                settings, math.prod(dataset.chunks), dataset.dtype
            ):
                return False
        return is_listed and hdf5_filters.are_usual(filters)

    def read(self, box: Box, out: Array, gaps: list[Box] | None = None) -> int:
        most = min(max(_GROUP_BYTES // self._size, 1), MOST_CHUNKS)
        groups, is_remote = list(cell_groups(box, self._chunk, most)), self.file.is_remote
        with self.wrap_errors(), streams.opened(self.file) as file:
            with _index_lock:
                index = _index(self.file, self.entry, self._path)

            def read(group: Box) -> int:
                try:
                    return self._read_group(file, index, group, out[slices(within(group, box))])
                except (ValueError, RuntimeError) as error:
                    raise ValueError(f"a chunk in {box_text(group)}: {brief(error)}") from error

            each = watched(read, len(groups)) if is_remote else read
            return sum(waiting.for_each(each, groups, remote=is_remote))

    def _read_group(self, file: File, index: _Index, box: Box, out: Array) -> int:
        grid = cell_indices(box, self._chunk)
        numbers = np.ravel_multi_index(np.ix_(*grid), self._counts).ravel()
        places = np.searchsorted(index.numbers, numbers).clip(max=len(index.numbers) - 1)
        present = index.numbers[places] == numbers if len(index.numbers) else np.zeros(1, bool)
        if not present.any():
            out[...] = self.fill
            return 0
        _, offsets, lengths, skipped = (column[places[present]] for column in index)
        if self._by_rows:
            read_raw(
                file, int(offsets[0]), self._chunk, self._stored, folded(box, self._chunk), out
            )
            return 1
        within_limit(int(lengths.max()), most_encoded(self._size))
        if self._filters and ((lengths == self._size) & (skipped == 0)).any() and self._ends(box):
            # A writer can leave the chunks at the edges unfiltered, which only the library knows.
            self._by_library(box, out)
            return len(offsets)
        encoded = _fetched(file, offsets, lengths)
        if present.all() and not skipped.any():
            rows = self._decoded(encoded, 0)
        else:
            rows = np.full((len(numbers), math.prod(self._chunk)), self.fill, self._stored)
            for bits in np.unique(skipped):
                own = skipped == bits
                some = Encoded(encoded.data, encoded.starts[own], encoded.lengths[own])
                rows[np.flatnonzero(present)[own]] = self._decoded(some, int(bits))
        del encoded
        axes = range(len(box))
        blocks = rows.reshape(*shape_of(grid), *self._chunk)
        blocks = blocks.transpose([each for axis in axes for each in (axis, axis + len(box))])
        joined = blocks.reshape([len(n) * step for n, step in zip(grid, self._chunk, strict=True)])
        out[...] = joined[slices(folded(box, self._chunk))]
        return len(offsets)

    def _ends(self, box: Box) -> bool:
        """Whether the box touches a chunk that sticks out of the dataset."""
        spans = zip(box, self._chunk, self.shape, strict=True)
        return any(round_up(span.stop, step) > length for span, step, length in spans)

    def _decoded(self, encoded: Encoded, skipped: int) -> Array:
        applied = [each for bit, each in enumerate(self._filters) if not skipped >> bit & 1]
        return hdf5_filters.decode(applied, encoded, self._size, self.dtype).view(self._stored)


def _fetched(file: File, offsets: Integers, lengths: Integers) -> Encoded:
    """Read chunks, with one read for each run of them that lie together."""
    order = np.argsort(offsets)
    starts, ends = offsets[order], np.maximum.accumulate((offsets + lengths)[order])
    is_first = np.concatenate([[True], starts[1:] > ends[:-1] + _GAP_BYTES])
    firsts = starts[is_first]
    sizes = ends[np.roll(is_first, -1)] - firsts
    runs = zip(firsts.tolist(), sizes.tolist(), strict=True)
    data = b"".join([streams.exactly(file, *run) for run in runs])
    places = np.empty_like(offsets)
    places[order] = starts + (packed(sizes) - firsts)[np.cumsum(is_first) - 1]
    return Encoded(np.frombuffer(data, np.uint8), places, lengths)

"""Read pixels that are stored just as they lie in memory: .npy and uncompressed TIFF."""

import itertools
import math

import numpy as np

from pipeline.core import dtypes
from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import Box, Shape, grown, slices
from pipeline.core.metadata import Metadata
from pipeline.formats.source import Source
from pipeline.storage import Disk, Folder, Reader, streams
from pipeline.storage.files import LocalFile
from pipeline.storage.folders import File
from pipeline.storage.reader import FileReader, Rearranged
from pipeline.util.transfers import watched

NPY_START = b"\x93NUMPY"
_CHUNK_BYTES = 2**18  # large enough to be worth a request
_MAX_WASTE, _SMALL_BYTES, _LARGE_BYTES = 4, 2**14, 2**16


class RawReader(FileReader):
    def __init__(self, file: Folder, offset: int, shape: Shape, dtype: DType) -> None:
        super().__init__(file, shape, dtype, row_chunks(shape, dtype))
        self._offset, self._stored = offset, dtype
        self.makes_copies = not isinstance(file, Disk)
        if (end := offset + math.prod(shape) * dtype.itemsize) > self.entry.size:
            raise ValueError(f"it is cut short: {self.entry.size:,} bytes, of at least {end:,}")

    def read(self, box: Box, out: Array, gaps: list[Box] | None = None) -> int:
        with self.wrap_errors(), streams.opened(self.file) as file:
            read_raw(file, self._offset, self.shape, self._stored, box, out, is_batch=True)
        return self.chunks_in(box)


def row_chunks(shape: Shape, dtype: DType) -> Shape:
    lengths = tuple(max(length, 1) for length in shape)
    return tuple(
        map(min, grown((1,) * len(shape), lengths, _CHUNK_BYTES // dtype.itemsize), lengths)
    )


def read_raw(
    file: File,
    offset: int,
    shape: Shape,
    dtype: DType,
    box: Box,
    out: Array,
    *,
    is_batch: bool = False,
) -> None:
    """Read `box` into `out`, in few contiguous reads that do not waste many bytes.

    If the box `is_batch`, and not just a part of one, those reads count as its progress.
    """
    strides = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
    wanted = [math.prod(out.shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
    # On a disk, reads are cheap. They stay small, and waste nothing unless they would be tiny.
    is_local = isinstance(file, LocalFile)
    enough, most = (_LARGE_BYTES, 2 * _CHUNK_BYTES) if is_local else (math.inf, math.inf)
    cut = next(
        axis
        for axis, (stride, own) in enumerate(zip(strides, wanted, strict=True))
        if stride <= min(own if own >= enough else max(_MAX_WASTE * own, _SMALL_BYTES), most)
    )
    step = max(int(min(most / max(strides[cut], 1), len(box[cut]))), 1)

    def read(index: Shape) -> None:
        *outer, first = index
        count = min(step, len(box[cut]) - first)
        corner = [span[i] for span, i in zip(box, index, strict=False)]
        start = offset + sum(i * stride for i, stride in zip(corner, strides, strict=False))
        data = streams.exactly(file, start, count * strides[cut])
        run = np.frombuffer(data, dtype).reshape(count, *shape[cut + 1 :])
        out[*outer, first : first + count] = run[:, *slices(box[cut + 1 :])]

    runs = [*map(range, out.shape[:cut]), range(0, len(box[cut]), step)]
    each = watched(read, math.prod(map(len, runs))) if is_batch else read
    for index in itertools.product(*runs):
        each(index)


def open_npy(file: Folder) -> Source:
    with streams.streamed(file) as stream:
        npy = np.lib.format
        is_first = npy.read_magic(stream) == (1, 0)
        read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, is_fortran, dtype = read(stream)
        offset = stream.tell()
    dtypes.supported(dtype, "The image's dtype")
    reader: Reader = RawReader(file, offset, shape[::-1] if is_fortran else shape, dtype)
    if is_fortran:
        reader = Rearranged(reader, shape, range(len(shape))[::-1])
    return Source(reader, metadata=Metadata("NumPy"))

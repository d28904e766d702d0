"""Read pixels that are stored just as they lie in memory: .npy and uncompressed TIFF."""

import itertools
import math

import numpy as np

from pipeline.core import dtypes
from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import Box, Shape, grown, slices
from pipeline.core.metadata import Metadata
from pipeline.formats.source import Source
from pipeline.storage import Folder, Reader, streams
from pipeline.storage.files import LocalFile
from pipeline.storage.folders import File
from pipeline.storage.reader import FileReader, Rearranged
from pipeline.util.transfers import watched

NPY_START = b"\x93NUMPY"
_CHUNK_BYTES = 2**18  # large enough to be worth a request
_MAX_WASTE, _SMALL_BYTES, _LARGE_BYTES = 4, 2**14, 2**16


class RawReader(FileReader):
    makes_copies = True

    def __init__(self, file: Folder, offset: int, shape: Shape, dtype: DType) -> None:
        super().__init__(file, shape, dtype, row_chunks(shape, dtype))
        self._offset, self._stored = offset, dtype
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
    """Read `box` into `out`, in as few contiguous reads as possible without wasting many bytes.

    If the box `is_batch`, and not just a part of one, those reads count as its progress.
    """
    strides = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
    wanted = [math.prod(out.shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
    # On a disk, a read of this size costs more for its bytes than for the call.
    enough = _LARGE_BYTES if isinstance(file, LocalFile) else math.inf
    cut = next(
        axis
        for axis, (stride, own) in enumerate(zip(strides, wanted, strict=True))
        if stride <= (own if own >= enough else max(_MAX_WASTE * own, _SMALL_BYTES))
    )

    def read(index: Shape) -> None:
        corner = [*(span[i] for span, i in zip(box, index, strict=False)), box[cut].start]
        start = offset + sum(i * stride for i, stride in zip(corner, strides, strict=False))
        data = streams.exactly(file, start, len(box[cut]) * strides[cut])
        run = np.frombuffer(data, dtype).reshape(len(box[cut]), *shape[cut + 1 :])
        out[index] = run[:, *slices(box[cut + 1 :])]

    each = watched(read, math.prod(out.shape[:cut])) if is_batch else read
    for index in itertools.product(*map(range, out.shape[:cut])):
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

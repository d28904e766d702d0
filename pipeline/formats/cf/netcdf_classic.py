"""The variables of a classic NetCDF file: CDF-1, CDF-2 with 64-bit offsets, or CDF-5.

The header is parsed here, since only it says where the values lie and how long the file must be.
netCDF's own library reads what is missing as zeros. SciPy reads only from a disk, and fails on
CDF-5 and on some files with one record variable.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import Box, Shape, round_up
from pipeline.formats.cf.variables import MOST_BYTES, InFile, Variable, as_json
from pipeline.formats.raw import RawReader, read_raw, row_chunks
from pipeline.storage import Folder, Reader, streams
from pipeline.storage.reader import FileReader, entry_of

STARTS = b"CDF\x01", b"CDF\x02", b"CDF\x05"
_TYPES = "i1", "S1", "i2", "i4", "f4", "f8", "u1", "u2", "u4", "i8", "u8"  # by their codes, from 1


@dataclass(frozen=True)
class _Classic(InFile):
    offset: int
    stride: int  # the bytes from one index along the first axis to the next

    def reader(self) -> Reader:
        stored, shape = self.dtype.newbyteorder(">"), self.shape or (1,)
        if self.stride == _bytes_of(shape[1:], stored):
            return RawReader(self.file, self.offset, shape, stored)
        return _RecordReader(self.file, self.offset, self.stride, shape, stored)


class _RecordReader(FileReader):
    """Reads a variable along the unlimited dimension, whose records alternate with others'."""

    makes_copies = True

    def __init__(self, file: Folder, offset: int, stride: int, shape: Shape, dtype: DType) -> None:
        super().__init__(file, shape, dtype, (1, *row_chunks(shape, dtype)[1:]))
        self._offset, self._stride, self._stored = offset, stride, dtype

    def read(self, box: Box, out: Array, gaps: list[Box] | None = None) -> int:
        shape, part = (1, *self.shape[1:]), (range(1), *box[1:])
        with self.wrap_errors(), streams.opened(self.file) as file:
            for index, record in enumerate(box[0]):
                offset = self._offset + record * self._stride
                read_raw(file, offset, shape, self._stored, part, out[index : index + 1])
        return self.chunks_in(box)


class _Header:
    """Reads the items of a header in turn. All are big-endian, and padded to four bytes."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        self._stream, self._size = stream, size
        version = self._take(4)[3]
        self.count_bytes, self.offset_bytes = 8 if version == 5 else 4, 4 if version == 1 else 8

    def _take(self, length: int) -> bytes:
        _check_length(self._size, self._stream.tell() + length)
        if length > MOST_BYTES:
            raise ValueError("its header is damaged")
        return self._stream.read(round_up(length, 4))[:length]

    def number(self, length: int | None = None) -> int:
        return int.from_bytes(self._take(length or self.count_bytes))

    def name(self) -> str:
        return self._take(self.number()).decode(errors="replace")

    def dtype(self) -> DType:
        if not 0 < (code := self.number(4)) <= len(_TYPES):
            raise ValueError("its header is damaged")
        return np.dtype(f">{_TYPES[code - 1]}")

    def items(self) -> range:
        """Begin a list. Its tag says of what, which the order of the lists says too."""
        self.number(4)
        return range(self.number())

    def attributes(self) -> dict[str, Any]:
        found = {}
        for _ in self.items():
            name, dtype = self.name(), self.dtype()
            data = self._take(self.number() * dtype.itemsize)
            values = as_json(data.rstrip(b"\0") if dtype == "S1" else np.frombuffer(data, dtype))
            found[name] = values[0] if len(values) == 1 else values
        return found


def _check_length(size: int, needed: int) -> None:
    if needed > size:
        raise ValueError(f"it is cut short: {size:,} bytes, of at least {needed:,}")


def contents(file: Folder) -> tuple[dict[str, Variable], dict[str, Any]]:
    """Return the file's variables and its own attributes."""
    size, found, by_record = entry_of(file).size, dict[str, _Classic](), list[str]()
    with streams.streamed(file) as stream:
        header = _Header(stream, size)
        records = header.number()
        dimensions = [(header.name(), header.number()) for _ in header.items()]
        attributes = header.attributes()
        for _ in header.items():
            name, own = header.name(), [dimensions[header.number()] for _ in range(header.number())]
            stated, dtype = header.attributes(), header.dtype().newbyteorder("=")
            header.number()  # its size, which is cut off at 4 GiB
            # The unlimited dimension has the length 0, and comes first.
            dims, shape = tuple(n for n, _ in own), tuple(length or records for _, length in own)
            offset, stride = header.number(header.offset_bytes), _bytes_of(shape[1:], dtype)
            found[name] = _Classic(dims, shape, dtype, stated, file, offset, stride)
            by_record += [name] * bool(own and not own[0][1])
    if len(by_record) > 1:  # a single variable's records are not padded
        stride = sum(round_up(found[name].stride, 4) for name in by_record)
        found |= {name: dataclasses.replace(found[name], stride=stride) for name in by_record}
    for each in (each for each in found.values() if all(each.shape)):
        last = each.offset + each.stride * (math.prod(each.shape[:1]) - 1)
        _check_length(size, last + _bytes_of(each.shape[1:], each.dtype))
    return dict(found), attributes


def _bytes_of(shape: Shape, dtype: DType) -> int:
    return math.prod(shape) * dtype.itemsize

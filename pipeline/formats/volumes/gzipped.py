"""Reads raw pixels from a file that may be gzipped as a whole, such as a .nii.gz or a .map.gz.

A gzip stream can only be decoded from its start. So each process goes through it once, which also
verifies its checksum, and keeps the decoder's state at points from which later reads go on.
"""

import bisect
import contextlib
import functools
import math
import threading
import zlib
from typing import Any, NamedTuple

from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import Box, Shape, grown
from pipeline.formats.raw import RawReader, read_raw
from pipeline.storage import Folder, Reader, streams
from pipeline.storage.folders import Entry, File
from pipeline.storage.reader import FileReader

GZIP_START = b"\x1f\x8b"
_GZIP = 16 + zlib.MAX_WBITS
_MOST_POINTS = 512  # each holds about 60 kB
_LEAST_APART, _MOST_CHUNK_BYTES = 2**20, 2**23
_FETCHED, _FED, _PIECE = 2**20, 2**14, 2**18  # bytes that are read, decoded and given at a time
_points_lock = threading.Lock()


def unpacked_start(start: bytes) -> bytes:
    """The first bytes of a file's content, from the first bytes of the file."""
    with contextlib.suppress(zlib.error):
        return zlib.decompressobj(_GZIP).decompress(start, 4096)
    return start


def raw_reader(file: Folder, offset: int, shape: Shape, dtype: DType, *, is_packed: bool) -> Reader:
    return (_GzipReader if is_packed else RawReader)(file, offset, shape, dtype)


class _Point(NamedTuple):
    unpacked: int
    packed: int
    stream: Any


class _Content:
    """The content of a gzipped file, as a `File` that is fastest when it is read forwards."""

    version = None

    def __init__(self, file: File, points: list[_Point], size: int) -> None:
        self._file, self._points, self.size = file, points, size
        self._go_to(points[0])

    def _go_to(self, point: _Point) -> None:
        self.unpacked, self._packed, self._stream = (
            point.unpacked,
            point.packed,
            point.stream.copy(),
        )
        self._fetched = memoryview(b"")

    def point(self) -> _Point:
        return _Point(self.unpacked, self._packed, self._stream.copy())

    def take(self, most: int) -> bytes:
        """Decode up to `most` more bytes. There are none only at the file's end."""
        while True:
            if not self._fetched and (length := min(_FETCHED, self._file.size - self._packed)):
                self._fetched = memoryview(streams.exactly(self._file, self._packed, length))
            fed = self._fetched[:_FED]
            if self._stream.eof:
                if not fed or not fed[0]:  # Zeros may pad the file.
                    return b""
                self._stream = zlib.decompressobj(_GZIP)  # as bgzip writes, one after another
            piece: bytes = self._stream.decompress(fed, min(most, _PIECE))
            stream = self._stream
            used = len(fed) - len(stream.unused_data if stream.eof else stream.unconsumed_tail)
            self._fetched, self._packed = self._fetched[used:], self._packed + used
            self.unpacked += len(piece)
            if piece:
                return piece
            if not (fed or stream.eof):
                raise ValueError("it is cut short: its gzip stream does not end")

    def read(self, offset: int, length: int) -> bytes:
        point = self._points[bisect.bisect(self._points, offset, key=lambda p: p.unpacked) - 1]
        if not point.unpacked <= self.unpacked <= offset:
            self._go_to(point)
        while self.unpacked < offset and self.take(offset - self.unpacked):
            pass
        pieces, end = [], offset + length
        while self.unpacked < end and (piece := self.take(end - self.unpacked)):
            pieces.append(piece)
        return b"".join(pieces)


def _apart(size: int) -> int:
    return max(size // _MOST_POINTS, _LEAST_APART)


@functools.lru_cache(maxsize=4)
def _points(place: Folder, entry: Entry, size: int) -> list[_Point]:
    """Find the points in the first `size` bytes. `entry` is in the key of the cache."""
    points = [_Point(0, 0, zlib.decompressobj(_GZIP))]
    with streams.opened(place) as file:
        content = _Content(file, points, size)
        while content.take(_PIECE):
            if points[-1].unpacked + _apart(size) <= content.unpacked < size:
                points.append(content.point())
    if content.unpacked < size:
        raise ValueError(f"it is cut short: it holds {content.unpacked:,} bytes of {size:,}")
    return points


class _GzipReader(FileReader):
    makes_copies = True

    def __init__(self, file: Folder, offset: int, shape: Shape, dtype: DType) -> None:
        self._offset, self._stored = offset, dtype
        self._size = offset + math.prod(shape) * dtype.itemsize
        pixels = min(_apart(self._size), _MOST_CHUNK_BYTES) // dtype.itemsize
        chunks = tuple(map(min, grown((1,) * len(shape), shape, pixels), shape))
        super().__init__(file, shape, dtype, chunks)

    def read(self, box: Box, out: Array, gaps: list[Box] | None = None) -> int:
        with self.wrap_errors(), streams.opened(self.file) as file:
            with _points_lock:
                points = _points(self.file, self.entry, self._size)
            content = _Content(file, points, self._size)
            read_raw(content, self._offset, self.shape, self._stored, box, out, is_batch=True)
        return self.chunks_in(box)

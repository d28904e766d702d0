"""The parts of a CZI file that pylibCZIrw does not show: where its subblocks lie, and its times.

The file is a chain of segments, as Zeiss's "ZISRAW (CZI) File Format" describes.
"""

import struct
from typing import Any

import numpy as np

from pipeline.core.dtypes import Array
from pipeline.storage import streams
from pipeline.storage.folders import File

START = b"ZISRAWFILE\0"

_SEGMENT = struct.Struct("<16xq8x")  # the length of what follows
# The offsets of the subblocks' directory, of the XML and of the attachments' directory.
_FILE = struct.Struct("<84xqq4xq")
_SUBBLOCK = struct.Struct("<6xqi10xi")  # its offset, its file's number and its count of dimensions
_DIMENSION = struct.Struct("<4s4xi8x")  # its letter and length
_ATTACHMENT = struct.Struct("<12xq28x80s")  # its offset and name
_COUNT = struct.Struct("<i")
_BEFORE_SUBBLOCKS, _BEFORE_ATTACHMENTS, _BEFORE_DATA = 128, 256, 256  # bytes, within a segment


def _fields(file: File, offset: int, layout: struct.Struct) -> tuple[Any, ...]:
    return layout.unpack(streams.exactly(file, offset, layout.size))


def _contents(file: File, segment: int) -> bytes:
    return streams.exactly(file, segment + _SEGMENT.size, *_fields(file, segment, _SEGMENT))


def check(file: File) -> None:
    """Refuse a file that is cut short, or of which libCZI would read the wrong pixels."""
    directory, *others = _fields(file, 0, _FILE)
    if not directory:
        raise ValueError("it is cut short or still being written: it has no table of contents")
    data, at, last = _contents(file, directory), _BEFORE_SUBBLOCKS, max(others)
    for _ in range(*_COUNT.unpack_from(data)):
        offset, part, count = _SUBBLOCK.unpack_from(data, at)
        if part:
            raise ValueError("it is split into several files. Save it as one")
        start, last = at + _SUBBLOCK.size, max(last, offset)
        at = start + max(count, 0) * _DIMENSION.size
        for letter, length in _DIMENSION.iter_unpack(data[start:at]):
            if length > 1 and letter[:1] not in b"XYM":
                raise ValueError("its subblocks hold several planes each, as a line scan's do")
    (length,) = _fields(file, last, _SEGMENT)
    streams.exactly(file, last + _SEGMENT.size + length - 1, 1)


def times(file: File) -> Array:
    """Return the seconds at which the time points were taken. It is empty if none is stated."""
    if directory := _fields(file, 0, _FILE)[-1]:
        data = _contents(file, directory)
        listed = data[_BEFORE_ATTACHMENTS:][: _COUNT.unpack_from(data)[0] * _ATTACHMENT.size]
        for offset, name in _ATTACHMENT.iter_unpack(listed):
            if name.startswith(b"TimeStamps\0"):
                stamps = _contents(file, offset)[_BEFORE_DATA:]  # its size, a count, and the times
                return np.frombuffer(stamps, "<f8", _COUNT.unpack_from(stamps, 4)[0], 8)
    return np.empty(0)

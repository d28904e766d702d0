"""A folder inside a zip file."""

import bisect
import contextlib
import dataclasses
import functools
import struct
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from pipeline.storage import streams
from pipeline.storage.folders import Entry, File, Folder, within_limit
from pipeline.storage.read_only import ReadOnly
from pipeline.storage.reader import entry_of

_HEADER = struct.Struct("<26xHH")  # a member's local header: the lengths of two variable fields
_MAX_PACKED_BYTES = 2**31  # the largest member that is read whole or decompressed
_MAX_HELD_BYTES = 2**23  # up to this size, a member is kept decompressed between reads
_STEP = 2**20  # bytes of a larger member that are decompressed at a time
_MAX_SEEK_POINTS = 128  # each holds a copy of the decompressor, about 40 kB
_FED = 2**14  # compressed bytes at a time, since such a copy also keeps those that are unused


@dataclass(frozen=True)
class Zipped(ReadOnly):
    archive: Folder
    version: Entry  # the archive's entry when it was opened
    path: str = ""

    @classmethod
    def of(cls, archive: Folder) -> "Zipped":
        return cls(archive, entry_of(archive))

    def __str__(self) -> str:
        return f"{self.archive}/{self.path}".removesuffix("/")

    def __truediv__(self, name: str) -> "Zipped":
        return dataclasses.replace(self, path=f"{self.path}/{name}".strip("/"))

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2] or self.archive.name

    @property
    def parent(self) -> Folder:
        above = dataclasses.replace(self, path=self.path.rpartition("/")[0])
        return above if self.path else self.archive

    @property
    def is_remote(self) -> bool:
        return self.archive.is_remote

    def resolved(self) -> "Zipped":
        return dataclasses.replace(self, archive=self.archive.resolved())

    def link_targets(self) -> Iterator[Folder]:
        return self.archive.link_targets()

    def exists(self) -> bool:
        return bool(self.entry() or next(self.entries(), None))

    def entry(self) -> Entry | None:
        member = self._members[0].get(self.path)
        when = self.version.modified
        return Entry(self.name, member.file_size, member.CRC, when) if member else None

    def entries(self) -> Iterator[Entry]:
        (members, names), start = self._members, f"{self.path}/".lstrip("/")
        for number in range(bisect.bisect_left(names, start), len(names)):
            if not names[number].startswith(start):
                return
            key, member = names[number][len(start) :], members[names[number]]
            yield Entry(key, member.file_size, member.CRC, self.version.modified)

    @contextlib.contextmanager
    def opened(self, key: str) -> Iterator[File | None]:
        if (member := self._members[0].get((self / key).path)) is None:
            yield None
            return
        with streams.opened(self.archive) as file:
            if file.size != self.version.size:
                raise ValueError("the zip file has changed since it was opened")
            yield _Member(file, member)

    @property
    def _members(self) -> tuple[dict[str, zipfile.ZipInfo], list[str]]:
        return _members(self.archive, self.version)


@functools.lru_cache(maxsize=8)
def _members(archive: Folder, version: Entry) -> tuple[dict[str, zipfile.ZipInfo], list[str]]:
    """Return the archive's members by name, and their sorted names.

    Of two members with one name, the later wins. Names that lead out of the archive are ignored.
    """
    with streams.streamed(archive) as stream, zipfile.ZipFile(stream) as opened:
        members = {each.filename.removeprefix("./"): each for each in opened.infolist()}
    members = {k: each for k, each in members.items() if not {"", ".."} & set(k.split("/"))}
    return members, sorted(members)


class _Member:
    """One file in the archive. It is read directly, since zipfile makes threads take turns."""

    version = None

    def __init__(self, file: File, about: zipfile.ZipInfo) -> None:
        if about.flag_bits & 1 or about.compress_type not in (0, zipfile.ZIP_DEFLATED):
            raise ValueError("it is encrypted, or packed by another method than deflate")
        self._file, self._about, self.size = file, about, about.file_size
        between = _HEADER.unpack(streams.exactly(file, about.header_offset, _HEADER.size))
        self._start = about.header_offset + _HEADER.size + sum(between)

    def read(self, offset: int, length: int) -> bytes:
        length = max(min(length, self.size - offset), 0)
        is_packed = self._about.compress_type
        if length == self.size or (is_packed and self.size <= _MAX_HELD_BYTES):
            return self._whole[offset : offset + length]
        if not is_packed:
            return streams.exactly(self._file, self._start + offset, length)
        mark = self._seek_points[
            bisect.bisect_right(self._seek_points, offset, key=lambda m: m.unpacked) - 1
        ]
        pieces, start = [], mark.unpacked
        for piece, _, _ in self._inflated(mark):
            pieces.append(piece[max(offset - start, 0) : offset + length - start])
            if (start := start + len(piece)) >= offset + length:
                break
        return b"".join(pieces)

    @functools.cached_property
    def _seek_points(self) -> list["_SeekPoint"]:
        """Seek points into the deflate stream, found in one pass that also verifies the CRC."""
        within_limit(self.size, _MAX_PACKED_BYTES)
        marks, size, crc = [_SeekPoint(0, 0, zlib.decompressobj(-zlib.MAX_WBITS))], 0, 0
        for piece, packed, stream in self._inflated(marks[0]):
            size, crc = size + len(piece), zlib.crc32(piece, crc)
            if size > self.size:
                break
            if size - marks[-1].unpacked > self.size // _MAX_SEEK_POINTS:
                marks.append(_SeekPoint(size, packed, stream.copy()))
        self._check(size, crc)
        return marks

    def _inflated(self, mark: "_SeekPoint") -> Iterator[tuple[bytes, int, Any]]:
        """Decompress from `mark` on. Yield each piece, the compressed offset and the stream."""
        packed, stream, rest = mark.packed, mark.stream.copy(), memoryview(b"")
        while not stream.eof:
            if not rest and (length := min(_STEP, self._about.compress_size - packed)):
                rest = memoryview(streams.exactly(self._file, self._start + packed, length))
            piece = stream.decompress(fed := rest[:_FED], _STEP)
            if not (piece or rest):
                return
            used = len(fed) - len(stream.unconsumed_tail)
            packed, rest = packed + used, rest[used:]
            yield piece, packed, stream

    @functools.cached_property
    def _whole(self) -> bytes:
        within_limit(self.size, _MAX_PACKED_BYTES)
        data = streams.exactly(self._file, self._start, self._about.compress_size)
        if self._about.compress_type:
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, self.size + 1)
        self._check(len(data), zlib.crc32(data))
        return data

    def _check(self, size: int, crc: int) -> None:
        if (size, crc) != (self.size, self._about.CRC):
            raise ValueError("it is damaged: its checksum in the zip file does not match")


class _SeekPoint(NamedTuple):
    """A seek point in a deflated member: its two offsets, and the decompressor's state there."""

    unpacked: int
    packed: int
    stream: Any

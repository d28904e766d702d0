"""Read Nikon's ND2. The library nd2 parses the file, and the frames are read from where it says.

A frame holds all the channels, interleaved. Frames are numbered through the experiment's loops.
"""

import contextlib
import functools
import math
import struct
import zlib
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from pipeline.core import units
from pipeline.core.dtypes import Array
from pipeline.core.geometry import slices
from pipeline.core.metadata import Metadata
from pipeline.core.units import Length
from pipeline.formats.entry import Format, Request
from pipeline.formats.raw import row_chunks
from pipeline.formats.source import UNUSABLE_POSITION, Source
from pipeline.formats.vendors import microscopes
from pipeline.formats.vendors.microscopes import PlaneReader
from pipeline.internals.nd2_chunks import chunk_offsets
from pipeline.storage import Folder, streams
from pipeline.storage.codecs import most_encoded
from pipeline.storage.folders import Entry, File, within_limit
from pipeline.storage.reader import entry_of

REST = "the rest of the ND2 metadata, such as the instrument, regions and binary layers"

_START, _OLD_START = b"\xda\xce\xbe\x0a", b"\0\0\0\x0cjP  "
_END = b"ND2 CHUNK MAP SIGNATURE 0000001!"  # it is followed by the offset of the table of contents
_HEADER = struct.Struct("<4sIQ")  # `_START`, and the lengths of the chunk's name and of its data
_FRAME, _TIMES = b"ImageDataSeq|", b"CustomData|AcqTimesCache!"
_STAMP_BYTES = 8  # a frame starts with its time
_AXES = {"TimeLoop": "t", "NETimeLoop": "t", "ZStackLoop": "z", "XYPosLoop": "position"}


@contextlib.contextmanager
def _opened(file: Folder) -> Iterator[Any]:
    import nd2

    with streams.streamed(file) as stream, nd2.ND2File(cast("Any", stream)) as opened:
        yield opened


@functools.lru_cache(maxsize=16)
def _contents(file: Folder, entry: Entry) -> dict[bytes, int]:
    """Return each chunk's offset. `entry` is in the cache's key, so a changed file is reread."""
    with _opened(file) as opened:
        return chunk_offsets(opened)


def _data_of(file: File, name: bytes, offset: int) -> tuple[int, int]:
    """Return the offset and length of a chunk's data, having checked that it is that chunk."""
    header = streams.exactly(file, offset, _HEADER.size + len(name))
    start, name_bytes, length = _HEADER.unpack_from(header)
    if start != _START or not header.endswith(name):
        raise ValueError(f"it is damaged: {name.decode()[:-1]} is not where the file says")
    return offset + _HEADER.size + name_bytes, length


class _Frames(PlaneReader):
    # The number of the first frame, and how far it advances with t and with z.
    numbering: tuple[int, int, int]

    def chunk(self, t: int, z: int) -> tuple[bytes, int | None]:
        """Return the name of a frame's chunk, and its offset unless it was never recorded."""
        first, by_t, by_z = self.numbering
        name = b"%s%d!" % (_FRAME, first + t * by_t + z * by_z)
        return name, _contents(self.file, self.entry).get(name)


class _Recorded(_Frames):
    def plane(self, file: File, t: int, c: int, z: int, rows: range, columns: range) -> Array:
        return np.full((1, 1, 1, 1), self.chunk(t, z)[1] is not None, np.uint8)


class _Pixels(_Frames):
    def __init__(self, file: Folder, opened: Any, frames: int, planes: int) -> None:
        stated, dtype = opened.attributes, opened.dtype
        if stated.compressionType == "lossy":
            raise ValueError("no library decodes its lossy compression")
        counts = {each.volume.componentCount for each in opened.metadata.channels}
        depth, height, width = stated.componentCount, stated.heightPx, stated.widthPx
        samples = 3 if counts == {3} else 1
        if counts - {samples}:
            raise ValueError("its channels are not all grey or all RGB")
        self._strides = stated.widthBytes, depth * dtype.itemsize
        if stated.widthBytes < width * self._strides[1] or depth % samples:
            raise ValueError("it is damaged: its rows are too short for its pixels")
        self._is_compressed = stated.compressionType == "lossless"
        rows = height if self._is_compressed else row_chunks((height, width * depth), dtype)[0]
        shape = frames, depth // samples, planes, height, width, samples
        # Nikon stores blue first, though nd2 labels it red.
        super().__init__(file, shape, dtype, (1, shape[1], 1, rows, width, samples), (2, 1, 0))

    def plane(self, file: File, t: int, c: int, z: int, rows: range, columns: range) -> Array:
        _, channels, _, height, width, samples = self.shape
        name, offset = self.chunk(t, z)
        if offset is None:
            return np.zeros((channels, 1, 1, samples), self.dtype)
        start, length = _data_of(file, name, offset)
        start, length = start + _STAMP_BYTES, length - _STAMP_BYTES
        size, depth = height * self._strides[0], channels * samples
        if self._is_compressed:
            data = streams.exactly(file, start, within_limit(length, most_encoded(size)))
            inflating = zlib.decompressobj()
            data = inflating.decompress(data, size + 1)
            if len(data) != size or not inflating.eof:
                raise ValueError(f"it is damaged: {name.decode()[:-1]} does not hold one frame")
            strides = *self._strides, self.dtype.itemsize
            frame: Array = np.ndarray((height, width, depth), self.dtype, data, strides=strides)
            pixels = frame[slices((rows, columns))]
        elif length < size:
            raise ValueError(f"it is damaged: {name.decode()[:-1]} is shorter than a frame")
        else:
            pixels = microscopes.read_rows(
                file, start, self._strides, self.dtype, rows, columns, depth
            )
        return np.moveaxis(pixels.reshape(len(rows), len(columns), channels, samples), 2, 0)


def open_nd2(request: Request) -> Source:
    if request.start.startswith(_OLD_START):
        raise ValueError(
            "it is in the old kind of ND2, which is made of JPEG 2000. Save it again with a "
            "current NIS-Elements"
        )
    with streams.opened(request.place) as file:
        if streams.exactly(file, max(file.size - len(_END) - 8, 0), len(_END)) != _END:
            raise ValueError("it is cut short or still being written: it has no table of contents")
    with _opened(request.place) as opened:
        return _open_image(request, opened)


def _open_image(request: Request, opened: Any) -> Source:
    place, loops = request.place, _loops(opened)
    counts = {word: loop.count for word, loop in loops.items()}
    steps = {word: math.prod(list(counts.values())[n + 1 :]) for n, word in enumerate(counts)}
    contents, planned = _contents(place, entry_of(place)), math.prod(counts.values())
    stored = np.array([int(n[len(_FRAME) : -1]) for n in contents if n.startswith(_FRAME)], int)
    if (stored >= planned).any():
        raise ValueError(
            f"it holds {len(stored):,} frames, but its experiment accounts for {planned:,}, so "
            "their order is in doubt"
        )
    images = _images(loops)
    number = microscopes.choose(request, "an ND2 file", [name for name, _ in images])
    name, at = images[number]
    is_own = np.ones(len(stored), bool)
    for word, index in at.items():
        is_own &= stored // steps[word] % counts[word] == index
    if not len(own := np.sort(stored[is_own])):
        raise ValueError("none of the image's frames was recorded")
    frames, depth = counts.get("t", 1), counts.get("z", 1)
    reader, recorded, notes = _Pixels(place, opened, frames, depth), None, []
    first = sum(steps[word] * index for word, index in at.items())
    reader.numbering = first, steps.get("t", 0), steps.get("z", 0)
    if missing := frames * depth - len(own):
        recorded = _Recorded(place, (frames, 1, depth, 1, 1, 1), np.dtype("uint8"), (1,) * 6)
        recorded.numbering = reader.numbering
        notes.append(f"{missing:,} of its {frames * depth:,} frames are missing, and are holes.")
    metadata = _metadata(opened, tuple(notes))
    if frames > 1:
        starts = own[own // steps.get("z", 1) % depth == 0]  # the first frame of each z stack
        times = _times(place, contents)
        period = getattr(loops["t"].parameters, "periodMs", None)
        taken = times[starts[starts < len(times)]]
        metadata = microscopes.with_times(metadata, taken, units.seconds(period, "ms"))
    return microscopes.source(request, number, name, reader, metadata, recorded)


def _loops(opened: Any) -> dict[str, Any]:
    """Return the loops from the outermost in. Those named t and z become axes."""
    loops: dict[str, Any] = {}
    for level, loop in enumerate(opened.experiment):
        word = _AXES.get(loop.type, "loop")
        loops[f"loop{level}-" if word in loops else word] = loop
    return loops


def _images(loops: dict[str, Any]) -> list[tuple[str, dict[str, int]]]:
    others = {word: range(loop.count) for word, loop in loops.items() if word not in ("t", "z")}
    if "position" not in others:
        return microscopes.variants("", others)
    del others["position"]
    return [
        (name, at | {"position": index})
        for index, point in enumerate(loops["position"].parameters.points)
        for name, at in microscopes.variants(point.name or "", others)
    ]


def _times(place: Folder, contents: dict[bytes, int]) -> Array:
    """Return the seconds at which each frame was taken."""
    if _TIMES not in contents:
        return np.empty(0)
    with streams.opened(place) as file:
        data = streams.exactly(file, *_data_of(file, _TIMES, contents[_TIMES]))
    return np.frombuffer(data, "<f8", len(data) // 8) / 1000


def _metadata(opened: Any, notes: tuple[str, ...]) -> Metadata:
    channels = [each.channel for each in opened.metadata.channels]
    volume = opened.metadata.channels[0].volume
    axes = zip(
        volume.axesCalibration, volume.axesCalibrated, volume.axesInterpretation, strict=True
    )
    spacing = [
        Length.stated(size, "um") if is_known and kind == "distance" else None
        for size, is_known, kind in axes
    ]
    return Metadata(
        "ND2",
        "deflate" if opened.attributes.compressionType == "lossless" else "none",
        spacing=tuple(reversed(spacing)),
        channels=tuple(each.name for each in channels),
        colours=tuple(bytes(each.color[:3]).hex().upper() for each in channels),
        notes=notes,
        # The stage's axes are turned or mirrored against the camera's, so its position is no shift.
        extras={REST: None, UNUSABLE_POSITION: None},
    )


def _recognises(request: Request) -> bool:
    is_old = request.start.startswith(_OLD_START) and request.place.name.lower().endswith(".nd2")
    return is_old or request.start.startswith(_START)


FORMAT = Format(
    "Nikon's ND2",
    (".nd2",),
    _recognises,
    open_nd2,
    has_members=True,
    extra="vendor",
    modules=("nd2",),
)

"""Opens an Imaris file, which is HDF5 with a padded volume for each level, time and channel."""

import contextlib
import dataclasses
import datetime
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from pipeline.core.geometry import Shape, whole
from pipeline.core.metadata import Metadata
from pipeline.core.units import Length
from pipeline.errors import NotFoundError
from pipeline.formats.attributes import dropping, placed, source_with
from pipeline.formats.entry import Request
from pipeline.formats.hdf5 import hdf5, hdf5_files
from pipeline.formats.hdf5.hdf5_files import Files
from pipeline.formats.hdf5.hdf5_readers import codec_of, reader_of
from pipeline.formats.mosaic import Member, Mosaic, Piece
from pipeline.formats.source import Source, refuse_several
from pipeline.formats.vendors.microscopes import with_times
from pipeline.storage import Reader
from pipeline.storage.reader import Rearranged

_IMAGE, _UNNAMED = "DataSetInfo/Image", "(name not specified)"


def _recognises(request: Request) -> bool:
    """A member that is not the number of a level is an ordinary HDF5 path."""
    is_named = request.place.name.lower().endswith(".ims") or b"ImarisDataSet" in request.start
    is_level = request.member.isdecimal() or not request.member
    return is_named and is_level and hdf5_files.is_hdf5(request)


def _read(request: Request) -> Source:
    files = Files(request.place, allow_external=request.allow_external)
    with files.root(files.file) as root:
        count, level = _count(files, "DataSet", "ResolutionLevel"), int(request.member or 0)
        if level >= count:
            what = f"an Imaris file with no level {level}"
            refuse_several(files.file, what, list(map(str, range(count))))
        sizes = [_size(files, number) for number in range(level, count)]
        inner = _joined(files, f"DataSet/ResolutionLevel {level}", sizes[0])
        with files.find(f"DataSet/ResolutionLevel {level}/TimePoint 0/Channel 0/Data") as first:
            codec = codec_of(first.node)
        times, channels = inner.shape[:2]
        levels = tuple((times, channels, *size) for size in sizes[1:])
        metadata = Metadata("Imaris", codec, tuple("tczyx"), levels=levels)
        metadata = _with_extents(metadata, _texts(files, _IMAGE), sizes[0])
        metadata = _with_channels(metadata, files, channels)
        metadata = _with_times(metadata, _texts(files, "DataSetInfo/TimeInfo"), times)
        has_scene = any(name.startswith("Scene") for name in root)
    metadata = dropping(metadata, "Imaris's settings", *["Imaris's scene"] * has_scene)
    folder = files.file / request.member if request.member else files.file
    reader = Member(inner, folder, [files.file, *files.others])
    return source_with(reader, metadata, {}, is_chunked=True)


def _count(files: Files, path: str, kind: str) -> int:
    with files.find(path) as found:
        count: int = sum(name.startswith(f"{kind} ") for name in found.node)
    if not count:
        raise ValueError(f"it is not whole: {path} holds no {kind}")
    return count


def _texts(files: Files, path: str) -> dict[str, str]:
    """A group's attributes, which Imaris stores as arrays of single characters."""
    with contextlib.suppress(NotFoundError), files.find(path) as found:
        return {name: _text(value) for name, value in found.node.attrs.items()}
    return {}


def _text(value: Any) -> str:
    if (array := np.asarray(value)).dtype.kind != "S":
        return "".join(map(str, array.ravel().tolist()))
    data = array.tobytes().rstrip(b"\0")
    with contextlib.suppress(UnicodeDecodeError):
        return data.decode()
    return data.decode("latin-1")


def _size(files: Files, level: int) -> Shape:
    """The z, y and x of a level, without its padding."""
    stated = _texts(files, f"DataSet/ResolutionLevel {level}/TimePoint 0/Channel 0")
    whole_image = {} if level else _texts(files, _IMAGE)
    sizes = [stated.get(f"ImageSize{axis}") or whole_image.get(axis, "") for axis in "ZYX"]
    if not all(size.strip().isdecimal() and int(size) for size in sizes):
        raise ValueError(f"it does not state the size of level {level}")
    return tuple(map(int, sizes))


def _joined(files: Files, level: str, size: Shape) -> Reader:
    counts = _count(files, level, "TimePoint"), _count(files, f"{level}/TimePoint 0", "Channel")

    def pieces() -> Iterator[Piece]:
        for time, channel in itertools.product(*map(range, counts)):
            with files.find(path := f"{level}/TimePoint {time}/Channel {channel}/Data") as found:
                volume = reader_of(files, found)
            if len(volume.shape) != len(size) or np.less(volume.shape, size).any():
                raise ValueError(f"{path} has the shape {volume.shape}, but the image has {size}")
            target = range(time, time + 1), range(channel, channel + 1), *whole(size)
            yield Piece(Rearranged(volume, (1, 1, *volume.shape)), whole((1, 1, *size)), target)

    found = list(pieces())
    dtype = np.result_type(*{piece.reader.dtype for piece in found})
    return Mosaic(files.file, (*counts, *size), dtype, found)


def _with_extents(metadata: Metadata, image: dict[str, str], size: Shape) -> Metadata:
    """The extents are the outer edges of the voxels, and are the same for every level."""
    spacing, origin = list[Length | None](), []
    for number, count in zip((2, 1, 0), size, strict=True):
        try:
            low, high = (float(image[f"Ext{end}{number}"]) for end in ("Min", "Max"))
        except (KeyError, ValueError):
            low = high = 0
        step = float(f"{(high - low) / count:.10g}")
        spacing.append(Length.stated(step, image.get("Unit") or "um"))
        origin.append(low + step / 2)
    metadata = dataclasses.replace(metadata, spacing=(None, None, *spacing))
    return placed(metadata, [0, 0, *origin])


def _with_channels(metadata: Metadata, files: Files, count: int) -> Metadata:
    stated = [_texts(files, f"DataSetInfo/Channel {number}") for number in range(count)]
    names = [each.get("Name", "").replace(_UNNAMED, "").strip() for each in stated]
    colours = tuple(map(_colour, stated))
    return dataclasses.replace(
        metadata,
        channels=tuple(name or f"Channel {n}" for n, name in enumerate(names)) * any(names),
        colours=colours * any(colours),
    )


def _colour(channel: dict[str, str]) -> str | None:
    with contextlib.suppress(KeyError, ValueError):
        red, green, blue = (round(255 * float(each)) for each in channel["Color"].split())
        if channel.get("ColorMode") != "TableColor":
            return bytes([red, green, blue]).hex().upper()
    return None


def _with_times(metadata: Metadata, stated: dict[str, str], count: int) -> Metadata:
    if count < 2 or not stated:
        return metadata
    with contextlib.suppress(KeyError, ValueError):
        times = [datetime.datetime.fromisoformat(stated[f"TimePoint{n + 1}"]) for n in range(count)]
        return with_times(metadata, np.array([(time - times[0]).total_seconds() for time in times]))
    return dropping(metadata, "the time of each frame")


FORMAT = dataclasses.replace(
    hdf5.FORMAT, name="Imaris", suffixes=(".ims",), recognises=_recognises, read=_read
)

"""Read Zeiss's CZI through pylibCZIrw, which decodes the subblocks and puts mosaics together."""

import contextlib
import copy
import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from pipeline.core import units
from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box
from pipeline.core.metadata import LEVELS, Metadata
from pipeline.errors import InvalidValueError
from pipeline.formats.entry import Format, Request
from pipeline.formats.source import Source
from pipeline.formats.tiff import ome_xml
from pipeline.formats.vendors import czi_segments, microscopes
from pipeline.formats.vendors.microscopes import PlaneReader
from pipeline.storage import Disk, Folder, streams
from pipeline.storage.folders import Entry, File
from pipeline.storage.reader import entry_of

REST = "the rest of the CZI metadata, such as the instrument, the stage and attached images"

_TYPES = {"Gray8": "uint8", "Gray16": "uint16", "Gray32Float": "float32"}
_TYPES |= {"Bgr24": "uint8", "Bgr48": "uint16", "Bgr96Float": "float32"}
_CODECS = {0: "none", 1: "jpeg", 4: "jpegxr", 5: "zstd", 6: "zstd"}
_WORDS = {"R": "rotation", "I": "illumination", "H": "phase", "V": "view", "B": "block"}
_LETTERS = "TCZS" + "".join(_WORDS)  # a plane has an index along each of these
_NEARLY_FULL = 0.95  # libCZI paints a subblock of this zoom or more as if it had full resolution

Indices = tuple[int, ...]  # along `_LETTERS`


class _Directory(NamedTuple):
    # Each plane's subblocks at full resolution, as rows of top, left, bottom and right.
    tiles: dict[Indices, Array]
    types: dict[Indices, str]
    codecs: set[str]
    has_levels: bool


@contextlib.contextmanager
def _opened(file: Folder) -> Iterator[Any]:
    from pylibCZIrw import czi

    if not isinstance(file, Disk):
        raise InvalidValueError(f"{file} is a CZI file, which is read from a disk only.")
    options = czi.ReaderOptions(enable_mask_awareness=True)
    with czi.open_czi(str(file.path), reader_options=options) as opened:
        yield opened


@functools.lru_cache(maxsize=16)
def _directory(file: Folder, entry: Entry) -> _Directory:
    """List the subblocks. `entry` is in the cache's key, so a changed file is reread."""
    tiles, types, codecs, smaller = defaultdict(list), defaultdict(set), set(), defaultdict(set)
    letters = set()

    def add(_: int, block: Any) -> bool:
        at, area, stored = block.coordinate.to_dict(), block.logicalRect, block.physicalSize
        plane = tuple(at.get(letter, 0) for letter in _LETTERS)
        if (area.w, area.h) == (stored.w, stored.h):
            tiles[plane].append((area.y, area.x, area.y + area.h, area.x + area.w))
            types[plane].add(block.pixelType.name)
            codecs.add(_CODECS.get(block.compressionModeRaw, "unknown"))
            letters.add(frozenset(at))
        else:
            smaller[plane].add(block.get_zoom())
        return True

    with _opened(file) as opened:
        opened.enumerate_subblocks(add)
    if any(plane not in tiles or max(zooms) >= _NEARLY_FULL for plane, zooms in smaller.items()):
        raise ValueError("some of its planes are stored at another resolution than its own")
    if len(letters) > 1 or any(len(each) > 1 for each in types.values()):
        raise ValueError("its subblocks disagree on the dimensions or on a plane's pixel type")
    return _Directory(
        {plane: np.array(each) for plane, each in tiles.items()},
        {plane: each.pop() for plane, each in types.items()},
        codecs,
        bool(smaller),
    )


class _Planes(PlaneReader):
    first: Indices  # those of the image's first plane
    corner: tuple[int, int]  # the top and left of the image, in the file's coordinates

    def indices(self, t: int, c: int, z: int) -> Indices:
        return self.first[0] + t, self.first[1] + c, self.first[2] + z, *self.first[3:]


class _Pixels(_Planes):
    pixel_type: str
    has_scenes: bool
    _czi: Any = None

    def read(self, box: Box, out: Array, gaps: list[Box] | None = None) -> int:
        own = copy.copy(self)  # other threads use this reader too
        with self.wrap_errors(), _opened(self.file) as own._czi:
            return PlaneReader.read(own, box, out, gaps)

    def plane(self, file: File, t: int, c: int, z: int, rows: range, columns: range) -> Array:
        at, (top, left) = dict(zip(_LETTERS, self.indices(t, c, z), strict=True)), self.corner
        region = left + columns.start, top + rows.start, len(columns), len(rows)
        scene = at["S"] if self.has_scenes else None
        pixels: Array = self._czi.read(region, at, scene, pixel_type=self.pixel_type)
        return pixels[np.newaxis]


class _Recorded(_Planes):
    def plane(self, file: File, t: int, c: int, z: int, rows: range, columns: range) -> Array:
        mask = np.zeros((len(rows), len(columns)), np.uint8)
        tiles = _directory(self.file, self.entry).tiles.get(self.indices(t, c, z))
        if tiles is not None:
            start = self.corner[0] + rows.start, self.corner[1] + columns.start
            inside = np.clip(tiles - start * 2, 0, mask.shape * 2)
            for top, left, bottom, right in inside[(inside[:, :2] < inside[:, 2:]).all(axis=1)]:
                mask[top:bottom, left:right] = 1
        return mask[np.newaxis, ..., np.newaxis]


def _covers(tiles: Array, top: int, left: int, bottom: int, right: int) -> bool:
    """Return whether `tiles` leave no gap. One could begin only at the top or below a tile."""
    tiles = tiles[np.argsort(tiles[:, 1])]
    for row in sorted({top, *tiles[:, 2].tolist()} - {bottom}):
        crossed = tiles[(tiles[:, 0] <= row) & (row < tiles[:, 2])]
        reached = np.maximum.accumulate([left, *crossed[:, 3]])
        if (np.append(crossed[:, 1], right) > reached).any():
            return False
    return True


def _images(directory: _Directory, root: Element) -> list[tuple[str, list[Indices]]]:
    """Return the name and the planes of each image: one for each scene, view, phase and so on.

    Channels of different pixel types are separate images too.
    """
    words = _WORDS | ({"C": "channel"} if len(set(directory.types.values())) > 1 else {})
    axes = [_LETTERS.index(letter) for letter in ("S", *words)]
    groups = defaultdict(list)
    for plane in directory.tiles:
        groups[tuple(plane[axis] for axis in axes)].append(plane)
    varies = [len(set(each)) > 1 for each in zip(*groups, strict=True)]
    scenes = root.iterfind("Metadata/Information/Image/Dimensions/S/Scenes/Scene")
    names = {each.get("Index"): each.get("Name") for each in scenes}

    def name(scene: int, *others: int) -> str:
        own = zip(words.values(), others, varies[1:], strict=True)
        parts = [f"{word}{index}" for word, index, is_named in own if is_named]
        start = names.get(str(scene)) or (f"scene{scene}" if parts and varies[0] else "")
        return "/".join(filter(None, [start, *parts]))

    return [(name(*key), groups[key]) for key in sorted(groups)]


def open_czi(request: Request) -> Source:
    place = request.place
    with streams.opened(place) as file:
        czi_segments.check(file)
        times = czi_segments.times(file)
    with _opened(place) as opened:
        if (root := ome_xml.parsed(opened.raw_metadata)) is None:
            raise ValueError("it is damaged: its XML cannot be parsed")
    directory = _directory(place, entry_of(place))
    images = _images(directory, root)
    number = microscopes.choose(request, "a CZI file", [name for name, _ in images])
    name, planes = images[number]
    pixel_type, *others = {directory.types[plane] for plane in planes}
    if others or pixel_type not in _TYPES:
        raise ValueError(f"pixels of {' and '.join([pixel_type, *others])} cannot be read")

    tiles = np.concatenate([directory.tiles[plane] for plane in planes])
    top, left = tiles[:, :2].min(axis=0).tolist()
    bottom, right = tiles[:, 2:].max(axis=0).tolist()
    first = tuple(map(min, zip(*planes, strict=True)))
    counts = (np.ptp(planes, axis=0)[:3] + 1).tolist()
    samples = 3 if pixel_type.startswith("Bgr") else 1
    shape = *counts, bottom - top, right - left
    chunks = 1, 1, 1, *(tiles[:, 2:] - tiles[:, :2]).max(axis=0).tolist()
    dtype = np.dtype(_TYPES[pixel_type])
    reader = _Pixels(place, (*shape, samples), dtype, (*chunks, samples), (2, 1, 0))
    reader.first, reader.corner, reader.pixel_type = first, (top, left), pixel_type
    reader.has_scenes = len({plane[_LETTERS.index("S")] for plane in directory.tiles}) > 1

    notes, recorded = [], None
    if len(tiles) > len(planes):
        notes.append("Its tiles lie where the file puts them, and are not blended if they overlap.")
    layouts = {directory.tiles[plane].tobytes(): directory.tiles[plane] for plane in planes}
    if len(planes) < np.prod(counts) or not all(
        _covers(each, top, left, bottom, right) for each in layouts.values()
    ):
        recorded = _Recorded(place, (*shape, 1), np.dtype("uint8"), (*chunks, 1))
        recorded.first, recorded.corner = reader.first, reader.corner
        notes.append("Parts of it were not recorded, and are holes.")

    channels = _channels(root)[first[1] :][: counts[1]]
    metadata = Metadata(
        "CZI",
        "+".join(sorted(directory.codecs)),
        spacing=tuple(
            microscopes.micrometres(root.findtext(f"*/Scaling/Items/Distance[@Id='{a}']/Value"))
            for a in "ZYX"
        ),
        position=(first[2], top, left),
        channels=tuple(label for label, _ in channels),
        colours=tuple(colour for _, colour in channels),
        notes=tuple(notes),
        extras={REST: None, **({LEVELS: None} if directory.has_levels else {})},
    )
    planned = root.findtext("*/Information/Image/Dimensions/T/Positions/Interval/Increment")
    own_times = times[first[0] :][: counts[0]]
    metadata = microscopes.with_times(metadata, own_times, units.seconds(planned, "s"))
    return microscopes.source(request, number, name, reader, metadata, recorded)


def _channels(root: Element) -> list[tuple[str, str | None]]:
    """Return each channel's name and colour. The colour in which ZEN last showed it comes first."""
    shown = root.findall("Metadata/DisplaySetting/Channels/Channel")
    stated = root.findall("Metadata/Information/Image/Dimensions/Channels/Channel") or shown
    colours = {each.get("Id"): each.findtext("Color") for each in shown}
    found = []
    for each in stated:
        text = colours.get(each.get("Id")) or each.findtext("Color") or ""
        colour = re.fullmatch("#(?:[0-9A-F]{2})?([0-9A-F]{6})", text.strip().upper())
        found.append((each.get("Name", ""), colour[1] if colour else None))
    return found


FORMAT = Format(
    "Zeiss's CZI",
    (".czi",),
    lambda request: request.start.startswith(czi_segments.START),
    open_czi,
    has_members=True,
    extra="vendor",
    modules=("pylibCZIrw",),
)

"""Read pixel size, nodata and bands from GeoTIFF and GDAL tags, and carry the tags to outputs."""

import contextlib
import dataclasses
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree
from xml.sax.saxutils import escape, unescape

import numpy as np

from pipeline.core.holes import read_nodata
from pipeline.core.metadata import NODATA_BY_BAND, Metadata
from pipeline.core.units import Length
from pipeline.errors import InvalidValueError
from pipeline.formats import geokeys, ome_xml
from pipeline.formats.geokeys import DOUBLE, Keys, Tag

GEO, GDAL, SCALING = "the CRS and transform", "GDAL's metadata", "the bands' scale and offset"
STATISTICS = "the bands' statistics"
_SCALE, _TIE_POINTS, _MATRIX, _RPC = 33550, 33922, 34264, 50844
_POSITION_TAGS = _SCALE, _TIE_POINTS, _MATRIX
PLACING_TAGS = *_POSITION_TAGS, *geokeys.TAGS, _RPC
METADATA_TAG, NODATA_TAG = 42112, 42113

_QUOTE = {"&quot;": '"'}  # GDAL escapes its texts twice
JOINT_NODATA = "NODATA_VALUES"  # one value per band; a pixel is missing if all bands match
_AREA_OR_POINT = "AREA_OR_POINT"


@dataclass(frozen=True)
class Stated:
    """What a file or its sidecars say about an image, in a GeoTIFF's terms."""

    nodata: tuple[str | None, ...]  # for each band
    placing: Sequence[Tag] = ()
    items: Sequence[ElementTree.Element] = ()  # of GDAL's metadata

    @classmethod
    def of(cls, page: Any, placing: list[Tag]) -> "Stated":
        root = ome_xml.parsed(page.tags.valueof(METADATA_TAG) or "")
        nodata = page.tags.valueof(NODATA_TAG)
        texts = (None if nodata is None else str(nodata).strip("\0"),) * page.samplesperpixel
        return cls(texts, placing, [] if root is None else list(root))

    @property
    def keys(self) -> Keys:
        return geokeys.read(self.placing)

    @property
    def has_transform(self) -> bool:
        scale, ties, matrix = _numbers(self.placing)
        return bool(matrix or (scale and ties))

    @property
    def has_control_points(self) -> bool:
        return any(tag[0] == _TIE_POINTS for tag in self.placing) and not self.has_transform

    def item(self, name: str) -> str | None:
        """Return the text of an item that applies to the whole image rather than one band."""
        return next((i.text for i in self.items if _identity(i) == (name, None, None)), None)

    def with_items(self, items: Sequence[ElementTree.Element]) -> "Stated":
        latest = {_identity(item): item for item in (*self.items, *items)}
        return dataclasses.replace(self, items=list(latest.values()))

    def placed(self, position: list[Tag]) -> "Stated":
        """Return a copy with these position tags.

        `position` must refer to the first pixel's corner, even if the raster type is PixelIsPoint.
        """
        stated = self.item(_AREA_OR_POINT)
        are_points = stated.lower() == "point" if stated else geokeys.is_point(self.keys)
        position = [moved(tag, 0.5, 0.5) if are_points else tag for tag in position]
        keys = geokeys.written(geokeys.for_pixels(self.keys, are_points=are_points))
        return self._replacing((*_POSITION_TAGS, *geokeys.TAGS), position + keys)

    def in_system(self, keys: Keys) -> "Stated":
        keys = geokeys.for_pixels(keys, are_points=geokeys.is_point(self.keys))
        return self._replacing(geokeys.TAGS, geokeys.written(keys))

    def _replacing(self, codes: Sequence[int], tags: list[Tag]) -> "Stated":
        kept = [tag for tag in self.placing if tag[0] not in codes]
        return dataclasses.replace(self, placing=kept + tags)


def _identity(item: ElementTree.Element) -> tuple[str | None, ...]:
    return item.get("name"), item.get("sample"), item.get("domain") or None


def affine(x: float, a: float, b: float, y: float, d: float, e: float) -> list[Tag]:
    """Return tags that put the corner of column i, row j at (x + ai + bj, y + di + ej)."""
    if a * e == b * d:
        raise ValueError("its pixels have no area")
    if b == d == 0 and e < 0 < a:
        return [(_SCALE, DOUBLE, 3, (a, -e, 0.0)), *control_points([0, 0, 0, x, y, 0])]
    return [(_MATRIX, DOUBLE, 16, (a, b, 0, x, d, e, 0, y, *(0,) * 7, 1))]


def control_points(numbers: Sequence[float]) -> list[Tag]:
    """Return the tie point tag. Each point has six numbers: column, row, 0, x, y and z."""
    return [(_TIE_POINTS, DOUBLE, len(numbers), tuple(numbers))]


def described(metadata: Metadata, stated: Stated) -> Metadata:
    return _with_nodata(_with_items(_with_placing(metadata, stated), stated), stated)


def _with_placing(metadata: Metadata, stated: Stated) -> Metadata:
    if not stated.placing:
        return metadata
    metadata = dataclasses.replace(metadata, extras={**metadata.extras, GEO: list(stated.placing)})
    if sizes := _pixel(stated):
        spacing = tuple(sizes.get(str(name)) for name in metadata.names or ())
        return dataclasses.replace(metadata, spacing=spacing)
    if geokeys.is_in_degrees(stated.keys):
        note = "Its pixels are measured in degrees, so a size in metres needs --spacing."
        return dataclasses.replace(metadata, notes=(*metadata.notes, note))
    return metadata


def _with_items(metadata: Metadata, stated: Stated) -> Metadata:
    extras, notes, bands = dict(metadata.extras), list(metadata.notes), len(stated.nodata)
    items = {(each.get("role"), each.get("sample")): each.text or "" for each in stated.items}
    names, colours = (
        tuple(unescape(items.get((role, str(band)), ""), _QUOTE) for band in range(bands))
        for role in ("description", "colorinterp")
    )
    if not any(names) and len(set(colours) - {"", "Undefined"}) == bands:
        names = tuple(map(str.lower, colours))
    if len(metadata.channels) in (0, bands):  # otherwise the channels are pages, not GDAL bands
        if any(names) and names != metadata.channel_names(bands):
            metadata = dataclasses.replace(metadata, channels=names)
        if "Alpha" in colours[1:]:
            metadata = dataclasses.replace(metadata, alpha=colours.index("Alpha", 1))
    for item in (each for each in stated.items if not _is_file_specific(each)):
        kind = STATISTICS if item.get("name", "").startswith("STATISTICS_") else GDAL
        extras.setdefault(kind, []).append(item)
    if any(role in ("scale", "offset") for role, _ in items):
        extras[SCALING] = None
        notes.append("Steps work on the stored values, before the bands' scale and offset.")
    return dataclasses.replace(metadata, notes=tuple(notes), extras=extras)


def _with_nodata(metadata: Metadata, stated: Stated) -> Metadata:
    joint = list(map(_number, (stated.item(JOINT_NODATA) or "").split()))
    if len(joint) == len(stated.nodata) and None not in joint:
        if len(joint) == 1:
            return dataclasses.replace(metadata, nodata=joint[0])
        return dataclasses.replace(metadata, extras={**metadata.extras, JOINT_NODATA: joint})
    texts = [text for band, text in enumerate(stated.nodata) if not band or band != metadata.alpha]
    numbers, notes = {text: _number(text) for text in texts}, list(metadata.notes)
    for text in (text for text, number in numbers.items() if text and number is None):
        notes.append(f"Its nodata value, {text[:30]!r}, is no number and is ignored.")
    values, extras = [numbers[text] for text in texts], dict(metadata.extras)
    if len({value if value == value else "nan" for value in values}) > 1:
        listed = ", ".join(str(value).lower() for value in values[:8]) + ", ..." * (len(values) > 8)
        extras[NODATA_BY_BAND] = f"Its bands have different nodata values: {listed}."
        return dataclasses.replace(metadata, notes=(*notes, extras[NODATA_BY_BAND]), extras=extras)
    return dataclasses.replace(metadata, nodata=values[0], notes=tuple(notes))


def _number(text: str | None) -> float | None:
    with contextlib.suppress(InvalidValueError):
        number = read_nodata((text or "").replace(",", "."), "nodata")
        if isinstance(number, str):
            return None
        is_rounded_up = number in (-math.inf, math.inf) and "e+308" in str(text).lower()
        return math.copysign(sys.float_info.max, number) if is_rounded_up else number
    return None


def _is_file_specific(item: ElementTree.Element) -> bool:
    """Return whether an item describes the input's layout, or is one that outputs regenerate."""
    name = item.get("name", "")
    return item.get("domain") in ("IMAGE_STRUCTURE", "rio_creation_kwds") or name.startswith(
        ("OVR_", "OVERVIEW_", JOINT_NODATA, _AREA_OR_POINT)
    )


def _numbers(placing: Sequence[Tag]) -> Iterator[Any]:
    """Yield the numbers of the pixel scale, the tie points and the transformation matrix."""
    stated = {code: value for code, _, _, value in placing}
    return (np.ravel(stated.get(code, ())).tolist() for code in _POSITION_TAGS)


def _pixel(stated: Stated) -> dict[str, Length | None]:
    scale, _, matrix = _numbers(stated.placing)
    with contextlib.suppress(TypeError, LookupError, ValueError):
        x, y = scale[:2] if scale else (math.hypot(matrix[i], matrix[i + 4]) for i in (0, 1))
        if metres := geokeys.metres(stated.keys):
            return {a: Length.in_units(abs(size), metres) for a, size in (("x", x), ("y", y))}
    return {}


def moved(tag: Tag, x: float, y: float) -> Tag:
    """Return the tag adjusted for a crop that starts at column `x` and row `y`."""
    if tag[0] not in (_TIE_POINTS, _MATRIX, _RPC):
        return tag
    numbers = np.array(tag[3], float).ravel()
    if tag[0] == _TIE_POINTS:
        numbers[0::6] -= x
        numbers[1::6] -= y
    elif tag[0] == _MATRIX:
        numbers[3::4] += x * numbers[0::4] + y * numbers[1::4]
    else:
        numbers[2:4] -= y, x
    return *tag[:3], tuple(numbers.tolist())


def centres(placing: Sequence[Tag]) -> dict[str, tuple[float, float]]:
    """Return the first pixel's centre and the step along y and x, or {} if rotated or unknown."""
    scale, ties, matrix = _numbers(placing)
    is_point = geokeys.is_point(geokeys.read(placing))
    if len(ties) == 6 and len(scale) >= 2:
        x, y = (ties[3] - ties[0] * scale[0], scale[0]), (ties[4] + ties[1] * scale[1], -scale[1])
    elif len(matrix) == 16 and matrix[1] == matrix[4] == 0:
        x, y = (matrix[3], matrix[0]), (matrix[7], matrix[5])
    else:
        return {}
    return {a: (at + step / 2 * (not is_point), step) for a, (at, step) in (("y", y), ("x", x))}


def band_item(role: str, band: int, text: str) -> ElementTree.Element:
    """Return a GDAL metadata item for one band, such as its scale or description."""
    item = ElementTree.Element("Item", name=role.upper(), sample=str(band), role=role)
    item.text = text
    return item


def tags(metadata: Metadata, channels: Sequence[str]) -> Iterator[Tag]:
    yield from metadata.extras.get(GEO, ())
    root = ElementTree.Element("GDALMetadata")
    root.extend([*metadata.extras.get(GDAL, ()), *(metadata.extras.get(STATISTICS) or ())])
    if not any(each.get("role") in ("description", "colorinterp") for each in root):
        names = enumerate(escape(ome_xml.legal(name)) for name in channels)
        root.extend([band_item("description", band, name) for band, name in names])
    if len(root):
        yield METADATA_TAG, 2, 0, ElementTree.tostring(root, "unicode").encode()

"""GeoTIFF's and GDAL's tags. They are read for the size of a pixel, and written as they were."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any
from xml.etree import ElementTree
from xml.sax.saxutils import escape, unescape

import numpy as np

from pipeline.errors import InvalidValueError
from pipeline.formats import ome_xml
from pipeline.formats.facts import Facts
from pipeline.holes import read_nodata
from pipeline.units import Length

GEO, GDAL, SCALING = "the CRS and transform", "GDAL's metadata", "the bands' scale and offset"
_SCALE, _TIE_POINTS, _MATRIX, _RPC = 33550, 33922, 34264, 50844
PLACING_TAGS = _SCALE, _TIE_POINTS, _MATRIX, 34735, 34736, 34737, _RPC
METADATA_TAG, NODATA_TAG = 42112, 42113

_QUOTE = {"&quot;": '"'}  # GDAL escapes its texts twice
_GEOGRAPHIC = 2
_METRES = {9001: 1.0, 9002: 0.3048, 9003: 1200 / 3937, 9036: 1000.0}  # by EPSG code
# EPSG codes of the commonest projections, for files that leave the unit to the code. All are UTM
# or Web Mercator, in metres.
_IN_METRES = {3857, *range(32601, 32661), *range(32701, 32761), *range(25828, 25839)}
_IN_METRES |= set(range(26901, 26924))

Tag = tuple[int, int, int, Any]  # code, type, count, value


def described(facts: Facts, page: Any, placing: list[Tag], bands: int) -> Facts:
    extras, notes = dict(facts.extras), list(facts.notes)
    if placing:
        extras[GEO], sizes = placing, _pixel(page)
        if sizes:
            spacing = tuple(sizes.get(str(name)) for name in facts.names or ())
            facts = dataclasses.replace(facts, spacing=spacing)
        elif _keys(page).get("GTModelTypeGeoKey") == _GEOGRAPHIC:
            notes.append("Its pixels are measured in degrees, so a size in metres needs --spacing.")
        elif code := _keys(page).get("ProjectedCSTypeGeoKey"):
            notes.append(f"It leaves its unit to EPSG:{int(code)}, so a size needs --spacing.")
    if (root := ome_xml.parsed(page.tags.valueof(METADATA_TAG) or "")) is not None:
        items = {(each.get("role"), each.get("sample")): each.text or "" for each in root}
        names, colours = (
            tuple(unescape(items.get((role, str(band)), ""), _QUOTE) for band in range(bands))
            for role in ("description", "colorinterp")
        )
        if not any(names) and len(set(colours) - {"", "Undefined"}) == bands:
            names = tuple(map(str.lower, colours))
        if any(names) and names != facts.channel_names(bands):
            facts = dataclasses.replace(facts, channels=names)
        extras[GDAL] = [each for each in root if not _is_outdated(each)]
        if not extras[GDAL]:
            del extras[GDAL]
        if any(role in ("scale", "offset") for role, _ in items):
            extras[SCALING] = None
            notes.append("Steps work on the stored values, before the bands' scale and offset.")
    nodata = None
    if (text := page.tags.valueof(NODATA_TAG)) is not None:
        with contextlib.suppress(InvalidValueError):
            nodata = read_nodata(str(text).strip("\0").replace(",", "."), "nodata")
        if nodata is None:
            notes.append(f"Its nodata tag, {str(text)[:30]!r}, is no number and is ignored.")
    nodata = None if isinstance(nodata, str) else nodata
    return dataclasses.replace(facts, nodata=nodata, notes=tuple(notes), extras=extras)


def _is_outdated(item: ElementTree.Element) -> bool:
    """Whether it tells of the old values, or of how the old file was laid out."""
    name = item.get("name", "")
    return item.get("domain") in ("IMAGE_STRUCTURE", "rio_creation_kwds") or name.startswith(
        ("STATISTICS_", "OVR_", "OVERVIEW_")
    )


def _keys(page: Any) -> dict[str, Any]:
    with contextlib.suppress(Exception):
        return page.geotiff_tags or {}
    return {}


def _pixel(page: Any) -> dict[str, Length | None]:
    keys, matrix, scale = _keys(page), page.tags.valueof(_MATRIX), page.tags.valueof(_SCALE)
    if keys.get("GTModelTypeGeoKey") == _GEOGRAPHIC:
        return {}
    usual = 9001 if keys.get("ProjectedCSTypeGeoKey") in _IN_METRES else 0
    unit = keys.get("ProjLinearUnitsGeoKey", usual)
    metres = _METRES.get(unit) or keys.get("ProjLinearUnitSizeGeoKey", 0)
    with contextlib.suppress(TypeError, LookupError):
        x, y = scale[:2] if scale else (math.hypot(matrix[i], matrix[i + 4]) for i in (0, 1))
        return {"x": Length.stated(abs(x) * metres, "m"), "y": Length.stated(abs(y) * metres, "m")}
    return {}


def moved(tag: Tag, x: int, y: int) -> Tag:
    """For the part of the image that starts at this pixel."""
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
    """For y and x, the first pixel's centre on the map and the step. Empty unless north is up."""
    stated = {code: np.array(value).ravel().tolist() for code, _, _, value in placing}
    ties, scale, matrix = (stated.get(code, ()) for code in (_TIE_POINTS, _SCALE, _MATRIX))
    keys = stated.get(34735, ())
    is_point = any(keys[at : at + 4] == [1025, 0, 1, 2] for at in range(0, len(keys), 4))
    if len(ties) == 6 and len(scale) >= 2:
        x, y = (ties[3] - ties[0] * scale[0], scale[0]), (ties[4] + ties[1] * scale[1], -scale[1])
    elif len(matrix) == 16 and matrix[1] == matrix[4] == 0:
        x, y = (matrix[3], matrix[0]), (matrix[7], matrix[5])
    else:
        return {}
    return {a: (at + step / 2 * (not is_point), step) for a, (at, step) in (("y", y), ("x", x))}


def tags(facts: Facts, channels: Sequence[str]) -> Iterator[Tag]:
    yield from facts.extras.get(GEO, ())
    root = ElementTree.Element("GDALMetadata")
    root.extend(facts.extras.get(GDAL, ()))
    if not any(each.get("role") in ("description", "colorinterp") for each in root):
        for band, name in enumerate(channels):
            stated = {"name": "DESCRIPTION", "sample": str(band), "role": "description"}
            ElementTree.SubElement(root, "Item", stated).text = escape(ome_xml.legal(name))
    if len(root):
        yield METADATA_TAG, 2, 0, ElementTree.tostring(root, "unicode").encode()

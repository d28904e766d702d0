"""GeoTIFF's GeoKeys, which state an image's coordinate reference system (CRS)."""

import contextlib
import functools
import json
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

Tag = tuple[int, int, int, Any]  # code, type, count, value
Keys = dict[int, int | tuple[float, ...] | bytes]

TAGS = _DIRECTORY, _DOUBLES, _TEXTS = 34735, 34736, 34737
ASCII, SHORT, DOUBLE = 2, 3, 12  # TIFF's codes for the types of tags
_MODEL, _RASTER, _GEOGRAPHIC_CODE, _PROJECTED_CODE, _VERTICAL_CODE = 1024, 1025, 2048, 3072, 4096
_CITATION, _UNIT, _UNIT_SIZE = 3073, 3076, 3077
_PROJECTED, _GEOGRAPHIC, _AREA, _POINT, _USER_DEFINED = 1, 2, 1, 2, 32767
# Metres in a unit, by its EPSG code.
_METRES = {9001: 1.0, 9002: 0.3048, 9003: 1200 / 3937, 9036: 1000.0}
_WKT = b"ESRI PE String = "  # how GDAL and ArcGIS cite a CRS that has no code
_LONGEST_CITATION = 2399  # GDAL reads no longer one


def read(tags: Iterable[Tag]) -> Keys:
    stated = {code: value for code, _, _, value in tags}
    numbers, doubles = (np.ravel(stated.get(code, ())).tolist() for code in (_DIRECTORY, _DOUBLES))
    keys: Keys = {}
    for at in range(4, len(numbers) - 3, 4):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            key, place, count, first = map(int, numbers[at : at + 4])
            if place == _DOUBLES:
                keys[key] = tuple(map(float, doubles[first : first + count]))
            elif place == _TEXTS:
                keys[key] = bytes(stated.get(_TEXTS, b"")[first : first + count]).rstrip(b"|\0")
            elif place == 0:
                keys[key] = first
    return keys


def written(keys: Keys) -> list[Tag]:
    revision = int(_VERTICAL_CODE in keys)  # GDAL reads heights only from GeoTIFF 1.1
    numbers, doubles, texts = [1, 1, revision, len(keys)], list[float](), b""
    for key, value in sorted(keys.items()):
        if isinstance(value, tuple):
            numbers += key, _DOUBLES, len(value), len(doubles)
            doubles += value
        elif isinstance(value, bytes):
            numbers += key, _TEXTS, len(value) + 1, len(texts)
            texts += value + b"|"
        else:
            numbers += key, 0, 1, value
    tags: list[Tag] = [(_DIRECTORY, SHORT, len(numbers), tuple(numbers))] if keys else []
    tags += [(_DOUBLES, DOUBLE, len(doubles), tuple(doubles))] if doubles else []
    return tags + ([(_TEXTS, ASCII, len(texts) + 1, texts + b"\0")] if texts else [])


def is_point(keys: Keys) -> bool:
    """Return whether integer coordinates are the pixels' centres, not their corners."""
    return keys.get(_RASTER) == _POINT


def for_pixels(keys: Keys, *, are_points: bool) -> Keys:
    """Return `keys` with the raster type set. With no CRS, keys are needed only for points."""
    return keys | {_RASTER: _POINT if are_points else _AREA} if keys or are_points else {}


def has_system(keys: Keys) -> bool:
    return bool(keys.keys() - {_RASTER})


def is_in_degrees(keys: Keys) -> bool:
    if keys.get(_MODEL) in (_PROJECTED, _GEOGRAPHIC):
        return keys[_MODEL] == _GEOGRAPHIC
    return (system := _system_of(keys)) is not None and bool(system.is_geographic)


def metres(keys: Keys) -> float | None:
    """Return the length of one map unit in metres, or None if it is in degrees or unknown."""
    if is_in_degrees(keys):
        return None
    unit, size = keys.get(_UNIT), keys.get(_UNIT_SIZE)
    if isinstance(unit, int) and unit in _METRES:
        return _METRES[unit]
    if isinstance(size, tuple) and size:
        return size[0]
    if isinstance(unit, int) and unit != _USER_DEFINED:
        from pyproj.database import get_units_map

        units = get_units_map("EPSG", "linear").values()
        return next((each.conv_factor for each in units if each.code == str(unit)), None)
    system = _system_of(keys)
    if system is None or system.is_geographic or not system.axis_info:
        return None
    return float(system.axis_info[0].unit_conversion_factor)


@functools.lru_cache(maxsize=16)  # the planes of a stack share one CRS
def describing(text: str) -> Keys | None:
    """Return the keys for a CRS in WKT or as EPSG:code, or None if it cannot be written as keys."""
    from pyproj.exceptions import CRSError

    if (system := _system(text)) is None:
        return None
    flat, *heights = system.sub_crs_list or [system]
    codes = [each.to_epsg(90) or _USER_DEFINED for each in (flat, *heights)]
    if max(codes) < _USER_DEFINED and (flat.is_projected or flat.is_geographic):
        model = _PROJECTED if flat.is_projected else _GEOGRAPHIC
        names = _PROJECTED_CODE if flat.is_projected else _GEOGRAPHIC_CODE, _VERTICAL_CODE
        return {_MODEL: model, **dict(zip(names, codes, strict=False))}
    # ArcGIS's dialect is the usual one here, but it drops what it cannot express.
    for dialect in ("WKT1_ESRI", "WKT1_GDAL"):
        with contextlib.suppress(CRSError):
            wkt = system.to_wkt(dialect).replace("|", " ")
            citation, understood = _WKT + wkt.encode(), _system(wkt)
            if len(citation) <= _LONGEST_CITATION and _are_alike(system, understood):
                return {_MODEL: _USER_DEFINED, _CITATION: citation}
    return None


def hides_heights(keys: Keys) -> bool:
    """Return whether GDAL will miss the vertical part of the CRS, as it does in a citation."""
    return _CITATION in keys and bool(getattr(_system_of(keys), "is_compound", False))


def _are_alike(system: Any, other: Any) -> bool:
    """Return whether two CRSs are equal but for their order of axes, which GeoTIFF fixes anyway."""
    from pyproj import CRS

    def ordered(part: dict[str, Any]) -> dict[str, Any]:
        axes = sorted(part.get("axis", ()), key=lambda axis: axis["direction"])
        return part | {"axis": axes} if axes else part

    def plain(each: Any) -> Any:
        return CRS.from_json_dict(json.loads(each.to_json(), object_hook=ordered))

    return other is not None and bool(plain(system).equals(plain(other)))


def _system_of(keys: Keys) -> Any:
    code, citation = keys.get(_PROJECTED_CODE), keys.get(_CITATION)
    if isinstance(code, int) and code != _USER_DEFINED:
        return _system(f"EPSG:{code}")
    if isinstance(citation, bytes) and citation.startswith(_WKT):
        return _system(citation.removeprefix(_WKT).decode(errors="replace"))
    return None


@functools.lru_cache(maxsize=16)  # parsing is slow, and each plane of a stack asks again
def _system(text: str) -> Any:
    """Parse WKT or EPSG:code, or return None. pyproj's other notations can name files to open."""
    from pyproj import CRS
    from pyproj.exceptions import CRSError

    with contextlib.suppress(CRSError):
        if code := re.fullmatch(r"EPSG:(\d{1,9})", text.strip(), re.IGNORECASE):
            return CRS.from_epsg(code[1])
        return CRS.from_wkt(text.strip())
    return None

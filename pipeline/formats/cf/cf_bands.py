"""GDAL's items as a variable's attributes, and the reverse, by the names that rioxarray uses."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element
from xml.sax.saxutils import unescape

from pipeline.core.axes import CHANNEL
from pipeline.core.metadata import ATTRIBUTES
from pipeline.core.spec import ImageSpec
from pipeline.formats.cf import cf_axes
from pipeline.formats.cf.datasets import DATASET, Dataset
from pipeline.formats.cf.variables import REFERENCES, Held, Variable, as_json
from pipeline.formats.cf.xarrays import OWN_ATTRIBUTES, OWN_COORDINATES
from pipeline.formats.maps import geotiff
from pipeline.formats.maps.georeference import GEO
from pipeline.storage.layout import DIMENSIONS, MARKS
from pipeline.storage.output import RECORD_ATTRIBUTE

# For each role of an item: the attribute for one value, that for a list of them, and the default.
_ROLES: dict[str, tuple[str, str, Any]] = {
    "scale": ("scale_factor", "scales", 1.0),
    "offset": ("add_offset", "offsets", 0.0),
    "description": ("long_name", "long_name", ""),
    "unittype": ("units", "units", ""),
}
# A GeoTIFF has these in other places, or has no use for them.
_NOT_ITEMS = {
    *MARKS,
    *REFERENCES,
    DIMENSIONS,
    RECORD_ATTRIBUTE,
    "AREA_OR_POINT",
    "crs",
    "transform",
}
_NOT_ITEMS |= {key for single, listed, _ in _ROLES.values() for key in (single, listed)}
_MAPPING = {"grid_mapping_name", "crs_wkt", "spatial_ref", "GeoTransform"}
_MOST_BANDS = 2**16 - 1


def attributes_of(items: Sequence[Element], bands: int) -> tuple[dict[str, Any], bool]:
    """Return the attributes that state these items, and whether they state all of them."""
    texts: dict[tuple[Any, ...], dict[str | None, str]] = {}
    for item in items:
        key = item.get("role"), item.get("name"), item.get("domain")
        texts.setdefault(key, {})[item.get("sample")] = unescape(item.text or "", {"&quot;": '"'})
    stated, is_all = dict[str, Any](), True
    for (role, name, domain), own in texts.items():
        if role in _ROLES:
            single, listed, usual = _ROLES[role]
            each = [type(usual)(own.get(str(band), usual)) for band in range(bands)]
            if len(set(each)) > 1:
                stated[listed] = tuple(each)
            elif set(each) - {usual}:
                stated[single] = each[0]
        elif role or domain or len(set(own.values())) > 1 or (None not in own and len(own) < bands):
            is_all = False
        elif name not in _NOT_ITEMS:
            stated[name] = _parsed(next(iter(own.values())))
    return stated, is_all


def _parsed(text: str) -> Any:
    """GDAL has only text, and writes a list of numbers as {1,2}."""
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            is_list = text.startswith("{") and text.endswith("}")
            return list(map(kind, text[1:-1].split(","))) if is_list else kind(text)
    return text


def _items(stated: Mapping[str, Any], bands: int) -> Iterator[Element]:
    for role, (single, listed, usual) in _ROLES.items():
        value = stated.get(listed, stated.get(single, usual))
        values = value if isinstance(value, list) else [value] * bands
        if len(values) != bands:  # it is not known which entry is which band's
            yield geotiff.item(listed, _text(value), None)
            continue
        given = ((band, each) for band, each in enumerate(values) if each not in (usual, None))
        yield from (geotiff.band_item(role, band, _text(each)) for band, each in given)
    others = ((key, value) for key, value in stated.items() if key not in _NOT_ITEMS)
    yield from (geotiff.item(key, _text(value), None) for key, value in others)


def _text(value: Any) -> str:
    return f"{{{','.join(map(str, value))}}}" if isinstance(value, list) else str(value)


def for_gdal(result: ImageSpec) -> ImageSpec:
    """Restate a variable that is a map in a GeoTIFF's terms. Any other image stays as it is.

    Its attributes become items. If it has several times or levels, they become the bands, and are
    named after their coordinate.
    """
    metadata, extras = result.metadata, dict(result.metadata.extras)
    frame, dataset = metadata.frame, extras.get(DATASET)
    is_map = extras.get(GEO) and geotiff.GDAL not in extras and (frame is not None or result.layout)
    long = [a for a in result.axes if a not in "yx" and result.length(a) > 1]
    letter = next(iter(long), CHANNEL)
    if not is_map or len(long) > 1 or (bands := result.length(letter)) > _MOST_BANDS:
        return result
    own = frame.attrs if frame is not None else result.layout and result.layout.attributes
    own = {k: v for k, v in as_json(own).items() if not k.startswith(("proj:", "spatial:"))}
    shared = dataset.attributes if dataset else {}
    stated = {key: value for key, value in shared.items() if key not in _NOT_ITEMS} | own
    names = dict(zip(result.axes, metadata.names or (), strict=False))
    coordinates = _coordinates(frame, dataset)
    if letter != CHANNEL:
        along = cf_axes.along(str(names.get(letter)), coordinates)
        stated |= {"long_name": _labels(str(names[letter]), along)} if along else {}
        swap = str.maketrans(letter + CHANNEL, CHANNEL + letter)
        result = dataclasses.replace(result, axes=result.axes.translate(swap))
    elif any(result.channels):
        stated["long_name"] = list(result.channels)
    extras[geotiff.GDAL] = list(_items(stated, bands))
    kept = {ATTRIBUTES, OWN_ATTRIBUTES}
    grid = {names.get("y"), names.get("x"), names.get(CHANNEL), "band", "xc", "yc"}
    if all(name in grid or each.attributes.keys() & _MAPPING for name, each in coordinates.items()):
        kept |= {DATASET, OWN_COORDINATES}
    extras = {kind: value for kind, value in extras.items() if kind not in kept}
    return dataclasses.replace(result, metadata=dataclasses.replace(metadata, extras=extras))


def _coordinates(frame: Any, dataset: Dataset | None) -> Mapping[str, Variable]:
    """Return the coordinates, with the values that a crop has left of those along one axis."""
    if frame is not None:
        return {str(k): Held.of(c.dims, c, c.attrs) for k, c in frame.coords.variables.items()}
    found = dict(dataset.coordinates) if dataset else {}
    for name, each in found.items():
        if dataset and (part := dataset.selection(name)) and len(part.shape) == len(each.dims) == 1:
            found[name] = Held.of(each.dims, each.values(part), each.attributes)
    return found


def _labels(name: str, coordinate: Variable) -> list[str]:
    values = coordinate.values()
    if coordinate.attributes.keys() & {"scale_factor", "add_offset"}:
        values = cf_axes.unpacked(coordinate, values)
    values = values.astype("M8[s]") if values.dtype.kind == "M" else values
    unit = coordinate.attributes.get("units", "")
    return [f"{name}={value} {unit}".strip() for value in as_json(values)]

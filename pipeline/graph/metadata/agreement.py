"""What stays true when images are joined into one, or an image's channels or bands are merged.

A statement about the values stays only if every part makes it. Any other stays unless a part
contradicts it.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any
from xml.etree.ElementTree import Element

from pipeline.core.axes import CHANNEL
from pipeline.core.metadata import PALETTE, TRANSPARENCY
from pipeline.core.spec import ImageSpec
from pipeline.formats.cf.variables import REFERENCES, as_json
from pipeline.formats.maps import geotiff
from pipeline.formats.tiff import imagej
from pipeline.formats.zarr import ome_zarr
from pipeline.graph.metadata import calibration, channels, editing, position
from pipeline.graph.metadata.editing import Attributes
from pipeline.storage.layout import AXES_ATTRIBUTE, DIMENSIONS, MARKS
from pipeline.storage.output import RECORD_ATTRIBUTE

# If the parts differ in one of these, the others no longer give the physical values either.
_PACKING = {key for keys in calibration.KEYS for key in keys} | {"scale", "offset"}
_CALIBRATION = _PACKING | {"units", "unittype", "standard_name"}
_OF_VALUES = re.compile(
    r"(long|standard)_name|units.*|valid_(range|min|max)|flag_.*|_unsigned|cell_methods"
    r"|significant_?bits|bit_?depth|bits_?per_?(pixel|sample)|nbits",
    re.IGNORECASE,
)
_OF_STRUCTURE = {DIMENSIONS, AXES_ATTRIBUTE, RECORD_ATTRIBUTE, *MARKS, *REFERENCES, "crs"}
_NAMING_ROLES = "description", "colorinterp"


def is_same(one: Any, other: Any) -> bool:
    """Whether two attributes are equal. They may be arrays, or NaN."""
    one, other = as_json(one), as_json(other)
    return bool(one == other) or repr(one) == repr(other)


def of_images(specs: Sequence[ImageSpec], letter: str) -> ImageSpec:
    """The first image, with what holds once the others are joined to it along `letter`.

    Along c, its lists with an entry for each channel are those of the result already.
    """
    sets = [editing.attributes_of(each) for each in specs]
    stated = [{k: v for given in reversed(own) for k, v in given.items()} for own in sets]
    packing = {
        key
        for spec, given in zip(specs, stated, strict=True)
        for key in given.keys() & _PACKING
        if key not in ("scale", "offset") or editing.may_calibrate(key, given[key], spec)
    }

    # rioxarray has a list of the bands' units beside that of their scales. CF has only one unit.
    may_differ = {"long_name", *["units"] * ("scales" in packing)}

    def joined(key: str, value: Any) -> Any:
        """None if it is not true of all."""
        if key in _OF_STRUCTURE or position.is_transform(key) or str(key).startswith("proj:"):
            return value
        found = [[given[key] for given in own if key in given] for own in sets]
        if letter == CHANNEL and (listed := _listed(key, found, specs, may_differ)):
            return listed
        is_needed = key in packing or _OF_VALUES.fullmatch(str(key))
        agree = (any(is_same(v, value) for v in own) or not (own or is_needed) for own in found)
        is_list = letter == CHANNEL and channels.is_per_channel(key, value, specs[0])
        return value if all(agree) and not is_list else None

    differ = any(key not in stated[0] or joined(key, stated[0][key]) is None for key in packing)

    def rule(given: Attributes) -> Attributes:
        kept = {k: new for k, v in given.items() if (new := joined(k, v)) is not None or v is None}
        return _uncalibrated(kept, specs[0]) if differ else kept

    spec = _items(editing.with_attributes(specs[0], rule), specs[1:], letter)
    spec = editing.naming(spec, sorted(packing) if differ else ())
    return _categories(_imagej(spec, specs[1:]), specs[1:])


def _listed(
    key: str, found: list[list[Any]], specs: Sequence[ImageSpec], may_differ: set[str]
) -> list[Any] | None:
    """An attribute's entries for all the channels, if it is one that may be such a list."""
    listed, is_list = list[Any](), False
    for own, spec in zip(found, specs, strict=True):
        if own and channels.is_per_channel(key, own[0], spec):
            listed, is_list = [*listed, *as_json(own[0])], True
        elif own and key in ("long_name", "units") and isinstance(own[0], str):
            listed += own[:1] * spec.length(CHANNEL)
        else:
            return None
    return listed if is_list or (key in may_differ and len(set(listed)) > 1) else None


def _uncalibrated(given: Attributes, spec: ImageSpec) -> Attributes:
    def is_geometry(key: str, value: Any) -> bool:
        return key in ("scale", "offset") and not editing.may_calibrate(key, value, spec)

    return {k: v for k, v in given.items() if k not in _CALIBRATION or is_geometry(k, v)}


def _texts(spec: ImageSpec) -> dict[tuple[str | None, ...], str | None]:
    return {_key(item): item.text for item in spec.metadata.extras.get(geotiff.GDAL) or ()}


def _key(item: Element) -> tuple[str | None, ...]:
    return item.get("role"), item.get("name"), item.get("domain"), item.get("sample")


def _items(spec: ImageSpec, others: Sequence[ImageSpec], letter: str) -> ImageSpec:
    """GDAL's items. Along c, those of a band are left to follow their channel."""
    every = [_texts(each) for each in (spec, *others)]
    packings = [{k: text for k, text in own.items() if k[0] in _PACKING} for own in every]
    differ = any(each != packings[0] for each in packings)
    by_channel = letter == CHANNEL and editing.band_letter(spec) in (CHANNEL, None)

    def holds(item: Element) -> bool:
        key, role, name = _key(item), item.get("role"), item.get("name", "").rpartition("#")[2]
        if by_channel and editing.band_of(item) is not None:
            return True
        is_needed = role or name in _PACKING or _OF_VALUES.fullmatch(name)
        usual = None if is_needed else item.text
        agree = all(own.get(key, usual) == item.text for own in every)
        return agree and not (differ and (role or name) in _CALIBRATION)

    return _keeping(spec, filter(holds, spec.metadata.extras.get(geotiff.GDAL) or ()))


def _keeping(spec: ImageSpec, items: Iterable[Element]) -> ImageSpec:
    """Replace GDAL's items, and name those of which no band has one left."""
    if not (given := spec.metadata.extras.get(geotiff.GDAL)):
        return spec
    kept = list(items)
    left = {item.get("name") for item in kept}
    lost = (item.get("name", "") for item in given if item.get("name") not in left)
    return editing.naming(editing.with_band_items(spec, kept), lost)


def _imagej(spec: ImageSpec, others: Sequence[ImageSpec]) -> ImageSpec:
    def function(of: ImageSpec) -> Attributes:
        settings = of.metadata.extras.get(imagej.SETTINGS) or {}
        return {k: v for k, v in settings.items() if calibration.IMAGEJ_FUNCTION.fullmatch(k)}

    if not (own := function(spec)) or all(function(each) == own for each in others):
        return spec
    kept = {k: v for k, v in spec.metadata.extras[imagej.SETTINGS].items() if k not in own}
    spec = editing.with_extra(spec, imagej.SETTINGS, kept)
    return editing.naming(spec, ["ImageJ's calibration of values"])


def _categories(spec: ImageSpec, others: Sequence[ImageSpec]) -> ImageSpec:
    palette, lists = spec.metadata.extras.get(PALETTE), editing.ome_of(spec, "image-label")
    if palette is not None and not all(
        is_same(each.metadata.extras.get(PALETTE), palette) for each in others
    ):
        spec = editing.dropping(editing.dropping(spec, PALETTE), TRANSPARENCY)
    pyramid = spec.metadata.extras.get(ome_zarr.PYRAMID)
    if not (pyramid and "image-label" in pyramid.group.ome):
        return spec
    stated = [editing.ome_of(each, "image-label") for each in others]
    kept = {key: each for key, each in lists.items() if all(s.get(key) == each for s in stated)}
    spec = editing.naming(spec, (f"the labels' {key}" for key in lists if key not in kept))
    are_labels = all(each.is_categorical for each in others)
    return editing.with_ome(spec, "image-label", kept if are_labels else None)


def of_channels(spec: ImageSpec) -> ImageSpec:
    """Reduce the attributes that have an entry for each channel to the entry that all share."""

    def rule(given: Attributes) -> Attributes:
        lists = {key: v for key, v in given.items() if channels.is_per_channel(key, v, spec)}
        differ = {key for key, v in lists.items() if not all(is_same(e, v[0]) for e in v)}
        kept = given | {key: channels.part(key, value, range(1)) for key, value in lists.items()}
        kept = {key: value for key, value in kept.items() if key not in differ}
        return _uncalibrated(kept, spec) if differ & _PACKING else kept

    return editing.with_attributes(spec, rule)


def of_bands(spec: ImageSpec, before: int, count: int) -> ImageSpec:
    """Give each of `count` new bands the items that all the bands `before` shared."""
    items = spec.metadata.extras.get(geotiff.GDAL) or []
    texts: dict[tuple[str | None, ...], list[str | None]] = {}
    for item in (item for item in items if editing.band_of(item) is not None):
        texts.setdefault(_key(item)[:3], []).append(item.text)
    shared = {key for key, own in texts.items() if len(own) == before and len(set(own)) == 1}
    lost = (
        (*_NAMING_ROLES, *_CALIBRATION)
        if {k[0] for k in texts.keys() - shared} & _PACKING
        else _NAMING_ROLES
    )
    kept = [item for item in items if editing.band_of(item) is None]
    for item in items:
        if editing.band_of(item) == 0 and _key(item)[:3] in shared and item.get("role") not in lost:
            kept += [editing.for_band(item, band) for band in range(count)]
    return _keeping(spec, kept)

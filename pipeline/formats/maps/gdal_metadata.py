"""Turn what GDAL knows about an image, apart from its pixels, into `Metadata`."""

import contextlib
import dataclasses
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element
from xml.sax.saxutils import unescape

import numpy as np

from pipeline.core.holes import read_nodata
from pipeline.core.metadata import NODATA_BY_BAND, PALETTE, RGBA, TRANSPARENCY, Metadata
from pipeline.errors import InvalidValueError
from pipeline.formats.maps import geotiff
from pipeline.formats.maps.georeference import GEO, Georeference

JOINT_NODATA = "NODATA_VALUES"  # one value per band; a pixel is missing if all bands match
CONTROL_POINTS = "the control points"
# These domains and items describe the input's layout, or are written anew with the georeference.
_OWN_DOMAINS: tuple[str, ...] = (
    "IMAGE_STRUCTURE",
    "DERIVED_SUBDATASETS",
    "SUBDATASETS",
    "rio_creation_kwds",
    "RPC",
)
_OWN_DOMAINS += "OVERVIEWS", "xml:VRT", "xml:gml.root-instance", "vrt_sources"
_OWN_ITEMS = "OVR_", "OVERVIEW_", "TIFFTAG_", "AREA_OR_POINT", JOINT_NODATA
_UNKEPT_DOMAINS = "GEOLOCATION", "xml:", "json:"


class Stated(NamedTuple):
    """What GDAL reports about a dataset."""

    nodata: tuple[str | None, ...]  # for each band
    joint_nodata: str = ""
    georeference: Georeference | None = None
    items: tuple[Element, ...] = ()
    colours: Mapping[int, tuple[int, ...]] = {}  # the palette's red, green, blue and alpha
    dropped: tuple[str, ...] = ()

    @classmethod
    def of(cls, dataset: Any) -> "Stated":
        georeference, dropped = _georeference(dataset)
        owners = range(dataset.count + 1)  # 0 is the whole dataset, and the bands count from 1
        domains = [(n, each) for n in owners for each in (None, *dataset.tag_namespaces(n))]
        unkept = {str(each) for _, each in domains if str(each).startswith(_UNKEPT_DOMAINS)}
        unkept -= set(_OWN_DOMAINS)
        items = [
            geotiff.item(name, text, owner - 1 if owner else None, domain=domain)
            for owner, domain in domains
            if domain not in (*_OWN_DOMAINS, *unkept)
            for name, text in dataset.tags(owner, domain).items()
            if not name.startswith(_OWN_ITEMS)
        ]
        colours: dict[int, tuple[int, ...]] = {}
        with contextlib.suppress(ValueError):  # it has none
            colours = dataset.colormap(1) if dataset.count == 1 else {}
        return cls(
            tuple(None if value is None else repr(value) for value in dataset.nodatavals),
            dataset.get_tag_item(JOINT_NODATA) or "",
            georeference,
            (*items, *_band_items(dataset)),
            colours,
            (*dropped, *(f"GDAL's metadata ({each})" for each in sorted(unkept))),
        )


def _georeference(dataset: Any) -> tuple[Georeference | None, list[str]]:
    """A GeoTIFF holds a transform or control points, so if there are both, the points go."""
    points, crs_of_points = dataset.gcps
    transform, dropped = dataset.transform, []
    if transform.is_degenerate or not all(map(math.isfinite, transform[:6])):
        transform, dropped = None, ["a transform whose pixels have no area"]
    elif transform.is_identity:  # GDAL's answer if there is none
        transform = None
    elif points:
        points, dropped = [], [CONTROL_POINTS]
    crs = crs_of_points if points else dataset.crs
    found = Georeference(
        crs.to_wkt() if crs else None,
        transform and tuple(transform[:6]),
        tuple((p.row, p.col, p.x, p.y, p.z or 0.0) for p in points),
        dataset.tags(ns="RPC") or None,
    )
    is_point = str(dataset.get_tag_item("AREA_OR_POINT")).lower() == "point"
    is_placed = found != Georeference()
    return dataclasses.replace(found, is_point=is_point) if is_placed else None, dropped


def _band_items(dataset: Any) -> Iterator[Element]:
    stated = dataset.descriptions, dataset.units, dataset.scales, dataset.offsets
    colours = [each.name for each in dataset.colorinterp]
    for band, (name, unit, scale, offset) in enumerate(zip(*stated, strict=True)):
        texts = {"description": name, "unittype": unit}
        if (scale, offset) != (1, 0):
            texts |= {"scale": repr(scale), "offset": repr(offset)}
        if colours[band] not in ("undefined", *(() if band else ("gray", "palette"))):
            texts["colorinterp"] = colours[band]
        yield from (geotiff.band_item(role, band, text) for role, text in texts.items() if text)


def described(metadata: Metadata, stated: Stated, plane: tuple[int, int]) -> Metadata:
    """Return `metadata` with all that is `stated`, for an image of so many rows and columns."""
    extras = {**metadata.extras, **dict.fromkeys(stated.dropped)}
    metadata = _with_nodata(
        _with_items(dataclasses.replace(metadata, extras=extras), stated), stated
    )
    if stated.colours:
        colours = np.clip([stated.colours[n] for n in range(len(stated.colours))], 0, 255)
        extras = {**metadata.extras, PALETTE: colours.T[:3].astype(np.uint16) * 257}
        # GDAL itself makes the nodata value's colour transparent.
        if any(n != metadata.nodata for n in np.flatnonzero(colours[:, 3] != 255)):
            extras[TRANSPARENCY] = None
        metadata = dataclasses.replace(metadata, categorical=True, extras=extras)
    if not (georeference := stated.georeference):
        return metadata
    sizes, why = georeference.ground_spacing(*plane)
    if sizes or why:
        spacing = tuple(sizes.get(str(name)) for name in metadata.names or ())
        metadata = dataclasses.replace(metadata, spacing=spacing, why_no_spacing=why)
    return dataclasses.replace(metadata, extras={**metadata.extras, GEO: georeference})


def _with_items(metadata: Metadata, stated: Stated) -> Metadata:
    bands, extras = len(stated.nodata), dict(metadata.extras)
    texts = {(each.get("role"), each.get("sample")): each.text or "" for each in stated.items}
    names, colours = (
        tuple(unescape(texts.get((role, str(band)), "")) for band in range(bands))
        for role in ("description", "colorinterp")
    )
    items = list(stated.items)
    if metadata.is_rgb and colours[:3] == RGBA[:3] and set(colours[3:]) <= {"", "alpha"}:
        items = [each for each in items if each.get("role") != "colorinterp"]  # TIFF's tags say so
    elif not any(names) and len(set(colours) - {""}) == bands:
        names = colours
    if len(metadata.channels) in (0, bands):  # otherwise the channels are pages, not GDAL bands
        if any(names) and names != metadata.channel_names(bands):
            metadata = dataclasses.replace(metadata, channels=names)
        if "alpha" in colours[1:]:
            metadata = dataclasses.replace(metadata, alpha=colours.index("alpha", 1))
    for kind, is_statistic in ((geotiff.GDAL, False), (geotiff.STATISTICS, True)):
        if own := [i for i in items if i.get("name", "").startswith("STATISTICS_") == is_statistic]:
            extras[kind] = own
    if any(role == "scale" for role, _ in texts):
        extras[geotiff.SCALING] = None
    return dataclasses.replace(metadata, extras=extras)


def _with_nodata(metadata: Metadata, stated: Stated) -> Metadata:
    joint = list(map(_number, stated.joint_nodata.split()))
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
        number = read_nodata((text or "").replace(",", ".").removesuffix(".0"), "nodata")
        if isinstance(number, str):
            return None
        is_rounded_up = number in (-math.inf, math.inf) and "e+308" in str(text).lower()
        return math.copysign(sys.float_info.max, number) if is_rounded_up else number
    return None

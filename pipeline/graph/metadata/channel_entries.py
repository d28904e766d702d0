"""What the metadata says about each channel, taken from images and given to another."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from pipeline.core.axes import CHANNEL
from pipeline.core.metadata import ALPHA, NODATA_BY_BAND, RGB_COLOURS, RGBA
from pipeline.core.spec import ImageSpec
from pipeline.formats import pictures
from pipeline.formats.cf import cf_axes, frames
from pipeline.formats.cf.variables import Held
from pipeline.formats.maps import gdal_metadata, geotiff
from pipeline.formats.tiff import imagej, tiff_input
from pipeline.formats.zarr import ome_zarr
from pipeline.graph.metadata import editing, variables

_ITEMS = geotiff.GDAL, geotiff.STATISTICS
_OF_ALL_CHANNELS = tiff_input.COLOUR_SPACE, tiff_input.PREMULTIPLIED, pictures.PROFILE
_OF_HOLES = gdal_metadata.JOINT_NODATA, NODATA_BY_BAND


class Entry(NamedTuple):
    name: str = ""
    colour: str | None = None
    omero: Mapping[str, Any] = {}
    items: tuple[tuple[str, Element], ...] = ()  # GDAL's, each with its key among the extras
    lut: Any = None  # ImageJ's
    window: tuple[float | None, ...] = (None, None)  # ImageJ's


def of(spec: ImageSpec) -> list[Entry]:
    metadata, count = spec.metadata, spec.length(CHANNEL)

    def each(listed: Any, usual: Any) -> Sequence[Any]:
        is_whole = isinstance(listed, list | tuple) and len(listed) == count
        return listed if is_whole else [usual] * count

    items: list[list[tuple[str, Element]]] = [[] for _ in range(count)]
    for kind in _ITEMS if has_bands_as_channels(spec) else ():
        for item in metadata.extras.get(kind) or ():
            if (band := editing.band_of(item)) is not None and band < count:
                items[band].append((kind, item))
    settings = metadata.extras.get(imagej.SETTINGS) or {}
    ends = settings.get("Ranges") or (settings.get("min"), settings.get("max"))
    colours = metadata.colours or (*RGB_COLOURS, *[None] * count)[: count * metadata.is_rgb]
    columns = (
        each(spec.channels, ""),
        each(colours, None),
        map(ome_zarr.mapping, each(editing.ome_of(spec, "omero").get("channels"), {})),
        map(tuple, items),
        each(settings.get("LUTs"), None),
        each(list(zip(ends[::2], ends[1::2], strict=False)), (None, None)),
    )
    return [Entry(*row) for row in zip(*columns, strict=True)]


def has_bands_as_channels(spec: ImageSpec) -> bool:
    return editing.band_letter(spec) in (CHANNEL, None)


def given(spec: ImageSpec, entries: Sequence[Entry]) -> ImageSpec:
    """Make `entries` the channels of `spec`, which has as many."""
    names, colours = tuple(e.name for e in entries), tuple(e.colour for e in entries)
    is_rgb = (names, colours) == (RGBA[:3], RGB_COLOURS) and not any(e.omero for e in entries)
    spec = editing.naming(spec, [ALPHA] * (spec.metadata.alpha is not None))
    for kind in _OF_ALL_CHANNELS:
        spec = editing.dropping(spec, kind)
    spec = editing.with_metadata(
        spec,
        channels=names if any(names) and not is_rgb else (),
        colours=colours if any(colours) and not is_rgb else (),
        is_rgb=is_rgb,
        alpha=None,
        extras={kind: each for kind, each in spec.metadata.extras.items() if kind not in _OF_HOLES},
    )
    return _coordinates(_imagej(_bands(_omero(spec, entries), entries), entries))


def _omero(spec: ImageSpec, entries: Sequence[Entry]) -> ImageSpec:
    if ome_zarr.PYRAMID not in spec.metadata.extras:
        return spec
    omero = {key: each for key, each in editing.ome_of(spec, "omero").items() if key != "channels"}
    if any(entry.omero for entry in entries):
        omero["channels"] = [
            {key: each for key, each in (e.omero or {"active": True}).items() if key != "label"}
            | ({"label": e.name} if e.name else {})
            for e in entries
        ]
    return editing.with_ome(spec, "omero", omero or None)


def _bands(spec: ImageSpec, entries: Sequence[Entry]) -> ImageSpec:
    extras = spec.metadata.extras
    if not has_bands_as_channels(spec) or not (
        geotiff.GDAL in extras or any(entry.items for entry in entries)
    ):
        return spec
    if frames.has_own_coordinates(spec):  # its attributes stand in for GDAL's items
        return editing.naming(spec, [geotiff.GDAL])
    found = {k: [i for i in extras.get(k) or () if editing.band_of(i) is None] for k in _ITEMS}
    for kind, item in _renumbered(entries):
        found[kind].append(item)
    for band, name in enumerate(spec.metadata.channels):
        found[geotiff.GDAL] += [geotiff.band_item("description", band, name)] if name else []
    if any(item.get("role") == "scale" for item in found[geotiff.GDAL]):
        spec = editing.with_extra(spec, geotiff.SCALING, None)
    if CHANNEL in spec.axes and not editing.band_letter(spec):
        spec = editing.with_metadata(spec, names=tuple(spec.axes))
    spec = editing.with_extra(spec, geotiff.STATISTICS, found[geotiff.STATISTICS])
    return editing.with_band_items(spec, found[geotiff.GDAL])


def _renumbered(entries: Sequence[Entry]) -> Iterator[tuple[str, Element]]:
    for band, entry in enumerate(entries):
        for kind, item in entry.items:
            role = item.get("role")
            if role != "description" and (role, item.text) != ("colorinterp", "alpha"):
                yield kind, editing.for_band(item, band)


def _imagej(spec: ImageSpec, entries: Sequence[Entry]) -> ImageSpec:
    if spec.metadata.format != imagej.FORMAT and imagej.SETTINGS not in spec.metadata.extras:
        return spec
    settings = dict(spec.metadata.extras.get(imagej.SETTINGS) or {})
    for key in ("LUTs", "Ranges", "min", "max"):
        settings.pop(key, None)
    if spec.metadata.colours:
        settings["LUTs"] = [_ramp(e.colour) if e.lut is None else e.lut for e in entries]
    if any(None not in entry.window for entry in entries):
        settings["Ranges"] = ends = tuple(end for entry in entries for end in entry.window)
        settings["min"], settings["max"] = ends[:2]
    if spec.metadata.channels and set(spec.axes) == set("cyx"):
        settings["Labels"] = list(spec.metadata.channels)
    elif spec.metadata.channels:  # ImageJ has no place for the names, but OME-TIFF has
        spec = editing.with_metadata(spec, format="TIFF")
    return editing.with_extra(spec, imagej.SETTINGS, settings)


def _ramp(colour: str | None) -> Any:
    top = list(bytes.fromhex(colour or "FFFFFF"))
    return np.outer(top, np.linspace(0, 1, 256)).round().astype(np.uint8)


def _coordinates(spec: ImageSpec) -> ImageSpec:
    """Names are the coordinate of the channels, unless that holds numbers such as wavelengths."""
    if CHANNEL not in spec.axes:
        return spec
    names, dim = spec.channels, variables.dimensions(spec)[CHANNEL]
    if not frames.has_own_coordinates(spec):
        found = dict(frames.from_calibration(spec))
        found[dim] = found[dim]._replace(indices=range(spec.length(CHANNEL)), names=names)
        return editing.with_metadata(spec, coordinates=found)
    kept = variables.of(spec)
    is_numbered = dim in kept and kept[dim].is_numeric
    if names and not is_numbered:
        kept[dim] = Held.of((dim,), np.array(names), {})
    if colours := spec.metadata.colours:
        texts = np.array([f"#{each}" if each else "" for each in colours])
        kept[cf_axes.COLOUR] = Held.of((dim,), texts, {})
    spec = variables.replaced(spec, kept)
    holder: Any = spec.metadata.frame
    stated = dict(spec.layout.attributes if spec.layout else holder.attrs)
    if not (names and (is_numbered or editing.is_list(stated.get("long_name")))):
        return spec
    stated["long_name"] = list(names)
    if spec.layout:
        return dataclasses.replace(spec, layout=dataclasses.replace(spec.layout, attributes=stated))
    holder.attrs = stated  # `replaced` has made this frame
    return spec

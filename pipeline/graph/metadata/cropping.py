"""A part of an image, with metadata that is true of that part."""

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pipeline.core.axes import CHANNEL
from pipeline.core.geometry import Selection, shape_of
from pipeline.core.metadata import RGB_COLOURS, Metadata
from pipeline.core.spec import ImageSpec
from pipeline.formats import geotiff, imagej, ome_zarr, tiff_input, xarrays
from pipeline.storage import Layout
from pipeline.storage.layout import AXES_ATTRIBUTE, fitted

_NOT_CROPPED = ome_zarr.LABELS, ome_zarr.OTHERS, xarrays.DATASET


def cropped(spec: ImageSpec, crop: Selection) -> ImageSpec:
    layout = spec.layout and _layout(spec.layout, crop)
    return dataclasses.replace(spec, layout=layout, metadata=_metadata(spec, spec.axes, crop))


def _layout(layout: Layout, crop: Selection) -> Layout:
    attributes = dict(layout.attributes)
    for key in attributes.keys() & {"_ARRAY_DIMENSIONS", AXES_ATTRIBUTE}:
        if len(ome_zarr.sequence(attributes[key])) == len(crop.box):
            attributes[key] = list(crop.of_axes(attributes[key]))
    own = dataclasses.replace(
        layout,
        chunks=crop.of_axes(layout.chunks),
        shards=layout.shards and crop.of_axes(layout.shards),
        dimension_names=layout.dimension_names and crop.of_axes(layout.dimension_names),
        attributes=attributes,
    )
    return fitted(own, crop.of_axes(shape_of(crop.box)))


def _metadata(source: ImageSpec, axes: str, crop: Selection) -> Metadata:
    metadata = source.metadata
    count = source.shape[axes.index(CHANNEL)] if CHANNEL in axes else 1
    channels = crop.box[axes.index(CHANNEL)] if CHANNEL in axes else range(1)
    own, is_rgb = slice(channels.start, channels.stop), channels[:3] == range(3) and metadata.is_rgb
    if metadata.is_rgb and not is_rgb:
        metadata = dataclasses.replace(
            metadata,
            channels=metadata.channel_names(count),
            colours=metadata.colours or RGB_COLOURS,
        )
    has_alpha = metadata.alpha is not None and metadata.alpha in channels[1:]
    has_names = len(metadata.names or ()) == len(axes)
    return dataclasses.replace(
        metadata,
        names=crop.of_axes(metadata.names or ()) if has_names else None,
        spacing=crop.of_axes(metadata.spacing) if metadata.spacing else None,
        channels=metadata.channels[own] if len(metadata.channels) == count else (),
        colours=metadata.colours[own],
        is_rgb=is_rgb,
        alpha=channels.index(metadata.alpha or 0) if has_alpha else None,
        levels=(),
        record=None,
        extras=dict(_extras(source, axes, crop, channels, len(channels) == count)),
    )


def _extras(
    source: ImageSpec, axes: str, crop: Selection, channels: range, has_every_channel: bool
) -> Iterator[tuple[str, Any]]:
    """A kind under a new name is one that no output keeps."""
    starts = {letter: span.start for letter, span in zip(axes, crop.box, strict=True)}
    lengths = zip(axes, crop.box, source.shape, strict=True)
    has_every_page = all(len(span) == n for letter, span, n in lengths if letter not in "yx")
    for kind, value in source.metadata.extras.items():
        if kind == geotiff.GEO and {"y", "x"} <= set(crop.of_axes(axes)):
            yield kind, [geotiff.moved(tag, starts["x"], starts["y"]) for tag in value]
        elif kind == geotiff.GDAL:
            yield kind, list(_of_bands(value, channels))
        elif kind == ome_zarr.PYRAMID:
            yield kind, _pyramid(value, crop, channels)
            if any(start for letter, start in starts.items() if letter != CHANNEL):
                yield ome_zarr.POSITION, None
        elif (
            kind in (*_NOT_CROPPED, geotiff.GEO)
            or (kind == imagej.SETTINGS and not has_every_page)
            or (kind == tiff_input.COLOUR_SPACE and not has_every_channel)
        ):
            yield f"{kind} (of the whole image)", None
        else:
            yield kind, value


def _of_bands(items: Sequence[Any], bands: range) -> Iterator[Any]:
    numbers = {str(band): str(number) for number, band in enumerate(bands)}
    for item in map(copy.copy, items):
        if (band := item.get("sample")) is None:
            yield item
        elif band in numbers:
            item.attrib = item.attrib | {"sample": numbers[band]}
            yield item


def _pyramid(given: ome_zarr.Pyramid, crop: Selection, channels: range) -> ome_zarr.Pyramid:
    ndim = len(crop.box)

    def steps(level: int | None) -> list[ome_zarr.Document]:
        scale = np.array(given.transformation("scale", ndim, level) or [1.0] * ndim)
        shift = np.array(given.transformation("translation", ndim, level) or [0.0] * ndim)
        shift += 0 if level is None else scale * [span.start for span in crop.box]
        both = {"scale": scale, "translation": shift}
        return [{"type": k, k: list(crop.of_axes(each.tolist()))} for k, each in both.items()]

    ome = dict(given.group.ome)
    if omero := ome_zarr.mapping(ome.get("omero")):
        listed = ome_zarr.sequence(omero.get("channels"))[channels.start : channels.stop]
        ome["omero"] = {k: value for k, value in omero.items() if k != "rdefs"} | {
            "channels": listed
        }
    axes = list(crop.of_axes(given.axes(ndim)))
    return ome_zarr.Pyramid(
        dataclasses.replace(given.group, ome=ome),
        given.stated | {"axes": axes, "coordinateTransformations": steps(None)},
        ({"coordinateTransformations": steps(0)},),
        is_part=True,
    )

"""What a crop or a new grid does to metadata with an entry for each channel, band or plane."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from pipeline.core.axes import CHANNEL
from pipeline.core.metadata import RGB_COLOURS
from pipeline.core.spec import ImageSpec
from pipeline.formats import pictures
from pipeline.formats.cf import cf_axes
from pipeline.formats.maps import geotiff
from pipeline.formats.tiff import imagej, tiff_input
from pipeline.formats.zarr import ome_zarr
from pipeline.graph.metadata import editing
from pipeline.graph.metadata.crops import Cut
from pipeline.graph.metadata.editing import Attributes
from pipeline.graph.metadata.regrids import Regrid

# For a single channel, the CF conventions want these as one value and not as a list.
_SCALARS = "long_name", "units", "scale_factor", "add_offset"
_PER_CHANNEL = re.compile(
    "|".join(_SCALARS) + r"|scales|offsets|descriptions|nodatavals|colorinterp|fwhm|colou?rs"
    r"|.*(band|channel|wavelength).*",
    re.IGNORECASE,
)
_SLICE_LABELS = "ImageJ's slice labels"


def after_crop(spec: ImageSpec, cut: Cut) -> ImageSpec:
    spec = _imagej(_bands(spec, cut), cut)
    if not (cut.alters(CHANNEL) or cut.removes(CHANNEL)):
        return spec
    spec = editing.with_attributes(spec, lambda given: _attributes(given, cut))
    if not cut.alters(CHANNEL):
        return spec
    metadata, count, span = spec.metadata, spec.length(CHANNEL), cut.span(CHANNEL)
    own, is_rgb = slice(span.start, span.stop), metadata.is_rgb and span[:3] == range(3)
    names, colours = metadata.channels, metadata.colours
    if metadata.is_rgb and not is_rgb:
        names, colours = metadata.channel_names(count), colours or RGB_COLOURS
    if omero := editing.ome_of(spec, "omero"):
        listed = ome_zarr.sequence(omero.get("channels"))[own]
        spec = editing.with_ome(spec, "omero", omero | {"channels": listed})
    spec = editing.dropping(spec, tiff_input.COLOUR_SPACE)
    if not (is_rgb or (span == range(1) and metadata.alpha == 1)):  # more than alpha has gone
        spec = editing.dropping(spec, pictures.PROFILE)
    has_alpha = metadata.alpha is not None and metadata.alpha in span[1:]
    return editing.with_metadata(
        spec if has_alpha else editing.without_extra(spec, tiff_input.PREMULTIPLIED),
        channels=names[own] if len(names) == count else (),
        colours=colours[own],
        is_rgb=is_rgb,
        alpha=span.index(metadata.alpha or 0) if has_alpha else None,
    )


def _attributes(given: Attributes, cut: Cut) -> Attributes:
    kept, span, count = dict(given), cut.span(CHANNEL), cut.source.length(CHANNEL)
    for key, value in given.items():
        if key == "units" and count == len(cut.source.axes) and "scales" not in given:
            continue  # these are the units of the axes
        if _PER_CHANNEL.fullmatch(str(key)) and editing.is_list(value) and len(value) == count:
            kept[key] = part(key, value, span)
    return kept


def part(key: str, value: Any, span: range) -> Any:
    """The entries that an attribute has for these channels."""
    own = value[span.start : span.stop]
    return own[0] if len(own) == 1 and key in _SCALARS else own


def is_per_channel(key: str, value: Any, spec: ImageSpec) -> bool:
    """Whether an attribute is a list with an entry for each channel."""
    if not (editing.is_list(value) and len(value) == spec.length(CHANNEL)):
        return False
    return bool(_PER_CHANNEL.fullmatch(str(key))) or editing.may_calibrate(key, value, spec)


def is_about_channels(name: str, dims: Sequence[str], dim: str) -> bool:
    """Whether a coordinate is along the channels' dimension `dim`, or is a scalar about one."""
    is_named = name in (dim, cf_axes.COLOUR) or _PER_CHANNEL.fullmatch(name)
    return dim in dims or bool(is_named and not dims)


def without_attributes(spec: ImageSpec) -> ImageSpec:
    """Drop the attributes that describe the input's channels."""

    def rule(given: Attributes) -> Attributes:
        return {
            key: value
            for key, value in given.items()
            if not (_PER_CHANNEL.fullmatch(str(key)) or editing.may_calibrate(key, value, spec))
        }

    return editing.with_attributes(spec, rule)


def after_regrid(spec: ImageSpec, grid: Regrid) -> ImageSpec:
    """ImageJ's slice labels stay as long as the planes do."""
    settings = spec.metadata.extras.get(imagej.SETTINGS) or {}
    if "Labels" not in settings or not grid.alters("".join(set(spec.axes) - set("yx"))):
        return spec
    kept = {key: value for key, value in settings.items() if key != "Labels"}
    are_names = list(spec.channels) == settings["Labels"]
    spec = editing.with_extra(spec, imagej.SETTINGS, kept)
    return editing.naming(spec, [] if are_names else [_SLICE_LABELS])


def _bands(spec: ImageSpec, cut: Cut) -> ImageSpec:
    if not (items := spec.metadata.extras.get(geotiff.GDAL)):
        return spec
    kept = list(_of_bands(items, cut.span(editing.band_letter(spec))))
    return editing.with_band_items(spec, kept)


def _of_bands(items: Sequence[Element], bands: range) -> Iterator[Element]:
    for item in items:
        if (band := editing.band_of(item)) is None:
            yield item
        elif band in bands:
            yield editing.for_band(item, bands.index(band))


def _imagej(spec: ImageSpec, cut: Cut) -> ImageSpec:
    """ImageJ has a label for each plane, and a lookup table and a range for each channel."""
    if not (settings := dict(spec.metadata.extras.get(imagej.SETTINGS) or {})):
        return spec
    span, lost = cut.span(CHANNEL), []
    if cut.alters(CHANNEL):
        if isinstance(luts := settings.get("LUTs"), list):
            settings["LUTs"] = luts[span.start : span.stop]
        if ends := settings.pop("Ranges", ())[2 * span.start : 2 * span.stop]:
            settings |= {"Ranges": ends, "min": ends[0], "max": ends[1]}
    within = "yx" + CHANNEL * spec.metadata.is_rgb
    pages = "".join(letter for letter in spec.axes if letter not in within)
    if "Labels" in settings and cut.alters(pages):
        labels, shape = np.array(settings.pop("Labels"), object), tuple(map(spec.length, pages))
        if labels.size == math.prod(shape):
            settings["Labels"] = (
                labels.reshape(shape)[np.ix_(*map(cut.span, pages))].ravel().tolist()
            )
        else:
            lost.append(_SLICE_LABELS)
    return editing.naming(editing.with_extra(spec, imagej.SETTINGS, settings), lost)

"""An image as a notebook shows it. No step runs, and only a few chunks are read."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from pipeline.core.dtypes import Array, is_cupy
from pipeline.core.geometry import whole
from pipeline.errors import PipelineError
from pipeline.filtering import Filtering
from pipeline.formats import Source, cropping, is_dask, zarr_input
from pipeline.formats.ome_zarr import PYRAMID
from pipeline.reading import Reading
from pipeline.storage import Reader
from pipeline.util import markup
from pipeline.util.text import shape_text, size_text
from pipeline.views import painting
from pipeline.views.preview import unfiltered
from pipeline.views.regions import View

_SIDES = 1024, 512, 256, 128  # of the region, of which the largest that is cheap is taken
_MOST_DECODED_BYTES = 2**26
_THUMBNAIL = 256


def html(image: Filtering) -> str:
    try:
        figure = _thumbnail(unfiltered(image.first_image()))
    except (PipelineError, OSError) as error:
        figure = markup.captioned("", f"No thumbnail: {error}")
    return markup.card(f"Image {shape_text(image.shape)} {image.dtype}", _rows(image), figure)


def _rows(image: Filtering) -> Iterator[tuple[str, object]]:
    reading, origin = image.reading, image.origin
    lengths = dict(zip(image.axes, image.shape, strict=True))
    if found := origin.collection:
        yield "input", f"{found.folder}: the first of a {found.kind}'s {len(found.images)} images"
    elif origin.reader:
        yield "input", f"{origin.metadata.group or origin.reader.name} ({origin.metadata.format})"
    yield "axes", ", ".join(f"{letter} {length:,}" for letter, length in lengths.items())
    if sizes := [
        f"{letter} {size.value:.4g} {size.symbol}" for letter, size in reading.spacing.items()
    ]:
        yield "pixel", ", ".join(sizes)
    if reading.source.metadata.interval:
        yield "interval", f"{reading.source.metadata.interval:g} s"
    if names := reading.source.metadata.channel_names(reading.channels):
        yield "channels", ", ".join(names)
    yield "size", size_text(math.prod(image.shape) * image.dtype.itemsize)
    if origin.reader:
        yield "chunks", f"{shape_text(origin.reader.chunks)}, codec {origin.metadata.codec}"
    if reading.nodata:
        yield "holes", "masked" if reading.nodata.value is None else f"{reading.nodata.value:g}"
    yield "steps", image.texts(as_written=True) or "none"
    if reading.notes:
        yield "notes", list(reading.notes)


def _thumbnail(image: Filtering) -> str:
    if is_dask(image.origin.pixels):
        return markup.captioned(
            "", "No thumbnail: any block of a Dask array may take long to make."
        )
    smaller = _smaller_level(image)
    image = smaller or image
    source = image.reading.source
    for side in _SIDES:
        view = View.of(image, side, {})
        if _cost(source, view) <= _MOST_DECODED_BYTES:
            break
    else:
        return markup.captioned("", "No thumbnail: the input's chunks are too large to glance at.")
    part = cropping.cropped(source, image.axes, view.crop)
    pixels = _read(part.pixels)
    if part.valid is not None:
        pixels = np.ma.MaskedArray(pixels, np.broadcast_to(_read(part.valid) == 0, pixels.shape))
    plane = view.plane(pixels, image.nodata())
    sizes = [image.reading.spacing.get(letter) for letter in view.shown.rjust(2)]
    rgb = view.inks.paint(plane, view.inks.contrast(plane))
    picture = painting.png(painting.scaled(rgb, sizes, _THUMBNAIL, _THUMBNAIL))
    level = f"'s level of {shape_text(image.shape)}" if smaller else ""
    return markup.captioned(markup.picture(picture), f"The input{level} at {view}")


def _smaller_level(image: Filtering) -> Filtering | None:
    """The smallest of an OME-Zarr pyramid that fills a thumbnail."""
    pyramid = image.reading.source.metadata.extras.get(PYRAMID)
    if pyramid is None or pyramid.is_part:
        return None
    filling = [n for n, shape in enumerate(pyramid.shapes) if max(shape[-2:]) >= _THUMBNAIL]
    if not any(filling):
        return None
    source = zarr_input.image_source(pyramid.from_level(filling[-1]))
    return Filtering(Reading.of(source, image.reading.open_options._replace(spacing=None)))


def _cost(source: Source, view: View) -> int:
    if not (reader := source.reader):
        return 0
    return reader.chunks_in(view.crop.box) * math.prod(reader.chunks) * reader.dtype.itemsize


def _read(pixels: Any) -> Array:
    if isinstance(pixels, Reader):
        return Source(pixels).part(whole(pixels.shape)).pixels
    return pixels.get() if is_cupy(pixels) else pixels

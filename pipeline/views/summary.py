"""The summary that a notebook shows for an image. It runs no step, and reads only a few chunks."""

import math
from collections.abc import Iterator

import numpy as np

from pipeline import graph
from pipeline.core.dtypes import on_host
from pipeline.core.geometry import whole
from pipeline.errors import PipelineError
from pipeline.formats import Source, is_dask
from pipeline.formats.zarr import zarr_input
from pipeline.formats.zarr.ome_zarr import PYRAMID
from pipeline.graph import Node, Read
from pipeline.graph.evaluate import compute_box, demands, reads
from pipeline.storage import Reader
from pipeline.util import markup
from pipeline.util.text import shape_text, size_text
from pipeline.views import painting
from pipeline.views.preview import unfiltered
from pipeline.views.regions import View

_REGION_SIDES = 1024, 512, 256, 128  # The thumbnail shows the largest region that is cheap to read.
_MAX_DECODED_BYTES = 2**26
_THUMBNAIL_SIDE = 256


def html(image: Node) -> str:
    try:
        figure = _thumbnail(_input(graph.first_image(image)))
    except (PipelineError, OSError) as error:
        figure = markup.captioned("", f"No thumbnail: {error}")
    return markup.card(
        f"Image {shape_text(image.spec.shape)} {image.spec.dtype}", _rows(image), figure
    )


def _input(image: Node) -> Node:
    """The main input, with the image's slices if showing those takes no other step."""
    plain, read = unfiltered(image), graph.origin(image)
    is_cheap = all(isinstance(node.op, Read | graph.Crop | graph.Filter) for node in plain.nodes)
    return plain if is_cheap else graph.opened(read.source, read.options)


def _rows(image: Node) -> Iterator[tuple[str, object]]:
    spec, origin = image.spec, graph.origin(image).source
    lengths = dict(zip(image.spec.axes, image.spec.shape, strict=True))
    if found := origin.collection:
        yield "input", f"{found.folder}: the first of a {found.kind}'s {len(found.images)} images"
    elif origin.reader:
        yield "input", f"{origin.metadata.group or origin.reader.name} ({origin.metadata.format})"
    for name, read in graph.Program.of(image).others.items():
        yield "with", f"{name}={read.source.name or 'an array'}"
    yield "axes", ", ".join(f"{letter} {length:,}" for letter, length in lengths.items())
    if sizes := [
        f"{letter} {size.value:.4g} {size.symbol}" for letter, size in spec.spacing.items()
    ]:
        yield "pixel", ", ".join(sizes)
    if spec.metadata.interval:
        yield "interval", f"{spec.metadata.interval:g} s"
    if names := spec.channels:
        yield "channels", ", ".join(names)
    yield "size", size_text(math.prod(image.spec.shape) * image.spec.dtype.itemsize)
    if origin.reader:
        yield "chunks", f"{shape_text(origin.reader.chunks)}, codec {origin.metadata.codec}"
    if (holes := spec.holes) and (holes.masked or holes.value is not None):
        yield "holes", "masked" if holes.value is None else f"{holes.value:g}"
    yield "steps", graph.texts(image, as_written=True) or "none"
    if spec.metadata.notes:
        yield "notes", list(spec.metadata.notes)


def _thumbnail(image: Node) -> str:
    if is_dask(graph.origin(image).source.pixels):
        return markup.captioned(
            "", "No thumbnail: any block of a Dask array may take long to make."
        )
    smaller = _smaller_level(image)
    image = smaller or image
    for side in _REGION_SIDES:
        view = View.of(image, side, {})
        if _decoded_bytes(part := graph.with_crop(image, view.crop)) <= _MAX_DECODED_BYTES:
            break
    else:
        return markup.captioned("", "No thumbnail: the input's chunks are too large to glance at.")
    pixels = compute_box(part, whole(part.spec.shape))
    pixels = on_host(pixels)
    if (valid := part.spec.valid) is not None:
        valid = (
            Read(Source(valid)).pixels_in(whole(valid.shape))
            if isinstance(valid, Reader)
            else valid
        )
        pixels = np.ma.MaskedArray(pixels, np.broadcast_to(valid == 0, pixels.shape))
    plane = view.plane(pixels, image.spec.nodata)
    sizes = [image.spec.spacing.get(letter) for letter in view.shown.rjust(2)]
    rgb = view.colouring.paint(plane, view.colouring.contrast(plane))
    picture = painting.png(painting.scaled(rgb, sizes, _THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    level = f"'s level of {shape_text(image.spec.shape)}" if smaller else ""
    return markup.captioned(markup.picture(picture), f"The input{level} at {view}")


def _smaller_level(image: Node) -> Node | None:
    """Return the smallest downsampled level of an OME-Zarr that still fills a thumbnail, if any."""
    pyramid = image.spec.metadata.extras.get(PYRAMID)
    if pyramid is None or pyramid.part:
        return None
    filling = [n for n, shape in enumerate(pyramid.shapes) if max(shape[-2:]) >= _THUMBNAIL_SIDE]
    if not any(filling):
        return None
    source = zarr_input.image_source(pyramid.from_level(filling[-1]))
    return graph.opened(source, graph.origin(image).options._replace(spacing=None))


def _decoded_bytes(part: Node) -> int:
    if not (reader := graph.origin(part).reader):
        return 0
    chunks = sum(reader.chunks_in(box) for _, box in reads(demands(part, whole(part.spec.shape))))
    return chunks * math.prod(reader.chunks) * reader.dtype.itemsize

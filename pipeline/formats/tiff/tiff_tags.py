"""The options with which tifffile writes a result's metadata into tags."""

import itertools
import json
from collections.abc import Mapping
from typing import Any

from pipeline._version import __version__
from pipeline.core.axes import CHANNEL
from pipeline.formats import contrast, pictures
from pipeline.formats.maps import geotiff
from pipeline.formats.tiff import imagej, ome_xml, tiff_input
from pipeline.formats.tiff.tiff_form import TiffForm
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.chunk_reader import ChunkReader


def of_first_level(form: TiffForm, staged: ChunkFiles, record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options for tifffile that only the full-resolution image has."""
    metadata = form.result.metadata
    tags = [*metadata.extras.get(tiff_input.TAGS, ())]
    tags.append((tiff_input.RECORD_TAG, 2, 0, json.dumps(record)))
    if form.format == "GeoTIFF":
        tags += geotiff.tags(metadata, metadata.channels)
    options = {
        "software": f"halo-pipeline {__version__}",
        "iccprofile": metadata.extras.get(pictures.PROFILE),
        "extratags": [(*tag, True) for tag in tags + nodata_tags(form)],
    }
    return options | _description(form, staged)


def nodata_tags(form: TiffForm) -> list[tuple[int, int, int, str]]:
    nodata = form.result.nodata
    return [] if nodata is None else [(geotiff.NODATA_TAG, 2, 0, repr(nodata))]


def colours(form: TiffForm) -> dict[str, Any]:
    result, extras = form.result, form.result.metadata.extras
    photometric = 2 if form.is_rgb else 1
    if form.has_samples or result.length(CHANNEL) == 1:
        photometric = extras.get(tiff_input.COLOUR_SPACE, photometric)
    if form.palette is not None:
        return {"photometric": "palette", "colormap": form.palette}
    if not form.has_samples:
        return {"photometric": photometric}
    first = {0: 1, 1: 1, 5: 4}.get(photometric, 3)  # the index of the first extra sample
    alpha = 1 if tiff_input.PREMULTIPLIED in extras else 2
    return {
        "photometric": photometric,
        "planarconfig": "contig" if form.is_interleaved else "separate",
        "extrasamples": [alpha * (c == result.alpha) for c in range(first, result.length(CHANNEL))],
    }


def _description(form: TiffForm, staged: ChunkFiles) -> dict[str, Any]:
    result, metadata = form.result, form.result.metadata
    axes = form.stored.upper()
    if form.has_samples:
        axes = axes.replace("C", "S")
    if form.format == "ImageJ TIFF":
        reader, letters = ChunkReader(staged), form.letters
        return imagej.options(
            result, axes, lambda c: contrast.measured_range([reader], letters, c, result.nodata)
        )
    if form.format == "OME-TIFF":
        sizes = {letter: result.length(letter) for letter in form.pages + form.plane}
        count, blanks = sizes.get(CHANNEL, 1), itertools.repeat(None)
        stated = (itertools.chain(each, blanks) for each in (result.channels, metadata.colours))
        channels = list(itertools.islice(zip(*stated, strict=False), count))
        channels = [(None, None)] if form.is_interleaved else channels
        calibration = dict(result.spacing), result.position, metadata.interval
        name = metadata.extras.get(ome_xml.NAME)
        samples = result.length(CHANNEL) if form.is_interleaved else 1
        xml = ome_xml.written(name, sizes, samples, result.dtype, *calibration, channels)
        return {"description": xml}
    options: dict[str, Any] = {}
    if axes.replace("S", "") != "YX":
        options["metadata"] = {"axes": axes}
    if text := metadata.extras.get(tiff_input.DESCRIPTION):
        options["description"] = text.encode()
    if form.format == "TIFF" and tiff_input.PRINT_SIZE in metadata.extras:
        options["resolution"] = metadata.extras[tiff_input.PRINT_SIZE]
    return options

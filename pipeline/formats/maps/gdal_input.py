"""Open the formats whose pixels GDAL reads: JPEG 2000 and VRT."""

import dataclasses
from typing import Any

import numpy as np

from pipeline.core.metadata import RGBA, Metadata
from pipeline.formats.entry import Format, Request
from pipeline.formats.maps import (
    gdal,
    gdal_metadata,
    gdal_reader,
    geotiff,
    masks,
    sidecars,
    vrt,
    vrt_windows,
)
from pipeline.formats.maps.gdal_metadata import Stated
from pipeline.formats.maps.gdal_reader import GdalMaskReader, GdalReader
from pipeline.formats.source import Source
from pipeline.storage import Reader, side_files, streams
from pipeline.storage.reader import Rearranged

_END_OF_CODESTREAM = b"\xff\xd9"
_LEAST_VRT_BLOCK = 512  # A VRT's own blocks are far smaller than those that are decoded.
_LEAST_CELL = 32


def _open_jpeg_2000(request: Request) -> Source:
    file = request.place
    opener = gdal_reader.opener(file, "JP2OpenJPEG")
    beside = side_files.readable(file)
    mask = masks.beside(beside)
    with opener(None) as dataset:
        gdal.refuse_overview_file(dataset, file)
        reader = GdalReader(file, [opener], dataset, others=mask.places() if mask else ())
        metadata = _metadata(dataset, "JPEG 2000", "jpeg2000")
        if beside:  # they override what the file states, as they do for a TIFF
            tags = tuple(geotiff.tags(metadata, metadata.channels))
            nodata = None if metadata.nodata is None else repr(metadata.nodata)
            metadata = sidecars.described(
                metadata, (*dataset.shape, dataset.count), beside, tags, nodata
            )
        with streams.opened(file) as opened:
            if streams.exactly(opened, opened.size - 2, 2) != _END_OF_CODESTREAM:
                _check_last_pixel(dataset)
    return _source(reader, metadata, mask)


def _check_last_pixel(dataset: Any) -> None:
    from rasterio.errors import RasterioError

    try:
        dataset.read(1, window=tuple((length - 1, length) for length in dataset.shape))
    except RasterioError:
        raise ValueError("it is cut short: its last tile cannot be decoded") from None


def _open_vrt(request: Request) -> Source:
    file, is_allowed = request.place, request.allow_external
    checked = vrt.checked(file, is_allowed)
    block = np.maximum(vrt.largest_block(checked, is_allowed), _LEAST_VRT_BLOCK).tolist()
    opener = vrt_windows.opener(checked.xml)
    # A cell covers about one block of its sources, which GDAL holds in memory to resample it.
    reduction = checked.reduction
    cell = max(int(_LEAST_VRT_BLOCK / reduction), _LEAST_CELL) if reduction else None
    with opener(None) as dataset:
        reader = GdalReader(file, [opener], dataset, block=block, cell=cell, others=checked.files)
        metadata = _metadata(dataset, "VRT", "that of its sources")
        flags = [{flag.name for flag in each} for each in dataset.mask_flag_enums]
    if set() in flags:
        raise ValueError("its bands have masks of their own, where one for all is needed")
    if checked.has_classes:
        metadata = dataclasses.replace(metadata, categorical=True)
    reader.hides_changes = checked.has_unlisted_sources
    return _source(reader, metadata, GdalMaskReader(reader) if {"per_dataset"} in flags else None)


def _metadata(dataset: Any, name: str, codec: str) -> Metadata:
    is_rgb = tuple(each.name for each in dataset.colorinterp[:3]) == RGBA[:3]
    names = ("c", "y", "x")[dataset.count == 1 :]
    plain = Metadata(name, codec, names=names, is_rgb=is_rgb)
    return gdal_metadata.described(plain, Stated.of(dataset), dataset.shape)


def _source(reader: GdalReader, metadata: Metadata, mask: Reader | None) -> Source:
    axes = "SYX"[reader.shape[0] == 1 :]
    return masks.source(Rearranged(reader, reader.shape[-len(axes) :]), axes, metadata, mask)


JPEG_2000 = Format(
    "JPEG 2000",
    (".jp2", ".j2k"),
    lambda request: gdal.driver_of(request.start) == "JP2OpenJPEG",
    _open_jpeg_2000,
)
VRT = Format("GDAL's VRT", (".vrt",), lambda request: vrt.is_vrt(request.start), _open_vrt)

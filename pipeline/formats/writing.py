"""Choose the format that writes each kind of output."""

import dataclasses

from pipeline.core.holes import held
from pipeline.core.spec import ImageSpec
from pipeline.formats.ome_zarr_output import OmeZarr
from pipeline.formats.output_format import OutputFormat, WriteOptions, ZarrArray
from pipeline.formats.png_output import Png
from pipeline.formats.tiff_output import Tiff
from pipeline.formats.xarray_output import XarrayStore
from pipeline.formats.xarrays import DATASET
from pipeline.storage.output import Kind


def format_for(kind: Kind, result: ImageSpec, write_options: WriteOptions) -> OutputFormat:
    if result.holes is None and (stated := result.metadata.nodata) is not None:
        # The input's dtype cannot hold the value that it declares, but the result's may.
        result = dataclasses.replace(result, nodata=held(stated, result.dtype))
    if kind == "ome-zarr":
        return OmeZarr(result, write_options)
    if kind == "png":
        return Png(result, write_options)
    if kind != "zarr":
        return Tiff(result, write_options, must_be_ome=kind == "ome-tiff")
    return (XarrayStore if result.metadata.extras.get(DATASET) else ZarrArray)(
        result, write_options
    )

"""From the kind of an output to what writes it."""

from pipeline.formats.ome_zarr_output import OmeZarr
from pipeline.formats.output_format import OutputFormat, Result, WriteOptions, ZarrArray
from pipeline.formats.png_output import Png
from pipeline.formats.tiff_output import Tiff
from pipeline.formats.xarrays import DATASET, XarrayStore
from pipeline.storage.output import Kind


def format_for(kind: Kind, result: Result, write_options: WriteOptions) -> OutputFormat:
    if kind == "ome-zarr":
        return OmeZarr(result, write_options)
    if kind == "png":
        return Png(result, write_options)
    if kind != "zarr":
        return Tiff(result, write_options, must_be_ome=kind == "ome-tiff")
    return (XarrayStore if result.source.metadata.extras.get(DATASET) else ZarrArray)(
        result, write_options
    )

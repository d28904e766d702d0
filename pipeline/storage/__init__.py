"""Where pixels live: sources to read, and outputs to write."""

from pipeline.storage.layout import Layout, output_layout, read_codec
from pipeline.storage.output import Output
from pipeline.storage.reader import Reader
from pipeline.storage.source import Source, is_dask, is_xarray, open_source
from pipeline.storage.writer import TileWriter, Writer
from pipeline.storage.zarr_input import as_local_path

__all__ = [
    "Layout",
    "Output",
    "Reader",
    "Source",
    "TileWriter",
    "Writer",
    "as_local_path",
    "is_dask",
    "is_xarray",
    "open_source",
    "output_layout",
    "read_codec",
]

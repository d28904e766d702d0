"""Where pixels live: sources to read, and outputs to write."""

from pipeline.storage.folders import Disk, Folder
from pipeline.storage.layout import Layout, output_layout, read_codec
from pipeline.storage.output import Output
from pipeline.storage.places import Place, locate
from pipeline.storage.reader import Reader
from pipeline.storage.source import Source, is_dask, is_xarray, open_source
from pipeline.storage.writer import TileWriter, Writer

__all__ = [
    "Disk",
    "Folder",
    "Layout",
    "Output",
    "Place",
    "Reader",
    "Source",
    "TileWriter",
    "Writer",
    "is_dask",
    "is_xarray",
    "locate",
    "open_source",
    "output_layout",
    "read_codec",
]

"""Where pixels live: folders, readers, and outputs to write."""

from pipeline.storage.disk import Disk
from pipeline.storage.folders import Folder
from pipeline.storage.layout import Layout, output_layout, read_codec
from pipeline.storage.output import Output
from pipeline.storage.places import Place, locate
from pipeline.storage.reader import Reader
from pipeline.storage.writer import TileWriter, Writer

__all__ = [
    "Disk",
    "Folder",
    "Layout",
    "Output",
    "Place",
    "Reader",
    "TileWriter",
    "Writer",
    "locate",
    "output_layout",
    "read_codec",
]

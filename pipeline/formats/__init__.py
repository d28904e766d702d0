"""File formats: reading an input's pixels and metadata, and writing both to an output."""

from pipeline.core.metadata import Metadata
from pipeline.formats.catalogue import format_for
from pipeline.formats.opening import open_source, stored_attributes
from pipeline.formats.output_format import OutputFormat, WriteOptions
from pipeline.formats.source import Source, is_dask, is_xarray

__all__ = [
    "Metadata",
    "OutputFormat",
    "Source",
    "WriteOptions",
    "format_for",
    "is_dask",
    "is_xarray",
    "open_source",
    "stored_attributes",
]

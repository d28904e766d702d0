"""File formats: what an input says about its pixels, and how an output says it again."""

from pipeline.formats.facts import Facts
from pipeline.formats.opening import open_source, stored_attributes
from pipeline.formats.product import Product, Result, Wishes
from pipeline.formats.source import Source, is_dask, is_xarray
from pipeline.formats.writing import product_for

__all__ = [
    "Facts",
    "Product",
    "Result",
    "Source",
    "Wishes",
    "is_dask",
    "is_xarray",
    "open_source",
    "product_for",
    "stored_attributes",
]

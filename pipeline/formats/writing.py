"""From the kind of an output to what writes it."""

from pipeline.formats.ome_zarr_output import OmeZarr
from pipeline.formats.png_output import Png
from pipeline.formats.product import Product, Result, Wishes, ZarrArray
from pipeline.formats.tiff_output import Tiff
from pipeline.formats.xarrays import DATASET, XarrayStore
from pipeline.storage.output import Kind


def product_for(kind: Kind, result: Result, wishes: Wishes) -> Product:
    if kind == "ome-zarr":
        return OmeZarr(result, wishes)
    if kind == "png":
        return Png(result, wishes)
    if kind != "zarr":
        return Tiff(result, wishes, must_be_ome=kind == "ome-tiff")
    return (XarrayStore if result.source.facts.extras.get(DATASET) else ZarrArray)(result, wishes)

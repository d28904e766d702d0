"""Every format that is read or written. An input is in the first that recognises it."""

import dataclasses
import functools

from pipeline.core.holes import held
from pipeline.core.spec import ImageSpec
from pipeline.formats import pictures, raw
from pipeline.formats.cf import cf_bands, netcdf
from pipeline.formats.entry import Format
from pipeline.formats.hdf5 import hdf5, imaris
from pipeline.formats.maps import gdal_input
from pipeline.formats.output_format import OutputFormat, WriteOptions
from pipeline.formats.png_output import Png
from pipeline.formats.tiff import ome_companions, tiff_input
from pipeline.formats.tiff.tiff_output import Tiff
from pipeline.formats.vendors import czi, lif, nd2
from pipeline.formats.volumes import mrc, n5, nifti
from pipeline.formats.zarr import zarr_stores
from pipeline.formats.zarr.label_output import LabelImage
from pipeline.storage.label_places import LabelPlace
from pipeline.storage.output import PNG_START, TIFF_STARTS, Kind

FORMATS = (
    zarr_stores.ZARR,
    Format(
        "TIFF (with GeoTIFF, OME-TIFF and ImageJ's)",
        (".tif", ".tiff", ".btf", ".svs", ".ndpi", ".qptiff", ".lsm", ".stk"),
        lambda request: request.start.startswith(TIFF_STARTS),
        lambda request: tiff_input.open_tiff(request.place, request.member),
        has_members=True,
        writers={
            "tiff": lambda result, options: Tiff(cf_bands.for_gdal(result), options),
            "ome-tiff": functools.partial(Tiff, must_be_ome=True),
        },
    ),
    Format(
        "PNG",
        (".png",),
        lambda request: request.start.startswith(PNG_START),
        lambda request: pictures.open_picture(request.place),
        writers={"png": Png},
    ),
    Format(
        "JPEG",
        (".jpg", ".jpeg"),
        lambda request: request.start.startswith(pictures.JPEG_START),
        lambda request: pictures.open_picture(request.place),
    ),
    Format(
        "NumPy's .npy",
        (".npy",),
        lambda request: request.start.startswith(raw.NPY_START),
        lambda request: raw.open_npy(request.place),
    ),
    Format(
        "OME-TIFF's companion file",
        (".companion.ome",),
        lambda request: ome_companions.is_companion(request.start),
        tiff_input.open_companion,
        has_members=True,
    ),
    nd2.FORMAT,  # an old ND2 starts like JPEG 2000, and GDAL would read its first plane alone
    gdal_input.JPEG_2000,
    gdal_input.VRT,
    netcdf.FORMAT,  # NetCDF-4 and Imaris are kinds of HDF5, so they come before it
    imaris.FORMAT,
    hdf5.FORMAT,
    n5.FORMAT,
    czi.FORMAT,
    lif.FORMAT,
    nifti.FORMAT,
    mrc.FORMAT,
)
FILE_SUFFIXES = tuple(suffix for each in FORMATS if not each.is_folder for suffix in each.suffixes)


def format_for(
    kind: Kind, result: ImageSpec, write_options: WriteOptions, labels: LabelPlace | None = None
) -> OutputFormat:
    if result.holes is None and (stated := result.metadata.nodata) is not None:
        # The input's dtype cannot hold the value that it declares, but the result's may.
        result = dataclasses.replace(result, nodata=held(stated, result.dtype))
    if labels:
        return LabelImage(result, write_options, labels)
    writer = next(each.writers[kind] for each in FORMATS if kind in each.writers)
    return writer(result, write_options)

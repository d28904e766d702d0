"""Open a Zarr store as what it turns out to be: an array, OME-Zarr, a plate or an xarray store."""

import contextlib

from pipeline.core.spec import ImageSpec
from pipeline.formats.cf import xarrays
from pipeline.formats.cf.xarray_output import PlacedArray, XarrayStore
from pipeline.formats.entry import Format
from pipeline.formats.output_format import OutputFormat, WriteOptions
from pipeline.formats.source import Source, refuse_several
from pipeline.formats.zarr import zarr_input
from pipeline.formats.zarr.ome_zarr import Group, Pyramid
from pipeline.formats.zarr.ome_zarr_output import OmeZarr
from pipeline.formats.zarr.plates import Collection
from pipeline.storage import Folder, zarr_metadata


def is_store(folder: Folder, *, ignore_errors: bool = False) -> bool:
    with contextlib.suppress(NotADirectoryError, *([OSError] if ignore_errors else [])):
        names, most = zarr_metadata.OPENING, zarr_metadata.MOST_BYTES
        return any(folder.read_optional(name, most) is not None for name in names)
    return False


def _open(folder: Folder, variable: str | None) -> Source:
    if (array := zarr_input.open_array(folder)) is not None:
        return xarrays.noting_its_store(zarr_input.array_source(array, folder))
    if group := Group.at(folder):
        if pyramid := Pyramid.of(group):
            return zarr_input.image_source(pyramid)
        if collection := Collection.of(group):
            return collection.first()
    if dataset := xarrays.open_dataset(zarr_input.open_node(folder), folder, variable):
        return dataset
    paths = zarr_input.array_paths(folder)
    if len(paths) != 1:
        refuse_several(folder, "a Zarr group, not an array", paths)
    return _open(folder / paths[0], variable)


def _plain_writer(result: ImageSpec, write_options: WriteOptions) -> OutputFormat:
    is_xarray = result.metadata.extras.get(xarrays.DATASET)
    return (XarrayStore if is_xarray else PlacedArray)(result, write_options)


ZARR = Format(
    "Zarr (with OME-Zarr and xarray stores)",
    (".zarr",),
    lambda request: is_store(request.place),
    lambda request: _open(request.place, request.variable),
    is_folder=True,
    writers={"zarr": _plain_writer, "ome-zarr": OmeZarr},
)

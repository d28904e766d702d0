"""An image's dimensions and coordinates, as xarray has them."""

import contextlib
from typing import Any

import numpy as np

from pipeline.core.axes import CHANNEL, means
from pipeline.errors import MissingPackageError
from pipeline.formats import Metadata, geotiff, ome_zarr, xarrays, zarr_input
from pipeline.graph.building import last_stage, lineage
from pipeline.graph.crop import Crop
from pipeline.graph.filter import Filter
from pipeline.graph.metadata import values
from pipeline.graph.node import Node
from pipeline.storage import zarr_metadata


def data_array(node: Node, pixels: Any) -> Any:
    """A `DataArray` around `pixels`, which have the image's shape."""
    try:
        import xarray
    except ImportError:
        raise MissingPackageError("to_xarray needs xarray: pip install xarray") from None

    first, *others = lineage(node)
    frame, nodata = _frame(first, xarray), node.spec.nodata
    for each in others:
        frame = frame[each.op.selection.index] if isinstance(each.op, Crop) else frame
    attributes = values.true_attributes(frame.attrs, _outdates(node))
    attributes.pop("_FillValue", None)
    attributes.pop("missing_value", None)
    if nodata is not None and nodata == nodata:
        attributes["_FillValue"] = pixels.dtype.type(nodata)
    array = xarray.DataArray(pixels, frame.coords, frame.dims, attrs=attributes)
    array.name = frame.name  # or it would be Dask's key
    return array


def like(array: Any, node: Node, pixels: Any) -> Any:
    """A copy of the `DataArray` that `node` was computed from, with `pixels` as its values."""
    result = array.copy(data=pixels)
    result.attrs = values.true_attributes(result.attrs, _outdates(node))
    result.encoding = {}  # or xarray would save it in the input's dtype
    mark = holes.mark if (holes := last_stage(node).holes) else None
    if mark is not None and (mark == mark or "_FillValue" in result.attrs):  # NaN needs none
        result.attrs["_FillValue"] = result.dtype.type(mark)
    return result


def _outdates(node: Node) -> values.Outdated:
    filters = (each.op for each in node.nodes if isinstance(each.op, Filter))
    return values.outdated(p for op in filters for step in op.steps for p in step.recipe(op.axes))


def _frame(image: Node, xarray: Any) -> Any:
    """A `DataArray` of the input, for all but its values."""
    metadata, shape, axes = image.spec.metadata, image.spec.shape, image.spec.axes
    if metadata.frame is not None:
        return metadata.frame
    if dataset := metadata.extras.get(xarrays.DATASET):
        with (
            contextlib.suppress(Exception),
            zarr_metadata.quietly(),
        ):  # xarray is stricter than we are
            for name, array in dataset.coordinates.items():
                if array.ndim < 2:  # xarray reads these at once, with no limit on what they unpack
                    zarr_input.coordinate_values(array, dataset.folder / name)
            options: Any = {"chunks": None, "mask_and_scale": {dataset.variable: False}}
            options["decode_coords"] = "all"
            store = xarray.open_zarr(dataset.folder.zarr_store(), consolidated=False, **options)
            return store[dataset.variable]
    has_names = metadata.names and None not in metadata.names and means(metadata.names, shape, axes)
    names = dict(zip(axes, (has_names and metadata.names) or axes, strict=True))
    coordinates: dict[Any, Any] = {}
    for axis, (letter, name) in enumerate(names.items()):
        if letter == CHANNEL and (channels := metadata.channel_names(shape[axis])):
            coordinates[name] = list(channels)
        elif placed := _placed(image, metadata, axis):
            start, step, attributes = placed
            coordinates[name] = name, start + step * np.arange(shape[axis]), attributes
    return xarray.DataArray(np.broadcast_to(0, shape), coordinates, list(names.values()))


def _placed(image: Node, metadata: Metadata, axis: int) -> tuple[float, float, Any] | None:
    """The first pixel's coordinate, the step to the next, and their attributes."""
    letter, ndim = image.spec.axes[axis], len(image.spec.axes)
    size = image.spec.spacing.get(letter)
    if placing := metadata.extras.get(geotiff.GEO):
        centre = geotiff.centres(placing).get(letter)
        return centre and (*centre, {})
    if size is None:
        return (
            (0, metadata.interval, {"units": "s"}) if letter == "t" and metadata.interval else None
        )
    start = 0.0  # in pixels
    if pyramid := metadata.extras.get(ome_zarr.PYRAMID):
        (scale, outer_scale), (shift, outer_shift) = (
            [(pyramid.transformation(kind, ndim, at) or [usual] * ndim)[axis] for at in (0, None)]
            for kind, usual in (("scale", 1), ("translation", 0))
        )
        start = (shift * outer_scale + outer_shift) / (scale * outer_scale or 1)
    return start * size.value, size.value, {"units": size.unit}

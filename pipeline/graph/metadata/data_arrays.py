"""Wrapping a result's pixels in a `DataArray`, with what its spec says about them."""

import warnings
from typing import Any

import numpy as np

from pipeline.core.spec import ImageSpec
from pipeline.errors import MissingPackageError, PipelineWarning
from pipeline.formats import xarrays
from pipeline.graph.metadata import coordinates

_MARKS = "_FillValue", "missing_value"


def data_array(spec: ImageSpec, pixels: Any) -> Any:
    """A `DataArray` around `pixels`, for an input of any kind."""
    try:
        import xarray
    except ImportError:
        raise MissingPackageError("to_xarray needs xarray: pip install xarray") from None

    frame = spec.metadata.frame
    if frame is None and (dataset := spec.metadata.extras.get(xarrays.DATASET)) and spec.layout:
        frame = dataset.frame(spec.layout.attributes)
    if frame is None:
        stated = coordinates.from_calibration(spec).items()
        variables = {
            name: ((name,) * each.is_axis, values, {"units": each.unit} if each.unit else {})
            for name, each in stated
            if (values := each.values()) is not None
        }
        blank = np.broadcast_to(0, spec.shape)
        frame = xarray.DataArray(blank, variables, coordinates.dimensions(spec))
    else:
        _name_the_dropped(spec)
    attributes = {key: value for key, value in frame.attrs.items() if key not in _MARKS}
    if spec.nodata is not None and spec.nodata == spec.nodata:
        attributes["_FillValue"] = spec.dtype.type(spec.nodata)
    array = xarray.DataArray(pixels, frame.coords, frame.dims, attrs=attributes)
    array.name = frame.name  # it would otherwise be Dask's key
    array.encoding = _encoding(frame)
    return array


def like_input(spec: ImageSpec, pixels: Any) -> Any:
    """The `DataArray` that the image came in, with `pixels` as its values."""
    _name_the_dropped(spec)
    result, nodata = spec.metadata.frame.copy(data=pixels), spec.nodata
    result.encoding = _encoding(result)
    if nodata is not None and (nodata == nodata or "_FillValue" in result.attrs):  # NaN needs none
        result.attrs["_FillValue"] = spec.dtype.type(nodata)
        if not np.array_equal(result.attrs.get("missing_value", nodata), nodata):
            del result.attrs["missing_value"]
    return result


def _name_the_dropped(spec: ImageSpec) -> None:
    """An array has no report in which to list them."""
    if untrue := spec.metadata.untrue:
        message = f"The result drops what the steps make untrue ({', '.join(untrue)})."
        warnings.warn(message, PipelineWarning, stacklevel=4)


def _encoding(frame: Any) -> dict[str, Any]:
    """The rest of the input's encoding would make xarray save the result in the input's dtype."""
    return {key: value for key, value in frame.encoding.items() if key == "grid_mapping"}

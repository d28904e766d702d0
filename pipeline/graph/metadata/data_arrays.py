"""Wrapping a result's pixels in a `DataArray`, with what its spec says about them."""

import warnings
from typing import Any

import numpy as np

from pipeline.core.spec import ImageSpec
from pipeline.errors import PipelineWarning
from pipeline.formats.cf import frames
from pipeline.formats.maps.georeference import GEO
from pipeline.formats.source import is_dask
from pipeline.storage.layout import MARKS


def data_array(spec: ImageSpec, pixels: Any) -> Any:
    """A `DataArray` around `pixels`, for an input of any kind."""
    frame = frames.frame_of(spec, "to_xarray")
    if frames.has_own_coordinates(spec):
        _name_the_dropped(spec)
    array = frame.copy(deep=False, data=_marked(spec, pixels))
    array.attrs = {key: value for key, value in frame.attrs.items() if key not in MARKS}
    # rioxarray knows that NaN is a GeoTIFF's nodata value only by this attribute.
    is_stated = "_FillValue" in frame.attrs or not frames.has_own_coordinates(spec)
    is_for_rioxarray = is_stated and GEO in spec.metadata.extras
    if spec.nodata is not None and (spec.nodata == spec.nodata or is_for_rioxarray):
        array.attrs["_FillValue"] = spec.dtype.type(spec.nodata)
    array.encoding = _encoding(frame)
    return array


def like_input(spec: ImageSpec, pixels: Any) -> Any:
    """The `DataArray` that the image came in, with `pixels` as its values."""
    _name_the_dropped(spec)
    result, nodata = frames.frame_of(spec, "apply").copy(data=_marked(spec, pixels)), spec.nodata
    result.encoding = _encoding(result)
    if nodata is not None and (nodata == nodata or "_FillValue" in result.attrs):  # NaN needs none
        result.attrs["_FillValue"] = spec.dtype.type(nodata)
        if not np.array_equal(result.attrs.get("missing_value", nodata), nodata):
            result.attrs.pop("missing_value", None)
    return result


def _marked(spec: ImageSpec, pixels: Any) -> Any:
    """xarray would turn masked integers into floats, which a nodata value makes needless."""
    if spec.nodata is None or not (spec.holes and spec.holes.masked):
        return pixels
    if is_dask(pixels):
        import dask.array as da

        return da.ma.filled(pixels, spec.nodata)
    return np.ma.filled(pixels, spec.nodata)


def _name_the_dropped(spec: ImageSpec) -> None:
    """An array has no report in which to list them."""
    if untrue := spec.metadata.untrue:
        message = f"The result drops what the steps make untrue ({', '.join(untrue)})."
        warnings.warn(message, PipelineWarning, stacklevel=4)


def _encoding(frame: Any) -> dict[str, Any]:
    """The rest of the input's encoding would make xarray save the result in the input's dtype."""
    return {key: value for key, value in frame.encoding.items() if key == "grid_mapping"}

"""What a GeoTIFF keeps of a variable's attributes, and a plain Zarr array of its place."""

import numpy as np
import pytest
import rasterio
import zarr

import pipeline as pl

xr, rioxarray = pytest.importorskip("xarray"), pytest.importorskip("rioxarray")
pytestmark = [
    pytest.mark.usefixtures("in_an_empty_folder"),
    pytest.mark.filterwarnings("ignore:.*(Consolidated|data type|differ across)"),
]

VALUES = np.random.default_rng(0).integers(0, 9000, (3, 20, 30), "int16")
GRID = {"y": 4e6 - 20.0 * np.arange(20), "x": 5e5 + 10.0 * np.arange(30)}


def test_a_rioxarray_array_is_saved_as_rioxarray_would():
    stated = {"scales": (0.5, 1, 2), "add_offset": 3.0, "long_name": ("a", "b", "c"), "by": "me"}
    array = xr.DataArray(VALUES, {"band": [1, 2, 3], **GRID}, attrs=stated | {"_FillValue": 7})
    array.rio.write_crs(32633).rio.to_raster("in.tif")
    given = rioxarray.open_rasterio("in.tif")
    assert pl.open(given).save("out.tif").dropped == ()
    found = rioxarray.open_rasterio("out.tif")
    found.attrs = {key: value for key, value in found.attrs.items() if "TIFFTAG" not in key}
    xr.testing.assert_identical(found, given)


@pytest.mark.parametrize("path", ["in.nc", "in.zarr"])
def test_the_times_of_a_variable_become_bands(path, cli):
    pytest.importorskip("h5netcdf")
    time = "time", [0, 6, 12], {"units": "hours since 2020-01-01"}
    coordinates = {"time": time, "lat": 50 + 0.25 * np.arange(20), "lon": 0.5 * np.arange(30)}
    variable = ("time", "lat", "lon"), VALUES, {"scale_factor": 0.5, "units": "K"}
    given = xr.Dataset({"v": variable}, coordinates)
    given.to_zarr(path) if path == "in.zarr" else given.to_netcdf(path)
    pl.open(path)[1:].median(3).save("out.tif")
    with rasterio.open("out.tif") as file:
        assert file.crs == "EPSG:4326" and file.xy(2, 4) == (2, 50.5)
        assert (file.scales, file.units) == ((0.5, 0.5), ("K", "K"))
        assert file.descriptions[0] == "time=6 hours since 2020-01-01"
        np.testing.assert_array_equal(
            file.read(), pl.apply(VALUES[1:], "median:size=3", axes="tyx")
        )
    assert cli("verify", "out.tif")[0] == 0


def test_a_plain_array_keeps_its_place_in_attributes():
    given = xr.DataArray(VALUES[0], GRID).rio.write_crs(32633)
    given.rio.to_raster("in.tif")
    assert pl.open("in.tif").save("out.zarr").dropped == ()
    assert ".xr.zarr" in str(pl.open(given).save("other.zarr").dropped)
    for path in ("out.zarr", "other.zarr"):
        np.testing.assert_array_equal(zarr.open_array(path), given)
        found = pl.open(path)[2:, 3:].to_xarray()
        xr.testing.assert_equal(found.drop_vars("band"), given[2:, 3:])
        assert (found.rio.crs.to_epsg(), found.rio.transform()) == (
            32633,
            given[2:, 3:].rio.transform(),
        )

"""The CF attributes, on a DataArray, an xarray store and a NetCDF file alike."""

import warnings
import zlib

import numpy as np
import pytest
import zarr
from generate import stopped

import pipeline as pl

xr, netCDF4 = pytest.importorskip("xarray"), pytest.importorskip("netCDF4")
pytest.importorskip("h5netcdf")
pytestmark = [
    pytest.mark.usefixtures("in_an_empty_folder"),
    pytest.mark.filterwarnings("ignore:.*(Consolidated|data type)"),
]

RAMP = np.arange(48, dtype="int16").reshape(6, 8)
LATITUDES = 60 - 0.01 * np.arange(6), {"units": "degrees_north"}
LONGITUDES = 10 + 0.01 * np.arange(8), {"units": "degrees_east"}


@pytest.fixture(params=["array", "store", "file"])
def opened(request):
    """Open the variable v of a dataset whose values and attributes are given as stored."""
    variant = zlib.crc32(request.node.name.encode()) % 2  # the tests share the formats' versions

    def store(dataset, version):
        group = zarr.open_group("in.zarr", mode="w", zarr_format=version, attributes=dataset.attrs)
        for name, each in dataset.variables.items():
            stated, names = dict(each.attrs), {"dimension_names": each.dims}
            if version == 2:
                stated["_ARRAY_DIMENSIONS"] = list(each.dims)
                names = {"fill_value": stated.pop("_FillValue", None)}
            group.create_array(name, data=each.values, attributes=stated, **names)
        return "in.zarr"

    def file(dataset, kind):
        with netCDF4.Dataset("in.nc", "w", format=kind) as out:
            out.setncatts(dataset.attrs)
            for name, length in dataset.sizes.items():
                out.createDimension(name, length)
            for name, each in dataset.variables.items():
                stated, dtype = dict(each.attrs), "i4" if each.dtype == "i8" else each.dtype
                fill = stated.pop("_FillValue", None)
                made = out.createVariable(name, dtype, each.dims, fill_value=fill)
                made[...] = each.values
                made.setncatts(stated)
        return "in.nc"

    def open_(dims, values, stated=(), others=(), attributes=(), **options):
        dataset = xr.Dataset({"v": (dims, values, dict(stated))}, dict(others), dict(attributes))
        if (kind := request.param) == "array":
            return pl.open(dataset.v.assign_attrs(dataset.attrs), **options)
        if extra := [name for name in dataset.v.coords if name not in dims]:
            dataset.v.attrs["coordinates"] = " ".join(extra)
        path = (
            store(dataset, 2 + variant)
            if kind == "store"
            else file(dataset, ("NETCDF3_CLASSIC", "NETCDF4")[variant])
        )
        return pl.open(path, variable="v", **options)

    return open_


def holes_of(image):
    array = image.to_xarray().compute()
    return (array.isnull() | (array == array.attrs.get("_FillValue"))).values


def test_unsigned_bytes_are_read_as_unsigned(opened):
    stored = np.array([[120, 126, 130, 136, 255, 251]], "uint8").view("int8")
    stated = {"_Unsigned": "true", "_FillValue": -1, "valid_range": [0, -6]}
    image = opened(("y", "x"), stored, stated)
    result = image.uniform(3, along="x").to_xarray()
    assert result.values.tolist() == [[122, 125, 131, 133, 255, 255]]
    assert result.attrs == {"_FillValue": 255, "valid_range": [0, 250]}
    image.save("out.xr.zarr")
    (found,) = xr.open_zarr("out.xr.zarr").values()
    np.testing.assert_array_equal(found, [[120, 126, 130, 136, np.nan, np.nan]])


def test_a_job_on_unsigned_values_with_a_valid_range_is_resumed_and_verified(cli):
    values, stated = (RAMP * 5).astype("uint8"), {"_Unsigned": "true", "valid_max": -56}
    given = xr.Dataset({"v": (("y", "x"), values.view("int8"), stated)})
    given.to_zarr("in.zarr", encoding={"v": {"chunks": (2, 4)}})
    image = pl.open("in.zarr").maximum(3)
    stopped(image, "out.zarr", 0.5, tile=1)
    assert image.save("out.zarr", resume=True).resumed >= 0.5
    expected = pl.apply(np.ma.masked_greater(values, 200), "maximum:size=3")
    np.testing.assert_array_equal(zarr.open_array("out.zarr/v"), expected.filled(255))
    assert cli("verify", "out.zarr")[0] == 0


def test_an_unsigned_array_outside_a_store_and_its_absent_chunks():
    stated = {"shape": (4,), "chunks": (2,), "dtype": "int16", "fill_value": -2}
    zarr.create_array("in.zarr", **stated, attributes={"_Unsigned": "true"})[:2] = [1, -3]
    pl.open("in.zarr").save("out.zarr")
    assert zarr.open_array("out.zarr")[...].tolist() == [1, 65533, 65534, 65534]
    array = xr.DataArray(np.array([200, 3], "uint8"), dims="x", attrs={"_Unsigned": "false"})
    assert pl.apply(array.chunk(), "maximum:size=1").values.tolist() == [-56, 3]


@pytest.mark.parametrize(
    ("stated", "missing"),
    [
        ({"_FillValue": 3, "missing_value": [5, 9]}, [3, 5, 9]),
        ({"valid_range": [2, 45]}, [0, 1, 46, 47]),
        ({"valid_min": 1, "_FillValue": 7}, [0, 7]),
        ({"valid_max": 45, "flag_values": [46, 47], "flag_meanings": "land coast"}, [46, 47]),
        ({"scale_factor": 0.5, "flag_values": [47], "flag_meanings": "land"}, [47]),
        ({"scale_factor": 0.5, "valid_range": [1.5, 9.5]}, []),
    ],
)
def test_every_kind_of_missing_value_is_a_hole(opened, stated, missing):
    image, expected = opened(("y", "x"), RAMP, stated), np.isin(RAMP, missing)
    np.testing.assert_array_equal(holes_of(image), expected)
    by_mask = pl.open(np.ma.masked_array(RAMP, expected)).uniform(3).compute()
    image.uniform(3).save("out.zarr")
    saved = pl.open("out.zarr")
    np.testing.assert_array_equal(holes_of(saved), expected)
    assert np.abs(saved.compute() - by_mask)[~expected].max() <= 1  # a result avoids the mark
    raw = opened(("y", "x"), RAMP, stated, nodata="none")
    np.testing.assert_array_equal(raw.compute(), RAMP)


def test_a_blur_at_the_end_of_the_valid_range_makes_no_hole():
    full = np.nextafter(np.full((6, 8), 100, "float32"), np.float32(200))
    full[0, 0] = 101
    array = xr.DataArray(full, dims=("y", "x"), attrs={"valid_range": [0, 100]})
    array.to_netcdf("in.nc")
    assert pl.apply(xr.load_dataarray("in.nc"), "maximum:size=1").isnull().sum() == 1


@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_valid_range_that_arithmetic_has_left_behind_makes_no_holes(is_lazy):
    stated = {"scale_factor": 0.02, "valid_range": np.array([7500, 32000], "int16")}
    xr.DataArray(15000 + RAMP, dims=("y", "x"), attrs=stated).to_netcdf("in.nc")
    with xr.set_options(keep_attrs=True):
        celsius = xr.load_dataarray("in.nc") - 273.15
    image = pl.open(celsius.chunk() if is_lazy else celsius)
    np.testing.assert_array_equal(image.maximum(1).compute(), celsius)
    assert "valid range" in str(image.save("out.xr.zarr").dropped)
    np.testing.assert_array_equal(pl.open("out.xr.zarr").compute(), celsius)


@pytest.mark.parametrize("seed", range(3))
def test_a_renewed_valid_range_holds_every_pixel_of_the_result(seed):
    zarr.create_array("in.zarr", data=np.float32([[0, 7, 100]]), attributes={"valid_max": 100})
    for scale in np.random.default_rng(seed).uniform(-2, 2, 4).round(3).tolist():
        pl.open("in.zarr").linear(scale, -100 * scale + 0.001).save("out.zarr", overwrite=True)
        assert not np.ma.count_masked(pl.open("out.zarr").compute())


@pytest.mark.parametrize("stated", [{"flag_values": [0, 1, 2]}, {"flag_masks": [1, 2]}])
def test_classes_are_labels(opened, stated):
    image = opened(("y", "x"), RAMP % 3, stated)
    with pytest.raises(ValueError, match="categorical"):
        image.gaussian(1)
    assert image.median(3).to_xarray().attrs.items() >= stated.items()


@pytest.mark.parametrize(
    ("stated", "axes"),
    [
        ({"time": {}, "height": {}, "lat": {}, "lon": {}}, "tzyx"),
        ({"time": {}, "rlon": {"axis": "X"}, "rlat": {"axis": "Y"}}, "txy"),
        ({"day": {"units": "days since 2000-01-01"}, "j": {}, "i": {}}, "tyx"),
        ({"time": {}, "height": {"positive": "up"}}, "tz"),
        ({"time": {}, "lev": {"units": "hPa"}, "lat": {}, "lon": {}}, "tayx"),
        ({"run": {"standard_name": "time"}, "time": {}, "y": {}, "x": {}}, "atyx"),
        (
            {
                "when": {"axis": "T"},
                "k": {"positive": "down"},
                "j": {"standard_name": "projection_y_coordinate"},
                "i": {"standard_name": "projection_x_coordinate"},
            },
            "tzyx",
        ),
        ({"i": {"units": "degrees_east"}, "j": {"units": "degree_N"}}, "xy"),
    ],
)
def test_coordinates_say_what_the_axes_are(opened, stated, axes):
    others = {name: (name, np.arange(2.0), each) for name, each in stated.items()}
    image = opened(tuple(stated), np.zeros((2,) * len(stated), "int16"), others=others)
    assert image.axes == axes and image.to_xarray().dims == tuple(stated)
    image.save("out.zarr")
    assert pl.open("out.zarr").axes == axes


def test_the_dimensions_of_a_curvilinear_grid_are_y_and_x(opened):
    others = {"nav_lat": (("j", "i"), RAMP * 0.5, {"units": "degrees_north"})}
    image = opened(("time", "j", "i"), RAMP[None], others=others)
    assert image.axes == "tyx"
    np.testing.assert_array_equal(image[0, 2:, 3:].to_xarray().nav_lat, RAMP[2:, 3:] * 0.5)


def halo(image, sigma):
    return image.gaussian(sigma, truncate=1).plan().halo


def test_lengths_on_a_grid_of_degrees_are_on_the_ground(opened):
    others = {"lat": ("lat", *LATITUDES), "lon": ("lon", *LONGITUDES)}
    assert halo(opened(("lat", "lon"), RAMP, others=others), "2230m") == (2, 4)
    others["lat"] = "lat", 10.0 * np.arange(6), LATITUDES[1]
    with pytest.raises(ValueError, match="differ by over 10%"):
        halo(opened(("lat", "lon"), RAMP, others=others), "2230m")


def test_units_and_packing_of_coordinates(opened):
    packed = {"units": "km", "scale_factor": 0.5, "add_offset": 7.0}
    others = {"y": ("y", np.arange(6, dtype="int16"), packed)}
    others["x"] = "x", (4e3 + 0.1 * np.arange(8)).astype("float32"), {"units": "km"}
    image = opened(("y", "x"), RAMP, others=others)
    assert halo(image, "500m") == (1, 5)
    others["x"] = "x", np.arange(8.0) ** 2, {"units": "m"}
    with pytest.raises(ValueError, match="along x are not evenly spaced"):
        halo(opened(("y", "x"), RAMP, others=others), "500m")


@pytest.mark.parametrize(
    ("stated", "seconds"),
    [
        ({"units": "hours since 2000-01-01"}, 6 * 3600),
        ({"units": "days since 2000-02-27", "calendar": "360_day"}, 6 * 86400),
        ({"units": "months since 2000-01-01"}, 1),
    ],
)
def test_the_time_between_frames(opened, stated, seconds):
    others = {"time": ("time", 6.0 * np.arange(3), stated)}
    image = opened(("time", "y", "x"), np.stack([RAMP] * 3), others=others)
    for number, each in enumerate((image, pl.open(image.to_xarray()))):  # the second has dates
        each.save(f"{number}.ome.zarr")
        stated = zarr.open_group(f"{number}.ome.zarr").attrs.asdict()
        (pyramid,) = stated.get("ome", stated)["multiscales"]
        assert pyramid["datasets"][0]["coordinateTransformations"][0]["scale"][0] == seconds


@pytest.mark.parametrize(
    ("stated", "others", "attributes", "cause"),
    [
        ({}, {"n": ("n", np.arange(8), {"compress": "lat lon"})}, {}, "gathering"),
        ({}, {"k": ("n", np.arange(8), {"instance_dimension": "station"})}, {}, "ragged"),
        ({}, {"id": ("n", np.arange(8), {"cf_role": "timeseries_id"})}, {}, "station"),
        ({"mesh": "triangles", "location": "face"}, {}, {}, "mesh"),
        ({"geometry": "lakes"}, {}, {}, "geometry"),
        ({}, {}, {"featureType": "point"}, "scattered"),
    ],
)
def test_what_is_no_grid_is_refused(opened, stated, others, attributes, cause):
    with pytest.raises(ValueError, match=cause):
        opened(("n",), RAMP[0], stated, others, attributes)


def test_a_list_of_places_may_be_filtered_along_time(opened):
    image = opened(("time", "node"), RAMP, {"mesh": "triangles"})
    expected = pl.apply(RAMP, "maximum:size=3,along=y")
    np.testing.assert_array_equal(image.maximum(3, along="t").compute(), expected)


@pytest.mark.parametrize("path", ["in.zarr", "in.nc"])
def test_what_describes_a_variable_goes_with_it(path):
    level = {"formula_terms": "sigma: lev ps: ps ptop: top", "positive": "down"}
    stated = {"cell_measures": "area: area", "coordinate_interpolation": "lat: lon: how"}
    given = xr.Dataset(
        {
            "v": (("time", "lev", "y", "x"), RAMP[None, None], stated),
            "area": (("y", "x"), RAMP * 2.0),
            "ps": (("time", "y", "x"), RAMP[None] * 3.0),
            "top": ((), 5.0),
            "seasons": (("time", "side"), [[0.0, 9.0]]),
        },
        {"lev": ("lev", [0.5], level), "time": ("time", [4.0], {"climatology": "seasons"})},
    )
    given.to_zarr(path) if path == "in.zarr" else given.to_netcdf(path)
    (dropped,) = pl.open(path)[..., 2:, 3:].save("out.zarr").dropped
    found = xr.open_zarr("out.zarr")
    xr.testing.assert_equal(found, given.isel(y=slice(2, None), x=slice(3, None)))
    assert "tie points" in dropped and "coordinate_interpolation" not in found.v.attrs
    assert pl.open(path, variable="ps").shape == (1, 6, 8)
    xr.Dataset({"v": ((), 0, {"aggregated_dimensions": "y x"})}).to_netcdf("parts.nc")
    with pytest.raises(ValueError, match="aggregation"):
        pl.open("parts.nc")


@pytest.mark.parametrize("version", [2, 3])
def test_stale_consolidated_metadata_is_not_believed(version):
    def days(*numbers):
        values = np.ones((len(numbers), 6, 8), "float32")
        return xr.Dataset({"v": (("time", "y", "x"), values)}, {"time": list(numbers)})

    days(10, 11, 12).to_zarr("in.zarr", zarr_format=version)
    group = zarr.open_group("in.zarr", use_consolidated=False)
    group["v"].append(days(13, 14).v.values)
    with pytest.raises(ValueError, match="5 values along time, but its time has 3"):
        pl.open("in.zarr")
    group["time"].append(np.array([13, 14]))
    with warnings.catch_warnings(action="ignore"):
        assert xr.open_zarr("in.zarr", consolidated=True).sizes["time"] == 3
    pl.open("in.zarr").save("out.zarr")
    xr.testing.assert_equal(xr.open_zarr("out.zarr"), days(10, 11, 12, 13, 14))


def test_a_dimension_that_is_only_guessed_to_be_z_is_noted(opened):
    others = {"rlat": ("rlat", LATITUDES[0], {"axis": "Y"})}
    image = opened(("member", "rlat", "rlon"), np.stack([RAMP] * 2), others=others)
    assert "'member' is taken as z" in str(image.gaussian(1).plan())

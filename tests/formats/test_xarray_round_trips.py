"""To xarray and back, against rioxarray and GDAL."""

import numpy as np
import pytest
import rasterio
import zarr
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC

import pipeline as pl

xr, rioxarray = pytest.importorskip("xarray"), pytest.importorskip("rioxarray")
pytestmark = [
    pytest.mark.usefixtures("in_an_empty_folder"),
    pytest.mark.filterwarnings("ignore:.*(Consolidated|data type|differ across|no geotransform)"),
    pytest.mark.filterwarnings("ignore:Use `@`", "ignore:Transform that is non-rectilinear"),
]

BANDS = np.random.default_rng(0).integers(0, 9000, (2, 20, 30), "uint16")
NORTH_UP = rasterio.Affine(10, 0, 500000.1, 0, -20, 4e6)
POINTS = [GroundControlPoint(r, c, 5e5 + c, 4e6 - r, 1.0) for r, c in ((0, 0), (9, 2), (3, 25))]
GRIDS = {
    "north up": {"crs": "EPSG:32633", "transform": NORTH_UP},
    "rotated": {"crs": "EPSG:32633", "transform": NORTH_UP @ rasterio.Affine.rotation(20)},
    "degrees": {"crs": "EPSG:4326", "transform": rasterio.Affine(0.1, 0, 7.3, 0, -0.1, 51.7)},
    "feet": {"crs": "EPSG:2263", "transform": rasterio.Affine(3, 0, 1e6, 0, -3, 2e5)},
    "control points": {"crs": "EPSG:32633", "gcps": POINTS},
}


def written(grid, scales=(0.5, 0.5)):
    stated = {"count": 2, "height": 20, "width": 30, "dtype": "uint16", "interleave": "band"}
    with rasterio.open("in.tif", "w", nodata=7, **stated, **GRIDS[grid]) as file:
        file.write(BANDS)
        file.scales, file.offsets, file.descriptions = scales, (3, 3), ("red", "a & b")
        file.update_tags(source="a <test>", count="12")
    return "in.tif"


def place(array):
    points = [(p.row, p.col, p.x, p.y, p.z) for p in array.rio.get_gcps() or ()]
    return array.rio.crs, points or [round(n, 7) for n in array.rio.transform()]


def as_rioxarray(array):
    if "c" not in array.dims:
        return array.expand_dims("band")
    return array.swap_dims(c="band").drop_vars("c", errors="ignore").transpose("band", ...)


@pytest.mark.parametrize("grid", GRIDS)
def test_a_geotiff_becomes_what_rioxarray_reads(grid):
    scales = 0.5, 2 if grid == "feet" else 0.5
    found, expected = pl.open(written(grid, scales)).to_xarray(), rioxarray.open_rasterio("in.tif")
    extra = ["y", "x"] * (grid == "control points")
    xr.testing.assert_allclose(as_rioxarray(found).drop_vars(extra), expected, rtol=1e-12)
    assert found.attrs == expected.attrs and place(found) == place(expected)
    assert found.rio.nodata == 7 and list(found.c) == ["red", "a & b"]
    found.rio.to_raster("out.tif")
    xr.testing.assert_allclose(rioxarray.open_rasterio("out.tif"), expected, rtol=1e-12)


def test_real_geotiffs_become_what_rioxarray_reads(samples):
    names = "cog/cog_scale", "cog/cog_nodata_nan", "rasterio/world.rgb", "rasterio/rotated"
    for path in (samples / f"geotiff-{name}.tif" for name in names):
        found, expected = pl.open(path).to_xarray(), rioxarray.open_rasterio(path)
        xr.testing.assert_allclose(as_rioxarray(found), expected)
        assert place(found) == place(expected)
        np.testing.assert_equal(found.rio.nodata, expected.rio.nodata)


def on_the_map(path):
    """Return the x and y of every pixel's centre, as GDAL has them."""
    with rasterio.open(path) as file:
        rows, columns = np.indices(file.shape).reshape(2, -1)
        found = rasterio.transform.xy(file.gcps[0] or file.transform, rows, columns)
        return file.crs or file.gcps[1], np.reshape(found, (2, *file.shape))


@pytest.mark.parametrize("grid", ["north up", "rotated", "control points"])
def test_a_crop_stays_in_place_by_every_way(grid):
    crs, places = on_the_map(written(grid))
    pl.open("in.tif").save("store.xr.zarr")
    pl.open(rioxarray.open_rasterio("in.tif")).to_xarray().rio.to_raster("again.tif")
    ways = "in.tif", rioxarray.open_rasterio("again.tif"), "store.xr.zarr"
    for number, way in enumerate(ways):
        image = pl.open(way)[:, 3:, 5:17]
        image.save(f"{number}.tif")
        image.to_xarray().rio.to_raster(f"{number}-rio.tif")
        image.save(f"{number}.xr.zarr")
        (stored,) = xr.open_zarr(f"{number}.xr.zarr", decode_coords="all").values()
        stored.rio.to_raster(f"{number}-store.tif")
        for path in (f"{number}{end}.tif" for end in ("", "-rio", "-store")):
            assert on_the_map(path)[0] == crs
            np.testing.assert_allclose(on_the_map(path)[1], places[:, 3:, 5:17], rtol=1e-11)


@pytest.mark.parametrize("grid", ["rotated", "degrees"])
@pytest.mark.parametrize("index", [np.s_[3:, 5:], np.s_[::-1, 1::2], np.s_[4:5, ::-3]])
def test_the_coordinates_count_where_the_transform_is_stale(grid, index):
    crs, places = on_the_map(written(grid))
    array = rioxarray.open_rasterio("in.tif")[:, *index]
    for given in (array, array.transpose("x", "band", "y")):
        pl.open(given).save("out.tif", overwrite=True)
        assert on_the_map("out.tif")[0] == crs
        np.testing.assert_allclose(on_the_map("out.tif")[1], places[:, *index], rtol=1e-11)
    pl.open(array).save("out.xr.zarr")
    stored = xr.open_zarr("out.xr.zarr", decode_coords="all", mask_and_scale=False).image
    xr.testing.assert_equal(stored, array)
    assert place(stored) == place(rioxarray.open_rasterio("out.tif"))


def rpcs():
    one, lon, lat = np.eye(20)[:3]
    line, sample = (0.2 * lon - lat).tolist(), (lon + 0.1 * lat).tolist()
    return RPC(0, 1, 50, 0.1, one.tolist(), line, 10, 10, 8, 0.1, one.tolist(), sample, 15, 15)


def by_points_or_rpcs(path):
    with rasterio.open(path) as file:
        rows, columns = np.indices(file.shape).reshape(2, -1)
        close = {"RPC_PIXEL_ERROR_THRESHOLD": 1e-7} if file.rpcs else {}
        found = rasterio.transform.xy(file.rpcs or file.gcps[0], rows, columns, **close)
        return np.reshape(found, (2, *file.shape)), file.transform.is_identity


@pytest.mark.parametrize("grid", ["control points", "RPCs alone", "north up", "rotated"])
@pytest.mark.parametrize("index", [np.s_[:, :], np.s_[3:, 5:], np.s_[::-1, 1::2]])
def test_control_points_and_rpcs_follow_a_slice_in_xarray(grid, index):
    stated = GRIDS.get(grid, {}) | ({} if grid == "control points" else {"rpcs": rpcs()})
    with rasterio.open("in.tif", "w", None, 30, 20, 2, dtype="uint16", **stated) as file:
        file.write(BANDS)
    places, has_no_transform = by_points_or_rpcs("in.tif")
    image = pl.open(pl.open("in.tif").to_xarray().transpose("c", ...)[:, *index])[:, 1:, 2:]
    image.save("store.xr.zarr")
    for way in (image, pl.open(image.to_xarray()), pl.open("store.xr.zarr")):
        way.save("out.tif", overwrite=True)
        found = by_points_or_rpcs("out.tif")
        np.testing.assert_allclose(found[0], places[:, *index][:, 1:, 2:], rtol=0, atol=1e-6)
        assert found[1] == has_no_transform


def test_control_points_survive_a_crop_of_what_rioxarray_reads():
    _, places = on_the_map(written("control points"))
    pl.open(pl.open(rioxarray.open_rasterio("in.tif"))[:, 3:, 5:].to_xarray()).save("out.tif")
    np.testing.assert_allclose(on_the_map("out.tif")[1], places[:, 3:, 5:], rtol=1e-11)


def test_control_points_are_dropped_if_rows_were_picked_unevenly():
    array = pl.open(written("control points")).to_xarray()[:, [0, 1, 5, 6]]
    assert "coordinates" in str(pl.open(array).save("out.tif").dropped)
    with rasterio.open("out.tif") as file:
        assert not file.gcps[0]


def test_bands_that_xarray_has_selected_keep_their_own_name_and_scale():
    array = rioxarray.open_rasterio(written("north up", (0.5, 2)))
    for part in (array.sel(band=2), array.sel(band=[2])):
        found = pl.open(part, unpack=True).to_xarray().squeeze()
        np.testing.assert_array_equal(found, 2 * BANDS[1] + 3)
        assert found.long_name == "a & b"
    assert array.long_name == ("red", "a & b")


def test_coordinates_that_lie_on_no_grid_give_no_transform():
    array = rioxarray.open_rasterio(written("north up"))[:, [0, 1, 5, 6]]
    assert "coordinates" in str(pl.open(array).save("out.tif").dropped)
    with rasterio.open("out.tif") as file:
        assert file.crs is None


def test_mercator_metres_are_on_the_ground():
    steps = {"y": 8399738 - 10.0 * np.arange(20), "x": 10.0 * np.arange(30)}
    array = xr.DataArray(BANDS[0], steps).rio.write_crs(3857).rio.write_coordinate_system()
    assert pl.open(array).gaussian("100m").plan().halo == (80, 80)


UTM = {
    "grid_mapping_name": "transverse_mercator",
    "longitude_of_central_meridian": 15.0,
    "latitude_of_projection_origin": 0.0,
    "scale_factor_at_central_meridian": 0.9996,
    "false_easting": 5e5,
}
SATELLITE = {
    "grid_mapping_name": "geostationary",
    "perspective_point_height": 35786023.0,
    "longitude_of_projection_origin": -75.0,
    "sweep_angle_axis": "x",
}


@pytest.mark.parametrize(
    ("mapping", "named", "unit", "start", "metres"),
    [
        (UTM, "crs", "km", 400, 1000),
        (UTM, "other: lat lon crs: x y", "m", 400, 1),
        (SATELLITE, "crs", "rad", 0.01, 35786023),
    ],
)
def test_a_grid_mapping_of_cf_without_wkt(mapping, named, unit, start, metres):
    pytest.importorskip("h5netcdf")
    y, x = (start * (1 + np.arange(n) / 1000) for n in (20, 30))
    others = {"y": ("y", y, {"units": unit}), "x": ("x", x, {"units": unit})}
    others |= {
        "crs": ((), 0, mapping),
        "other": ((), 0, {"grid_mapping_name": "latitude_longitude"}),
    }
    xr.Dataset({"v": (("y", "x"), BANDS[0], {"grid_mapping": named})}, others).to_netcdf("in.nc")
    pl.open("in.nc").save("out.tif")
    crs, places = on_the_map("out.tif")
    assert crs.to_dict()["proj"] in (("utm", "tmerc") if mapping is UTM else ("geos",))
    np.testing.assert_allclose(places, np.multiply(np.meshgrid(x, y), metres), rtol=1e-9)


@pytest.mark.parametrize("index", [np.s_[:], np.s_[1:2, :, 1:2, 3:, 2:], np.s_[:, 1:]])
def test_ome_zarr_through_xarray_and_back(index):
    axes = [{"name": "t", "type": "time", "unit": "second"}, {"name": "c", "type": "channel"}]
    axes += [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    scale, shift = [2.5, 1, 3, 0.25, 0.5], [5, 0, -6, 10.1, 20]
    steps = [{"type": "scale", "scale": scale}, {"type": "translation", "translation": shift}]
    pyramid = {"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": steps}]}
    omero = {
        "channels": [{"label": "DAPI", "color": "0000FF"}, {"label": "GFP", "color": "12AB00"}]
    }
    stated = {"ome": {"version": "0.5", "multiscales": [pyramid], "omero": omero}}
    group = zarr.create_group("in.ome.zarr", attributes=stated)
    group.create_array("0", data=np.ones((3, 2, 4, 20, 30), "uint8"), dimension_names=list("tczyx"))
    image = pl.open("in.ome.zarr")
    image[index].save("direct.ome.zarr")
    image[index].save("store.xr.zarr")
    ways = pl.open(image[index].to_xarray()), pl.open(image.to_xarray())[index]

    def calibration(path):
        ome = zarr.open_group(path).attrs["ome"]
        (pyramid,) = ome["multiscales"]
        names = [(each["label"], each["color"]) for each in ome["omero"]["channels"]]
        steps = pyramid["datasets"][0]["coordinateTransformations"]
        return pyramid["axes"], np.round([each[each["type"]] for each in steps], 9).tolist(), names

    for way in (*ways, pl.open("store.xr.zarr")):
        way.save("out.ome.zarr", overwrite=True)
        assert calibration("out.ome.zarr") == calibration("direct.ome.zarr")


def test_a_data_array_is_saved_with_all_its_coordinates():
    coordinates = {
        "time": np.datetime64("2020-01-01", "ns") + np.array([0, 7], "m8[h]"),
        "label": ("time", np.array(["one", "two"], object)),
        "lead": np.timedelta64(3, "h").astype("m8[ns]"),
        "lat": (("y", "x"), BANDS[0] / 100, {"units": "degrees_north"}),
    }
    given = xr.DataArray(BANDS, coordinates, ("time", "y", "x"), "rain", {"by": np.float32(2)})
    assert pl.open(given).save("out.xr.zarr").dropped == ()
    xr.testing.assert_identical(xr.open_zarr("out.xr.zarr", decode_timedelta=True).rain, given)
    pl.open(given.chunk())[1].save("out.xr.zarr", overwrite=True)
    xr.testing.assert_identical(xr.open_zarr("out.xr.zarr", decode_timedelta=True).rain, given[1])
    zarr.open_group("out.xr.zarr").create_array("mine", data=np.ones(3))
    with pytest.raises(FileExistsError, match="mine"):
        pl.open(given).save("out.xr.zarr", overwrite=True)

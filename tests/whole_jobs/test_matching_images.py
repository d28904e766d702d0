"""Which axes of several images are the same, and the place and coordinates of their result."""

import images
import numpy as np
import pandas as pd
import pytest
import rasterio
import tifffile
import xarray as xr

import pipeline as pl
from pipeline.graph import metadata

LENGTHS = {"month": 3, "member": 3, "u": 4, "v": 4, "wavelength": 4, "y": 4, "x": 4, "height": 5}
ONES = np.ones((1, 8, 8), "uint16")


def named(dims, seed=0):
    dims = dims.split()
    shape = [LENGTHS.get(name, 5) for name in dims]
    return xr.DataArray(np.random.default_rng(seed).random(shape), dims=dims)


def bands(*names):
    return pl.stack([ONES[0]] * 2, labels=names)


def cube(first_day, seed=0):
    coordinates = {
        "time": pd.date_range(first_day, periods=5),
        "lat": np.arange(60.0, 55, -1),
        "lon": np.arange(5.0),
    }
    return named("time lat lon", seed).assign_coords(coordinates).rename("rain")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("month member lat lon", "member lat lon"),
        ("time south_north west_east", "south_north west_east"),
        ("u v", "v u"),
        ("wavelength y x", "wavelength"),
        ("time level lat lon", "level"),
        ("height lat lon", "height"),
        ("time frame lat lon", "frame lat lon"),
    ],
)
def test_dimensions_are_matched_by_their_names_as_xarray_does(first, second, device):
    a, b = named(first), named(second, seed=1)
    one, other = pl.open(a), pl.open(b)
    found = (one - other).to_xarray(device=device, tile=2)
    xr.testing.assert_allclose(found.transpose(*(a - b).dims).drop_vars(found.coords), a - b)
    np.testing.assert_allclose((one - other).compute(device=device), found)


def test_a_function_gets_inputs_whose_dimensions_are_matched_by_name():
    a, b = named("month member lat lon"), named("member lat lon", seed=1)
    result = pl.open(a).map(np.subtract, inputs=[b], check=False).compute(tile=2)
    np.testing.assert_allclose(result, a - b)


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ("month lat lon", "member lat lon", "a is month in image, but member in other"),
        ("y x", "wavelength", "x is x in image, but wavelength in other"),
    ],
)
def test_dimensions_that_share_a_letter_by_chance_are_refused(first, second, cause):
    a, b = named(first), named(second, seed=1)
    with pytest.raises(ValueError, match=cause):
        pl.open(a) - pl.open(b)
    stated = pl.open(b, axes=pl.open(b).axes)
    np.testing.assert_allclose((pl.open(a) - stated).compute(), a.values - b.values)


def test_a_lone_dimension_is_not_taken_for_x_once_its_partner_has_another_letter():
    with pytest.raises(ValueError, match="x is x in image, but wavelength in other"):
        pl.open(named("wavelength y x"), axes="cyx") - pl.open(named("wavelength"))


def test_letters_that_the_user_gives_count_for_more_than_names():
    a = named("u v")
    np.testing.assert_allclose(
        (pl.open(a) - pl.open(a, axes="xy")).compute(), a.values - a.values.T
    )


@pytest.mark.parametrize("labels", [[1000, 850, 500], ["a", "b", "c"]])
def test_the_coordinates_of_a_named_dimension_must_agree(labels):
    a = named("member y x").assign_coords(member=labels)
    assert not (pl.open(a) - pl.open(a.copy())).compute().any()
    for combined in (lambda x, y: x - y, lambda x, y: pl.stack([x, y], "t")):
        with pytest.raises(ValueError, match="the coordinate member, at index 0"):
            combined(pl.open(a), pl.open(a[::-1]))


def test_a_stack_goes_along_a_named_dimension_in_any_order_of_the_axes():
    a, b = named("member month y x"), named("month member y x", seed=1)
    found = pl.stack([a, b], along="member").compute(tile=2)
    np.testing.assert_array_equal(found, xr.concat([a, b], "member"))


@pytest.mark.parametrize("shape", [(2, 5, 5), (7, 2, 5, 5)])
def test_pages_that_may_be_channels_are_not_multiplied_out(shape):
    image, flat = pl.open(np.ones(shape), axes="tcyx"[-len(shape) :]), pl.open(np.ones((2, 5, 5)))
    with pytest.raises(ValueError, match=r"each c would be combined with each z.*axes: cyx"):
        image / flat


def test_channels_in_another_order_are_refused_and_those_of_a_ratio_lose_their_names():
    with pytest.raises(ValueError, match="order of the channels"):
        bands("red", "nir") - bands("NIR", "Red")
    assert (bands("red", "nir") / bands("nir", "swir")).channels == ()
    assert (bands("red", "nir") / bands("flat 1", "flat 2")).channels == ("red", "nir")


@pytest.mark.parametrize(
    "combined",
    [
        lambda plain, scene: pl.stack([plain, scene]),
        lambda plain, scene: pl.stack([xr.DataArray(ONES[0], dims=("y", "x")), scene]),
        lambda plain, scene: scene * pl.stack([plain] * 3),
        lambda plain, scene: (scene * pl.stack([plain] * 5, "t")).project("max", "t"),
        lambda plain, scene: plain.map(np.add, inputs=[scene]),
    ],
)
def test_a_result_takes_its_place_from_the_image_that_has_one(combined, tmp_path):
    tifffile.imwrite(tmp_path / "plain.tif", ONES[0])
    scene = pl.open(images.geotiff(tmp_path / "a.tif", ONES))
    result = combined(pl.open(tmp_path / "plain.tif"), scene)
    assert result.spacing == scene.spacing
    result.save(tmp_path / "b.tif")
    before, after = (images.by_gdal(tmp_path / name)[2] for name in ("a.tif", "b.tif"))
    assert (after["crs"], after["transform"]) == (before["crs"], before["transform"])
    assert result.to_xarray().x[0] == 500_005


def test_a_spacing_from_another_image_reaches_an_ome_zarr(tmp_path):
    pl.open(ONES[0]).save(tmp_path / "plain.ome.zarr")
    parts = pl.open(tmp_path / "plain.ome.zarr"), pl.open(ONES[0], spacing="2um")
    pl.stack(parts).save(tmp_path / "both.ome.zarr")
    assert pl.open(tmp_path / "both.ome.zarr").spacing == {"y": "2um", "x": "2um"}


@pytest.mark.parametrize(("step", "start"), [(10, 500_080), (30, 500_080), (10, 600_000)])
def test_maps_side_by_side_stay_a_map_only_if_they_are_neighbours(step, start, tmp_path):
    beside = rasterio.Affine(step, 0, start, 0, -20, 4e6)
    left = images.geotiff(tmp_path / "a.tif", ONES)
    right = images.geotiff(tmp_path / "b.tif", ONES, transform=beside)
    report = pl.stack([left, right], along="x").save(tmp_path / "both.tif")
    stated = images.by_gdal(tmp_path / "both.tif")[2]
    if (step, start) == (10, 500_080):
        assert stated["transform"] == images.by_gdal(left)[2]["transform"] and not report.dropped
    else:
        assert stated["crs"] is None and "CRS" in report.dropped[0]


def test_a_frame_takes_the_dates_of_the_series_that_it_is_repeated_along():
    given = cube("2020-01-01")
    found = (pl.open(given)[0] * pl.open(given)[:, 0, 0]).to_xarray()
    np.testing.assert_array_equal(found.time, given.time)
    np.testing.assert_allclose(found, given.values[0] * given.values[:, :1, :1])


def test_files_that_count_their_times_from_other_days_keep_their_dates(tmp_path):
    parts = cube("2020-01-01"), cube("2023-01-06T02:01", seed=1)
    paths = tmp_path / "a.nc", tmp_path / "b.nc"
    for part, path, unit in zip(parts, paths, ("days", "hours"), strict=True):
        stored = {"units": f"{unit} since {part.time[0].values}", "dtype": "float32"}
        part.to_netcdf(path, encoding={"time": stored})
    pl.stack(paths, along="time").save(tmp_path / "both.xr.zarr")
    found, expected = xr.open_zarr(tmp_path / "both.xr.zarr").rain, xr.concat(parts, "time")
    np.testing.assert_array_equal(found.time, expected.time)
    np.testing.assert_array_equal(found, expected)


def test_a_grid_in_degrees_fits_its_own_mean_and_its_own_rows(tmp_path):
    given = cube("2020-01-01")
    degrees = {"crs": "EPSG:4326", "transform": rasterio.Affine(1, 0, 0, 0, -1, 60.5)}
    path = images.geotiff(tmp_path / "a.tif", given.values, **degrees)
    given = given.transpose("lat", "lon", "time")
    for image in (pl.open(given), pl.open(path)):
        anomaly = (image - image.project("mean", "y")).compute()
        np.testing.assert_allclose(anomaly, given - given.mean("lat"), atol=1e-12)
        np.testing.assert_allclose((image - image[:1]).compute(), given - given.values[:1])


def test_scenes_that_are_packed_differently_are_not_mixed_unawares(tmp_path):
    def scene(name, stored, offset, unpack):
        def describe(file):
            file.scales, file.offsets = (1e-4,), (offset,)

        path = images.geotiff(tmp_path / name, ONES * stored, describe=describe)
        return pl.open(path, unpack=unpack)

    def both(unpack):
        return scene("old.tif", 2000, 0, unpack), scene("new.tif", 3000, -0.1, unpack)

    with pytest.raises(ValueError, match="not packed like the others"):
        pl.stack(both(None), "t")
    np.testing.assert_allclose(pl.stack(both(True), "t").compute(), 0.2, 1e-6)
    old, new = both(None)
    assert pl.stack([old, old], "t").shape == pl.stack([old, new], "c").shape == (2, 8, 8)
    old, new = both(False)
    for other, scale in ((new, 1), (old, 1e-4)):
        old.where(old > 9999, other).save(tmp_path / "chosen.tif", overwrite=True)
        assert images.by_gdal(tmp_path / "chosen.tif")[2]["scales"] == (scale,)


def test_each_image_of_a_long_stack_is_checked_against_one_of_each_kind(monkeypatch):
    calls, check = [], metadata.check_aligned
    monkeypatch.setattr(metadata, "check_aligned", lambda *a, **k: calls.append(check(*a, **k)))
    frames = [pl.open(ONES[0]), *(pl.open(ONES[0], spacing="2um") for _ in range(100))]
    assert pl.stack(frames, "t").shape == (101, 8, 8) and 100 <= len(calls) <= 200
    with pytest.raises(ValueError, match="image 2 and image 102 differ in spacing"):
        pl.stack([*frames, pl.open(ONES[0], spacing="3um")], "t")


def members(values=None, dims="member y x"):
    return pl.open(named(dims).assign_coords({"member": values} if values else {}))


def placed(**starts):
    coordinates = {name: start + np.arange(4) for name, start in starts.items()}
    return pl.open(named("y x").assign_coords(coordinates))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: [members(), members([1, 2, 3]), members([4, 5, 6])], "the coordinate member"),
        (
            lambda: [pl.open(np.ones((3, 4, 4)), axes="ayx"), members(), members(dims="month y x")],
            "member in image 2, but month in image 3",
        ),
        (
            lambda: [
                pl.open(named("member y x"), axes="ayx"),
                members(),
                members(dims="month y x"),
            ],
            "member in image 2, but month in image 3",
        ),
        (lambda: [bands("a", "b"), bands("c", "d"), bands("d", "c")], "order of the channels"),
        (lambda: [placed(y=0), placed(y=0, x=0), placed(y=0, x=9)], "position along x"),
    ],
    ids=["coordinates", "names", "given axes", "channels", "position"],
)
def test_images_of_a_stack_must_agree_where_the_first_states_nothing(make, cause):
    with pytest.raises(ValueError, match=cause):
        pl.stack(make(), "t")


def test_maps_of_a_stack_must_agree_where_the_first_has_no_crs(tmp_path):
    maps = [
        pl.open(images.geotiff(tmp_path / f"{number}.tif", ONES, crs=crs), spacing="10m")
        for number, crs in enumerate([None, "EPSG:32610", "EPSG:32611"])
    ]
    with pytest.raises(ValueError, match="image 2 and image 3 differ in their CRS"):
        pl.stack(maps, "t")

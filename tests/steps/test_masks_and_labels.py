"""Masks keep their thin objects, labels stay apart, and transparent pixels are holes."""

import numpy as np
import pytest
import zarr
from generate import load
from images import ome_zarr
from PIL import Image
from scipy import ndimage

import pipeline as pl


def levels(path):
    group = zarr.open_group(path, mode="r")
    return [group[each["path"]][...] for each in group.attrs["ome"]["multiscales"][0]["datasets"]]


@pytest.mark.parametrize(("length", "row"), [(1024, 501), (1027, 1026)])
@pytest.mark.parametrize("nodata", [None, 7])
def test_a_thin_line_is_on_every_level_of_a_mask(device, cli, length, row, nodata):
    values = np.zeros((length, length), "uint16")
    values[row], values[:, :9] = 900, nodata or 0
    pl.open(values, nodata=nodata).threshold(100).save("a.ome.zarr", device=device, chunks=128)
    pl.open("a.ome.zarr")[:, :].closing(3).linear(255).save("b.ome.zarr", device=device)
    for path, value in (("a.ome.zarr", 1), ("b.ome.zarr", 255)):
        every = levels(path)
        assert len(every) == 3 and cli("verify", path)[0] == 0
        for number, level in enumerate(every):
            assert np.flatnonzero(level[:, -1]).tolist() == [min(row >> number, len(level) - 1)]
            assert level[:, -1].max() == value and level[0, 0] == (nodata or 0)


def test_a_level_of_a_mask_is_a_mask(cli):
    values = np.zeros((2, 1024), "uint8")
    values[:, 501] = 9
    pl.open(values).threshold(0).save("a.ome.zarr")
    pl.open("a.ome.zarr/0").save("b.ome.zarr")
    assert [level.max() for level in levels("b.ome.zarr")] == [1, 1, 1]


def test_labels_are_not_saved_as_floats(tmp_path):
    source = ome_zarr(tmp_path / "in.zarr", LABELS, "yx", labels=LABELS) / "labels"
    image = pl.open(next(each for each in source.iterdir() if each.is_dir()))
    with pytest.raises(ValueError, match="must be integers"):
        image.map(abs).save(tmp_path / "out.ome.zarr")
    image.map(abs, dtype="uint16").save(tmp_path / "out.ome.zarr")


def test_other_channels_and_blurred_masks_are_still_averaged(device, cli):
    values = np.zeros((2, 512, 512), "uint16")
    values[:, 11] = 4000
    image = pl.open(values, axes="cyx").threshold(300, channels=1)
    image.save("a.ome.zarr", device=device, chunks=(2, 64, 64))
    assert levels("a.ome.zarr")[1][:, 5, 0].tolist() == [2000, 1]
    assert cli("verify", "a.ome.zarr")[0] == 0
    image[1].uniform([2, 1]).save("b.ome.zarr", dtype="float32", device=device)
    assert levels("b.ome.zarr")[1][5:7, 0].tolist() == [0.25, 0.25]


LABELS = np.arange(1, 301, dtype="uint16").reshape(15, 20)


@pytest.mark.parametrize(
    "step",
    [
        "linear:scale=0.5",
        "linear:scale=0",
        "linear:offset=0.5",
        "clip:max=10",
        "white_tophat:size=3",
        {"iterate": {"steps": "linear:scale=0.5", "n": 2}},
    ],
)
def test_a_step_that_would_merge_labels_is_refused(step):
    with pytest.raises(ValueError, match="labels"):
        pl.open(LABELS, categorical=True).apply([step])
    pl.open(LABELS, categorical=True).threshold(0).apply([step])  # a mask may take any


def test_labels_can_be_renumbered(device):
    image = pl.open(LABELS, categorical=True).linear(3, 2**30)
    result = image.compute(dtype="uint32", device=device)
    np.testing.assert_array_equal(result, LABELS.astype(int) * 3 + 2**30)


@pytest.mark.parametrize(
    ("values", "steps", "dtype", "nodata"),
    [
        (LABELS, [], "uint8", None),
        (LABELS, ["linear:offset=-5"], None, None),
        (LABELS, ["linear:offset=-1"], None, 0),
        (LABELS + 5000, [], "float16", None),
        (LABELS.astype("uint64") + 2**60, ["linear:offset=1"], None, None),
    ],
)
def test_labels_that_the_result_would_merge_fail_the_job(device, out, values, steps, dtype, nodata):
    image = pl.open(values, categorical=True, nodata=nodata).apply(steps)
    with pytest.raises(pl.PipelineError, match=r"label|beyond 2"):
        image.save(out, dtype=dtype, device=device)
    assert not out.exists()


def test_an_even_median_is_the_mean_of_the_middle_two_except_for_labels(device):
    def at_the_nine(image, **options):
        return image.median(3).compute(device=device, **options)[..., 1].tolist()

    for dtype in ("uint8", "int64", "float16", "float64"):
        assert at_the_nine(pl.open(np.array([1, 9, 0], dtype), nodata=0)) == 5
        assert at_the_nine(pl.open(np.array([2, 9, 0], dtype), nodata=0), dtype="float32") == 5.5
    values = np.uint8([1, 9, 7])
    assert at_the_nine(pl.open(values, nodata=7, categorical=True)) == 9
    both = pl.open(np.stack([values] * 2), axes="cx", nodata=7).threshold(5, channels=0)
    assert at_the_nine(both) == [1, 5]


def test_in_a_data_array_nan_is_a_hole(device):
    xarray = pytest.importorskip("xarray")
    kelvin = xarray.DataArray(np.full((5, 5), 300.0), dims=("y", "x"))
    kelvin[2, 2] = np.nan
    for celsius in (kelvin - 273.15, (kelvin - 273.15).chunk(3)):
        np.testing.assert_allclose(pl.apply(celsius, "uniform:size=3", device=device), celsius)
    rounded = pl.apply(kelvin, "uniform", dtype="int16", device=device)
    assert pl.apply(rounded, "uniform", device=device).identical(rounded)
    assert rounded[2, 2] == rounded.attrs["_FillValue"] == -32768
    assert (pl.apply(kelvin[:2] - 45, "median:size=3", dtype="uint8", device=device) == 255).all()


@pytest.fixture(params=["png", "tif"])
def half_transparent(request, tmp_path):
    pixels = np.zeros((20, 600, 4), "uint8")
    pixels[:, :301] = 200, 200, 200, 255
    pixels[:, 301:, 2] = 33
    Image.fromarray(pixels).save(path := tmp_path / f"in.{request.param}")
    return path, pixels


def test_transparent_pixels_are_holes(device, half_transparent, cli):
    path, pixels = half_transparent
    image = pl.open(path).gaussian(2, channels=["red", "green"])
    assert "transparent are holes" in str(image.plan())
    np.testing.assert_array_equal(image.compute(device=device, tile=(20, 100, 1)), pixels)
    assert image[:, :, 0].uniform(3).compute(device=device)[9, 300] == 200
    image.save("out.tif", device=device)
    np.testing.assert_array_equal(Image.open("out.tif"), pixels)
    assert cli("verify", "out.tif")[0] == 0
    assert pl.open(path, nodata="none").gaussian(2).compute(device=device)[9, 300, 0] == 120


def test_a_pyramid_leaves_out_transparent_pixels(device, half_transparent, cli):
    pl.open(half_transparent[0]).save("out.ome.zarr", device=device)
    assert levels("out.ome.zarr")[1][:, 0, 150].tolist() == [200, 200, 200, 128]
    assert cli("verify", "out.ome.zarr")[0] == 0


def test_a_derivative_beside_transparency_is_transparent_or_nan(device, half_transparent, out):
    path, pixels = half_transparent
    known = ndimage.minimum_filter(pixels[..., 3], 3)
    floats = pl.open(path).sobel().compute(device=device)
    np.testing.assert_array_equal(floats[..., 0], np.where(known, 0, np.nan))
    pl.open(path).sobel().save(out, dtype="uint8", device=device)
    np.testing.assert_array_equal(load(out)[..., 3], known)
    assert not load(out)[..., :3].any()

"""A slice of an image has the whole result's pixels, and true metadata."""

import random

import dask.array as da
import generate
import numpy as np
import pytest
from generate import load, stopped, store
from images import by_gdal, geotiff, levels, ome_attributes, ome_zarr, plate, validated
from reference import DTYPES, assert_right, assert_same_bits

import pipeline as pl

VOLUME = generate.image((2, 12, 40, 50), "uint16")


def any_index(rng, shape):
    index = [slice(*sorted(rng.sample(range(n + 1), 2))) for n in shape]
    for axis in rng.sample(range(len(shape)), rng.randrange(len(shape))):
        index[axis] = rng.randrange(-shape[axis], shape[axis])
    return tuple(index)


@pytest.mark.parametrize("seed", generate.seeds(60, quick=8))
def test_any_slice_of_any_chain_equals_the_whole_result(device, seed, tmp_path):
    rng, other = random.Random(seed), np.random.default_rng(seed)
    axes, shape = generate.axes_and_shape(other)
    values = generate.image(shape, rng.choice(DTYPES), seed)
    source = rng.choice([values, da.from_array(values, 7), store(tmp_path / "in.zarr", values)])
    nodata = rng.choice([None, None, values.flat[0].item()])
    if seed % 7 == 0:
        source, nodata = np.ma.masked_less(values, np.median(values)), None
    steps = [generate.step(other, axes, shape) for _ in range(rng.randrange(4))]
    image = pl.open(source, axes=axes, nodata=nodata).apply(steps)
    expected = image.compute(device=device)
    for _ in range(2):
        index = any_index(rng, image.shape)
        image, expected = image[index], expected[index]
        assert (image.shape, image.dtype) == (expected.shape, expected.dtype)
        for found in (image.compute(device=device), image.to_dask(device=device).compute()):
            assert_same_bits(np.ma.getdata(found), np.ma.getdata(expected))
            assert (np.ma.getmaskarray(found) == np.ma.getmaskarray(expected)).all()


def test_a_step_stays_on_its_channels(device):
    image = pl.open(VOLUME, axes="czyx").linear(0, 7, channels=1).median(3, channels=0)
    assert (image[1].compute(device=device) == 7).all()
    assert (image[1:, 4].compute(device=device) == 7).all()


def test_later_steps_take_the_crop_for_the_whole_and_round_once(device, out):
    first, then = {"linear": {"scale": 0.001}}, [{"uniform": {"size": 5, "mode": "wrap"}}]
    then += [{"linear": {"scale": 2000}}]
    image = pl.open(VOLUME, axes="czyx").apply(first)[1, 3, 5:30].apply(then)
    assert (image.axes, image.dtype, len(image.steps)) == ("yx", "uint16", 3)
    report = image.save(out, device=device)
    assert_right(load(out), VOLUME[1, 3, 5:30], [first, *then], "yx")
    assert report.clipped == (load(out) == 65535).sum() > 0


def test_steps_that_were_tuned_on_a_slice_do_the_same_to_the_whole():
    whole = pl.open(VOLUME, axes="czyx")
    plane = whole[1:, 3].gaussian([1, 2], channels=0).sobel(axis=1).iterate("median:size=3", n=2)
    assert_same_bits(whole.apply(plane.steps).compute()[1:, 3], plane.compute())


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_only_the_region_and_its_halo_are_read(mode, tmp_path):
    values = generate.image((80, 80), "uint8")
    source = store(tmp_path / "in.zarr", values, chunks=(10, 10))
    needed = {"0/0", "0/1", "1/0", "1/1", *["7/0", "7/1"] * (mode == "wrap")}
    for file in (source / "c").glob("*/*"):
        if f"{file.parent.name}/{file.name}" not in needed:
            file.write_bytes(b"damaged")
    steps = [{"median": {"size": 3, "mode": mode}}, "uniform:size=3"]
    image, expected = pl.open(source).apply(steps), pl.apply(values, steps)[:18, 2:18]
    for part in (image[:18, 2:18], image[:70, 1:][:18, 1:17]):
        assert_same_bits(part.compute(), expected)
    assert_same_bits(image.preview(y=slice(18), x=(2, 18)).after, expected)


@pytest.mark.parametrize(
    ("index", "kind", "says"),
    [
        (np.s_[::0], TypeError, "whole number or a slice"),
        (np.s_[2], IndexError, "c is 2, but that axis is 2 long"),
        (np.s_[0, 0, 0, 0], IndexError, "needs an axis"),
        (np.s_[:, :, :, :, :], IndexError, "too many"),
        (np.s_[[0, 1]], TypeError, "whole number or a slice"),
        (np.s_[None], TypeError, "whole number or a slice"),
        (np.s_[..., 1.5:], TypeError, "x takes"),
    ],
)
def test_what_is_no_crop_is_refused(index, kind, says):
    with pytest.raises(kind, match=says) as error:
        pl.open(VOLUME, axes="czyx")[index]
    assert isinstance(error.value, pl.PipelineError)


def test_an_empty_slice_and_a_plate(tmp_path):
    assert pl.open(VOLUME[0]).median(3)[5:2].compute().shape == (0, 40, 50)
    with pytest.raises(ValueError, match="name one"):
        pl.open(plate(tmp_path / "in.zarr", {"A/1/0": VOLUME[0, 0]}))[:5]


@pytest.mark.parametrize("turn", [0, 20])
def test_a_geotiff_stays_where_it_is_on_the_map(turn, tmp_path):
    rasterio = pytest.importorskip("rasterio")

    def describe(file):
        file.descriptions, file.scales = list("abc"), [1, 2, 3]

    transform = rasterio.Affine(10, 0, 5e5, 0, -20, 4e6) @ rasterio.Affine.rotation(turn)
    bands, mask = VOLUME[0, :3], VOLUME[1, 0] > 20000
    source = geotiff(tmp_path / "in.tif", bands, mask, transform=transform, describe=describe)
    image = pl.open(source).median(3)
    image[7:30, 11:, 1:].save(tmp_path / "out.tif")
    found, valid, stated = by_gdal(tmp_path / "out.tif")
    assert stated["transform"].almost_equals(transform @ rasterio.Affine.translation(11, 7))
    assert (stated["descriptions"], stated["scales"]) == (("b", "c"), (2, 3))
    assert (valid == mask[7:30, 11:]).all()
    assert_same_bits(np.moveaxis(found, 0, -1), image.compute().data[7:30, 11:, 1:])
    if not turn:
        array = image[7:30, 11:].to_xarray()
        assert (array.x[0], array.y[0]) == transform @ (11.5, 7.5)


def test_an_ome_zarr_stays_where_it_is_in_space(tmp_path, cli):
    omero = {"channels": [{"label": name, "color": "00FF00"} for name in ("a", "b")]}
    labels = (VOLUME[:1] // 9999).astype("uint8")
    ome_zarr("in.zarr", VOLUME, "czyx", levels=2, labels=labels, shift=[0, 1, 2, 3], omero=omero)
    image = pl.open("in.zarr").gaussian(1)[1:, 4, 10:, 20:]
    assert image.save("out.ome.zarr").dropped == ()
    validated("out.ome.zarr")
    whole, part, array = levels("in.zarr")[0], levels("out.ome.zarr")[0], image.to_xarray()
    assert list(part.dims) == list(array.dims) == list("cyx")
    for letter, start in (("y", 10), ("x", 20)):
        place = whole.translation[letter] + start * whole.scale[letter]
        assert part.translation[letter] == array[letter][0] == place
    assert [c["label"] for c in ome_attributes("out.ome.zarr")["omero"]["channels"]] == ["b"]
    status, text, _ = cli("verify", "out.ome.zarr")
    assert status == 0 and "No pixel" not in text


def test_a_slice_of_the_input_can_be_resumed_but_not_as_another(tmp_path, out):
    image = pl.open(store(tmp_path / "in.zarr", VOLUME[0], chunks=(4, 10, 10)))
    stopped(image[1:9, 5:35].gaussian(1), out, 0.5, tile=1)
    with pytest.raises(ValueError, match="crop with z 1,9, not 2,10"):
        image[2:10, 5:35].gaussian(1).save(out, resume=True)
    with pytest.raises(ValueError, match="crop,gaussian, not gaussian,crop"):
        image.gaussian(1)[1:9, 5:35].save(out, resume=True)
    assert image[1:9, 5:35].gaussian(1).save(out, resume=True).resumed >= 0.5
    assert_same_bits(load(out), pl.apply(VOLUME[0, 1:9, 5:35], "gaussian:sigma=1"))
    with pytest.raises(ValueError, match="the input"):
        image.gaussian(1)[1].save(tmp_path / "in.zarr", overwrite=True)


@pytest.mark.parametrize("stored", [False, True])
def test_xarray_gets_its_coordinates_back(stored, tmp_path):
    xr = pytest.importorskip("xarray")
    coordinates = {"lat": np.linspace(9, 1, 40), "lon": np.arange(50), "time": np.arange(12) * 2}
    given = xr.DataArray(VOLUME[0], coordinates, ("time", "lat", "lon"), "t", {"units": "K"})
    given.to_zarr(tmp_path / "in.zarr", consolidated=False)
    array = pl.open(tmp_path / "in.zarr" if stored else given).median(3)[4, 3:].to_xarray()
    assert isinstance(array.data, da.Array)
    xr.testing.assert_identical(array, pl.apply(given, "median:size=3")[4, 3:])

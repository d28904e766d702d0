"""Sizes in physical units."""

import generate
import pytest
import zarr
from reference import assert_same_bits

import pipeline as pl

IMAGE = generate.image((9, 20, 24))


@pytest.mark.parametrize(
    "sigma",
    ["1um", "1 \N{MICRO SIGN}m", "1\N{GREEK SMALL LETTER MU}m", "1 Micron", "1e-3mm", "1000 nm"],
)
@pytest.mark.parametrize("spacing", ["2,0.5,0.5um", ["2um", "500nm", "0.5 micrometer"]])
def test_every_spelling_gives_the_same_pixels(sigma, spacing):
    image = pl.open(IMAGE, spacing=spacing).gaussian(sigma)
    assert_same_bits(image.compute(), pl.open(IMAGE).gaussian([0.5, 2, 2]).compute())


def test_a_size_becomes_the_nearest_odd_number_of_pixels():
    image = pl.open(IMAGE, spacing="2,0.5,0.3um").median("2.2um")
    assert_same_bits(image.compute(), pl.open(IMAGE).median([1, 5, 7]).compute())


def test_a_level_of_a_pyramid_and_its_output_know_their_spacing(tmp_path):
    scale = [{"type": "scale", "scale": [2, 0.5, 0.5]}]
    pyramid = {
        "axes": [{"name": letter, "unit": "micrometer"} for letter in "zyx"],
        "datasets": [{"path": "0", "coordinateTransformations": scale}],
    }
    group = zarr.create_group(tmp_path / "a.zarr", attributes={"ome": {"multiscales": [pyramid]}})
    group.create_array("0", data=IMAGE)
    pl.open(tmp_path / "a.zarr/0").save(tmp_path / "b.zarr")
    for path in ("a.zarr/0", "b.zarr"):
        result = pl.open(tmp_path / path).gaussian("1um").compute()
        assert_same_bits(result, pl.open(IMAGE).gaussian([0.5, 2, 2]).compute())


@pytest.mark.parametrize(
    ("spacing", "sigma", "says"),
    [
        ("z=2um", "1um", "how large a pixel is along y"),
        ("1,1um", 1, "2 values"),
        ("0um", 1, "a length with its unit"),
        ("1um", "1 furlong", "sigma must be"),
        ("1um", "-1um", "cannot be negative"),
    ],
)
def test_what_cannot_be_turned_into_pixels_is_refused(spacing, sigma, says):
    with pytest.raises(ValueError, match=says):
        pl.open(IMAGE, spacing=spacing).gaussian(sigma)


@pytest.mark.parametrize(
    "step",
    [
        "white_tophat:size=2um,along=yx",
        "median:size={z: 1, y: 2um, x: 2um}",
        "uniform:size=0um",
        "subtract_background:sigma=2nm",
    ],
)
def test_a_window_of_a_single_pixel_is_refused_with_the_pixels_size(step):
    with pytest.raises(ValueError, match=r"single pixel.* 1\.3um along x"):
        pl.open(IMAGE, spacing="0.5,1.3,1.3um").apply(step)


def test_a_window_along_an_axis_of_length_one_does_not_count():
    with pytest.raises(ValueError, match="single pixel"):
        pl.open(IMAGE[:1], spacing="0.5,1.3,1.3um").white_tophat("2um")

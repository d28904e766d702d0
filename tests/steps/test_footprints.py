"""Disks and balls, the rolling ball and the majority filter."""

import generate
import numpy as np
import pytest
from generate import holed, load
from marks import slow_except
from reference import DTYPES, MODES, RANK_STEPS, STEPS, assert_right, assert_same_bits
from scipy import ndimage
from skimage import filters, morphology, restoration

import pipeline as pl
from pipeline.errors import InvalidValueError, ParameterNameError


def footprint_of(shape, radius, **options):
    spot = np.zeros(shape, "uint8")
    spot[tuple(n // 2 for n in shape)] = 1
    found = pl.open(spot, **options).maximum(radius=radius).compute()
    return found[ndimage.find_objects(found)[0]]


@pytest.mark.parametrize("radius", [0, 1, 2, 5, 13, 25])
def test_a_radius_is_scikit_images_disk_or_ball(radius):
    np.testing.assert_array_equal(footprint_of((53, 53), radius), morphology.disk(radius))
    np.testing.assert_array_equal(footprint_of((53, 53, 53), radius), morphology.ball(radius))


def test_a_radius_with_a_unit_is_round_in_space():
    z, y, x = np.ogrid[-2:3, -7:8, -7:8]
    expected = (3 * z) ** 2 + y**2 + x**2 <= 49
    found = footprint_of((9, 21, 21), "0.7um", spacing="0.3um,0.1um,0.1um")  # 0.7 / 0.1 < 7
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("name", [*RANK_STEPS, "majority"])
def test_every_rank_step_takes_a_radius(device, name):
    image = generate.image((3, 14, 19), "uint8") // 40
    more = {"q": 30} if name == "percentile" else {}
    given = {"axes": "cyx", "device": device}
    by_radius = pl.apply(image, [{name: {"radius": 3, **more}}], **given)
    assert_right(by_radius, image, [{name: {"footprint": morphology.disk(3), **more}}], "cyx")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shape", [(1, 9, 12), (2, 3, 12), (3, 1, 1)])
def test_a_ball_that_is_longer_than_the_image(mode, shape):
    step = {"black_tophat": {"radius": 4, "mode": mode, "cval": 20}}
    image = generate.image(shape)
    assert_right(pl.apply(image, [step]), image, [step], "zyx")
    image, valid = holed(shape)
    result = pl.apply(image, [step], nodata=-9999)
    assert_right(result, image, [step], "zyx", valid, -9999)


@pytest.mark.parametrize("name", ["white_tophat", "rolling_ball"])
def test_a_single_plane_costs_only_a_disk(name):
    """The whole ball would have more pixels than a window may."""
    image = generate.image((1, 6, 7))
    step = {name: {"radius": 300}}
    assert_same_bits(pl.apply(image, [step])[0], pl.apply(image[0], [step]))


@pytest.mark.parametrize(
    ("shape", "radius"),
    [((90,), 20), ((40, 53), 7), ((40, 53), 4.5), ((5, 18, 21), 6), ((3, 4), 9)],
)
def test_the_rolling_ball_is_scikit_images(device, shape, radius):
    image = generate.image(shape, "float64") / 10
    expected = image - restoration.rolling_ball(image, radius=radius)
    lazy = pl.open(image).rolling_ball(radius)
    np.testing.assert_allclose(whole := lazy.compute(device=device), expected, atol=1e-9)
    assert_same_bits(lazy.compute(device=device, tile=16), whole)


def test_a_rolling_ball_with_a_unit_and_a_height(device):
    image = generate.image((30, 41), "float64")
    lazy = pl.open(image, spacing="2um,0.5um")
    y, x = np.ogrid[-2:3, -8:9]
    rest = 1 - (y / 2) ** 2 - (x / 8) ** 2
    for given, height in (({}, 8), ({"height": 500}, 500)):
        kernel = np.where(rest >= 0, height * np.sqrt(abs(rest)), np.inf)
        expected = image - restoration.rolling_ball(image, kernel=kernel)
        found = lazy.rolling_ball("4um", **given).compute(device=device)
        np.testing.assert_allclose(found, expected, atol=1e-9)


@pytest.mark.parametrize("dtype", slow_except(DTYPES, "uint8", "int16", "float32"))
def test_the_rolling_ball_in_every_dtype_and_around_holes(device, dtype):
    step = {"rolling_ball": {"radius": 4}}
    image = generate.image((2, 20, 33), dtype)
    image = image if dtype[0] == "f" else image // 4
    result = pl.apply(image, [step], axes="cyx", device=device)
    assert result.dtype == dtype
    assert_right(result, image, [step], "cyx")
    valid = np.random.default_rng(0).random(image.shape) < 0.7
    image[~valid], valid = 99, valid & (image != 99)
    result = pl.apply(image, [step], axes="cyx", nodata=99, device=device)
    assert_right(result, image, [step], "cyx", valid, result.dtype.type(99))


def test_the_majority_is_scikit_images_away_from_the_edge(device):
    image = generate.image((30, 40), "uint8") // 60
    expected = filters.rank.majority(image, morphology.disk(3))
    found = pl.apply(image, "majority:radius=3", device=device)
    np.testing.assert_array_equal(found[3:-3, 3:-3], expected[3:-3, 3:-3])


@pytest.mark.parametrize("dtype", slow_except(DTYPES, "uint8", "uint64", "float32"))
def test_the_majority_keeps_labels_exactly(device, dtype):
    rng = np.random.default_rng(0)
    top = 1000 if dtype[0] == "f" else np.iinfo(dtype).max
    image = rng.choice(np.array([0, 3, top - 1, top], dtype), (21, 34))
    lazy = pl.open(image, categorical=True).majority([3, 4])
    assert_same_bits(
        lazy.compute(device=device, tile=9), STEPS["majority"](image, [0, 1], size=[3, 4])
    )


@pytest.mark.parametrize("mode", ["reflect", "constant", ["constant", "wrap"]])
def test_holes_have_no_vote(device, mode):
    image = generate.image((24, 37), "uint8") // 70
    image[:9, :9], image[4, 4] = 0, 2
    for window in ({"size": 5}, {"footprint": [[1, 0, 1]] * 3}):
        step = {"majority": {**window, "mode": mode, "cval": 1}}
        result = pl.open(image, nodata=0).apply([step]).compute(device=device, tile=16)
        assert_right(result, image, [step], "yx", image != 0, 0)


def test_labels_take_a_majority_but_no_heights(tmp_path):
    labels = pl.open(generate.image((9, 9), "uint8"), categorical=True)
    labels.majority(3, mode=["nearest", "wrap"]).save(tmp_path / "a.zarr")
    assert set(load(tmp_path / "a.zarr").flat) <= set(labels.compute().flat)
    for step in ("rolling_ball:radius=2", "opening:structure=[[1,2,1]]"):
        with pytest.raises(InvalidValueError, match="would mix or merge"):
            labels.apply(step)


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        ("median", ParameterNameError, "size or footprint or radius"),
        ("opening:size=3,radius=2", ParameterNameError, "size or footprint or radius"),
        ("majority:radius=-1", InvalidValueError, "radius must be from 0"),
        ("minimum:radius=0.2um", InvalidValueError, "a single pixel"),
        ("rolling_ball:radius=0.2um", InvalidValueError, "a single pixel"),
        ("median:radius=5000", InvalidValueError, "the window has"),
        ({"minimum": {"structure": np.eye(3, dtype=bool)}}, InvalidValueError, "as footprint"),
        ("rolling_ball:radius=3,mode=wrap", ParameterNameError, "no parameter 'mode'"),
    ],
)
def test_bad_windows_are_refused(step, error, message):
    with pytest.raises(error, match=message):
        pl.open(np.zeros((9, 9)), spacing="1um").apply(step)

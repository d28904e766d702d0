"""A result's dtype holds its values, and what it cannot hold is counted."""

import dask.array as da
import numpy as np
import pytest
from generate import load
from paths import ROOT

import pipeline as pl

pytestmark = pytest.mark.filterwarnings("error::pipeline.PipelineWarning")
FLAT = np.full((4, 4), 2000, "uint16")


def test_a_function_gives_the_working_float(device):
    image = pl.open(FLAT)
    result = image.map(lambda block: block / 10000).compute(device=device)
    assert result.dtype == "float32" and result == pytest.approx(0.2)
    assert image.map(abs, dtype="uint16").dtype == "uint16"


@pytest.mark.parametrize(
    ("steps", "dtype", "value"),
    [
        (["linear:scale=1e-4"], "float32", 0.2),
        (["linear:scale=-0.25"], "float32", -500),
        (["linear:scale=0.5"], "uint16", 1000),
        (["linear:scale=0.6", "median:size=3", "linear:scale=0.6"], "float32", 720),
        (["linear:scale=0.25", "correlate:weights=[[2,2]]"], "uint16", 2000),
        (["convolve:weights=[[0.1,0.1]]"], "float32", 400),
        (["linear:scale=1e-4", "threshold:value=0.1"], "uint8", 1),
        (["threshold:value=1", "linear:scale=0.25"], "float32", 0.25),
        (
            ["linear:scale=1e-4", {"iterate": {"steps": "linear:scale=1.01", "tol": 1}}],
            "float32",
            0.202,
        ),
        ([{"iterate": {"steps": "linear:scale=0.75", "n": 2}}], "uint16", 1125),
        ([{"iterate": {"steps": "linear:scale=0.75", "n": 3}}], "float32", 843.75),
    ],
)
def test_a_gain_below_one_half_gives_the_working_float(device, steps, dtype, value):
    result = pl.apply(FLAT, steps, device=device)
    assert result.dtype == dtype and result == pytest.approx(value)


def test_the_gain_is_followed_through_slices_and_for_each_channel():
    assert pl.open(FLAT).linear(0.6)[1:].linear(0.6).dtype == "float32"
    image = pl.open(FLAT, axes="cx").linear(0.1, channels=0)
    assert image.linear(10, channels=1).dtype == "float32"
    assert image.linear(10, channels=0).dtype == "uint16"


def test_the_classic_job_stays_uint8():
    steps = pl.read_job(ROOT / "configs/classic.yaml").steps
    assert pl.open(np.zeros((9, 9, 3), "uint8")).apply(steps).dtype == "uint8"


def test_a_difference_keeps_its_sign(device):
    result = pl.apply(np.uint16([0, 0, 10, 0, 0]), "correlate:weights=[-1,0,1]", device=device)
    assert result.tolist() == [0, 10, 0, -10, 0]


LOSSES = {
    "clipped": (np.uint8([1, 2, 200]), "linear:offset=-5", {}, (2, 0, 0)),
    "NaN, stored as 0": (np.float32([np.nan, 1]), "clip:min=0", {"dtype": "uint8"}, (0, 1, 0)),
    "moved off the nodata value": (np.int16([5, 0, 7]), "linear:offset=-5", {}, (0, 0, 1)),
}


@pytest.mark.parametrize("fate", LOSSES)
def test_compute_and_apply_warn_as_save_reports(device, fate, out):
    values, step, options, counts = LOSSES[fate]
    nodata, options = 0 if "nodata" in fate else None, options | {"device": device}
    image, text = pl.open(values, nodata=nodata).apply(step), f"{max(counts)} pixels? {fate}"
    report = image.save(out, **options)
    assert (report.clipped, report.nans, report.moved) == counts and fate in str(report)
    for run in (
        lambda: image.compute(tile=1, **options),
        lambda: pl.open(da.from_array(values, 1), nodata=nodata).apply(step).compute(**options),
        lambda: pl.apply(values, step, nodata=nodata, **options),
    ):
        with pytest.warns(pl.PipelineWarning, match=text) as caught:
            np.testing.assert_array_equal(run(), load(out))
        assert [each.filename for each in caught] == [__file__]
    with pytest.warns(pl.PipelineWarning, match="Some pixels were clipped"):
        pl.apply(da.from_array(values), step, nodata=nodata, **options).compute()


@pytest.mark.parametrize(("source", "dtype"), [("float32", "float16"), ("float64", "float32")])
@pytest.mark.parametrize("nodata", [None, 3])
def test_a_float_that_overflows_counts_as_clipped(device, source, dtype, nodata):
    values = np.array([np.finfo(source).max / 2, 1, np.inf, np.nan], source)
    with pytest.warns(pl.PipelineWarning, match="^1 pixel clipped"):
        pl.apply(values, "linear:scale=-1", dtype=dtype, nodata=nodata, device=device)


@pytest.mark.parametrize("step", ["gaussian:sigma=1", "median:size=3", "uniform:size=3"])
def test_a_constant_edge_beyond_the_range_is_counted(device, step):
    with pytest.warns(pl.PipelineWarning, match="clipped"):
        pl.apply(np.uint8([[9]]), f"{step},mode=constant,cval=1000", device=device)


TWO = np.stack([np.full((6, 6), 100), np.full((6, 6), 4095)])


@pytest.mark.parametrize("dtype", ["uint16", "int16", "uint64", "float16", "float64"])
@pytest.mark.parametrize("step", ["threshold:value=50", "sobel", "gaussian:sigma=1"])
def test_a_skipped_channel_keeps_its_values(device, dtype, step):
    values = TWO.astype(dtype)
    step = f"{step}{',' if ':' in step else ':'}channels=0"
    np.testing.assert_array_equal(pl.apply(values, step, axes="cyx", device=device)[1], values[1])


def test_a_channel_that_a_function_skips_keeps_its_values(device):
    image = pl.open(TWO.astype("uint16"), axes="cyx").map(np.sign, dtype="uint8", channels=0)
    assert image.compute(device=device)[:, 0, 0].tolist() == [1, 4095]


def test_a_new_mark_for_holes_takes_no_value_of_a_skipped_channel(device):
    image = pl.open(np.uint8([[0, 5, 50], [0, 255, 1]]), axes="cx", nodata=0)
    result = image.threshold(10, channels=0).compute(device=device)
    assert result.tolist() == [[65535, 0, 1], [65535, 255, 1]]
    masked = np.ma.masked_equal(np.uint8([[0, 5, 50], [255, 255, 255]]), 0)
    edges = pl.open(masked, axes="cx").sobel(channels=0).threshold(10, channels=0)
    assert edges.compute(device=device).tolist() == [[None, None, 1], [255, 255, 255]]


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
@pytest.mark.parametrize("nodata", [None, 3])
def test_clip_and_threshold_are_exact_for_64_bit_integers(device, dtype, nodata):
    big = 2**60
    image = pl.open(np.array([big + 1, big + 2, big + 3, 3], dtype), nodata=nodata)

    def result(image):
        return image.compute(device=device).tolist()[:3]

    assert result(image.clip(min=0)) == result(image.clip(min=0.5)) == [big + 1, big + 2, big + 3]
    assert result(image.apply(f"clip:max={big + 2}")[:3]) == [big + 1, big + 2, big + 2]
    assert result(image.clip(min=-5, max=2**70).maximum(1)) == [big + 1, big + 2, big + 3]
    assert result(image.threshold(big + 1)) == [0, 1, 1]
    assert result(image.threshold(-1e30)) == [1, 1, 1]


@pytest.mark.parametrize(
    "steps",
    [
        lambda values: pl.open(np.ma.MaskedArray(values), axes="cx").median(3),
        lambda values: pl.open(values, axes="cx").iterate("maximum:size=3", n=2),
        lambda values: pl.open(values, axes="cx").sobel(channels=0),
        lambda values: pl.open(values, axes="cx").map(abs, channels=0),
        lambda values: pl.open(values, axes="cx").gaussian(1, channels=0)[:, 1:].maximum(1),
    ],
    ids=["masked", "iterated", "beside floats", "beside a function", "across a slice"],
)
def test_64_bit_integers_are_exact_or_refused(device, steps):
    small, large = np.full((2, 5), 2**53 - 1), np.full((2, 5), 2**60 + 1)
    assert (steps(small).compute(device=device)[1] == 2**53 - 1).all()
    with pytest.raises(pl.PipelineError, match=r"beyond 2\*\*53"):
        steps(large).compute(device=device)
    assert (steps(large.astype(float)).compute(device=device)[1] == 2.0**60).all()


def test_a_slice_keeps_the_64_bit_integers_that_no_step_has_touched(device):
    image = pl.open(np.full((2, 5), 2**60 + 1), axes="cx").gaussian(1, channels=0)
    assert (image[:, 1:].compute(device=device)[1] == 2**60 + 1).all()

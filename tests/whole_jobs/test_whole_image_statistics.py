"""`stats`, `histogram`, `normalize` and the automatic thresholds, as users call them."""

import gc
import io
import weakref

import generate
import images
import numpy as np
import pandas as pd
import pytest
import scipy.ndimage as ndi
import zarr
from generate import load, stopped, store
from planning import cut_finely
from skimage import filters

import pipeline as pl
from pipeline.execution.runner import Runner
from pipeline.outputs import found_values

DTYPES = "uint8", "int16", "uint16", "int32", "float32", "float64"


def two_peaks(rng, shape, dtype):
    values = np.where(rng.random(shape) < 0.3, rng.normal(160, 20, shape), rng.gamma(4, 9, shape))
    return (values.clip(0, 250) * (1 if dtype == "uint8" else 37.3)).astype(dtype)


@pytest.fixture
def reductions(monkeypatch):
    """A list that grows by one whenever a job goes through an image for a statistic."""
    calls, reduce = [], Runner.reduce
    monkeypatch.setattr(Runner, "reduce", lambda *given: calls.append(1) or reduce(*given))
    return calls


@pytest.mark.parametrize(("device", "seed"), generate.seeds_by_device(36, quick=6, on_gpu=6))
def test_any_tiling_gives_numpys_and_scikit_images_numbers(device, seed, tmp_path, monkeypatch):
    rng, dtype = np.random.default_rng(seed), DTYPES[seed % 6]
    values = two_peaks(rng, (2, 3, *rng.integers(20, 50, 2)), dtype)
    holes = (rng.random(values.shape) < 0.2) & (rng.random() < 0.5)
    values[holes] = 251
    path = store(tmp_path / "in.zarr", values, chunks=generate.tile(rng, values.shape))
    image = pl.open(path, axes="tcyx", nodata=251 if holes.any() else None)
    valid = values != 251 if holes.any() else ~holes
    cut_finely(monkeypatch, rng, least=4000)
    options = {"tile": generate.tile(rng, values.shape), "device": device}
    method = ("otsu", "li", "triangle", "yen")[seed // 2 % 4]

    table, (counts, edges) = image.stats([1, 99.8], **options), image.histogram(9, **options)
    scaled, mask = image.normalize().compute(**options), image.threshold(method).compute(**options)
    for place in np.ndindex(2, 3):
        own, found = values[place][valid[place]], table.loc[place]
        low, high = np.percentile(exact := own.astype(float), [1, 99.8])
        assert found[["count", "min", "max"]].tolist() == [own.size, own.min(), own.max()]
        expected = exact.mean(), exact.std(), low, high
        np.testing.assert_allclose(found[["mean", "std", "p1", "p99.8"]], expected, 1e-12)
        assert (counts[place] == np.histogram(exact, edges)[0]).all()
        np.testing.assert_allclose(
            scaled[place][valid[place]], (exact - low) / (high - low), 0, 1e-6
        )
        level = getattr(filters, f"threshold_{method}")(exact if dtype[0] == "f" else own)
        assert (mask[place][valid[place]] == (exact > level)).all()


def test_per_chooses_the_groups(device):
    values = generate.image((3, 2, 10, 10), "float64")
    image = pl.open(values, axes="zcyx")
    assert image.stats(per="none", device=device)["max"].tolist() == [values.max()]
    assert image.stats(per="z", device=device)["min"].tolist() == list(values.min((1, 2, 3)))
    planes = image.normalize(0, 100, per="cz").compute(device=device, tile=(2, 1, 4, 4))
    assert (planes.min((2, 3)) == 0).all() and (planes.max((2, 3)) == 1).all()


def test_alpha_is_not_pooled_with_the_colours(tmp_path):
    bands = np.ones((4, 8, 8), "uint8") * np.array([1, 1, 1, 255], "uint8")[:, None, None]
    path = images.geotiff(tmp_path / "a.tif", bands, photometric="RGB", alpha="YES")
    assert pl.open(path).stats(per="none")[["count", "max"]].to_numpy().tolist() == [[192, 1]]


def test_a_blank_image_is_normalized_to_zeros_and_an_empty_channel_to_holes(device):
    values = np.stack([np.full((4, 4), 5.0), np.full((4, 4), np.nan)])
    image = pl.open(values, axes="cyx")
    assert image.stats(50, device=device)["count"].tolist() == [16, 0]
    np.testing.assert_array_equal(image.normalize().compute(device=device), values - 5)
    assert not image.threshold("otsu").compute(device=device).any()


def test_the_command_prints_the_statistics_of_its_steps(cli):
    store("in.zarr", values := generate.image((30, 30), "float64"))
    status, out, _ = cli(
        "stats", "in.zarr", "uniform:size=3", "--percentiles", "5,50", "--format", "csv"
    )
    expected = np.percentile(ndi.uniform_filter(values, 3), [5, 50])
    assert status == 0
    np.testing.assert_allclose(pd.read_csv(io.StringIO(out))[["p5", "p50"]].iloc[0], expected)


def test_a_resumed_job_takes_its_threshold_from_the_journal(reductions, cli):
    store(
        "in.zarr", values := two_peaks(np.random.default_rng(0), (64, 64), "uint16"), chunks=(8, 8)
    )
    level = filters.threshold_otsu(values)
    stopped(pl.open("in.zarr").threshold("otsu"), "out.zarr", 0.7, tile=8)
    found_values._recent.cache_clear()  # as in a new process
    report = pl.open("in.zarr").threshold("otsu").save("out.zarr", resume=True, tile=8)
    assert len(reductions) == 1 and report.resumed and (load("out.zarr") == (values > level)).all()
    assert report.found[0]["values"] == level
    assert str(level) in str(report) and str(level) in cli("info", "out.zarr")[1]


def test_a_second_preview_makes_no_pass_unless_the_input_has_changed(reductions, cli):
    store("in.zarr", generate.image((64, 64), "uint16"))

    def says_it_needs_a_pass(number):
        found_values._recent.cache_clear()
        status, out, error = cli("preview", "in.zarr", "normalize", "-o", f"{number}.png")
        assert status == 0
        return "whole image" in out + error

    assert [says_it_needs_a_pass(n) for n in (0, 1)] == [True, False] and len(reductions) == 1
    zarr.open_array("in.zarr")[:9] = 0
    assert says_it_needs_a_pass(2) and len(reductions) == 2


def test_an_array_that_has_changed_is_measured_again(device):
    values = np.arange(101.0)
    image = pl.open(values).normalize(0, 100)
    assert image.compute(device=device)[50] == 0.5
    values[-1] = 200
    assert image.compute(device=device)[50] == 0.25


def test_a_statistic_before_and_after_an_iteration(device, out):
    values = two_peaks(np.random.default_rng(0), (40, 40), "float64")
    expected = (values - values.min()) / np.ptp(values)
    for _ in range(5):
        expected = ndi.uniform_filter(expected, 3)
    image = pl.open(values).normalize(0, 100).iterate("uniform:size=3", n=5).threshold("otsu")
    image.save(out, tile=16, device=device)
    assert (load(out) == (expected > filters.threshold_otsu(expected))).all()


def test_apply_keeps_an_array_on_its_device(device):
    xp = np if device == "cpu" else pytest.importorskip("cupy")
    values = two_peaks(np.random.default_rng(0), (6, 30, 30), "uint16")
    mask = pl.apply(xp.asarray(values), ["project:method=max", "threshold:value=otsu"])
    top = values.max(0)
    assert isinstance(mask, xp.ndarray)
    assert mask.tolist() == (top > filters.threshold_otsu(top)).tolist()


def test_a_loop_of_calls_finds_each_frames_own_value_and_keeps_no_frame(device):
    xp = np if device == "cpu" else pytest.importorskip("cupy")
    for top, high in ((100, 100), (200, 100), (200, 50)):
        frame = xp.linspace(0, top, 101, dtype="float32")
        kept, scaled = weakref.ref(frame), pl.apply(frame, f"normalize:low=0,high={high}")
        assert float(scaled[-1]) == 100 / high
        del frame
        gc.collect()
        assert kept() is None


def test_on_a_cluster(client, tmp_path, out):
    values = two_peaks(np.random.default_rng(0), (50, 60), "float64")
    image, smooth = pl.open(store(tmp_path / "in.zarr", values)), ndi.gaussian_filter(values, 1)
    assert image.stats(50, tile=16)["p50"].item() == np.median(values)
    image.gaussian(1).threshold("otsu").save(out, tile=16)
    assert (load(out) == (smooth > filters.threshold_otsu(smooth))).all()

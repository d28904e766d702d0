"""Wide blurs on a coarse grid: their pixels, their memory, and the images that need the halo."""

import dask.array as da
import generate
import numpy as np
import pytest
import scipy.ndimage as ndi
import zarr
from cuda_compiler import assert_no_spills, compile_for
from generate import load, store
from planning import cut_finely, on_gpus, stage_everything
from reference import MODES, assert_right

import pipeline as pl
from pipeline.backends.coarse import CellGrid, UnfitError
from pipeline.backends.cuda import banded
from pipeline.graph import wide_blurs
from pipeline.plan import coarse_grids
from pipeline.storage.chunk_reader import ChunkReader

BACKGROUND = {"subtract_background": {"sigma": 40}}
STEPS = [
    {"gaussian": {"sigma": [36, 50]}},
    {"gaussian": {"sigma": 44, "truncate": 5.5}},
    BACKGROUND,
    {"unsharp": {"sigma": 80, "amount": 1.5}},
    {"difference_of_gaussians": {"low_sigma": 1.5, "high_sigma": 45}},
    {"difference_of_gaussians": {"low_sigma": 35, "high_sigma": 70}},
]
DERIVATIVES = [
    {"gaussian": {"sigma": 40, "order": [0, 1]}},
    {"gaussian_gradient_magnitude": {"sigma": 40}},
    {"gaussian_laplace": {"sigma": 40}},
]


def limit_grids(monkeypatch, shrinking, padded=0):
    monkeypatch.setattr(wide_blurs, "_LEAST_SHRINKING", shrinking)
    monkeypatch.setattr(wide_blurs, "_LEAST_SHRINKING_IF_FINE", shrinking)
    monkeypatch.setattr(wide_blurs, "_LEAST_PADDED", padded)
    wide_blurs._blur.cache_clear()


@pytest.fixture
def small_grids(monkeypatch):
    """Let a sigma of some 35 pixels use a grid, on an image that SciPy filters quickly."""
    limit_grids(monkeypatch, 2)
    yield
    wide_blurs._blur.cache_clear()


def scene(shape, dtype="float32", seed=0):
    """Noise with a bright corner and bright edges, since a blur of noise alone is nearly flat."""
    values = np.random.default_rng(seed).random(shape) * 0.3
    values[tuple(slice(n // 3, None) for n in shape)] += 0.4
    values[..., 0] += 0.3
    values[..., -1, :] = 1
    return (values * (250 if dtype.endswith("8") else 30000) + 1).astype(dtype)


def stepped(image, steps):
    for step in steps:
        ((name, given),) = step.items()
        image = getattr(image, name)(**given)
    return image


def grids(image, **options):
    return sum("wide blur" in note for note in image.plan(**options).notes)


def assert_same(result, expected):
    """Tiles change the order of float64 sums, which can tip the rounding to float32."""
    np.testing.assert_allclose(result, expected, rtol=0, atol=3e-7 * np.abs(expected).max())


def with_options(step, **options):
    return {name: given | options for name, given in step.items()}


@pytest.mark.parametrize(("device", "seed"), generate.seeds_by_device(90, quick=10, on_gpu=6))
def test_steps_are_right_in_any_tiling(device, seed, small_grids, tmp_path, monkeypatch):
    rng, mode = np.random.default_rng(seed), MODES[seed % len(MODES)]
    dtype = str(rng.choice(["uint8", "uint16", "int32", "int64", "float16", "float32", "float64"]))
    axes, channels = [("yx", ()), ("cyx", (3,)), ("yxc", (3,))][seed % 3]
    shape = tuple(channels[0] if a == "c" else int(rng.integers(70, 260)) for a in axes)
    step = with_options([*STEPS, *DERIVATIVES][seed % 9], mode=mode)
    step = with_options(step, cval=90) if mode == "constant" and seed % 9 < 6 else step
    step = with_options(step, channels=[0, 2]) if channels and rng.random() < 0.5 else step
    before, after = {"median": {"size": 3}}, {"uniform": {"size": 3, "mode": "wrap"}}
    steps = [*[before] * (seed % 4 == 1), step, *[after] * (seed % 4 > 2)]
    values = scene(shape, dtype, seed)
    image = stepped(pl.open(store(tmp_path / "in.zarr", values), axes=axes), steps)
    options = {"dtype": "float32", "device": device}
    assert grids(image, **options) and max(image.plan(**options).halo) <= 7
    assert_right(result := image.compute(**options), values, steps, axes)
    cut_finely(monkeypatch, rng, least=4000)
    assert_same(image.compute(tile=generate.tile(rng, shape), **options), result)


@pytest.mark.parametrize("mode", MODES)
def test_a_volume_is_right_where_an_axis_is_short_or_its_sigma_narrow(mode, small_grids, device):
    for shape, sigma in (((2, 60, 70), 60), ((9, 60, 70), [1, 60, 60]), ((40, 31, 50), 90)):
        values, steps = scene(shape), [{"gaussian": {"sigma": sigma, "mode": mode, "cval": 7e3}}]
        image = stepped(pl.open(values), steps)
        assert grids(image)
        assert_right(image.compute(tile=(7, 25, 33), device=device), values, steps, "zyx")


@pytest.mark.parametrize("period", [10, 17, 21, 30, 64, 700])
def test_stripes_stay_within_the_tolerance(period):
    """A grid cannot place the end of the window exactly, which stripes a few cells apart show."""
    line = (np.arange(1400) % period < period / 2).astype("float32")
    image = pl.open(np.multiply.outer(line, np.ones(1400, "float32"))).gaussian(sigma=150)
    assert grids(image)
    expected = ndi.gaussian_filter1d(line.astype(float), 150)
    assert np.abs(image[:, 700].compute() - expected).max() < 5e-6


@pytest.mark.parametrize("step", DERIVATIVES)
def test_derivatives_are_accurate_against_their_own_size(step, small_grids):
    values = scene((300, 400), "float64")
    ((name, given),) = step.items()
    expected = getattr(ndi, name if name != "gaussian" else "gaussian_filter")(values, **given)
    error = stepped(pl.open(values), [step]).compute() - expected
    assert np.abs(error).max() < 4e-4 * np.abs(expected).max()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["nodata", "masked"])
def test_holes_are_left_out(kind, mode, small_grids, device, monkeypatch):
    monkeypatch.delattr(coarse_grids, "plan_with_halos")
    values, rng = scene((2, 200, 330), "uint16"), np.random.default_rng(0)
    valid = rng.random(values.shape) > 0.2
    valid[:, :90, :120] = False
    values[~valid] = 0
    step = with_options(STEPS[MODES.index(mode)], mode=mode, channels=[1], cval=500)
    given = values if kind == "nodata" else np.ma.MaskedArray(values, ~valid)
    image = stepped(pl.open(given, axes="cyx", nodata=0 if kind == "nodata" else None), [step])
    assert grids(image)
    result = image.compute(dtype="float32", tile=(1, 70, 200), device=device)
    mark = 0 if kind == "nodata" else np.nan
    assert_right(np.ma.getdata(result), values, [step], "cyx", valid, mark)


def test_transparent_pixels_are_left_out(small_grids, monkeypatch, tmp_path):
    from PIL import Image

    values = scene((150, 200, 4), "uint8")
    values[..., 3], values[:60, :80, 3] = 200, 0
    Image.fromarray(values).save(tmp_path / "in.png")
    image = pl.open(tmp_path / "in.png").gaussian(sigma=40)
    assert grids(image)
    result = image.compute(tile=(64, 64, 4))
    limit_grids(monkeypatch, 10**9)
    assert np.abs(result.astype(int) - image.compute()).max() <= 1


def test_nan_and_infinity_reach_exactly_their_windows(small_grids, device):
    values = scene((400, 380))
    values[3, 5], values[390, 370] = np.nan, np.inf
    image = stepped(pl.open(values), [BACKGROUND])
    assert_right(image.compute(tile=64, device=device), values, [BACKGROUND], "yx")


def test_a_valid_pixel_far_from_the_others_is_right(small_grids, device):
    values, valid = scene((60, 400)), np.zeros((60, 400), bool)
    valid[:, :100] = valid[30, 258] = True
    steps, values[~valid] = [{"gaussian": {"sigma": 40}}], -1
    image = stepped(pl.open(values, nodata=-1), steps)
    assert grids(image)
    assert_right(image.compute(device=device), values, steps, "yx", valid, -1)


def test_a_job_says_why_it_needs_a_halo_that_does_not_fit(out):
    values = scene((1500, 1500))
    image = pl.open(values).subtract_background(sigma=150)
    image.save(out, chunks=128, memory="15MB", device="cpu")
    values[700, 700] = np.nan
    with pytest.raises(pl.errors.TooLargeError, match="whole halo, since the image has NaN"):
        image.save(out, chunks=128, memory="15MB", device="cpu", overwrite=True)


@pytest.mark.parametrize("mode", MODES)
def test_a_slice_has_the_pixels_of_the_whole(mode, small_grids, device):
    image = pl.open(scene((700, 900))).gaussian(36, mode=mode).subtract_background(40, mode=mode)
    result = image.compute(device=device)
    for index in np.s_[:9, 500:540], np.s_[690:, 895], np.s_[300:400:7, ::-50]:
        np.testing.assert_allclose(image[index].compute(device=device), result[index], atol=1e-2)


def test_a_preview_reads_only_around_its_region(small_grids, tmp_path, monkeypatch):
    sizes, read = [], ChunkReader.read
    image = pl.open(store(tmp_path / "in.zarr", scene((1500, 1500)), chunks=(100, 100)))
    image = image.subtract_background(sigma=40)
    result = image.compute(device="cpu")
    monkeypatch.setattr(
        ChunkReader, "read", lambda *given: sizes.append(given[2].size) or read(*given)
    )
    preview = image.preview(size=50, device="cpu")
    assert_same(preview.after, result[preview.region])
    assert 0 < sum(sizes) < 500**2


@pytest.mark.parametrize("is_unfit", [False, True])
@pytest.mark.parametrize(
    "job",
    [
        lambda image: image / image.gaussian(sigma=40),
        lambda image: image.subtract_background(sigma=40).normalize()[:, :50, 20:],
        lambda image: image.subtract_background(sigma=40).project("max", along="t"),
        lambda image: (blur := image.gaussian(sigma=40)) - blur.project("mean", along="t"),
        lambda image: image.bin(2).gaussian(sigma=36).resample(factor=2),
        lambda image: image.uniform(3).iterate("uniform:size=3", n=3).gaussian(40)[:, :20, :20],
        lambda image: image.gaussian(40).iterate("uniform:size=3", n=3)[:, :140],
        lambda image: image.gaussian(40).deconvolve(np.ones((3, 3)), iterations=2, depth=1)[
            :, :140
        ],
    ],
)
def test_other_steps_may_come_before_and_after(job, is_unfit, small_grids, monkeypatch, out):
    values = scene((3, 160, 420))
    if is_unfit:  # The job finds that out only once it runs, and goes on with halos.
        monkeypatch.setattr(CellGrid, "filtered", lambda _: UnfitError("it is a test"))
    stage_everything(monkeypatch, piece=10**5)
    image = job(pl.open(values, axes="tyx"))
    assert grids(image)
    image.save(out, chunks=64)
    limit_grids(monkeypatch, 10**9)
    expected = image.compute()
    np.testing.assert_allclose(load(out), expected, atol=2e-4 * np.nanmax(np.abs(expected)))


def test_a_dask_array_stays_lazy_and_can_be_saved(small_grids, out):
    values = scene((200, 300))
    image = stepped(pl.open(da.from_array(values, chunks=90)), [BACKGROUND])
    assert grids(image)
    image.save(out)
    assert_right(load(out), values, [BACKGROUND], "yx")
    broken = da.from_array(values, chunks=90).map_blocks(lambda block: 1 / 0, meta=values)
    assert pl.apply(broken, [BACKGROUND]).shape == values.shape


def test_a_grid_that_is_too_large_for_memory_is_kept_in_a_file(small_grids, monkeypatch, tmp_path):
    image = stepped(pl.open(values := scene((200, 300))), [BACKGROUND])
    result = image.compute()
    monkeypatch.setattr(coarse_grids, "_SHARE_FOR_GRIDS", 10**12)
    assert "temporary file" in str(image.plan())
    assert_same(image.compute(), result)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    assert_right(image.compute(), values, [BACKGROUND], "yx")


@pytest.mark.parametrize("sigma", ["50um", "20um"])
def test_a_terabyte_needs_little_more_memory_than_a_copy(sigma, tmp_path, monkeypatch):
    layout = {"shape": (4096, 11264, 11264), "chunks": (64, 256, 256), "dtype": "uint16"}
    zarr.create_array(tmp_path / "in.zarr", **layout)
    on_gpus(monkeypatch, workers=2)
    image = pl.open(tmp_path / "in.zarr", spacing="0.25um")
    copy, plan = image.plan(), image.subtract_background(sigma=sigma).plan()
    assert plan.halo == (0, 0, 0) and "cells of" in str(plan)
    assert plan.memory < 2 * copy.memory and plan.device_memory < copy.device_memory + 8e9


@pytest.mark.parametrize("spacing", ["2,0.5,0.5um", "2,0.65,0.65um", "5,0.5,0.5um", "1um"])
def test_a_fine_grid_is_taken_where_the_halo_is_hard_to_afford(spacing, tmp_path):
    layout = {"shape": (4000, 12000, 12000), "chunks": (64, 256, 256), "dtype": "uint16"}
    zarr.create_array(tmp_path / "in.zarr", **layout)
    image = pl.open(tmp_path / "in.zarr", spacing=spacing).subtract_background(sigma="50um")
    for each in (image, image.threshold("otsu")):
        plan = each.plan(device="cpu", memory="4GB")
        assert plan.halo == (0, 0, 0) and "in a temporary file" in str(plan)


@pytest.mark.slow
def test_a_fine_grid_is_right_and_verifies(cli, tmp_path, out, monkeypatch):
    monkeypatch.setitem(coarse_grids._MOST_OVERHEAD, "cpu", 0.1)
    values, step = scene((1700, 1700)), {"subtract_background": {"sigma": 55}}
    image = pl.open(store(tmp_path / "in.zarr", values, chunks=(256, 256))).apply(step)
    options = {"device": "cpu", "memory": "60MB", "chunks": 256}
    assert "cells of" in str(image.plan(out, **options))
    image.save(out, **options)
    assert_right(load(out), values, [step], "yx")
    assert "to reduce it to a coarse grid" in str(image.plan(**options))
    status, text, _ = cli("verify", out, "--samples", 2)
    assert status == 0 and "2 samples" in text
    monkeypatch.setattr("pipeline.outputs.verification._MOST_WINDOW", 10**5)
    assert "each depends on 194,481 others" in cli("verify", out)[1]


def test_blurs_that_would_not_gain_keep_their_halo():
    image = pl.open(np.zeros((3000, 3000), "uint8"))
    for each in (
        image.gaussian(sigma=50),
        image.gaussian(sigma=200, along="x"),
        image.gaussian(sigma=200, truncate=2),
        image.uniform(size=1001),
        image[:200, :200].gaussian(sigma=150),
    ):
        assert not grids(each) and max(each.plan().halo) > 100
    assert grids(image.gaussian(sigma=130))


@pytest.mark.parametrize("was_direct", [False, True])
def test_an_output_resumes_and_verifies(was_direct, cli, small_grids, monkeypatch, tmp_path, out):
    """Earlier releases used the halo. Beside a bright block, its last pixels differ the most."""
    values = np.zeros((400, 600), "float32")
    values[:100, :100] = 60000
    image = pl.open(store(tmp_path / "in.zarr", values)).gaussian(sigma=40)
    options = {"chunks": 50, "tile": 200, "device": "cpu"}
    monkeypatch.setattr("pipeline.outputs.verification._SAMPLE_PIXELS", 400)
    limit_grids(monkeypatch, 10**9 if was_direct else 2)
    generate.stopped(image, out, 0.7, **options)
    limit_grids(monkeypatch, 2)
    assert image.save(out, resume=True, **options).resumed > 0
    assert_right(load(out), values, [{"gaussian": {"sigma": 40}}], "yx")
    assert cli("verify", out, "--samples", 8)[0] == 0
    zarr.open_array(out)[:2, :2] += 30
    assert cli("verify", out, "--samples", 1)[0] != 0


@pytest.mark.parametrize("reading", ["values", "valid values", "validity"])
def test_the_kernel_compiles(reading):
    weights, source = np.zeros((9, 4)), np.dtype("uint16" if reading == "values" else "float32")
    launch = banded.plan(np.zeros(9, int), weights, (2, 30, 7), source, reading)
    assert_no_spills(compile_for(launch.kernel, "sm_90"))


@pytest.mark.slow
def test_workers_of_a_cluster_give_the_same_pixels(client, tmp_path, out):
    values = scene((1100, 1300), "uint16")
    image = pl.open(store(tmp_path / "in.zarr", values)).subtract_background(sigma=140)
    assert grids(image) and image.save(out, chunks=256, tile=512, dtype="float32").workers == 2
    assert_same(load(out), image.compute(dtype="float32", tile=400))
    expected = ndi.gaussian_filter1d(ndi.gaussian_filter1d(values, 140, 0, output=float)[::50], 140)
    np.testing.assert_allclose(load(out)[::50], values[::50] - expected, atol=1e-5 * values.max())

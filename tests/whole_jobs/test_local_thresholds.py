"""`threshold_local`, as users call it."""

import generate
import numpy as np
import pytest
from generate import load, store
from reference import MODES, assert_same_bits, uniform
from skimage import filters

import pipeline as pl
from pipeline.backends import stacks

DTYPES = "uint16", "float32", "float64", "int8", "float16", "int32"


def assert_mask(found, values, sizes, modes, method, k=0.2, r=None, offset=0, cval=0):
    """Holes are NaN in `values`. A pixel may differ only if it equals its threshold."""

    def mean(image, outside):
        for axis, (size, mode) in enumerate(zip(sizes, modes, strict=True)):
            image = uniform(image, [axis], size, mode=mode, cval=outside)
        return image

    valid, values = values == values, np.nan_to_num(values.astype(float))
    with np.errstate(invalid="ignore"):
        m, squares = (mean(values**n, cval**n) / mean(1.0 * valid, 1) for n in (1, 2))
    s = np.sqrt((squares - m * m).clip(0))
    level = m * (1 + k * (s / r - 1)) if r else m - k * s * (method == "niblack")
    excess = values - (level - offset)
    is_clear = valid & (abs(excess) > 1e-7 * abs(values).max())
    assert is_clear.mean() > 0.4
    np.testing.assert_array_equal(found[is_clear], excess[is_clear] > 0)


@pytest.mark.parametrize(("device", "seed"), generate.seeds_by_device(180, quick=18, on_gpu=12))
def test_any_tiling_gives_the_whole_images_mask(device, seed, monkeypatch):
    rng, dtype = np.random.default_rng(seed), DTYPES[seed // 3 % 6]
    ndim, method = int(rng.choice([1, 2, 2, 3, 4])), ("sauvola", "niblack", "mean")[seed % 3]
    shape = (*rng.integers(4, 60 // ndim, ndim - 1), int(rng.choice([9, 40, 300])))
    values = generate.image(shape, dtype, seed)
    holes = (rng.random(shape) < 0.2) & (seed % 2 == 1)
    values[values == 3], values[holes] = 4, 3
    sizes = [*rng.choice([1, 3, 4, 7, 15, 101], ndim - 1), rng.choice([3, 8, 31, 99, 201])]
    modes = rng.choice(MODES, ndim).tolist()
    given = {"offset": float(rng.choice([0, 2.5])), "cval": 9, "method": method}
    given |= {"sauvola": {"k": -0.3, "r": 2.0 * float(values.max())}, "niblack": {"k": 0.5}}.get(
        method, {}
    )
    axes = "tzyx"[-ndim:]
    image = pl.open(values, axes=axes, nodata=3 if holes.any() else None)
    image = image.threshold_local(sizes, along=axes, mode=modes, **given)
    whole = image.compute(device=device)
    assert whole.dtype == "uint8" and (whole[holes] == image.nodata).all()
    assert_mask(whole, np.where(holes, np.nan, values), sizes, modes, **given)

    for name, value in [("_SLAB", 500), ("_LEAST_DEPTH", 3), ("_CACHED_PIECE", 500)]:
        monkeypatch.setattr(stacks, name, value)
    for route in ("overlap", "own-halo"):
        tile = generate.tile(rng, shape)
        assert_same_bits(image.compute(tile=tile, route=route, device=device), whole)


@pytest.mark.parametrize(
    ("sizes", "modes"),
    [
        ((301, 5), ("constant", "wrap")),
        ((5, 401), ("mirror", "constant")),
        ((260, 400), ("wrap", "reflect")),
        ((1, 401), ("nearest", "nearest")),
    ],
)
def test_a_box_that_is_very_long(sizes, modes, device):
    values = generate.image((310, 450), "float32")
    image = pl.open(values).threshold_local(sizes, "niblack", mode=modes, cval=900)
    whole = image.compute(device=device)
    assert_mask(whole, values, sizes, modes, "niblack", cval=900)
    assert_same_bits(image.compute(device=device, tile=(170, 230)), whole)


@pytest.mark.parametrize("shape", [(90, 200), (12, 30, 40)])
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_the_defaults_give_scikit_images_masks(shape, dtype, device):
    image = pl.open(values := generate.image(shape, dtype))
    levels = {
        "sauvola": filters.threshold_sauvola(1.0 * values, 11, r=np.iinfo(dtype).max / 2),
        "niblack": filters.threshold_niblack(1.0 * values, 11),
        "mean": filters.threshold_local(1.0 * values, 11, "mean") + 1e-7,  # which decides ties
    }
    for method, level in levels.items():
        assert (image.threshold_local(11, method).compute(device=device) == (values > level)).all()


@pytest.mark.parametrize(
    ("dtype", "high", "r"),
    [
        ("uint16", 3000, 2047.5),
        ("uint16", 90, 127.5),
        ("float32", 0.75, 0.375),
        ("int32", 0, 127.5),
    ],
)
def test_sauvolas_r_suits_the_values(dtype, high, r, device, tmp_path):
    values = (high * np.random.default_rng(0).random((40, 40))).astype(dtype)
    values[0, 0] = high
    out = tmp_path / "out.zarr"
    report = pl.open(values).threshold_local(9).save(out, tile=16, device=device)
    assert report.found[0]["values"] == r
    assert (load(out) == (values > filters.threshold_sauvola(1.0 * values, 9, r=r))).all()


@pytest.mark.parametrize("dtype", ["uint16", "float32", "float64"])
@pytest.mark.parametrize("method", ["niblack", "mean"])
def test_rounding_does_not_lift_a_flat_region_above_its_mean(dtype, method, device):
    levels = (65535 * np.random.default_rng(0).random((20, 1, 1))).astype(dtype)
    image = pl.open(np.broadcast_to(levels, (20, 50, 50)))
    assert not image.threshold_local(31, method, along="yx").compute(device=device).any()


def test_one_count_in_a_bright_window_is_seen(device):
    values = np.full((150, 150), 65534, "uint16")
    values[75, 75] += 1
    found = pl.apply(values, "threshold_local:size=101,method=niblack,k=-1", device=device)
    assert found.sum() == found[75, 75] == 1


@pytest.mark.parametrize("outlier", [np.nan, np.inf, 1e30])
def test_an_outlier_changes_only_the_windows_that_hold_it(outlier, device):
    values, step = generate.image((60, 200)), "threshold_local:size=9,method=mean"
    expected = pl.apply(values, step, device=device)
    values[20, 30], expected[16:25, 26:35] = outlier, 0
    expected[20, 30] = np.isfinite(outlier)
    assert_same_bits(pl.apply(values, step, device=device), expected)


def test_other_channels_keep_their_values_and_each_has_its_own_r(device):
    values = generate.image((30, 40, 3), "uint16") >> np.uint16([0, 2, 4])
    image = pl.open(values, axes="yxc", spacing="0.5um").threshold_local("3.5um", channels=[0, 2])
    found = image.compute(device=device, tile=(16, 16, 2))
    assert_same_bits(found[..., 1], values[..., 1])
    for channel, r in [(0, 32767.5), (2, 2047.5)]:
        own = 1.0 * values[..., channel]
        assert (found[..., channel] == (own > filters.threshold_sauvola(own, 7, r=r))).all()


def test_a_job_file_and_a_record_give_the_same_mask(cli):
    store("in.zarr", generate.image((40, 40), "uint16"), chunks=(10, 10))
    image = pl.open("in.zarr").gaussian(1).threshold_local({"y": 5, "x": 9}, k=0.01).opening(2)
    image.save("out.zarr", tile=20, device="cpu")
    status, out, _ = cli("verify", "out.zarr")
    assert status == 0 and "No pixel was recomputed" not in out
    image.write_job("job.yaml", output="out.zarr")
    assert_same_bits(pl.read_job("job.yaml").compute(device="cpu"), load("out.zarr"))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("size=1", "above 1"),
        ("size=0", "size must be"),
        ("size=0.1um", "single pixel"),
        ("size=3,method=otsu", "method cannot be"),
        ("size=3,r=0", "r must be"),
        ("size=3,method=mean,k=1", "no k"),
        ("size=3,method=niblack,r=1", "for sauvola"),
        ("size=3,r=1,per=c", "only for finding"),
    ],
)
def test_a_bad_step_is_refused_with_the_cause(given, cause):
    with pytest.raises(pl.PipelineError, match=cause):
        pl.open(np.zeros((4, 4)), spacing="1um").apply(f"threshold_local:{given}")

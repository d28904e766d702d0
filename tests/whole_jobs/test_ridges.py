"""`frangi` and `sato`, as users call them."""

import generate
import images
import numpy as np
import pytest
import ridge_reference
from generate import load, store
from reference import MODES, assert_same_bits
from ridge_reference import assert_ridges
from scipy import ndimage
from skimage import filters

import pipeline as pl
from pipeline.backends import stacks
from pipeline.outputs.recompute import Recomputation
from pipeline.steps import parse_steps

# Each pair of a dtype and a filter compiles a kernel, so a GPU gets only the first few.
DTYPES = "uint16", "float32", "float64", "float16", "int8", "int64"


def tube(shape, direction, radius):
    """A bright tube with a Gaussian profile, through the middle."""
    points = np.stack(np.indices(shape), -1) - np.array(shape) // 2
    along = points @ direction / np.linalg.norm(direction)
    return 1000 * np.exp(-((points**2).sum(-1) - along**2) / (2 * radius**2))


@pytest.mark.parametrize(("device", "seed"), generate.seeds_by_device(96, quick=12, on_gpu=6))
def test_any_tiling_gives_the_whole_images_result(device, seed, monkeypatch):
    rng, ndim = np.random.default_rng(seed), 2 + seed % 2
    kind, dtype = ("frangi", "sato")[seed // 2 % 2], DTYPES[seed // 2 % 3 + seed // 6 % 2 * 3]
    shape = (*rng.integers(2, 24, ndim - 1), int(rng.choice([3, 40, 150])))
    values = generate.image(shape, dtype, seed)
    sigmas = [rng.choice([0.4, 1, 1.3, 2], ndim).tolist() for _ in range(rng.integers(1, 3))]
    modes, given = rng.choice(MODES, ndim).tolist(), {"black_ridges": bool(rng.integers(2))}
    given["cval"] = float(rng.choice([0, 7]))
    if kind == "frangi":
        given |= {"alpha": 0.4, "beta": 0.7}
    image = pl.open(values, axes="zyx"[-ndim:])
    image = image.apply({kind: {"sigmas": sigmas, "mode": modes, **given}})
    whole = image.compute(device=device)
    assert whole.dtype == np.promote_types(dtype, "float32")
    assert_ridges(whole, values, kind, sigmas, modes=modes, **given)

    for name, value in [("_SLAB", 500), ("_LEAST_DEPTH", 3), ("_CACHED_PIECE", 500)]:
        monkeypatch.setattr(stacks, name, value)
    for route in ("overlap", "own-halo"):
        tile = generate.tile(rng, shape)
        assert_same_bits(image.compute(tile=tile, route=route, device=device), whole)


@pytest.mark.parametrize("sigma", [13, 30])
def test_a_wide_scale_in_a_narrow_image(sigma, device):
    values = generate.image((20, 300), "uint16")
    assert_ridges(pl.apply(values, f"sato:sigmas={sigma}", device=device), values, "sato", [sigma])


@pytest.mark.parametrize("direction", [(1, 0, 0), (1, 1, 1), (3, -1, 2)])
@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_a_round_tube_is_accurate_though_two_eigenvalues_are_equal(direction, scale, device):
    values = (scale * tube((21, 21, 21), direction, 2)).astype("float32")
    image = pl.open(values)
    assert_ridges(image.sato(2).compute(device=device), values, "sato", [2])
    found = image.frangi(2).compute(device=device)
    assert_ridges(found, values, "frangi", [2])
    assert found[10, 10, 10] == pytest.approx((1 - np.exp(-2)) ** 2, abs=0.05)


@pytest.mark.parametrize("shape", [(64, 64), (40, 40, 40)])
def test_the_formulas_are_scikit_images(shape):
    """It differentiates twice with a narrower Gaussian, which agrees only away from the edges."""
    values = ndimage.gaussian_filter(generate.image(shape, "float64"), 1.5)
    values *= tube(shape, np.eye(len(shape))[0], 5) * tube(shape, np.eye(len(shape))[1], 5)
    inner, image = (slice(12, -12),) * len(shape), pl.open(values)
    for ours, theirs in [(image.sato, filters.sato), (image.frangi, filters.frangi)]:
        found, expected = ours(2, truncate=6).compute(), theirs(values, [2], black_ridges=False)
        np.testing.assert_allclose(found[inner], expected[inner], 0, 1e-3 * expected.max())


def test_a_sigma_with_a_unit_is_round_in_physical_space(device):
    fine = tube((49, 49, 49), (1, 2, 2), 4).astype("float32")
    image = pl.open(fine[::2], spacing=("1um", "500nm", "0.5um"))
    found = image.sato("2um").compute(device=device)
    assert_same_bits(found, image.sato({"z": 2, "y": 4, "x": 4}).compute(device=device))
    assert found[12, 24, 24] == pytest.approx(1000 / 4, rel=0.01)


def test_each_channel_and_time_point_has_its_own_gamma(device):
    values = generate.image((2, 30, 40, 3), "float32") * np.float32([1, 10, 100])
    image = pl.open(values, axes="tyxc").frangi([1, 2], channels=[0, 2])
    found = image.compute(device=device, tile=(1, 16, 40, 2))
    assert_same_bits(found[..., 1], values[..., 1])
    for t, c in [(0, 0), (0, 2), (1, 2)]:
        assert_ridges(found[t, ..., c], values[t, ..., c], "frangi", [1, 2])
    assert_same_bits(image[1, 5:20].compute(device=device), found[1, 5:20])


def test_planes_can_be_filtered_one_by_one(device):
    values = generate.image((3, 20, 20), "uint16") >> np.uint16([0, 2, 4])[:, None, None]
    found = pl.open(values).frangi(1, along="yx", per="z").compute(device=device)
    assert_ridges(found[2], values[2], "frangi", [1])
    assert_same_bits(pl.open(values[2:]).frangi(1).compute(device=device), found[2:])


@pytest.mark.parametrize("kind", ["frangi", "sato"])
def test_a_window_that_holds_a_hole_gives_a_hole(kind, device):
    values = generate.image((40, 50), "uint16") | 1
    values[10, 12] = 0
    image = pl.open(values, nodata=0).apply({kind: {"sigmas": [1, 1.5]}})
    found = image.compute(device=device, tile=16)
    assert np.isnan(image.nodata) and np.isnan(found).sum() == 13**2
    assert_ridges(found, np.where(values, values, np.nan), kind, [1, 1.5])
    assert "hole wherever" in str(image.plan())


def test_blank_tiny_and_infinite_images(device):
    assert not pl.apply(np.zeros((9, 9, 9), "float32"), "frangi:sigmas=1", device=device).any()
    assert pl.apply(np.zeros((0, 9), "float32"), "frangi:sigmas=1", device=device).shape == (0, 9)
    for values in np.float32([[5]]), generate.with_specials(generate.image((30, 30))):
        found = pl.apply(values, "frangi:sigmas=1,gamma=30", device=device)
        assert_ridges(found, values, "frangi", [1], gamma=30)


def test_gamma_is_in_the_plan_the_report_and_the_record(cli):
    store("in.zarr", values := generate.image((12, 30, 30), "uint16"), chunks=(6, 10, 10))
    image = pl.open("in.zarr", spacing="1um").uniform(2).frangi(["1um", {"z": 1, "y": 2, "x": 2}])
    assert "statistic" in str(image.plan())
    assert "statistic" not in str(pl.open("in.zarr").frangi(1, gamma=5).plan())
    report = image.save("out.zarr", tile=10, device="cpu")
    smooth = ndimage.uniform_filter(values.astype(float), 2)
    largest = np.linalg.norm(ridge_reference.eigenvalues(smooth, 1), axis=-1).max()
    assert report.found[0]["values"] == pytest.approx(largest / 2, rel=1e-5)
    status, out, _ = cli("verify", "out.zarr")
    assert status == 0 and "No pixel was recomputed" not in out
    image.write_job("job.yaml", output="out.zarr")
    assert_same_bits(pl.read_job("job.yaml").compute(device="cpu"), load("out.zarr"))


@pytest.mark.gpu
def test_a_cupy_array_gives_the_same_as_a_job():
    cupy = pytest.importorskip("cupy")
    values, step = generate.image((20, 30, 40), "uint16"), "frangi:sigmas=[1,2]"
    found = pl.apply(cupy.asarray(values)[:, ::-1], step).get()
    assert_same_bits(found, pl.apply(values[:, ::-1], step, device="gpu"))


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ("sato", "needs sigmas"),
        ("sato:sigmas=[]", "1 to 100 scales"),
        ("sato:sigmas=[1,0]", "above 0"),
        ("sato:sigmas=-1", "must be from 0"),
        ("sato:sigmas=0.01", "only 0.01 pixels"),
        ("sato:sigmas={y: 1}", "above 0 along z"),
        ("sato:sigmas=[[1,2]]", "has 2 values"),
        ("sato:sigmas=1um", "how large a pixel is"),
        ("sato:sigmas=1,along=x", "two or three axes"),
        ("frangi:sigmas=1,gamma=0", "gamma must be"),
        ("frangi:sigmas=1,gamma=1,per=z", "gamma is given"),
        ("frangi:sigmas=1,per=z", "which is filtered"),
    ],
)
def test_a_bad_step_is_refused_with_the_cause(step, cause):
    with pytest.raises(pl.PipelineError, match=cause):
        pl.open(np.zeros((5, 5, 5))).apply(step)


def test_labels_and_an_ambiguous_gamma_are_refused(tmp_path):
    values = np.ones((1, 8, 8), "uint8")
    with pytest.raises(ValueError, match="labels"):
        pl.open(values, categorical=True).sato(1)
    packed = images.geotiff(
        tmp_path / "a.tif", values, describe=lambda f: setattr(f, "scales", [0.1])
    )
    with pytest.raises(ValueError, match="gamma could mean stored or physical"):
        pl.open(packed).frangi(1, gamma=3)


def test_verify_allows_for_rounding_at_the_steps_of_the_formulas():
    """Another back end's rounding is imitated by changing each pixel's last bit."""
    y, x = np.mgrid[-20:20, -20:20]
    saddle = (1 + 1e-3 * x * y).astype("float32")  # its eigenvalues tie in magnitude
    steps = ["frangi:sigmas=1,gamma=0.001,truncate=8"]
    other = np.nextafter(saddle, generate.image(saddle.shape))
    found, box = pl.apply(other, steps), (range(40), range(40))
    assert abs(found - pl.apply(saddle, steps)).max() > 0.05
    node = pl.open(saddle)._node
    check = Recomputation(node, parse_steps(steps), found.dtype, same_back_end=False)
    assert not check.wrong(box, found)[10:30, 10:30].any()
    assert check.wrong(box, found + 0.2).all()

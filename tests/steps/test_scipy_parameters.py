"""SciPy's `origin`, `structure`, Gaussian `radius` and mode for each axis."""

import itertools

import generate
import numpy as np
import pytest
import xarray as xr
from generate import holed, load, store
from iterations import iterated
from reference import MODES, RANK_STEPS, assert_right, assert_same_bits, reference
from scipy import ndimage
from window_cases import WINDOWS, windowed

import pipeline as pl
from pipeline.errors import InvalidValueError

SCIPYS = {
    "uniform": ndimage.uniform_filter,
    "median": ndimage.median_filter,
    "minimum": ndimage.minimum_filter,
    "maximum": ndimage.maximum_filter,
    "opening": ndimage.grey_opening,
    "closing": ndimage.grey_closing,
    "white_tophat": ndimage.white_tophat,
    "black_tophat": ndimage.black_tophat,
}
NON_FLAT = {name: SCIPYS[name] for name in list(SCIPYS)[4:]}
NON_FLAT |= {"minimum": ndimage.grey_erosion, "maximum": ndimage.grey_dilation}
PAIRS = list(itertools.permutations(MODES, 2))

# Each mode comes once on each axis.
SOME_PAIRS = list(zip(MODES, (*MODES[1:], MODES[0]), strict=True))


def by_device(cases, on_gpu):
    """Pair each case with the CPU, and only some with the GPU, which compiles kernels for each."""
    gpu = (pytest.param("gpu", case, marks=pytest.mark.gpu) for case in on_gpu)
    return [*(("cpu", case) for case in cases), *gpu]


def random_window(rng):
    """Return an image, the shape of a window, and an origin and an edge for it."""
    ndim = rng.integers(1, 4)
    image = generate.image(rng.integers(8, 20, ndim), "float64", rng.integers(99))
    shape = rng.integers(1, 8 if ndim < 3 else 5, ndim).tolist()
    origin = [int(rng.integers(-(n // 2), (n - 1) // 2 + 1)) for n in shape]
    return image, shape, {"origin": origin, "mode": str(rng.choice(MODES)), "cval": 12.5}


def assert_scipys(device, rng, image, name, function, given):
    lazy = getattr(pl.open(image), name)(**given)
    whole = lazy.compute(device=device)
    np.testing.assert_allclose(whole, function(image, **given), atol=1e-9, err_msg=str(given))
    assert_same_bits(lazy.compute(device=device, tile=generate.tile(rng, image.shape)), whole)


@pytest.mark.parametrize(("device", "seed"), generate.seeds_by_device(20, quick=4, on_gpu=1))
@pytest.mark.parametrize("name", SCIPYS)
def test_origin(device, name, seed):
    rng = np.random.default_rng([seed, len(name)])
    image, shape, given = random_window(rng)
    assert_scipys(device, rng, image, name, SCIPYS[name], given | {"size": shape})
    if name != "uniform":
        footprint = rng.random(shape) < 0.6
        footprint.flat[0] = True
        if image.ndim == 1:  # There SciPy's rank filters ignore the zeros of a footprint.
            image, footprint, given["origin"] = image[None], footprint[None], [0, *given["origin"]]
        assert_scipys(device, rng, image, name, SCIPYS[name], given | {"footprint": footprint})


@pytest.mark.parametrize(("device", "seed"), generate.seeds_by_device(20, quick=4, on_gpu=1))
@pytest.mark.parametrize("name", NON_FLAT)
def test_structure(device, name, seed):
    rng = np.random.default_rng([seed, len(name)])
    image, shape, given = random_window(rng)
    footprint = rng.random(shape) < 0.6
    footprint.flat[0] = True
    heights = rng.normal(0, 50, shape)
    for window in (
        {"structure": heights},
        {"structure": heights, "footprint": footprint},
        {"structure": 0 * heights, "footprint": footprint},
    ):
        assert_scipys(device, rng, image, name, NON_FLAT[name], given | window)


def test_a_structure_clips_integers_where_scipy_wraps(device):
    row = pl.open(np.array([3, 250, 3], "uint8"))
    with pytest.warns(pl.PipelineWarning, match="1 pixel clipped"):
        assert row.maximum(structure=[0, 9, 0]).compute(device=device).tolist() == [250, 255, 250]


@pytest.mark.parametrize(("device", "radius"), by_device([0, 2, 14, [None, 3], [5, 1]], [[5, 1]]))
def test_gaussian_radius(device, radius):
    rng, image = np.random.default_rng(0), generate.image((17, 23), "float64")
    for name, function, more in (
        ("gaussian", ndimage.gaussian_filter, {"order": [1, 0]}),
        ("gaussian_laplace", ndimage.gaussian_laplace, {}),
        ("gaussian_gradient_magnitude", ndimage.gaussian_gradient_magnitude, {}),
    ):
        assert_scipys(device, rng, image, name, function, {"sigma": 2, "radius": radius, **more})


def test_only_sigmas_unit_makes_a_derivative_physical():
    image = pl.open(generate.image((17, 23)), spacing="0.5um")
    per_pixel = image.gaussian(2, order=[0, 1], radius=3).compute()
    assert_same_bits(image.gaussian(2, order=[0, 1], radius="1.4um").compute(), per_pixel)
    assert_same_bits(image.gaussian("1um", order=[0, 1], radius=3).compute(), 2 * per_pixel)


@pytest.mark.parametrize(("device", "modes"), by_device(PAIRS, SOME_PAIRS), ids=str)
def test_a_mode_for_each_axis_is_scipys(device, modes):
    rng, image = np.random.default_rng(0), generate.image((13, 18), "float64")
    cases = [
        ("gaussian", ndimage.gaussian_filter, {"sigma": 1.5, "order": [0, 1]}),
        ("uniform", ndimage.uniform_filter, {"size": [4, 5]}),
        ("sobel", ndimage.sobel, {"axis": 1}),
        ("laplace", ndimage.laplace, {}),
        ("minimum", ndimage.minimum_filter, {"size": 3}),
        ("closing", ndimage.grey_closing, {"size": [6, 7]}),
    ]
    for name, function, given in cases if device == "cpu" else cases[1:2]:
        assert_scipys(device, rng, image, name, function, given | {"mode": modes, "cval": 7.0})


@pytest.mark.parametrize("seed", generate.seeds(12, quick=3))
@pytest.mark.parametrize("kind", WINDOWS)
def test_every_window_with_a_mode_for_each_axis(kind, seed):
    check_modes("cpu", kind, seed)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "seed"), [("gaussian", 1), ("convolve", 2), ("ball", 0), ("white_tophat", 0)]
)
def test_windows_with_a_mode_for_each_axis_on_the_gpu(kind, seed):
    check_modes("gpu", kind, seed)


def check_modes(device, kind, seed):
    rng = np.random.default_rng([seed, list(WINDOWS).index(kind)])
    shape = [(19, 26), (6, 9, 14), (2, 3)][seed % 3]
    axes = "zyx"[-len(shape) :]
    step = windowed(kind, len(shape), mode=rng.permutation(MODES)[: len(shape)].tolist(), cval=7.5)
    plain = generate.image(shape)
    for image, valid, nodata in ((plain, None, None), (*holed(shape), -9999)):
        lazy = pl.open(image, nodata=nodata).apply([step])
        whole = lazy.compute(device=device)
        assert_right(whole, image, [step], axes, valid, nodata)
        assert_same_bits(lazy.compute(device=device, tile=generate.tile(rng, shape)), whole)


@pytest.mark.parametrize(
    "weights",
    [
        np.outer(np.arange(1, 8), np.arange(2, 9)),  # runs as two lines
        np.abs(generate.mask((19, 19))),  # as bands
        np.abs(generate.mask((47, 47))),  # by FFT
    ],
    ids=lambda weights: str(len(weights)),
)
@pytest.mark.parametrize(
    ("device", "modes"),
    by_device([["constant", "wrap"], ["wrap", "mirror"]], [["constant", "wrap"]]),
    ids=str,
)
def test_large_kernels_with_a_mode_for_each_axis(device, weights, modes):
    step = {"correlate": {"weights": weights, "mode": modes, "cval": 3}}
    plain = generate.image((50, 70))
    for image, valid, nodata in ((plain, None, None), (*holed(plain.shape), -9999)):
        result = pl.open(image, nodata=nodata).apply([step]).compute(device=device, tile=(30, 25))
        assert_right(result, image, [step], "yx", valid, nodata)


@pytest.mark.parametrize("seed", generate.seeds(80, quick=10))
def test_random_chains_with_these_parameters(seed):
    rng = np.random.default_rng(seed)
    axes, shape = generate.axes_and_shape(rng)
    steps = [generate.step(rng, axes, shape) for _ in range(rng.integers(2, 4))]
    for name, given in (item for step in steps for item in step.items()):
        if "mode" in given:
            count = sum(letter in given.get("along", "zyx") for letter in axes)
            given["mode"] = rng.choice([*MODES, "wrap"], count).tolist()
        if name in (*RANK_STEPS, "uniform"):
            lengths = given.get("size") or given["footprint"].shape
            given["origin"] = [int(rng.integers(-(n // 2), (n - 1) // 2 + 1)) for n in lengths]
    image, valid = holed(shape, seed=seed) if seed % 2 else (generate.image(shape), None)
    nodata = None if valid is None else -9999
    lazy = pl.open(image, axes=axes, nodata=nodata).apply(steps)
    whole = lazy.compute()
    assert_right(whole, image, steps, axes, valid, nodata)
    assert_same_bits(lazy.compute(tile=generate.tile(rng, shape)), whole)
    part = tuple(slice(start := int(rng.integers(n)), start + n // 2 + 1) for n in shape)
    assert_same_bits(lazy[part].compute(), whole[part])


def test_longitude_wraps_while_latitude_does_not(device):
    values = generate.image((2, 18, 36))
    grid = pl.open(xr.DataArray(values, dims=("time", "lat", "lon")))
    steps = [{"median": {"radius": 2, "mode": ["reflect", "wrap"]}}]
    found = grid.median(radius=2, mode={"lon": "wrap"}).compute(device=device, tile=(1, 8, 10))
    assert_right(found, values, steps, "tyx")
    assert_same_bits(
        grid.apply("median:radius=2,mode=[reflect,wrap]").compute(device=device), found
    )
    # A slice is an image of its own, with its own edges.
    found = grid[0, 3:, 5:20].apply(steps).compute(device=device, tile=6)
    assert_right(found, values[0, 3:, 5:20], steps, "yx")


@pytest.mark.parametrize("route", ["own-halo", "overlap"])
def test_modes_for_each_axis_from_store_to_store(route, tmp_path, out):
    values = generate.image((40, 64))
    steps = [
        {"median": {"size": 3, "mode": ["nearest", "wrap"]}},
        {"gaussian": {"sigma": 1, "mode": ["wrap", "constant"]}},
    ]
    lazy = pl.open(store(tmp_path / "in.zarr", values, chunks=(8, 8))).apply(steps)
    lazy.save(out, tile=16, chunks=8, route=route)
    assert_right(load(out), values, steps, "yx")


SWEEPS = {
    "mask": [{"correlate": {"weights": np.abs(generate.mask((3, 5)))}}],
    "lines": [{"uniform": {"size": 3}}],
    "rank": [{"median": {"size": 3}}, {"uniform": {"size": [2, 3]}}],
}


@pytest.mark.parametrize(("device", "sweep"), by_device(SWEEPS, ["mask", "lines"]))
@pytest.mark.parametrize(
    "modes",
    [["reflect", "wrap"], ["wrap", "mirror"], ["constant", "wrap"], ["nearest", "constant"]],
    ids="-".join,
)
def test_iterate_with_a_mode_for_each_axis(device, sweep, modes, out):
    values = generate.image((40, 150), "float64")
    edge = {"mode": modes, "cval": 3.0 * (sweep != "lines")}
    steps = [{name: given | edge} for step in SWEEPS[sweep] for name, given in step.items()]
    expected, _ = iterated(values, lambda x: reference(x, steps, "yx")[0], 6)
    lazy = pl.open(values).iterate(steps, n=6, depth=2)
    whole = lazy.compute(device=device)
    np.testing.assert_allclose(whole, expected, atol=1e-9)
    assert_same_bits(lazy.compute(device=device, tile=(16, 64)), whole)
    assert_same_bits(lazy[:9, 140:].compute(device=device), whole[:9, 140:])
    lazy.save(out, device=device, tile=(20, 50), chunks=10)
    assert_same_bits(load(out), whole)


def test_a_sweep_whose_steps_wrap_along_different_axes(out):
    values = generate.image((40, 50), "float64")
    steps = [
        {"laplace": {"mode": ["wrap", "reflect"]}},
        {"median": {"size": 3, "mode": ["mirror", "wrap"]}},
    ]
    expected, _ = iterated(values, lambda x: reference(x, steps, "yx")[0], 3)
    lazy = pl.open(values).iterate(steps, n=3, depth=2)
    np.testing.assert_allclose(lazy.compute(tile=16), expected, atol=1e-7)
    lazy.save(out, tile=20, chunks=10)
    np.testing.assert_allclose(load(out), expected, atol=1e-7)


def test_records_and_job_files_keep_the_parameters(cli, tmp_path, out):
    source = store(tmp_path / "in.zarr", generate.image((3, 20, 24)))
    lazy = (
        pl.open(source, spacing="2um,0.5um,0.5um")
        .median(radius="1um", mode={"x": "wrap"})
        .closing(structure=generate.mask((1, 70, 70)), origin={"y": 2})
        .gaussian(1, radius=[None, 2, "1um"], mode=["nearest", "nearest", "constant"])
        .uniform(3, origin=1)
        .rolling_ball("2um", height=30)
        .majority(radius=1, along="yx")
    )
    lazy.save(out)
    assert cli("verify", out)[0] == 0
    assert str(lazy.save(out, resume=True)).startswith("Skipped")
    lazy.write_job(tmp_path / "job.yaml", output=tmp_path / "again.zarr")
    assert_same_bits(pl.read_job(tmp_path / "job.yaml").compute(), load(out))


def test_equal_modes_are_the_same_job_as_one_mode(tmp_path, out):
    image = pl.open(store(tmp_path / "in.zarr", generate.image((9, 9))))
    image.median(3, mode="wrap").save(out)
    assert str(image.median(3, mode=["wrap", "wrap"]).save(out, resume=True)).startswith("Skipped")


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("median:size=4,origin=2", "origin must be from -2 to 1 along y, where the window is 4"),
        ("uniform:size=3,origin=[0,-2]", "origin must be from -1 to 1 along x"),
        ("gaussian:sigma=1,mode=[wrap]", "mode has 1 values"),
        ("gaussian:sigma=1,mode=[wrap,clamp]", "mode cannot be 'clamp'"),
        ("gaussian:sigma=1,mode={x: wrap},along=y", "mode names 'x'"),
        ("gaussian:sigma=1,radius=1.5", "radius must be a whole number"),
        ("opening:size=3,structure=[[1,2]]", r"structure has shape \(1, 2\)"),
        ("opening:structure=[[1,.inf]]", "structure must be finite"),
    ],
)
def test_bad_values_are_refused(step, message):
    with pytest.raises(InvalidValueError, match=message):
        pl.open(np.zeros((9, 9))).apply(step)

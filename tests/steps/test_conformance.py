"""Every step on every back end, against the reference."""

import generate
import numpy as np
import pytest
from reference import DTYPES, INTEGERS, MODES, STEPS, assert_right, assert_same_bits
from window_cases import WINDOWS, windowed

import pipeline as pl


def check(device, image, *steps, axes=None, dtype=None):
    axes = axes or "zyx"[-image.ndim :]
    before = image.copy()
    result = pl.apply(image, steps, axes=axes, dtype=dtype, device=device)
    assert_right(result, image, steps, axes)
    assert_same_bits(image, before)
    assert not np.shares_memory(result, image)
    return result


def test_every_step_has_a_reference_and_a_case():
    from pipeline.steps import catalogue
    from pipeline.steps.step import GraphStep

    filters = {name for name, step in catalogue().items() if not issubclass(step, GraphStep)}
    assert filters == {*STEPS, "iterate"}
    without_modes = {*POINTWISE, "rolling_ball"}
    assert {name for make in WINDOWS.values() for name in make(2)} == {*STEPS} - without_modes


POINTWISE = {"linear": {"scale": -2}, "clip": {"min": -30.5}, "threshold": {"value": 0.1}}


@pytest.mark.parametrize("name", POINTWISE)
def test_pointwise_steps(device, name):
    image = generate.with_specials(generate.image((9, 31)))
    image[1, :3] = np.nextafter(np.float32(0.1), np.float32([0, 0.1, 1]))
    result = check(device, image, {name: POINTWISE[name]})
    assert result.dtype == ("uint8" if name == "threshold" else "float32")


@pytest.mark.parametrize("kind", WINDOWS)
def test_the_dtype_follows_the_chain(device, kind):
    signed = ("derivative", "sobel", "laplace", "gaussian_laplace", "gradient", "band-pass")
    result = check(device, generate.image((14, 20), "uint16"), windowed(kind, 2))
    assert result.dtype == ("float32" if kind.startswith(signed) else "uint16")


def test_small_variations_on_a_bright_image(device):
    image = np.random.default_rng(0).integers(60000, 60003, (30, 30), "uint16")
    exact = STEPS["std"](image.astype(float), [0, 1], 5)
    result = pl.apply(image, "std:size=5", dtype="float32", device=device)
    np.testing.assert_allclose(result, exact, atol=1e-4)
    check(device, image, {"unsharp": {"sigma": 3, "amount": 900}}, dtype="float32")
    check(device, image, {"bilateral": {"sigma": 3, "sigma_range": 2}}, dtype="float32")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", WINDOWS)
def test_modes(device, kind, mode):
    for shape in [(41,), (23, 37), (9, 14, 20), (1, 2), (2, 1, 3)]:
        check(device, generate.image(shape), windowed(kind, len(shape), mode=mode, cval=12.5))


@pytest.mark.parametrize("kind", WINDOWS)
def test_nan_and_infinity_spoil_exactly_their_windows(device, kind):
    for shape in [(40, 50), (20, 21, 22)]:
        image = generate.with_specials(generate.image(shape))
        result = check(device, image, windowed(kind, len(shape)))
        assert np.isfinite(result).any()


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(device, dtype):
    image = generate.image((6, 19, 24), dtype)
    for step in (windowed("gaussian", 3), windowed("convolve", 3), {"linear": {"scale": 1.5}}):
        assert check(device, image, step).dtype == dtype
    assert check(device, image[0], windowed("correlate", 2)).dtype == dtype
    wide = dtype in ("uint32", "int32", "uint64", "int64", "float64")
    assert check(device, image[0], windowed("derivative", 2)).dtype == ("f8" if wide else "f4")


@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize("dtype", INTEGERS)
def test_rounding_is_half_to_even_and_clipped_and_counted(device, source, dtype, tmp_path):
    limits = np.iinfo(dtype)
    edges = [limits.min - 1.0, limits.min - 0.5, limits.min, limits.max - 0.5, limits.max + 0.5]
    values = np.array([0.5, 1.5, 2.5, -0.5, -1.5, 1e30, -1e30, *edges], source)
    rounded = [round(value) for value in values.tolist()]
    expected = [min(max(value, limits.min), limits.max) for value in rounded]
    image = np.append(values, np.array([np.inf, -np.inf, np.nan], source))
    report = pl.open(image).save(tmp_path / "a.zarr", dtype=dtype, device=device)
    assert generate.load(tmp_path / "a.zarr").tolist() == [*expected, limits.max, limits.min, 0]
    clipped = sum(a != b for a, b in zip(rounded, expected, strict=True))
    assert (report.clipped, report.nans) == (clipped + 2, 1)


@pytest.mark.parametrize("dtype", DTYPES)
def test_output_dtype_overrides_without_rescaling(device, dtype):
    image = generate.image((12, 32), "int16")
    assert check(device, image, windowed("uniform", 2), dtype=dtype).dtype == dtype


def test_integers_pass_through_exactly_when_no_step_touches_them(device):
    image = np.array([[2**63 - 1, -(2**63), 2**53 + 1], [4, 4, 4]])
    assert_same_bits(pl.apply(image, [], device=device), image)
    assert pl.apply(image[0], [], dtype="uint64", device=device).tolist() == [
        2**63 - 1,
        0,
        2**53 + 1,
    ]
    result = pl.apply(image, "linear:scale=2,channels=1", axes="cx", device=device)
    assert result.tolist() == [image[0].tolist(), [8, 8, 8]]


def test_a_chain_is_rounded_once(device):
    image = np.array([1, 3, 200], "uint8")
    steps = ["linear:scale=0.25", "linear:scale=40", "linear:scale=0.1"]
    assert pl.apply(image, steps, device=device).tolist() == [1, 3, 200]


@pytest.mark.parametrize("mode", MODES)
def test_windows_longer_than_the_image(device, mode):
    image = generate.image((3, 5))
    check(device, image, {"gaussian": {"sigma": 9, "mode": mode}})
    check(device, image, {"gaussian": {"sigma": 200, "mode": mode}})
    check(device, image, {"correlate": {"weights": generate.mask((14, 23)), "mode": mode}})


@pytest.mark.parametrize("size", [31, 65, 127, 129, 130, 999, 5001])
def test_long_sums_keep_their_accuracy(device, size):
    """On a flat image the rounding errors of a sum all lean the same way."""
    for level in np.linspace(1, 2, 7, dtype="float32"):
        check(device, np.full((2, 2, 4), level), {"uniform": {"size": size}})


def test_cancelling_weights_keep_their_accuracy(device):
    image = 1000 + generate.image((20, 24)) / 100
    check(device, image, {"correlate": {"weights": [[9000.1, -18000.2, 9000.1]]}})
    check(device, image, {"linear": {"scale": 900.1, "offset": -900100}})
    flat = np.random.default_rng(0).integers(60000, 60002, (16, 16, 16), "uint16")
    for sigma, order in ((0.65, 4), (0.75, 6), (0.55, 2)):
        assert check(device, flat, {"gaussian": {"sigma": sigma, "order": order}}).dtype == "f4"


@pytest.mark.parametrize("scale", [1e-42, 3e35])
def test_the_ends_of_float32(device, scale):
    image = (generate.image((20, 24), "float64") * scale).astype("float32")
    result = check(device, image * (1 if scale > 1 else 100), {"uniform": {"size": 3}})
    assert np.isfinite(result).all() and result.any()


def test_a_constant_edge_of_nan(device):
    result = check(
        device, generate.image((9, 9)), windowed("uniform", 2, mode="constant", cval=np.nan)
    )
    assert np.isnan(result[0]).all() and np.isfinite(result[4, 4])


@pytest.mark.parametrize("channels", [2, 3, 4, 7, 40])
def test_interleaved_channels_stay_apart(device, channels):
    image = generate.image((21, 52, channels), "uint8")
    for kind in ("gaussian", "convolve"):
        check(device, image, windowed(kind, 2, mode="mirror"), axes="yxc")


def test_six_dimensions(device):
    image = generate.image((3, 4, 3, 5, 4, 6))
    check(device, image, {"gaussian": {"sigma": 0.6, "along": "uvwzyx"}}, axes="uvwzyx")
    weights = generate.mask((2, 3, 1, 2, 3))
    check(device, image, {"convolve": {"weights": weights, "along": "uwzyx"}}, axes="uvwzyx")


def test_degenerate_masks(device):
    image = generate.with_specials(generate.image((8, 8)))
    assert not check(device, image, {"correlate": {"weights": np.zeros((3, 3))}}).any()
    assert_same_bits(check(device, image, {"convolve": {"weights": [[2]]}}), 2 * image)


def test_views_and_foreign_byte_order(device):
    image = generate.image((20, 30), "uint16")
    step = windowed("gaussian", 2)
    frozen = np.broadcast_to(image[0], (20, 30))
    for view in (image.T, image[::-1, ::2], image[1:, 1:], frozen, image.astype(">u2")):
        assert check(device, view, step).dtype == "uint16"


def test_an_empty_image(device, tmp_path):
    image = pl.open(np.zeros((0, 5), "uint8")).gaussian(2)
    assert pl.apply(np.zeros((0, 5)), "gaussian:sigma=2", device=device).shape == (0, 5)
    assert image.compute(device=device).shape == (0, 5)
    image.save(tmp_path / "a.zarr", device=device)
    assert generate.load(tmp_path / "a.zarr").shape == (0, 5)


@pytest.mark.parametrize("seed", generate.seeds(110, quick=10))
def test_random_chains_are_right_and_no_tiling_changes_a_bit(device, seed):
    rng = np.random.default_rng(seed)
    axes, shape = generate.axes_and_shape(rng)
    image = generate.image(shape, rng.choice(DTYPES), seed)
    if image.dtype.kind == "f" and rng.random() < 0.3:
        image.flat[rng.integers(image.size)] = np.nan
    steps = [generate.step(rng, axes, shape) for _ in range(rng.integers(1, 4))]
    dtype = rng.choice([None, None, "float32", "int16"])
    whole = check(device, image, *steps, axes=axes, dtype=dtype)

    lazy = pl.open(image, axes=axes)
    for step in steps:
        ((name, given),) = step.items()
        lazy = getattr(lazy, name)(**given)
    for _ in range(2):
        tiled = lazy.compute(device=device, dtype=dtype, tile=generate.tile(rng, shape))
        assert_same_bits(tiled, whole)

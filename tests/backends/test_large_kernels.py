"""Masks that are taken apart, and windows that go through an FFT."""

import generate
import numpy as np
import pytest
from marks import slow_except
from reference import MODES, assert_right, assert_same_bits

import pipeline as pl
from pipeline.backends import spectral
from pipeline.backends.fourier import layout
from pipeline.core.primitives import Combine


def primitives(image, step):
    ((name, given),) = step.items()
    return getattr(pl.open(image), name)(**given)._node.op.chain.stages[0].primitives


def check(device, image, step):
    result = pl.apply(image, [step], device=device)
    assert_right(result, image, [step], "zyx"[-image.ndim :])
    return result


@pytest.mark.parametrize("mode", MODES)
def test_a_separable_mask_becomes_lines(device, mode):
    lines = [3, -1, 0, 2, 5, 1], [1, 2, 7, -2, 1, 1, 4], [2, 1]
    weights = np.einsum("i,j,k", *lines).astype("float32") / 700
    step = {"convolve": {"weights": weights, "origin": [1, -2, 0], "mode": mode, "cval": 40}}
    image = generate.with_specials(generate.image((15, 30, 20)))
    assert [primitive.is_line or primitive.taps for primitive in primitives(image, step)] == [
        True,
        True,
        5,
    ]
    check(device, image, step)


def test_a_nearly_separable_mask_is_left_whole():
    weights = np.ones((7, 7)) / 49
    weights[0, 0] *= 1.001
    assert len(primitives(np.zeros((9, 9)), {"correlate": {"weights": weights}})) == 1


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("shape", "window"), [((90, 70), (27, 25)), ((60, 9, 20), (9, 7, 8))])
def test_a_mask_in_bands_is_right_and_has_no_seams(device, mode, shape, window):
    given = {"weights": generate.mask(window), "origin": -3, "mode": mode, "cval": 40}
    image = generate.image(shape)
    image.flat[-200] = np.nan
    assert isinstance(primitives(image, {"correlate": given})[0], Combine)
    whole = check(device, image, {"correlate": given})
    assert_same_bits(pl.open(image).correlate(**given).compute(device=device, tile=30), whole)


@pytest.fixture(params=["one piece", "many pieces"])
def piece_size(request, monkeypatch):
    if request.param == "many pieces":
        monkeypatch.setattr(spectral, "_CAREFUL_PIECE", {"cpu": 64, "gpu": 64})
        monkeypatch.setattr(layout, "MOST_VALUES", {"cpu": (64, 64), "gpu": (64, 64)})


@pytest.mark.usefixtures("piece_size")
@pytest.mark.parametrize("mode", slow_except(MODES, "constant"))
@pytest.mark.parametrize(
    ("shape", "window"), [((230, 210), (55, 58)), ((40, 45, 50), (12, 11, 13))]
)
def test_an_fft_keeps_the_rule_for_nan_and_infinity(device, mode, shape, window):
    given = {"weights": generate.mask(window, zeros=0.3), "origin": 2, "mode": mode, "cval": 40}
    image = generate.image(shape)
    assert primitives(image, {"convolve": given})[0].by_fft
    result = check(device, generate.with_specials(image), {"convolve": given})
    assert np.isfinite(result).any() and np.isinf(result).any()
    tiled = pl.open(image).convolve(**given).compute(device=device, tile=max(shape) // 2)
    assert_right(tiled, image, [{"convolve": given}], "zyx"[-len(shape) :])


@pytest.mark.parametrize("scale", [1e-38, 1, 1e35])
def test_an_fft_at_any_magnitude(device, scale):
    step = {"correlate": {"weights": generate.mask((47, 47))}}
    check(device, generate.image((40, 50)) * np.float32(scale), step)


@pytest.mark.usefixtures("piece_size")
def test_an_fft_keeps_channels_apart_and_white_white(device):
    image = np.full((50, 60, 3), (255, 0, 7), "uint8")
    weights = np.abs(generate.mask((47, 47)))
    for step in ({"correlate": {"weights": weights}}, {"gaussian": {"sigma": 300}}):
        assert_same_bits(pl.apply(image, [step], device=device), image)


@pytest.mark.parametrize("sigma", [16.2, 50, 192, 193])
def test_very_wide_gaussians(device, sigma):
    image = generate.image((3, 3000))
    image[1, 2000] = np.nan
    for view, along in ((image, "x"), (np.repeat(image, 7, 0).T, "y")):
        check(device, view, {"gaussian": {"sigma": sigma, "along": along}})


def test_tiny_weights_do_not_pass_for_a_separable_mask(device):
    image, weights = generate.image((20, 20), "float64"), generate.mask((7, 7))
    usual, tiny = (
        pl.apply(image, {"correlate": {"weights": weights * scale}}, device=device) / scale
        for scale in (1, 2**-40)
    )
    np.testing.assert_allclose(tiny, usual)

"""The pixels that `deconvolve` gives, against float64 references on the whole image."""

import numpy as np
import pytest
import tifffile
from deconvolution import (
    assert_close,
    convolve,
    correlate,
    gaussian_psf,
    phantom,
    richardson_lucy,
    spots,
)
from marks import slow_except
from scipy import ndimage

import pipeline as pl
from pipeline.backends.fourier import layout

PSF = gaussian_psf((7, 9), (1.2, 1.6))


@pytest.mark.parametrize("shape", [(4, 5), (5, 2), (1, 6)])
def test_the_reference_has_scipys_centring(shape):
    values, weights = spots((12, 13), dtype=float), np.random.default_rng(0).random(shape)
    np.testing.assert_allclose(convolve(values, weights), ndimage.convolve(values, weights))
    np.testing.assert_allclose(correlate(values, weights), ndimage.correlate(values, weights))


@pytest.mark.parametrize("seed", slow_except(range(40), *range(10)))
def test_any_tiling_gives_the_whole_image_result(device, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    ndim = int(rng.integers(1, 4))
    shape = tuple(rng.integers(2, (0, 300, 70, 30)[ndim], ndim))
    psf = rng.random(rng.integers(1, (0, 30, 10, 7)[ndim], ndim)) ** 3
    values = spots(shape, seed, rng.choice(["uint16", "int32", "float32", "float64", "float16"]))
    iterations, depth = int(rng.integers(1, 5)), rng.choice([None, 1, 2])
    if seed % 2:  # Each transform then takes only a piece of a block.
        monkeypatch.setitem(layout.MOST_VALUES, device, (64, 512))
    image = pl.open(values).deconvolve(psf, iterations, adjust=False, depth=depth)
    tile = tuple(int(rng.integers(length // 3, length) + 1) for length in shape)
    expected = richardson_lucy(values, psf, iterations)
    assert_close(image.compute(device=device, tile=tile), expected)
    assert image.dtype == (np.float64 if values.dtype in (np.int32, np.float64) else np.float32)


def test_the_bars_correlate_with_their_truth_as_published(device, samples):
    folder = samples / "deconvolution-bars"
    truth, image = tifffile.imread(folder / "actual.tif"), pl.open(folder / "data.tif")
    results = [image, *(image.deconvolve(folder / "kernel.tif", n) for n in (10, 30))]
    found = [np.corrcoef(r.compute(device=device).ravel(), truth.ravel())[0, 1] for r in results]
    assert np.round(found, 3).tolist() == [0.402, 0.591, 0.681]


def test_wiener_butterworth_follows_the_paper(device):
    """The Gaussian's transform and width are known, so the reference needs to measure neither."""
    sigmas, shape, alpha = np.array([2.0, 3.0]), (41, 49), 0.05
    psf = gaussian_psf(shape, sigmas)
    transform = np.fft.fftn(np.fft.ifftshift(psf / psf.sum()))
    frequencies = np.meshgrid(*map(np.fft.fftfreq, shape), indexing="ij")
    widths = np.sqrt(8 * np.log(2)) * sigmas
    w = sum((k * width) ** 2 for k, width in zip(frequencies, widths, strict=True))
    beta = np.exp(-(np.pi**2) / (4 * np.log(2)))
    epsilon = beta / (beta**2 + alpha) / beta**2 - 1
    gain = transform.conj() / (abs(transform) ** 2 + alpha) / np.sqrt(1 + epsilon * w**10)
    back = np.fft.fftshift(np.fft.ifftn(gain).real)
    data = convolve(phantom((90, 100)), psf / psf.sum()) + 100
    expected = data * convolve(data / convolve(data, psf / psf.sum()), back / back.sum())
    image = pl.open(data).deconvolve(psf, 1, "wiener-butterworth")
    assert_close(image.compute(device=device, tile=50), expected, 5e-3)


@pytest.mark.parametrize("psf", [{"sigma": (2.5, 1.5, 1.5)}, "array"])
def test_two_wiener_butterworth_iterations_do_the_work_of_ten(device, psf):
    truth, blur = phantom((48, 64, 64)), gaussian_psf((25, 21, 21), (2.5, 1.5, 1.5))
    data = np.random.default_rng(0).poisson(convolve(truth, blur / blur.sum())).astype("uint16")

    def error(*how):
        image = pl.open(data).deconvolve(blur if psf == "array" else psf, *how)
        return np.linalg.norm(image.compute(device=device) - truth)

    assert error(2, "wiener-butterworth") < error(10) < error(5) < np.linalg.norm(data - truth)


@pytest.mark.parametrize("method", ["richardson-lucy", "wiener-butterworth"])
def test_zeros_and_saturated_pixels_give_no_nan(device, method):
    values = np.zeros((60, 90), "uint16")
    values[10:14, 10:14], values[40, 70], values[41, 20:25] = 65535, 1, 3
    image = pl.open(values).deconvolve(PSF, 60, method)
    found = image.compute(device=device)
    assert np.isfinite(found).all() and found.min() >= 0 and not found[values == 0].any()
    assert not pl.open(values * 0).deconvolve(PSF, 2, method).compute(device=device).any()
    if method == "richardson-lucy":
        assert_close(found, richardson_lucy(values, PSF, 60), 1e-4)


def test_dim_regions_beside_bright_ones_are_right_in_any_tiling(device):
    values = spots((64, 200), dtype="float32") / 1000
    values[:, :40] *= 1e5
    expected = richardson_lucy(values, PSF, 10)
    for tile in (None, 64):
        assert_close(pl.open(values).deconvolve(PSF).compute(device=device, tile=tile), expected)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_scale_of_the_values_does_not_matter(device, scale):
    values = spots((30, 40), dtype="float32")
    found = pl.open(values * np.float32(scale)).deconvolve(PSF, 3).compute(device=device)
    assert_close(found / scale, richardson_lucy(values, PSF, 3))


def test_the_background_is_subtracted_and_what_is_below_it_counts_as_zero(device):
    values = spots((2, 30, 40))
    image = pl.open(values, axes="cyx").deconvolve(PSF, 3, background=[100, 30])
    data = (values - np.array([100.0, 30]).reshape(2, 1, 1)).clip(0)
    assert_close(image.compute(device=device), np.array([richardson_lucy(d, PSF, 3) for d in data]))


@pytest.mark.parametrize("depth", [None, 2])
@pytest.mark.parametrize("kind", ["nodata", "nan", "masked"])
def test_holes_stay_holes_and_leave_a_flat_image_flat(device, kind, depth):
    values, holes = np.full((40, 50), 300, "uint16"), spots((40, 50)) > 1000
    holes[10:30, :22] = True
    image = {
        "nodata": lambda: pl.open(np.where(holes, 9, values), nodata=9),
        "nan": lambda: pl.open(np.where(holes, np.nan, values).astype("float32")),
        "masked": lambda: pl.open(np.ma.MaskedArray(values, holes)),
    }[kind]()
    found = image.deconvolve(PSF, 5, depth=depth).compute(device=device, tile=24)
    found = np.ma.filled(found, np.nan)
    assert np.array_equal(np.isnan(found), holes)
    np.testing.assert_allclose(found[~holes], 300, rtol=1e-4)


def test_a_hole_changes_only_the_pixels_near_it(device):
    values = spots((40, 90), dtype="float32")
    expected = richardson_lucy(values, PSF, 3)
    values[20, 5], values[10, 3] = np.nan, np.inf
    found = pl.open(values).deconvolve(PSF, 3).compute(device=device)
    assert_close(found[:, 32:], expected[:, 32:])
    assert np.array_equal(np.isfinite(found), np.isfinite(values)) and found[10, 3] == np.inf


@pytest.mark.parametrize("axes", ["tcyx", "tyxc"])
def test_each_frame_and_channel_is_deconvolved_by_itself(device, axes):
    values, psfs = spots((2, 3, 30, 40)), {0: PSF, 2: gaussian_psf((5, 4), (1, 1))}
    expected = values.astype(float)
    for t, c in np.ndindex(2, 3):
        expected[t, c] = richardson_lucy(values[t, c], psfs[c], 2) if c in psfs else values[t, c]
    order = ["tcyx".index(letter) for letter in axes]
    image = pl.open(values.transpose(order), axes=axes)
    for tile, depth in ((None, None), ([(1, 2, 16, 20)[axis] for axis in order], 1)):
        result = image.deconvolve(list(psfs.values()), 2, channels=[0, 2], depth=depth)
        assert_close(result.compute(device=device, tile=tile), expected.transpose(order))


def test_planes_can_be_deconvolved_one_by_one_and_between_other_steps(device):
    values = spots((3, 30, 40))
    image = pl.open(values).median(3, along="yx").deconvolve(PSF, 2, along="yx")[1:, 5:, ::2] * 2
    planes = [richardson_lucy(ndimage.median_filter(plane, 3), PSF, 2) for plane in values]
    assert_close(image.compute(device=device), 2 * np.array(planes)[1:, 5:, ::2])
    assert_close(image.to_dask(device=device).compute(), 2 * np.array(planes)[1:, 5:, ::2])


def test_labels_are_refused():
    with pytest.raises(ValueError, match="deconvolve: the values are labels"):
        pl.open(spots((20, 20)), categorical=True).deconvolve(PSF)


@pytest.mark.gpu
def test_a_cupy_array_stays_on_its_gpu():
    import cupy

    values = spots((20, 30, 40))[:, ::-1]
    psf = gaussian_psf((7, 5, 4), (2, 1, 1))
    given = cupy.asarray(values[:, ::-1])[:, ::-1]
    found = pl.apply(given, {"deconvolve": {"psf": cupy.asarray(psf), "iterations": 3}})
    assert_close(found.get(), richardson_lucy(values, psf, 3))
    assert np.array_equal(given.get(), values)

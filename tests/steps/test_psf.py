"""The forms of a PSF, what is done to a measured one, and those that are refused."""

import re

import images
import numpy as np
import pytest
import tifffile
import xarray
from deconvolution import assert_close, gaussian_psf, richardson_lucy, spots
from generate import load, store
from scipy import ndimage, special

import pipeline as pl

VALUES, SIGMAS = spots((12, 30, 34)), (1.5, 1.0, 1.2)
PSF = gaussian_psf((13, 9, 11), SIGMAS)
EXPECTED = richardson_lucy(VALUES, PSF, 3)
SPACING = ["0.4um", "0.1um", "0.1um"]


def result(psf, values=VALUES, spacing=SPACING, **more):
    return pl.open(values, spacing=spacing).deconvolve(psf, 3, **more)


def notes(image):
    return " ".join(image.plan(device="cpu").notes)


def imagej(path, values, axes="ZYX", z=0.4, xy=0.1):
    metadata = {"axes": axes, "spacing": z, "unit": "um"}
    resolution = 1 / xy, 1 / xy
    tifffile.imwrite(
        path, values.astype("f4"), imagej=True, resolution=resolution, metadata=metadata
    )
    return path


FORMS = {
    "list": lambda _: PSF.tolist(),
    "npy": lambda folder: np.save(folder / "psf.npy", PSF) or folder / "psf.npy",
    "tiff": lambda folder: str(imagej(folder / "psf.tif", PSF)),
    "planes as channels": lambda folder: imagej(folder / "psf.tif", PSF, "CYX"),
    "planes as frames": lambda folder: imagej(folder / "psf.tif", PSF, "TYX"),
    "zarr": lambda folder: store(folder / "psf.zarr", PSF[None, None]),
    "image": lambda _: pl.open(np.pad(PSF, 2, constant_values=9))[2:-2, 2:-2, 2:-2] * 7,
    "other order": lambda _: xarray.DataArray(PSF.transpose(2, 0, 1), dims=[*"xzy"]),
    "sigma": lambda _: {"sigma": SIGMAS},
    "lengths": lambda _: {"sigma": {"z": "600nm", "y": "0.1um", "x": 1.2}},
    "fwhm": lambda _: {"fwhm": [2.354820045 * sigma for sigma in SIGMAS]},
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_result_also_from_a_job_file(form, tmp_path):
    source = store(tmp_path / "in.zarr", VALUES)
    image = result(FORMS[form](tmp_path), source)
    assert_close(image.compute(device="cpu"), EXPECTED)
    (tmp_path / "jobs").mkdir()
    image.write_job(tmp_path / "jobs/job.yaml", output=tmp_path / "out.zarr")
    pl.read_job(tmp_path / "jobs/job.yaml").save(tmp_path / "out.zarr")
    assert_close(load(tmp_path / "out.zarr"), EXPECTED)


@pytest.mark.parametrize(
    "psf", ["psf.tif", "{sigma: [1.5, 1, 1.2]}", "{values: psf.tif}", "[psf.tif]", "{0: psf.tif}"]
)
def test_a_job_file_finds_its_psf_beside_it(psf, cli, tmp_path):
    imagej(tmp_path / "psf.tif", PSF), store(tmp_path / "in.zarr", VALUES)
    steps = f"steps:\n  - 'deconvolve:psf={psf},iterations=3'\n"
    (tmp_path / "job.yaml").write_text(f"version: 1\ninput: in.zarr\noutput: out.zarr\n{steps}")
    assert cli("batch", tmp_path / "job.yaml", "--cluster=none")[0] == 0
    assert_close(load(tmp_path / "out.zarr"), EXPECTED)


def test_a_gaussian_may_be_typed_without_a_space():
    found = pl.apply(VALUES, "deconvolve:psf={sigma:1},iterations=2,method=richardson_lucy")
    assert_close(found, richardson_lucy(VALUES, gaussian_psf((9, 9, 9), (1, 1, 1)), 2))


def test_a_job_with_another_psf_does_not_pass_for_this_one(tmp_path, out, cli):
    source, large = store(tmp_path / "in.zarr", VALUES), np.pad(PSF, 5)
    result(imagej(tmp_path / "psf.tif", large), source).save(out)
    assert result(tmp_path / "psf.tif", source).save(out, resume=True).workers == 0
    assert "iterations of deconvolve" in cli("verify", out)[1]
    with pytest.raises(FileExistsError, match="deconvolve"):
        result(imagej(tmp_path / "psf.tif", large**2), source).save(out, resume=True)


def test_each_channel_can_have_its_own(tmp_path):
    values, wide = np.stack([VALUES, VALUES[::-1]]), PSF**0.8
    expected = np.stack([EXPECTED, richardson_lucy(values[1], wide, 3)])
    image = pl.stack(list(values), labels=["Dapi", "GFP"])
    for psf in (
        [PSF, wide],
        np.stack([PSF, wide]),
        [{"sigma": SIGMAS}, imagej(tmp_path / "wide.tif", wide)],
        {"GFP": wide, "Dapi": PSF},
        imagej(tmp_path / "both.tif", np.stack([PSF, wide], 1), "ZCYX"),
        pl.stack([wide, PSF], labels=["GFP", "Dapi"]),
    ):
        assert_close(image.deconvolve(psf, 3).compute(device="cpu"), expected)
    for psf in ({"GFP": wide, "Dapi": PSF}, pl.stack([PSF, wide], labels=["Dapi", "GFP"])):
        assert_close(image.channel("GFP").deconvolve(psf, 3).compute(device="cpu"), expected[1])
    with pytest.raises(ValueError, match="none of them is channel 'GFP'"):
        image.deconvolve({"Dapi": PSF})
    with pytest.raises(ValueError, match="psf has 3 channels, but the image has 2"):
        image.deconvolve([PSF, PSF, PSF])


@pytest.mark.parametrize("count", [2, 3])
def test_lists_follow_the_order_of_channels(count):
    image, wide = pl.stack([VALUES] * count), PSF**0.8
    found = image.deconvolve([PSF, wide], 3, background=[0, 15], channels=[1, 0])
    expected = richardson_lucy(VALUES - 15, wide, 3), EXPECTED
    assert_close(found.compute(device="cpu")[:2], np.stack(expected))


def test_a_list_of_pixel_sizes_follows_the_psfs_axes():
    turned = {"values": PSF.T, "axes": "xyz", "spacing": SPACING[::-1]}
    assert_close(result(turned).compute(device="cpu"), EXPECTED)
    plane = result({"values": PSF[6], "spacing": ["0.1um", "50nm"]}, along="yx")
    assert notes(plane) == "The PSF is resampled from 50nm to 0.1um along x."


@pytest.mark.parametrize(
    ("shape", "level"), [((31, 31, 31), 0.5), ((31, 31, 31), 5), ((31, 31), 10), ((31, 31), 25)]
)
def test_a_background_of_a_few_noisy_counts_is_subtracted(shape, level):
    rng, clean = np.random.default_rng(0), gaussian_psf(shape, (3, 2, 2)[-len(shape) :])
    values = VALUES if len(shape) == 3 else VALUES[0]
    image = result(rng.poisson(1000 * clean + level), values, None)
    found = re.search(r"A flat background of ([\d.]+)", notes(image))
    assert float(found[1]) == pytest.approx(level, rel=0.1)
    assert_close(image.compute(device="cpu"), richardson_lucy(values, clean, 3), 0.05)


@pytest.mark.parametrize("aperture", [0.12, 0.24])
def test_noise_in_a_psfs_own_tails_is_no_background(aperture):
    psf = np.random.default_rng(0).poisson(5000 * widefield((63, 31, 31), aperture))
    assert not notes(result(psf))


@pytest.mark.parametrize("centre", [0.3, 1e-2, 1e-5])
@pytest.mark.parametrize("ndim", [1, 2])
def test_a_hollow_psf_on_sparse_data(centre, ndim, device):
    psf = gaussian_psf((9,) * ndim, (2,) * ndim) - gaussian_psf((9,) * ndim, (1.4,) * ndim)
    psf[(4,) * ndim] = centre * psf.max()
    values = (spots((4000,) if ndim == 1 else (60, 70)) - 200.0).clip(0).astype("float32")
    image = pl.open(values).deconvolve(psf, 10, adjust=False)
    for tile in (None, 40 if ndim == 2 else 1500):
        found = image.compute(device=device, tile=tile)
        assert found.dtype == "float32"
        assert_close(found, richardson_lucy(values, psf, 10), 1e-4)


def binned_gaussian(shape, sigmas):
    """What a camera records: the light that falls on each pixel."""
    edges = (np.arange(n + 1) - n // 2 - 0.5 for n in shape)
    lines = [np.diff(special.ndtr(each / s)) for each, s in zip(edges, sigmas, strict=True)]
    return np.einsum("i,j,k", *lines)


@pytest.mark.parametrize(("z", "xy"), [(0.1, 0.04), (0.5, 0.13)])
def test_a_psf_with_other_pixels_is_resampled(z, xy, tmp_path):
    sigmas, ratios = np.array([2.5, 2, 2]), np.array([0.4 / z, 0.1 / xy, 0.1 / xy])
    shape = 2 * np.ceil(5 * sigmas * ratios).astype(int)
    image = result(
        imagej(tmp_path / "psf.tif", binned_gaussian(shape, sigmas * ratios), z=z, xy=xy)
    )
    expected = richardson_lucy(VALUES, binned_gaussian((27, 21, 21), sigmas), 3)
    assert_close(image.compute(device="cpu"), expected, 2e-2)
    assert f"resampled from {z}um to 0.4um along z" in notes(image)
    assert "no pixel size" in notes(result(tmp_path / "psf.tif", spacing=None))


def test_an_off_centre_psf_is_centred():
    image = result(np.pad(PSF, [(6, 0), (0, 0), (0, 2)]))
    assert_close(image.compute(device="cpu"), EXPECTED)
    assert "moved by -3 along z, +1 along x" in notes(image)
    off = np.pad(PSF, [(6, 0), (0, 0), (0, 0)])
    assert_close(result(off, adjust=False).compute(device="cpu"), richardson_lucy(VALUES, off, 3))


@pytest.mark.parametrize(("noise", "share"), [(0, 1e-3), (2, 2e-2)])
def test_a_cameras_offset_is_removed_from_a_measured_psf(noise, share):
    bead = 3000 * np.pad(PSF, 4)
    image = result(bead + np.random.default_rng(0).normal(100, noise, bead.shape))
    assert_close(image.compute(device="cpu"), EXPECTED, share)
    assert "A flat background of" in notes(image)


def airy():
    radius = np.hypot(*(np.indices((31, 31)) - 15)) + 1e-9
    return (special.j1(radius) / radius) ** 2


@pytest.mark.parametrize(
    "psf",
    [
        np.ones((5, 5)),
        np.ones((1, 9)),
        np.eye(9),
        airy(),
        gaussian_psf((9, 9), (3, 3)),
        gaussian_psf((8, 8), (1, 1))[::-1, ::-1],
        np.array([[0, 0, 0, 0, 8, 4, 2, 1, 1]]),
        np.random.default_rng(0).random((9, 8)),
    ],
)
def test_a_clean_psf_is_used_as_it_is(psf):
    image = result(psf, VALUES[0], None)
    assert_close(image.compute(device="cpu"), richardson_lucy(VALUES[0], psf, 3))
    assert not notes(image)


def widefield(shape, aperture):
    """By scalar diffraction, with `aperture` in cycles per pixel. Its light fills the corners."""
    k = np.hypot(*np.meshgrid(*[np.fft.fftfreq(256)] * 2))
    z = np.arange(shape[0]).reshape(-1, 1, 1) - shape[0] // 2
    pupil = (k <= aperture) * np.exp(-2j * np.pi * z * 2.5 * np.sqrt((0.07 - k**2).clip(0)))
    planes = abs(np.fft.fftshift(np.fft.ifft2(pupil), (1, 2))) ** 2
    return planes[:, *(slice(128 - n // 2, 128 - n // 2 + n) for n in shape[1:])] / planes.max()


@pytest.mark.parametrize("shape", [(63, 31, 31), (21, 64, 64)])
@pytest.mark.parametrize("aperture", [0.12, 0.24])
def test_light_that_is_out_of_focus_is_no_background(shape, aperture):
    psf = widefield(shape, aperture)
    assert not notes(result(psf))
    level = re.search(r"A flat background of ([\d.]+)", notes(result(5000 * psf + 100)))
    assert float(level[1]) == pytest.approx(100, rel=0.1)


@pytest.mark.parametrize("aperture", [0.12, 0.24])
def test_a_tightly_cropped_psf_keeps_its_tails(aperture):
    psf = widefield((31, 15, 15), aperture)
    assert_close(result(psf).compute(device="cpu"), richardson_lucy(VALUES, psf, 3))
    assert "background" in notes(result(5000 * psf + 100))


def test_a_plane_needs_no_z_in_its_psf():
    found = result(PSF[6], VALUES[:1]).compute(device="cpu")
    assert_close(found[0], richardson_lucy(VALUES[0], PSF[6], 3))


@pytest.mark.parametrize(
    ("psf", "cause"),
    [
        (np.zeros((0, 3, 3)), "psf must be an array of real numbers, but it is empty"),
        (np.zeros((3, 3, 3)), "psf is empty: all its values are 0"),
        (PSF - 0.01, "psf has negative values"),
        (-PSF, "psf has negative values"),
        (np.where(PSF == 1, np.nan, PSF), "psf must be finite"),
        (np.where(PSF == 1, np.inf, PSF), "psf must be finite"),
        (PSF[6], r"psf has 2 dimensions, of 9x11, but the filtered axes are 'zyx'.*along=yx"),
        (pl.open(PSF[6]), "psf has 2 dimensions"),
        (np.stack([PSF, PSF]), "psf has 4 dimensions"),
        (np.fft.ifftshift(PSF), "psf has its peak on its edge along z"),
        ({"values": PSF, "spacing": "1mm"}, "One of those pixel sizes must be wrong"),
        ({"values": PSF, "axes": "yx"}, "needs a letter for each"),
        (2, r"psf is 2. For a Gaussian, say which width"),
        (["1um", "2um", "2um"], "For a Gaussian, say which width"),
        ({"sigma": 1, "fwhm": 2}, "A Gaussian has one key"),
        ({"sigam": 1}, r"\{sigma: 2\}"),
        ({"fwhm": [1, 2]}, "psf fwhm has 2 values"),
        ({"sigma": "1nm"}, "much less than a pixel"),
        ({"sigma": "1mm"}, "the limit is"),
    ],
)
def test_a_bad_psf_is_refused_with_the_cause(psf, cause):
    with pytest.raises(ValueError, match=f"deconvolve: .*{cause}"):
        result(psf)


def test_a_missing_psf_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"nowhere\.tif"):
        result(tmp_path / "nowhere.tif")


def test_the_weights_of_other_steps_can_be_images(tmp_path):
    expected = ndimage.convolve(VALUES.astype(float), PSF / PSF.sum())
    for weights in (
        imagej(tmp_path / "weights.tif", PSF / PSF.sum()),
        images.ome_zarr(tmp_path / "weights.ome.zarr", PSF[None, None] / PSF.sum(), "tczyx"),
        pl.open(PSF) / PSF.sum(),
    ):
        assert_close(pl.open(VALUES).convolve(weights).compute(dtype="f4", device="cpu"), expected)
    with pytest.raises(ValueError, match="weights must be finite"):
        pl.open(VALUES).convolve(pl.open(PSF, nodata=1))

"""Derivatives against calculus: narrow Gaussians, physical units, and the edges of holes."""

import math

import numpy as np
import pytest
from generate import store
from images import geotiff
from scipy import ndimage

import pipeline as pl

X = np.arange(-20.0, 21)


@pytest.mark.parametrize("sigma", [0.01, 0.1, 0.3, 0.38, 0.5, 0.79])
@pytest.mark.parametrize("order", [1, 2, 3, 4, 7, 10])
def test_a_narrow_derivative_is_exact_on_polynomials(device, sigma, order):
    for degree in range(order + 2):
        step = {"gaussian": {"sigma": sigma, "order": order}}
        result = pl.apply(X**degree, step, device=device)[15:26]
        exact = math.perm(degree, order) * X[15:26] ** max(degree - order, 0)
        np.testing.assert_allclose(result, exact, atol=1e-11 * 10.0**degree, rtol=1e-9)


@pytest.mark.parametrize("sigma", [0.8, 1.3])
@pytest.mark.parametrize("order", [1, 2])
def test_a_wider_derivative_is_scipys(device, sigma, order):
    image = np.random.default_rng(0).random(50)
    result = pl.apply(image, {"gaussian": {"sigma": sigma, "order": order}}, device=device)
    np.testing.assert_allclose(result, ndimage.gaussian_filter(image, sigma, order), atol=1e-14)


def test_the_laplacian_of_a_flat_stack_with_coarse_planes_is_zero(device):
    image = pl.open(np.full((8, 20, 20), 1000, "uint16"), spacing="0.4,0.1,0.1um")
    result = image.gaussian_laplace("0.13um").compute(device=device)
    assert np.abs(result).max() < 0.02  # per square micrometre: 2e-4 per square pixel


@pytest.mark.parametrize("spacing", ["2,0.5,0.5um", ["2000nm", "5e-4mm", "0.5um"]])
@pytest.mark.parametrize("axis", range(3))
def test_derivatives_are_per_unit_of_the_x_axis(device, spacing, axis):
    position = np.indices((13, 41, 41))[axis] * (2, 0.5, 0.5)[axis]
    orders = [int(each == axis) for each in range(3)]

    def middle(values, step):
        image = pl.open(values, spacing=spacing).apply(step)
        assert "Derivatives are per \N{MICRO SIGN}m" in str(image.plan())
        return image.compute(device=device)[6, 20, 20]

    ramp, parabola = position - position.mean(), (position - position.mean()) ** 2
    for sigma in ("2um", "2000nm"):
        length = middle(ramp, {"gaussian_gradient_magnitude": {"sigma": sigma}})
        slope = middle(ramp, {"gaussian": {"sigma": sigma, "order": orders}})
        assert (length, slope) == pytest.approx((1, 1), abs=2e-3)
    assert middle(parabola, "gaussian_laplace:sigma=1um") == pytest.approx(2, abs=1e-9)


def test_a_derivative_per_unit_is_verified_and_is_not_its_equal_in_pixels(device, cli):
    source = store("in.zarr", np.random.default_rng(0).integers(999, 1002, (40, 40), "uint16"))
    image = pl.open(source, spacing="0.01um")
    image.gaussian_laplace("0.02um").save("out.zarr", device=device)
    status, printed, _ = cli("verify", "out.zarr")
    assert status == 0 and "No pixel" not in printed
    with pytest.raises(FileExistsError, match="pixel_size"):
        image.gaussian_laplace(2).save("out.zarr", resume=True, device=device)


@pytest.mark.parametrize(("crs", "unit"), [("EPSG:2263", "US survey foot"), ("EPSG:32633", "m")])
def test_the_slope_of_a_terrain_is_in_the_maps_own_unit(tmp_path, crs, unit):
    transform = pytest.importorskip("rasterio").Affine(3, 0, 0, 0, -3, 0)
    heights = np.indices((1, 80, 80), "float32")[2] * 3
    terrain = pl.open(geotiff(tmp_path / "a.tif", heights, crs=crs, transform=transform))
    slope = terrain.gaussian_gradient_magnitude("6m")
    assert np.squeeze(slope.compute())[40, 40] == pytest.approx(1, abs=2e-3)
    assert f"Derivatives are per {unit}." in str(slope.plan())


def test_derivatives_stay_per_pixel_for_a_sigma_in_pixels(device):
    image = pl.open(np.indices((41, 41))[1] * 1.0, spacing="0.5um").gaussian_gradient_magnitude(2)
    assert image.compute(device=device)[20, 20] == pytest.approx(1, abs=2e-3)
    assert "Derivatives are per" not in str(image.plan())


def test_a_derivative_per_unit_needs_the_spacing_of_every_axis():
    with pytest.raises(ValueError, match="how large a pixel is along y"):
        pl.open(np.zeros((9, 9)), spacing="x=1um").gaussian_laplace({"y": 1, "x": "1um"})


SLOPES = {  # what each gives where the image rises by 1 a pixel along x
    "sobel": 8,
    "sobel:axis=x": 8,
    "laplace": 0,
    "gaussian_gradient_magnitude:sigma=0.5": 1,
    "gaussian_laplace:sigma=0.5": 0,
    "gaussian:sigma=0.5,order=[0,1]": 1,
    "correlate:weights=[[-1,0,1]]": 2,
}


def slope_with_a_void():
    image, void = np.indices((24, 30))[1].astype("float32") + 1, np.zeros((24, 30), bool)
    void[10:13, 12:16] = True
    return image, void


@pytest.mark.parametrize("step", SLOPES)
@pytest.mark.parametrize("kind", ["nodata", "mask"])
def test_a_derivative_beside_a_hole_is_right_or_a_hole(device, step, kind):
    values, void = slope_with_a_void()
    if kind == "mask":
        image = pl.open(np.ma.MaskedArray(values, void)).apply(step)
    else:
        image = pl.open(np.where(void, -9999, values), nodata=-9999).apply(step)
    for result in (image.compute(device=device, tile=7), image.to_dask(device=device).compute()):
        holes = result.mask if kind == "mask" else result == -9999
        assert holes[void].all() and void.sum() < holes.sum() <= 7 * 8
        np.testing.assert_allclose(result[:, 2:-2][~holes[:, 2:-2]], SLOPES[step], atol=1e-4)


def test_the_new_holes_of_a_masked_array_stay_holes_in_an_integer_result(device):
    values, void = slope_with_a_void()
    image = pl.open(np.ma.MaskedArray(values, void)).sobel()
    for thresholded in (image.threshold(1), image[:, :].threshold(1)):
        result = thresholded.compute(device=device)
        np.testing.assert_array_equal(result.mask, ndimage.binary_dilation(void, np.ones((3, 3))))
        assert result.dtype == "uint8" and result.min() == result.max() == 1


def test_holes_that_widen_in_each_sweep_are_no_divergence(device):
    values = np.float32([1, 4, 9, 16, 25, 36, np.nan, 64, 81, 100, 121, 144, 169])
    image = pl.open(values, nodata=np.nan)
    result = image.iterate("laplace", n=2).compute(device=device)
    np.testing.assert_array_equal(result, image.laplace().laplace().compute(device=device))
    assert np.isnan(result).nonzero()[0].tolist() == [4, 5, 6, 7, 8]

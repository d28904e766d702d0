"""Alpha stays true where steps combine pixels, or fill holes."""

import images
import numpy as np
import pytest
from planning import stage_everything

import pipeline as pl

pytestmark = pytest.mark.filterwarnings("ignore:All-NaN", "ignore:Mean of empty")


def scene(folder, seed):
    """An RGBA image, and its pixels as floats with NaN where it is transparent."""
    random = np.random.default_rng(seed)
    bands = random.integers(0, 256, (4, 12, 16)).astype("uint8")
    bands[3] = 255 * (random.random((12, 16)) < 0.5)
    path = images.geotiff(folder / f"{seed}.tif", bands, photometric="RGB", alpha="YES")
    return pl.open(path), np.where(bands[3], bands[:3], np.nan).transpose(1, 2, 0)


def assert_shows(image, expected, device, tolerance=1e-4):
    found = image.compute(device=device, tile=(5, 7, 1))
    is_visible = ~np.isnan(expected[..., 0])
    assert is_visible.any() and (found[..., 3] == 255 * is_visible).all()
    np.testing.assert_allclose(found[is_visible][:, :3], expected[is_visible], atol=tolerance)


@pytest.mark.parametrize("is_staged", [False, True])
@pytest.mark.parametrize("method", ["min", "max", "mean", "median"])
def test_a_composite_is_transparent_only_where_every_date_is(
    method, is_staged, device, tmp_path, monkeypatch
):
    if is_staged:
        stage_everything(monkeypatch)
    dates, pixels = zip(*(scene(tmp_path, seed) for seed in range(3)), strict=True)
    combine = getattr(np, f"nan{method}")
    assert_shows(pl.stack(dates, "t").project(method, "t"), combine(pixels, 0), device)
    boxes = combine(pixels[0].reshape(6, 2, 8, 2, 3), (1, 3))
    assert_shows(dates[0].bin(2, method), boxes, device, 0.5)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("fill(image, b)", lambda a, b: np.where(np.isnan(a), b, a)),
        ("fill(image, 7)", lambda a, b: np.nan_to_num(a, nan=7)),
        ("where(isnan(b), image, b)", lambda a, b: np.where(np.isnan(b), a, b)),
        ("image + b", lambda a, b: a + b),
    ],
)
def test_a_hole_that_is_filled_becomes_opaque(expression, expected, device, tmp_path):
    (a, own), (b, other) = scene(tmp_path, 0), scene(tmp_path, 1)
    result = a.calc(expression, b=b)
    if result.dtype.kind == "f":  # Its new holes are NaN, and alpha keeps its values.
        np.testing.assert_array_equal(result.compute(device=device)[..., :3], expected(own, other))
    else:
        assert_shows(result, expected(own, other), device)


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_a_filled_hole_is_as_opaque_as_the_rest_after_another_dtype(dtype, tmp_path):
    filled = scene(tmp_path, 0)[0].astype(dtype).calc("fill(image, 7)")
    assert (filled.compute()[..., 3] == 255).all()

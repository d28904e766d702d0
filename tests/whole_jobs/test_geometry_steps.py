"""Projections, resampling and deskewing: their pixels, their places, and what they read."""

import math

import generate
import images
import numpy as np
import pytest
import scipy.ndimage as ndi
import zarr
from generate import load, store
from planning import stage_everything
from skimage import transform

import pipeline as pl
from pipeline.storage.chunk_reader import ChunkReader

TURN = [[0.8, 0.6], [-0.6, 0.8]]


def blob(shape, centre, sigma=2.5):
    squares = sum((axis - at) ** 2 for axis, at in zip(np.indices(shape), centre, strict=True))
    return np.exp(-squares / (2 * sigma**2)).astype("float32")


@pytest.fixture
def pixels_read(monkeypatch):
    sizes, read = [], ChunkReader.read
    monkeypatch.setattr(
        ChunkReader, "read", lambda *given: sizes.append(given[2].size) or read(*given)
    )
    return sizes


@pytest.mark.parametrize(("device", "seed"), generate.seeds_by_device(24, quick=3, on_gpu=6))
def test_a_deskew_is_scipys_shear_in_any_tiling(device, seed, tmp_path, monkeypatch):
    rng = np.random.default_rng(seed)
    values = generate.image(tuple(rng.integers(5, 20, 3)), "float64", seed)
    angle, step, axis = rng.uniform(10, 80), rng.uniform(0.5, 3), int(rng.integers(1, 3))
    raw = pl.open(store(tmp_path / "in.zarr", values), spacing=[f"{step}um", "1um", "1um"])
    image = raw.deskew(angle, along="zyx"[axis], order=(order := (1, 3, 0)[seed % 3]))
    matrix, shape = np.eye(3), list(values.shape)
    matrix[axis, 0] = -(shift := step * math.cos(math.radians(angle)))
    shape[axis] += math.ceil(shift * (shape[0] - 1))
    expected = ndi.affine_transform(values, matrix, 0, shape, order=order)
    if seed % 2:
        stage_everything(monkeypatch, piece=8000)
    for ours, theirs in ((image, expected), (image.project("max"), expected.max(0))):
        result = ours.compute(tile=generate.tile(rng, ours.shape), device=device)
        np.testing.assert_allclose(result, theirs, atol=1e-6)


@pytest.mark.parametrize("order", [0, 1, 3])
@pytest.mark.parametrize("factor", [0.25, 0.5, 2])
def test_resample_is_scikit_images_rescale(factor, order, device):
    values = generate.image((40, 48), "float64")
    result = pl.open(values).resample(factor=factor, order=order).compute(tile=7, device=device)
    expected = transform.rescale(values, factor, order, clip=False, anti_aliasing=order > 0)
    np.testing.assert_allclose(result, expected, atol=1e-6)


def test_a_new_spacing_is_exactly_the_one_given():
    image = pl.open(np.ones((9, 9)), spacing="0.3603981534640209um")
    assert image.resample(spacing="1um").spacing == {"y": "1um", "x": "1um"}
    for wrong, cause in ((0.5, "factor=0.5"), ("1m", "pixels are 0.36")):
        with pytest.raises(ValueError, match=cause):
            image.resample(wrong)


def test_labels_and_masks_are_never_interpolated(device):
    values = generate.image((20, 20), "uint8") // 64 * 50
    labels = pl.open(values, categorical=True)
    for image in (
        labels.resample(factor=1.7),
        labels.affine(TURN, order=3),
        labels.bin(2, "median"),
    ):
        assert set(image.compute(device=device).flat) <= {0, 50, 100, 150}
    mask = (pl.open(values) > 60).resample(factor=0.6).compute(dtype="float32", device=device)
    assert set(mask.flat) == {0, 1}


def centre_by_ngff_zarr(path):
    level = images.levels(path)[0]
    centre = zip(level.dims, ndi.center_of_mass(np.asarray(level.data)), strict=True)
    return {axis: level.translation[axis] + level.scale[axis] * at for axis, at in centre}


@pytest.mark.parametrize(
    "step",
    [
        "bin:factor=[2,3,2]",
        "resample:spacing=0.7um",
        "resample:factor=[2,1,0.5],order=3",
        "crop:index=1::2,3:,2::3",
        "project:method=sum,along=y",
        "affine:matrix=[0.5,1.25,1],offset=[4,-2.5,3]",
    ],
)
def test_a_landmark_keeps_its_place_in_an_ome_zarr(step, cli):
    images.ome_zarr("in.ome.zarr", blob((28, 36, 36), (11, 19, 17)), "zyx", shift=[30, -5, 100])
    assert cli("run", "in.ome.zarr", "out.ome.zarr", step, "--cluster", "none")[0] == 0
    before, after = centre_by_ngff_zarr("in.ome.zarr"), centre_by_ngff_zarr("out.ome.zarr")
    assert after == pytest.approx({axis: before[axis] for axis in after}, abs=0.05)


@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize("angle", [31.8, 140])
def test_a_deskewed_bead_lies_where_the_stage_had_it(angle, rotate, tmp_path):
    """With `rotate`, the stage moves along x. The origin stays at the first plane's first pixel."""
    source, out = tmp_path / "in.ome.zarr", tmp_path / "out.ome.zarr"
    images.ome_zarr(source, blob((28, 24, 40), (13, 11, 21)), "zyx", shift=[0, 7, 0])
    pl.open(source).deskew(angle, rotate=rotate).save(out)
    travel, across = 13 * images.SIZES["z"], 21 * images.SIZES["x"]
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    z, x = (
        (across * sin, travel + across * cos) if rotate else (travel * sin, across + travel * cos)
    )
    found = centre_by_ngff_zarr(out)
    assert (abs(found["z"]), found["y"], found["x"]) == pytest.approx((z, 12.5, x), abs=0.03)


@pytest.mark.parametrize(
    "step",
    [
        "bin:factor=3",
        "resample:spacing=15m",
        "crop:index=1::2,2::3",
        "crop:index=::-1,4:",
        f"affine:matrix={TURN},offset=[-8,14]",
    ],
)
def test_a_landmark_keeps_its_place_on_a_map(step, cli):
    def centre(path):
        (band,), _, stated = images.by_gdal(path)
        y, x = ndi.center_of_mass(band)
        return stated["transform"] * (x + 0.5, y + 0.5), stated["crs"]

    images.geotiff("in.tif", blob((48, 48), (22, 25))[None])
    assert cli("run", "in.tif", "out.tif", step, "--cluster", "none")[0] == 0
    (before, crs), (after, own_crs) = centre("in.tif"), centre("out.tif")
    assert after == pytest.approx(before, abs=0.3) and crs == own_crs


def test_a_stride_and_a_crop_of_a_deskew_read_only_their_chunks(pixels_read, tmp_path):
    values = generate.image((60, 32, 32), "uint16")
    raw = pl.open(store(tmp_path / "in.zarr", values, chunks=(1, 16, 16)), spacing="1um")
    assert (raw[::20].compute(device="cpu") == values[::20]).all()
    assert sum(pixels_read) == values[::20].size
    pixels_read.clear()
    raw.deskew(60)[:4, :16, :8].compute(device="cpu")
    assert 0 < sum(pixels_read) <= 5 * 16 * 16


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_a_median_over_time_of_frames_that_do_not_fit_in_memory(dtype, device, tmp_path, out):
    values, valid = generate.holed((400, 160, 160), dtype, nodata=7)
    cube = pl.open(store(tmp_path / "in.zarr", values, chunks=(1, 160, 160)), axes="tyx", nodata=7)
    image, limits = cube.project("median", along="t"), {"memory": "16MB", "gpu_memory": "16MB"}
    assert values.nbytes > 16e6 >= image.plan(out, device=device, **limits).memory
    image.save(out, device=device, **limits)
    expected = np.ma.median(np.ma.array(values.astype(float), mask=~valid), axis=0)
    np.testing.assert_allclose(load(out), expected, 1e-6)


@pytest.mark.parametrize(
    ("chunks", "steps"),
    [
        ((1, 2048, 2048), lambda raw: raw.project("median")),
        ((1, 2048, 2048), lambda raw: raw.deskew(31.8, rotate=True)),
        ((64, 256, 256), lambda raw: raw.deskew(31.8).project("max")),
        ((64, 256, 256), lambda raw: raw.affine(TURN, along="zx")),
        ((64, 256, 256), lambda raw: raw.resample(factor=1 / 16)),
        ((64, 256, 256), lambda raw: raw.gaussian(4).bin(32)),
    ],
)
def test_a_huge_volume_is_planned_within_a_small_budget(chunks, steps, tmp_path, out):
    empty = zarr.create_array(
        tmp_path / "a.zarr", shape=(20_000, 2048, 2048), chunks=chunks, dtype="u2"
    )
    plan = steps(pl.open(empty, spacing="1um")).plan(out, memory="500MB", device="cpu")
    assert plan.memory <= 500e6


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_a_cval_of_nan_makes_holes_that_later_steps_leave_out(dtype, device):
    pixels = np.random.default_rng(0).uniform(0, 200, (20, 30)).astype(dtype)
    moved = pl.open(pixels).affine(1, (0, 2.5), cval=np.nan)
    expected = ndi.affine_transform(pixels.astype(float), np.eye(2), (0, 2.5), order=1, cval=np.nan)
    assert math.isnan(moved.nodata)
    np.testing.assert_allclose(moved.compute(device=device, tile=8), expected, atol=1e-4)
    means = moved.project("mean", "x").compute(device=device)
    np.testing.assert_allclose(means, np.nanmean(expected, 1), atol=1e-4)


def test_a_mask_that_is_padded_with_another_value_is_no_longer_a_mask():
    mask = pl.open(np.array([0, 9, 9], "uint8")) > 0
    assert (~mask.affine(1, 1, cval=1)).compute().tolist() == [0, 0, 0]
    with pytest.raises(ValueError, match="inverts a mask"):
        ~mask.affine(1, 1, cval=7)

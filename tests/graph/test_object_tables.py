"""The tables of `measure` and `peaks`, against scikit-image."""

import numpy as np
import pandas
import pytest
import rasterio
import tifffile
from object_reference import blobs
from scipy import ndimage
from skimage import feature, measure

import pipeline as pl
from pipeline.backends.objects import regions


def assert_like_regionprops(table, labels, values, sizes):
    found_regions = measure.regionprops(labels, values.astype("f8"), spacing=sizes)
    assert len(table) == len(found_regions) > 0
    for row, region in zip(table.to_dict("records"), found_regions, strict=True):
        letters = "zyx"[-labels.ndim :]
        assert row["pixels"] == region.num_pixels
        assert [row[f"{end}_{a}"] for end in ("start", "stop") for a in letters] == [*region.bbox]
        assert (row["min"], row["max"]) == (region.intensity_min, region.intensity_max)
        found = [
            row[name]
            for name in (*(f"centroid_{a}" for a in letters), "size", "mean", "std", "sum")
        ]
        expected = [*region.centroid, region.area, region.intensity_mean, region.intensity_std]
        np.testing.assert_allclose(found, [*expected, region.image_intensity.sum()], 1e-9, 1e-9)


@pytest.mark.parametrize("seed", range(12))
def test_measure_agrees_with_regionprops(seed, device):
    rng = np.random.default_rng(seed)
    shape = [(70, 90), (12, 70, 35)][seed % 2]
    labels = (
        ndimage.label(blobs(rng, shape, 1.5, 0.25))[0] if seed % 3 else rng.integers(0, 400, shape)
    )
    values = (rng.random(shape) * 120).astype(["u1", "u2", "i4", "f2", "f4", "f8"][seed % 6])
    sizes = rng.uniform(0.1, 2, len(shape)).round(2)
    image = pl.open(labels, spacing=[f"{size}um" for size in sizes])
    table = image.measure(values, device=device)
    assert_like_regionprops(table, labels, values, sizes)
    assert table["label"].tolist() == np.unique(labels)[1:].tolist() and set(table["unit"]) == {
        "um"
    }
    tiled = image.measure(values, device=device, tile=[int(rng.integers(5, n)) for n in shape])
    pandas.testing.assert_frame_equal(tiled, table, check_exact=values.dtype.kind != "f", rtol=1e-9)


@pytest.mark.parametrize(
    "ids",
    [
        np.array([0, 5, 2**63 + 1, 2**64 - 1], "u8"),
        np.array([0, -(2**62), -1, 2**62 + 1]),
        np.array([0, -128, -1, 127], "i1"),
        np.array([0, 3, 70000, 2**24], "f4"),
    ],
)
def test_any_ids_stay_exact(ids, device):
    dense = np.random.default_rng(0).integers(0, 4, (20, 30))
    table = pl.open(ids[dense]).measure(device=device, tile=8)
    assert table["label"].tolist() == ids[1:].tolist()
    assert table["pixels"].tolist() == np.bincount(dense.ravel())[1:].tolist()
    assert set(table["unit"]) == {"px"} and "mean" not in table


def test_a_label_for_every_pixel_outgrows_the_first_hash_table(device):
    labels = np.random.default_rng(0).permutation(90_000).reshape(300, 300) * 4096
    table = pl.open(labels).measure(labels, device=device)
    assert table["label"].tolist() == table["mean"].tolist() == [*range(4096, 90_000 * 4096, 4096)]


def test_a_small_spread_of_large_values_and_values_that_are_not_finite(device):
    labels = np.repeat([[1, 2, 3, 4]], 50, axis=0)
    values = 1e12 + np.random.default_rng(0).random(labels.shape)
    values[::2, 1], values[:, 2], values[0, 3] = np.nan, np.nan, np.inf
    table = pl.open(labels).measure(values, device=device, tile=(7, 4))
    exact = [np.std(values[:, 0] - 1e12), np.std(values[1::2, 1] - 1e12)]
    np.testing.assert_allclose(table["std"][:2], exact, rtol=1e-9)
    assert table["pixels"].tolist() == [50] * 4 and table["mean"][3] == table["max"][3] == np.inf
    assert table.loc[2, ["mean", "min", "max", "std"]].isna().all() and table["sum"][2] == 0


def test_holes_belong_to_no_object_and_have_no_intensity():
    labels = pl.open(np.array([1, 1, 1, 9, 2], "uint8"), nodata=9)
    table = labels.measure(pl.open(np.array([4, 0, 8, 5, 6], "uint16"), nodata=0))
    assert table[["label", "pixels", "mean"]].to_numpy().tolist() == [[1, 3, 6], [2, 1, 6]]


@pytest.mark.parametrize("axes", ["tcyx", "tyxc"])
def test_each_time_point_has_its_rows_and_each_channel_its_columns(axes, device):
    rng = np.random.default_rng(0)
    labels, values = rng.integers(0, 5, (3, 12, 14)), rng.integers(0, 99, (3, 2, 12, 14))
    intensity = pl.open(np.moveaxis(values, 1, axes.index("c")), axes=axes)
    table = pl.open(labels, axes="tyx").measure(intensity, device=device, tile=(2, 5, 5))
    fixed = pl.open(labels[0]).measure(intensity, device=device, tile=2)
    assert (
        table[["t", "label"]].equals(fixed[["t", "label"]])
        and table["t"].tolist() == [0] * 4 + [1] * 4 + [2] * 4
    )
    for t, channel in np.ndindex(3, 2):
        for found, own in ((table, labels[t]), (fixed, labels[0])):
            expected = ndimage.mean(values[t, channel], own, [1, 2, 3, 4])
            np.testing.assert_allclose(found[found["t"] == t][f"mean_{channel}"], expected)


def test_channels_are_named_and_steps_give_the_values_of_compute():
    values = np.random.default_rng(0).integers(0, 99, (2, 20, 30), "uint8")
    image = pl.stack(list(values), labels=["Dapi", "GFP"]).gaussian(1)
    labels = image.threshold("otsu").label()
    table, numbers = labels.measure(image), labels.compute()
    assert table["channel"].unique().tolist() == ["Dapi", "GFP"]
    own = table[table["channel"] == "Dapi"]
    np.testing.assert_allclose(
        own["sum_GFP"], ndimage.sum(image.compute()[1], numbers[0], own["label"])
    )


def test_a_damaged_channel_name_is_escaped():
    image = pl.stack([np.eye(4, dtype=int)] * 2, labels=["a\ud800", "b"])
    table = image.measure(image)
    assert table["channel"][0] == image.stats().index[0] == r"a\ud800" and r"mean_a\ud800" in table


def test_an_object_on_a_map_keeps_its_place_in_a_crop(tmp_path):
    labels = np.zeros((40, 50), "uint16")
    labels[20:23, 30:35] = 8
    transform = rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)
    profile = {"width": 50, "height": 40, "count": 1, "dtype": "uint16", "crs": "EPSG:32633"}
    with rasterio.open(tmp_path / "a.tif", "w", transform=transform, **profile) as file:
        file.write(labels, 1)
        expected = file.xy(21, 32)
    for image in (whole := pl.open(tmp_path / "a.tif"), whole[10:, 5:]):
        (row,) = image.measure().to_dict("records")
        assert (row["map_x"], row["map_y"], row["size"], row["unit"]) == (*expected, 1500, "m")


def test_no_objects_give_the_columns_and_no_rows(device):
    empty, one = (
        pl.open(np.full((9, 9), n)).measure(np.eye(9), device=device, tile=4) for n in (0, 1)
    )
    assert len(empty) == 0 and list(empty) == list(one)


def test_what_holds_no_labels_is_refused():
    values = np.random.default_rng(0).random((9, 9))
    with pytest.raises(ValueError, match="Use label or split first"):
        pl.open(values > 0.5).measure()
    for image in (pl.open(values), pl.open((values * 99).astype("u1")).gaussian(1)):
        with pytest.raises(ValueError, match="threshold:value=otsu"):
            image.measure()
    with pytest.raises(
        ValueError, match=r"the labels.* the intensity image|the intensity image.* the labels"
    ):
        pl.open(np.ones((9, 9), int)).measure(values[:5])


def test_files_that_look_grey_or_like_a_mask(tmp_path):
    grey = np.random.default_rng(0).integers(0, 200, (2, 90, 90), "uint8")
    tifffile.imwrite(two := tmp_path / "two.tif", grey, metadata={"axes": "CYX"})
    tifffile.imwrite(mask := tmp_path / "mask.tif", (grey[0] > 99) * np.uint8(255))
    for path, says in ((two, "several channels"), (mask, "only the values 0 and 255")):
        with pytest.raises(ValueError, match=f"{says}.*--categorical yes"):
            pl.open(path).measure()
        assert len(pl.open(path, categorical=True).measure()) in (1, 398)
    tifffile.imwrite(one := tmp_path / "one.tif", grey[0])
    with pytest.warns(pl.PipelineWarning, match="scattered"):
        pl.open(one).measure()


def test_our_own_label_tiff_opens_as_labels(tmp_path):
    pl.open(np.eye(9, dtype=bool)).label().save(path := tmp_path / "labels.tif")
    assert pl.open(path).distance().compute().sum() == 9
    assert set(np.unique(pl.open(path).resample(factor=2).compute())) == set(range(10))


@pytest.mark.parametrize("region", [np.s_[:, 2], np.s_[1, :, 5:20, 9:], np.s_[1:, 1:3, :11]])
def test_labels_of_a_part_are_measured_on_that_part_of_their_image(region, tmp_path):
    values = np.random.default_rng(0).integers(0, 999, (3, 4, 24, 30), "uint16")
    pl.open(values, axes="tzyx", spacing="0.5um").save(path := tmp_path / "a.ome.zarr")
    part = (image := pl.open(path))[region]
    (labels := part.threshold(800).label()).save(path / "labels/part")
    found, expected = pl.open(path / "labels/part").measure(image), labels.measure(part)
    pandas.testing.assert_frame_equal(found, expected)


def test_big_endian_arrays_and_wide_labels_with_nodata(device):
    labels = np.array([[3, 3, 0, 700]])
    table = pl.open(labels.astype(">u2")).measure(labels.astype(">f4"), device=device)
    assert table["label"].tolist() == table["mean"].tolist() == [3, 700]
    wide = pl.open(np.array([2**62 + 1, 7, 2**62 + 2]), nodata=7).measure(device=device)
    assert wide["label"].tolist() == [2**62 + 1, 2**62 + 2]


def test_labels_that_differ_only_in_their_highest_bits_need_no_larger_table(monkeypatch, device):
    sizes, new = [], regions._table
    monkeypatch.setattr(regions, "_table", lambda xp, *how: sizes.append(how[1]) or new(xp, *how))
    assert len(pl.open(np.arange(4096).reshape(64, 64) << 50).measure(device=device)) == 4095
    assert max(sizes) <= 4 * 4096


def test_equal_peaks_are_thinned_in_raster_order():
    dots = np.random.default_rng(0).random((200, 300)) < 0.03
    dots &= ndimage.convolve(dots.astype(int), np.ones((3, 3), int)) == 1
    kept = []
    for dot in np.argwhere(dots):
        kept += [dot] * all(np.hypot(*(dot - other)) > 25 for other in kept)
    table = pl.open(dots.astype("uint8")).peaks(25, 0, tile=64)
    np.testing.assert_array_equal(table[["y", "x"]], kept)


def test_a_table_that_cannot_fit_is_refused_with_the_figures():
    checks = np.indices((1500, 1500)).sum(axis=0) % 2 == 0
    figures = (
        r"first [\d.]+% of the image has [\d,]+ objects .* would need about \d+.* MB, .* may use 24"
    )
    with pytest.raises(MemoryError, match=figures):
        pl.open(checks).label().compute(memory="24MB", device="cpu")
    with pytest.raises(MemoryError, match=figures):
        pl.open(np.arange(checks.size).reshape(checks.shape)).measure(memory="24MB", device="cpu")


def test_rows_of_the_same_labels_are_merged_before_a_table_is_refused():
    labels = np.random.default_rng(0).integers(0, 9000, (1500, 1500), "uint16")
    table = pl.open(labels).measure(memory="24MB", device="cpu")
    assert table["pixels"].tolist() == np.bincount(labels.ravel())[1:].tolist()


@pytest.mark.parametrize("seed", range(8))
def test_peaks_agree_with_peak_local_max(seed, device):
    rng, shape = np.random.default_rng(seed), [(60, 70), (14, 20, 37)][seed % 2]
    values, radius = ndimage.gaussian_filter(rng.random(shape), 1), int(rng.integers(2, 5))
    ball = np.linalg.norm(np.indices((2 * radius + 1,) * len(shape)) - radius, axis=0) <= radius
    found = feature.peak_local_max(values, footprint=ball, threshold_abs=0.55, exclude_border=False)
    for tile in (None, [int(rng.integers(5, n)) for n in shape]):
        table = pl.open(values).peaks(radius, 0.55, device=device, tile=tile)
        indices = table[[f"index_{a}" for a in "zyx"[-len(shape) :]]].to_numpy()
        assert indices.tolist() == sorted(found.tolist())
        np.testing.assert_array_equal(table["value"], values[*indices.T])


@pytest.mark.parametrize("tile", [None, 4, (5, 7)])
def test_a_plateau_is_one_peak_and_a_shoulder_is_none(tile, device):
    values = np.zeros((24, 40), "uint8")
    values[2:7, 2:19] = 255  # It is longer than the distance, and lies on many seams.
    values[12:15, 2:20], values[13, 20] = 50, 60
    values[20, 5] = values[20, 7] = values[20, 30] = 90  # Only the first two are too close.
    table = pl.open(values, spacing="0.5um").peaks("1.5um", device=device, tile=tile)
    expected = [[2, 5, 255], [6.5, 10, 60], [10, 2.5, 90], [10, 15, 90]]
    assert table[["y", "x", "value"]].to_numpy().tolist() == expected
    assert len(pl.open(values * 0).peaks(3, device=device, tile=tile)) == 0


def test_peaks_of_each_time_point_above_an_automatic_threshold(device):
    values = np.zeros((2, 20, 20), "float32")
    values[:, 5, 5], values[0, 15, 15], values[1, 5, 6] = 100, 0.1, np.nan
    table = pl.open(values, axes="tyx").peaks(2, "otsu", device=device, tile=(1, 6, 6))
    assert table[["t", "y", "x"]].to_numpy().tolist() == [[0, 5, 5], [1, 5, 5]]


@pytest.mark.gpu
def test_arrays_on_a_gpu_are_measured_there():
    import cupy

    rng = np.random.default_rng(0)
    labels, values = (
        ndimage.label(blobs(rng, (40, 200, 150), 2, 0.1))[0],
        rng.integers(0, 999, (40, 200, 150), "u2"),
    )
    found = pl.open(cupy.asarray(labels)).measure(cupy.asarray(values))
    pandas.testing.assert_frame_equal(
        found, pl.open(labels).measure(values, device="cpu"), check_exact=True
    )
    found = pl.open(cupy.asarray(values)).peaks(3, 900)
    pandas.testing.assert_frame_equal(found, pl.open(values).peaks(3, 900, device="cpu"))

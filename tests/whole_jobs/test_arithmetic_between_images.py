"""Operators and `calc` on images: their values, holes and masks, and how images are matched."""

import re

import generate
import images
import numpy as np
import pytest
import scipy.ndimage as ndi
import tifffile
from generate import load, store
from reference import assert_same_bits

import pipeline as pl
from pipeline.graph.calc import Calc


def row(values, dtype="uint8", **options):
    return pl.open(np.array(values, dtype), **options)


def with_nan(image, **options):
    """The result in float64, with NaN in its holes."""
    pixels = image.compute(**options)
    return np.where(pixels == image.nodata, np.nan, pixels.astype(float))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", "float32", "float64"])
def test_a_flat_field_applies_to_every_plane_and_never_wraps(dtype, device, tmp_path):
    raw, dark = generate.image((5, 2, 20, 30), dtype), generate.image((20, 30), dtype, seed=1)
    flat = np.random.default_rng(2).uniform(0.5, 2, (30, 2, 20)).astype("float32")
    image = pl.open(store(tmp_path / "raw.zarr", raw), axes="zcyx")
    even = (image - pl.open(dark)) / pl.open(flat, axes="xcy")
    result = even.compute(tile=(2, 1, 7, 11), device=device)
    assert result.dtype == ("float64" if dtype == "float64" else "float32")
    np.testing.assert_allclose(result, (raw.astype(float) - dark) / flat.transpose(1, 2, 0), 3e-7)
    text = image.calc("(image - dark) / flat", dark=dark, flat=pl.open(flat, axes="xcy"))
    assert_same_bits(text.compute(device=device), result)


def test_operators_and_ufuncs_join_into_one_kernel():
    a, b = row([1, 4, 9]), row([2, 2, 2])
    result = np.sqrt(abs(a - b) * 2 + 1) / (b + a**2)
    assert sum(isinstance(node.op, Calc) for node in result._node.nodes) == 1
    x = np.array([1.0, 4, 9])
    np.testing.assert_allclose(np.asarray(result), np.sqrt(abs(x - 2) * 2 + 1) / (2 + x**2), 1e-6)


def test_a_comparison_is_a_mask_that_can_be_blurred_and_multiplied(device):
    values = generate.image((30, 30), "uint8")
    image, flags = pl.open(values), values % 3 == 0
    mask = ((image > 100) & ~(image >= 200)) | pl.open(flags)
    expected = ((values > 100) & (values < 200)) | flags
    assert_same_bits(mask.compute(device=device), expected.astype("uint8"))
    np.testing.assert_array_equal((mask * image).compute(device=device), expected * values)
    blurred = mask.gaussian(1).compute(dtype="float32", device=device, tile=11)
    np.testing.assert_allclose(blurred, ndi.gaussian_filter(expected * 1.0, 1), atol=1e-6)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("image + b", [np.nan, np.nan, 7, 3]),
        ("image > b", [np.nan, np.nan, 1, 0]),
        ("image * 0 + min(b, 1)", [np.nan, np.nan, 1, 1]),
        ("where(image > 1, image)", [np.nan, 2, 4, np.nan]),
        ("where(image > 1, image, b)", [np.nan, 2, 4, 3]),
        ("where(image > 1, sqrt(image - 2), 9)", [np.nan, 0, 2**0.5, 9]),
        ("where(isnan(image), b, image)", [5, 2, 4, 0]),
        ("where(b > 4, b, image)", [5, np.nan, 4, 0]),
        ("where(isnan(b), image, b)", [5, 2, 3, 3]),
        ("fill(image, b)", [5, 2, 4, 0]),
        ("isin(image, [0, 2])", [np.nan, 1, 0, 1]),
    ],
)
def test_holes(expression, expected, device):
    image = row([-1, 2, 4, 0], "int16", nodata=-1).calc(expression, b=row([5, 9, 3, 3], nodata=9))
    np.testing.assert_allclose(with_nan(image, device=device), expected, 1e-6)


def test_where_makes_holes_that_later_steps_skip_and_a_geotiff_marks(device, tmp_path):
    bands = np.full((1, 20, 20), 10, "uint16")
    bands[0, 5:9] = 5000
    scene = pl.open(images.geotiff(tmp_path / "in.tif", bands))
    scene.where(scene < 100).gaussian(2).save(tmp_path / "out.tif", device=device)
    pixels, valid, stated = images.by_gdal(tmp_path / "out.tif")
    assert (valid == (bands < 100)).all() and np.allclose(pixels[valid], 10)
    assert stated["transform"] == images.by_gdal(tmp_path / "in.tif")[2]["transform"]


def test_a_mask_band_gives_holes_in_an_index(device, cli):
    bands, mask = generate.image((2, 20, 30), "uint16"), generate.image((20, 30), "uint8") > 60
    names = lambda file: setattr(file, "descriptions", ("B04", "B08"))  # noqa: E731
    images.geotiff("scene.tif", bands, mask=mask, describe=names)
    step = "calc:expression=(B08-B04)/(B08+B04)"
    assert (
        cli("run", "scene.tif", "ndvi.tif", step, "--device", device, "--cluster", "none")[0] == 0
    )
    (index,), (valid,), _ = images.by_gdal("ndvi.tif")
    red, near = bands.astype(float)
    assert (valid == mask).all()
    np.testing.assert_allclose(index[mask], ((near - red) / (near + red))[mask], atol=1e-6)


def test_astype_rounds_and_clips_at_that_point(device):
    image = row([-3.2, 0.5, 1.5, 300], "float32").astype("uint8") * 2
    assert image.compute(device=device).tolist() == [0, 0, 4, 510]


def test_channels_are_taken_apart_and_stacked(device, tmp_path):
    values = generate.image((2, 20, 30), "uint16")
    named = {"omero": {"channels": [{"label": "Dapi"}, {"label": "Actin"}]}}
    cells = pl.open(images.ome_zarr(tmp_path / "a.ome.zarr", values, "cyx", **named))
    both = pl.stack([cells.channel("Actin"), cells.channel(0)], along="c")
    both.save(tmp_path / "b.ome.zarr", device=device)
    saved = pl.open(tmp_path / "b.ome.zarr")
    assert (saved.channels, saved.spacing) == (("Actin", "Dapi"), cells.spacing)
    assert_same_bits(np.asarray(images.levels(tmp_path / "b.ome.zarr")[0].data), values[::-1])


def test_labels_can_be_selected_but_not_added(tmp_path):
    labels = pl.open(
        store(tmp_path / "l.zarr", np.array([0, 2**24 + 1, 7], "uint32")), categorical=True
    )
    labels.where(labels.isin([2**24 + 1]), 0).save(tmp_path / "out.zarr")
    assert_same_bits(load(tmp_path / "out.zarr"), np.array([0, 2**24 + 1, 0], "uint32"))
    with pytest.raises(ValueError, match="labels"):
        labels + 1


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (lambda _: pl.open(np.ones((20, 31))), r"\bx\b.*30.*31|30.*31.*\bx\b"),
        (
            lambda folder: images.geotiff(folder / "b.tif", ONES, pixel=(20.0, 20.0)),
            "step on the map along x",
        ),
        (lambda folder: images.geotiff(folder / "b.tif", ONES, crs="EPSG:32611"), "CRS"),
        (lambda folder: pl.open(images.geotiff(folder / "b.tif", WIDE))[:, 1:], "position|start"),
    ],
)
def test_images_that_do_not_match_are_refused_with_the_difference(other, cause, tmp_path):
    scene, given = pl.open(images.geotiff(tmp_path / "a.tif", ONES)), other(tmp_path)
    with pytest.raises(ValueError, match=cause):
        scene - (given if isinstance(given, pl.Image) else pl.open(given))


ONES, WIDE = np.ones((1, 20, 30), "uint8"), np.ones((1, 20, 31), "uint8")


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ("calc:expression=image-drak", "no image or channel called 'drak'.*dark"),
        ("calc:expression=image-small", "along x|axis x"),
        ("calc:expression=__import__('os').getcwd()", "calc"),
        ("calc:expression=image" + "+1" * 2000, "2,000"),
        ("affine:matrix=[[1,2],[2,4]]", "singular"),
    ],
)
def test_a_bad_job_is_refused_before_any_work(step, cause, cli, tmp_path):
    for name, width in (("raw", 8), ("dark", 8), ("small", 5)):
        tifffile.imwrite(f"{name}.tif", np.ones((8, width), "uint8"))
    before = generate.snapshot(tmp_path)
    further = "--with", "dark=dark.tif", "--with", "small=small.tif"
    status, _, error = cli("run", "raw.tif", "out.zarr", step, *further)
    assert status == 2 and re.search(cause, " ".join(error.split()))
    assert generate.snapshot(tmp_path) == before


def test_a_packed_operand_is_refused_until_its_meaning_is_given(tmp_path):
    scaled = lambda file: setattr(file, "scales", (0.5,))  # noqa: E731
    path = images.geotiff(tmp_path / "a.tif", 4 * ONES, describe=scaled)
    with pytest.raises(ValueError, match="image could mean stored or physical"):
        pl.open(path).where(ONES[0] > 0, 0) + 1
    assert (pl.open(path, unpack=True) + 1).compute().max() == 3
    assert (pl.open(path, unpack=False) + 1).compute().max() == 5


def test_astype_changes_no_valid_value_to_make_room_for_a_mask_or_alpha(device, tmp_path):
    bands, mask = np.full((3, 20, 30), 255, "uint8"), np.arange(600).reshape(20, 30) % 7 > 0
    with_alpha = np.concatenate([bands, 255 * mask[None].astype("uint8")])
    for source in (
        images.geotiff(tmp_path / "a.tif", bands, mask=mask),
        images.geotiff(tmp_path / "b.tif", with_alpha, photometric="RGB", alpha="YES"),
    ):
        for image in (pl.open(source), pl.open(source).gaussian(1)):
            image.astype("uint8").uniform(3).save(tmp_path / "o.tif", overwrite=True, device=device)
            pixels, valid, _ = images.by_gdal(tmp_path / "o.tif")
            assert pixels.dtype == "uint8" and (valid[0] == mask).all()
            assert (pixels[:3, mask] == 255).all()


def test_astype_to_a_float_marks_masked_pixels_in_a_format_without_masks(tmp_path):
    pl.open(np.ma.masked_equal([3, 4, 5], 4)).astype("float32").save(tmp_path / "a.zarr")
    np.testing.assert_array_equal(load(tmp_path / "a.zarr"), [3, np.nan, 5])


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_a_constant_that_equals_nodata_is_a_valid_value(dtype, device):
    image = row([0, 5, 9], dtype, nodata=0)
    filled = image.calc("fill(image, 0)")
    assert filled.nodata is None
    assert_same_bits(filled.compute(device=device), np.array([0, 5, 9], dtype))
    for result in (image.where(image < 7, 0), image.affine([1], [0], [4], cval=0)):
        found = with_nan(result, device=device)
        np.testing.assert_array_equal([*found[:2], found[-1]], [np.nan, 5, 0])


def test_an_index_of_two_bands_has_neither_name(tmp_path):
    def named(file):
        file.descriptions = "B04", "B08"
        file.update_tags(1, WAVELENGTH=665)
        file.update_tags(2, WAVELENGTH=842)

    scene = pl.open(
        images.geotiff(tmp_path / "a.tif", np.concatenate([ONES, ONES]), describe=named)
    )
    scene.calc("B08 - B04").save(tmp_path / "b.tif")
    assert images.by_gdal(tmp_path / "b.tif")[2]["descriptions"] == (None,)
    assert b"WAVELENGTH" not in (tmp_path / "b.tif").read_bytes()
    with pytest.raises(ValueError, match="no image or channel called 'B08'"):
        scene.calc("B08 - B04").calc("image / B08")
    for kept in ("B08 * 2", "where(B04 > 0, B08)", "B08 - dark"):
        scene.calc(kept, dark=ONES[0]).save(tmp_path / "b.tif", overwrite=True)
        assert images.by_gdal(tmp_path / "b.tif")[2]["descriptions"] == ("B08",)


def test_a_count_of_zero_is_no_hole_where_nodata_was_zero(device):
    pixels = np.array([[0, 5, 9], [0, 5, 9], [0, 5, 5]], "uint16")
    bright = pl.open(pixels, axes="tx", nodata=0).threshold(6)
    for count in (bright.project("sum", "t"), bright.bin({"t": 3}, "sum")[0]):
        for result in (count, count.astype("uint8")):
            np.testing.assert_array_equal(with_nan(result, device=device), [np.nan, 0, 2])
    share = with_nan(bright.project("mean", "t"), device=device)
    np.testing.assert_allclose(share, [np.nan, 0, 2 / 3], 1e-6)


@pytest.mark.parametrize(
    "step",
    [
        lambda ids: ids.where(ids > 0),
        lambda ids: ids.where(ids > 0, -1),
        lambda ids: pl.stack([ids, row([1, 2, 3], "int8")]),
    ],
)
def test_ids_that_a_float_would_merge_are_refused(step, device):
    small, large = (row([0, n + 1, n + 2], "uint64", categorical=True) for n in (2**50, 2**60))
    assert 2**50 + 1 in step(small).compute(device=device)
    with pytest.raises(pl.PipelineError, match=r"beyond 2\*\*53"):
        step(large).compute(device=device)


def test_a_comparison_of_unpacked_values_is_a_threshold(tmp_path):
    scaled = lambda file: setattr(file, "scales", (1e-4,))  # noqa: E731
    stored = np.array([[[1999, 2000, 2001]]], "uint16")
    image = pl.open(images.geotiff(tmp_path / "a.tif", stored, describe=scaled), unpack=True)
    for mask in (image > 0.2, image.threshold(0.2)):
        assert mask.compute().tolist() == [[0, 0, 1]]


@pytest.mark.parametrize(
    ("step", "first"),
    [
        (lambda image, b: image.calc("image + b", b=b, channels=0), 12),
        (lambda image, b: image.calc("b * 2", b=b, channels=0), 20),
        (lambda image, b: image.calc("where(image > 0, b, 0)", b=b, channels=0), 10),
        (lambda image, b: image.where(b < 0, b, channels=0), 10),
    ],
)
@pytest.mark.parametrize("is_stored", [False, True])
def test_the_channels_that_are_left_out_stay_the_current_images(
    step, first, is_stored, device, tmp_path
):
    other = np.array([[10, 10], [20, 20]], "float32")
    b = pl.open(store(tmp_path / "b.zarr", other) if is_stored else other, axes="cx")
    doubled = row([[1, 1], [3, 3]], "float32", axes="cx") * 2
    assert step(doubled, b).compute(device=device, tile=1).tolist() == [[first, first], [6, 6]]

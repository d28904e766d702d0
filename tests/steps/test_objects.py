"""The steps on objects give SciPy's result for the whole image, whatever the tiles."""

import numpy as np
import object_reference
import pytest
import tifffile
from object_reference import blobs, in_raster_order, random_case, spiral
from scipy import ndimage

import pipeline as pl

SEEDS = range(24)


def structure(mask, connectivity):
    return ndimage.generate_binary_structure(mask.ndim, connectivity)


def opened(mask, **options):
    return pl.open(mask, **{"axes": "zyx"[-mask.ndim :]} | options)


def assert_for_tiles(image, expected, device, *tiles):
    for tile in (None, *tiles):
        np.testing.assert_array_equal(image.compute(device=device, tile=tile), expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_label_gives_scipys_numbers(seed, device):
    mask, connectivity, tile = random_case(np.random.default_rng(seed))
    image = opened(mask).label(connectivity)
    assert image.dtype == "uint32"
    assert_for_tiles(image, ndimage.label(mask, structure(mask, connectivity))[0], device, tile)


@pytest.mark.parametrize("seed", SEEDS)
def test_fill_holes_and_remove_small_agree_with_scipy(seed, device):
    mask, connectivity, tile = random_case(np.random.default_rng(100 + seed))
    filled = ndimage.binary_fill_holes(mask, structure(mask, connectivity))
    assert_for_tiles(opened(mask).fill_holes(connectivity), filled, device, tile)
    labels = ndimage.label(mask, structure(mask, connectivity))[0]
    large = mask & (np.bincount(labels.ravel())[labels] >= 6)
    assert_for_tiles(opened(mask).remove_small(6, connectivity), large, device, tile)
    kept = opened(mask).label(connectivity).remove_small(6)
    assert_for_tiles(kept, labels * large, device, tile)


@pytest.mark.parametrize("seed", SEEDS)
def test_distance_agrees_with_scipy_and_has_the_same_bits_everywhere(seed, device):
    mask, _, tile = random_case(rng := np.random.default_rng(200 + seed))
    mask = mask if seed % 3 else rng.random(mask.shape) > 0.003  # far from any background
    mask.flat[rng.integers(mask.size)] = False
    sizes = rng.uniform(0.1, 3, mask.ndim).round(3) if seed % 2 else np.ones(mask.ndim)
    image = opened(mask, spacing=[f"{size}um" for size in sizes]).distance()
    found = image.compute(device="cpu")
    assert found.dtype == "float32"
    np.testing.assert_allclose(found, ndimage.distance_transform_edt(mask, sizes), rtol=3e-7)
    assert_for_tiles(image, found, device, tile)


@pytest.mark.parametrize("seed", range(10))
def test_split_follows_its_rule(seed, device):
    rng = np.random.default_rng(300 + seed)
    shape, radius = [(30, 45), (8, 10, 13)][seed % 2], rng.choice([1, 2.5, 4])
    mask = blobs(rng, shape, rng.choice([0.6, 1.2, 2.5]), 0.55)
    tile = tuple(int(rng.integers(3, n)) for n in shape)
    assert_for_tiles(opened(mask).split(radius), object_reference.split(mask, radius), device, tile)


@pytest.mark.parametrize("seed", SEEDS)
def test_split_only_divides_objects_and_tiles_change_nothing(seed, device):
    mask, _, tile = random_case(rng := np.random.default_rng(400 + seed))
    mask = mask if seed % 2 else blobs(rng, mask.shape, 5, 0.7)
    sizes = [f"{size}um" for size in rng.choice([0.5, 0.7, 2], mask.ndim)]
    image = opened(mask, spacing=sizes).split(f"{rng.choice([0.5, 1.5, 3])}um")
    found, objects = image.compute(device="cpu"), ndimage.label(mask)[0]
    np.testing.assert_array_equal(found > 0, mask)
    np.testing.assert_array_equal(found, in_raster_order(found))
    assert len(np.unique([found[mask], objects[mask]], axis=1).T) == found.max()
    assert_for_tiles(image, found, device, tile)


def test_split_parts_two_balls_at_their_neck(device):
    z, y, x = np.ogrid[:16, :50, :80]
    squares = [(3 * z - 24) ** 2 + (y - 25) ** 2 + (x - at) ** 2 for at in (24, 55)]
    mask = np.minimum(*squares) < 19**2
    image = pl.open(mask, spacing=["3um", "1um", "1um"]).split("10um")
    assert_for_tiles(image, mask * (1 + (x >= 40)), device, (5, 9, 11))


def test_split_finds_real_nuclei(samples, device):
    folder = samples / "nuclei-2d"
    mask = pl.open(folder / "img2d.tif").gaussian(1).threshold("otsu").fill_holes()
    found = mask.split(7).compute(device=device, tile=100)
    assert object_reference.f1_score(found, tifffile.imread(folder / "mask2d.tif")) >= 0.68


def test_a_spiral_through_every_tile_is_one_object(device):
    mask = spiral(45)
    assert ndimage.label(mask)[1] == ndimage.label(~mask)[1] == 1
    assert_for_tiles(opened(mask).label(), mask, device, 4, (45, 2))
    assert_for_tiles(opened(mask).fill_holes(), mask, device, 4)
    assert_for_tiles(
        opened(closed := np.pad(mask, 1, constant_values=1)).fill_holes(), closed | 1, device, 4
    )


@pytest.mark.parametrize(
    "step", [(0, 1, 1), (1, 0, -1), (1, -1, 0), (1, 1, 1), (1, -1, -1), (1, 1, -1)]
)
@pytest.mark.parametrize("connectivity", [1, 2, 3])
def test_contact_only_across_an_edge_or_a_corner_of_the_tiles(step, connectivity, device):
    mask, first = np.zeros((4, 4, 64), bool), np.array([1, 1, 31]) + (np.array(step) < 0)
    mask[*first] = mask[*(first + step)] = True
    for tile in (None, (2, 2, 32)):
        found = opened(mask).label(connectivity).compute(device=device, tile=tile)
        assert found.max() == 1 + (np.count_nonzero(step) > connectivity)


@pytest.mark.parametrize("value", [0, 1])
def test_empty_and_full_images(value, device):
    image = opened(mask := np.full((5, 9, 70), value, bool))
    for each in (image.label(), image.fill_holes(), image.remove_small(3), image.split(2)):
        assert_for_tiles(each, mask, device, (2, 4, 33))
    assert_for_tiles(image.distance(), np.where(mask, np.inf, 0), device, (2, 4, 33))
    assert image[:0].label().compute(device=device).shape == (0, 9, 70)


@pytest.mark.parametrize("axes", ["tcyx", "tyxc", "ycxt"])
def test_objects_never_span_channels_or_time_points(axes, device):
    mask = np.random.default_rng(0).random([{"t": 3, "c": 2}.get(a, 21) for a in axes]) < 0.55
    near = np.zeros((3,) * 4, bool)
    near[tuple(slice(None) if a in "yx" else 1 for a in axes)] = ndimage.generate_binary_structure(
        2, 1
    )
    image, tile = pl.open(mask, axes=axes), [2 if a in "tc" else 8 for a in axes]
    assert_for_tiles(image.label(), labels := ndimage.label(mask, near)[0], device, tile)
    filled = ~ndimage.binary_propagation(np.zeros_like(mask), near, ~mask, border_value=1)
    assert_for_tiles(image.fill_holes(), filled, device, tile)
    sizes = [1 if a in "yx" else 1e6 for a in axes]
    distance = ndimage.distance_transform_edt(mask, sizes).astype("f4")
    assert_for_tiles(image.distance(), distance, device, tile)
    few = pl.open(labels % 7, axes=axes, categorical=True).remove_small(20)
    space = tuple(map(axes.index, "yx"))
    counts = sum((labels % 7 == n) * (labels % 7 == n).sum(space, keepdims=True) for n in range(7))
    assert_for_tiles(few, labels % 7 * (counts >= 20), device, tile)
    plane = tuple(slice(None) if a in "yx" else 1 for a in axes)
    split = image.split(3).compute(device=device, tile=tile)
    np.testing.assert_array_equal(split, in_raster_order(split))
    np.testing.assert_array_equal(
        in_raster_order(split[plane]), object_reference.split(mask[plane], 3)
    )


def test_planes_by_themselves_and_a_volume_of_one_plane():
    ring = np.pad(~np.pad(np.ones((3, 3), bool), 1), 1)
    tube, filled = np.stack([ring] * 3), ndimage.binary_fill_holes(ring)
    np.testing.assert_array_equal(opened(tube).fill_holes().compute(), tube)
    np.testing.assert_array_equal(opened(tube).fill_holes(along="yx").compute(), [filled] * 3)
    np.testing.assert_array_equal(opened(tube[:1]).fill_holes().compute(), [filled])
    assert opened(tube).label(along="yx").compute().max() == 3


def test_other_steps_come_before_and_after(device):
    values = np.random.default_rng(1).random((20, 30, 40))
    mask = ndimage.gaussian_filter(values, 1) > 0.53
    labels = ndimage.label(ndimage.binary_fill_holes(mask))[0]
    image = pl.open(values).gaussian(1).threshold(0.53).fill_holes().label()
    assert_for_tiles(image.maximum(3), ndimage.maximum_filter(labels, 3), device, 9)
    assert_for_tiles(image[3:, 7, ::2], labels[3:, 7, ::2], device, 9)
    assert_for_tiles(image.project("max"), labels.max(axis=0), device, 9)
    assert_for_tiles(
        pl.open(values).where(image.isin([2, 5]), 0), values * np.isin(labels, [2, 5]), device, 9
    )
    grown = image.iterate("maximum:size=3", n=20)
    assert_for_tiles(grown, ndimage.maximum_filter(labels, 41), device, 9)
    shrunk = pl.open(~mask).iterate("minimum:size=2", n=1).label()
    assert_for_tiles(shrunk, ndimage.label(ndimage.minimum_filter(~mask, 2))[0], device, 9)
    assert image.stats(device=device)["max"].item() == labels.max()


def test_sizes_with_a_unit():
    mask = np.zeros((6, 20), bool)
    mask[0, :3] = mask[2, :4] = mask[4, :5] = True
    image = pl.open(mask, spacing=["0.1um", "0.3um"])
    for size in ("0.12um2", "0.12 µm²", "120000 nm^2"):
        assert image.remove_small(size).compute().sum() == 9
    with pytest.raises(ValueError, match=r"extend along yx\. Give a size such as 5um2"):
        image.remove_small("5um")
    with pytest.raises(ValueError, match="does not say how large a pixel is"):
        pl.open(mask).split("1um")
    with pytest.warns(pl.PipelineWarning, match="in pixels, since .* along y"):
        assert pl.open(mask, spacing={"x": "0.1um"}).distance().compute().max() == 1


@pytest.mark.parametrize(
    "step", ["label", "fill_holes", "distance", "split:min_distance=2", "remove_small:min_size=2"]
)
def test_a_grey_image_is_refused_with_a_pointer_to_threshold(step, tmp_path):
    grey = np.arange(64, dtype="uint8").reshape(8, 8)
    tifffile.imwrite(tmp_path / "deep.tif", grey.astype("uint16"))
    for image in (
        pl.open(grey),
        pl.open(grey / 2),
        pl.open(grey > 9).gaussian(1),
        pl.open(tmp_path / "deep.tif"),
    ):
        with pytest.raises(ValueError, match="threshold:value=otsu"):
            image.apply(step)
    tifffile.imwrite(tmp_path / "grey.tif", grey)
    with pytest.raises(ValueError, match=r"grey values such as 2, .* threshold:value=otsu"):
        pl.open(tmp_path / "grey.tif").apply(step).save(tmp_path / "out.zarr")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["deep.tif", "grey.tif"]


def test_masks_from_other_programs_are_taken(tmp_path):
    mask = blobs(np.random.default_rng(0), (30, 40))
    tifffile.imwrite(tmp_path / "imagej.tif", mask * np.uint8(255))
    for source in (tmp_path / "imagej.tif", mask.astype(int)):
        np.testing.assert_array_equal(pl.open(source).label().compute(), ndimage.label(mask)[0])
    with pytest.raises(ValueError, match="labels such as 2"):
        pl.open(mask).label().label().compute()


def test_holes_are_background_and_stay_holes(device):
    values = np.array([9, 9, 255, 9, 0, 9, 0], "uint8")
    mask = pl.open(values, nodata=255).threshold(5)
    labels = mask.label()
    assert labels.nodata is None
    assert_for_tiles(labels, [1, 1, 0, 2, 0, 3, 0], device, 2)
    assert_for_tiles(mask.distance(), [2, 1, np.nan, 1, 0, 1, 0], device, 2)
    hole = mask.fill_holes().nodata
    assert hole not in (None, 0, 1) and mask.fill_holes().dtype == "uint8"
    assert_for_tiles(mask.fill_holes(), [1, 1, hole, 1, 1, 1, 0], device, 2)
    assert_for_tiles(mask.fill_holes().label(), [1, 1, 0, 2, 2, 2, 0], device, 2)
    zero_is_nodata = pl.open(np.array([0, 1, 0, 1], "uint8"), nodata=0)
    assert_for_tiles(zero_is_nodata.fill_holes(), [0, 1, 1, 1], device, 2)
    classes = pl.open(np.array([7, 7, 255, 4], "uint8"), nodata=255, categorical=True).remove_small(
        2
    )
    assert_for_tiles(classes, [7, 7, classes.nodata, 0], device, 2)


def test_wide_labels(device):
    mask = np.array([1, 0, 1, 1], bool)
    found = pl.open(mask).label(dtype="uint64").compute(device=device, tile=2)
    assert found.dtype == "uint64" and found.tolist() == [1, 0, 2, 2]
    ids = np.array([2**63 + 1, 2**63 + 2, 0, 2**63 + 1], "uint64")
    kept = pl.open(ids, categorical=True).remove_small(2)
    assert_for_tiles(kept, ids * (ids != ids[1]), device, 2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "step",
    [
        "label:connectivity=3",
        "fill_holes",
        "distance",
        "split:min_distance=4",
        "remove_small:min_size=9",
    ],
)
@pytest.mark.parametrize("share", [0.1, 0.31, 0.7, None])
def test_large_blocks_on_a_gpu_equal_those_on_the_cpu(step, share):
    import cupy

    rng, shape = np.random.default_rng(0), (70, 150, 333)
    mask = rng.random(shape) < share if share else blobs(rng, shape, 6)
    found = pl.apply(cupy.asarray(mask), step)
    np.testing.assert_array_equal(found.get(), pl.apply(mask, step, device="cpu"))

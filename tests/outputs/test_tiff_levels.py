"""The overviews of a GeoTIFF and the pyramid of an OME-TIFF, as GDAL and tifffile read them."""

import itertools
import json
import warnings
from pathlib import Path

import generate
import numpy as np
import pytest
import tifffile
from generate import snapshot, stopped
from images import geotiff, hyperstack
from planning import cut_finely
from reference import assert_same_bits

import pipeline as pl
from pipeline.formats.tiff.tiff_output import Tiff
from pipeline.outputs.verification import verify
from pipeline.storage import Disk
from pipeline.storage.held import Held

rasterio = pytest.importorskip("rasterio")
cogeo = pytest.importorskip("rio_cogeo.cogeo")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.tif"


def faults(path):
    return verify(Disk(Path(path).absolute()), None, 0, lambda *_: None).faults


def assert_is_cog(path):
    assert not faults(path)
    assert cogeo.cog_validate(path, strict=True, quiet=True) == (True, [], [])
    # rio-cogeo looks only at the first tile of each level, and at no mask.
    with tifffile.TiffFile(path) as file:
        pages = sorted(file.pages, key=lambda page: (page.imagewidth, page.is_mask))
        position = max(tag.valueoffset + tag.valuebytecount for p in pages for tag in p.tags)
        for page in pages:
            assert position <= page.dataoffsets[0] < position + 64
            position = page.dataoffsets[0]
            for offset, size in zip(page.dataoffsets, page.databytecounts, strict=True):
                assert offset == position and size > 0
                position += size
        assert position == file.filehandle.size


def by_gdal(path):
    """The bands of each level, and which of their pixels are valid."""
    with warnings.catch_warnings(action="ignore"), rasterio.open(path) as file:
        found = [(file.read(), file.read_masks() != 0)]
        for number in range(len(file.overviews(1))):
            with rasterio.open(path, overview_level=number) as level:
                assert repr(level.nodata) == repr(file.nodata)
                assert level.colorinterp == file.colorinterp
                found.append((level.read(), level.read_masks() != 0))
    return found


def halved(pixels, valid, kind):
    """The next level of planes, and its valid pixels. The rows and columns are the last axes."""
    rows, columns = (length // 2 for length in pixels.shape[-2:])

    def reduced(function, values):
        if kind != "mask":  # only a mask's last bins take what is left over
            values = values[..., : 2 * rows, : 2 * columns]
        values = function.reduceat(values, range(0, 2 * rows, 2), -2)
        return function.reduceat(values, range(0, 2 * columns, 2), -1)

    if kind == "labels":
        return tuple(each[..., : 2 * rows : 2, : 2 * columns : 2] for each in (pixels, valid))
    counts, known = reduced(np.add, valid.astype(int)), np.where(valid, pixels, 0).astype(float)
    if kind == "mask":
        return reduced(np.maximum, known), counts > 0
    means = reduced(np.add, known) / np.maximum(counts, 1)
    return means if pixels.dtype.kind == "f" else np.rint(means), counts > 0


def assert_levels_follow(levels, kind="mean"):
    for before, (pixels, valid) in itertools.pairwise(levels):
        expected, expected_valid = halved(*before, kind)
        np.testing.assert_array_equal(valid, expected_valid)
        np.testing.assert_allclose(pixels[valid], expected[valid], rtol=1e-6)


def scattered(rng, shape):
    """A mask with single holes, and a corner of them that covers whole tiles."""
    valid = rng.random(shape) > 0.4
    valid[: shape[0] // 2, : shape[1] // 2] = False
    return valid


@pytest.mark.parametrize(("device", "seed"), generate.seeds_by_device(36, quick=6, on_gpu=12))
def test_gdal_reads_every_level_of_any_geotiff(device, seed, tmp_path, out, monkeypatch):
    rng = np.random.default_rng(seed)
    kind = ["mean", "mask", "labels"][seed % 3]
    holes = ["mask", "nodata", None, "mask"][seed % 4]
    dtype = rng.choice(["uint8", "int16", "float32", "float64"] if kind == "mean" else ["uint8"])
    count, sides = int(rng.choice([1, 2, 3])), tuple(map(int, rng.integers(33, 80, 2)))
    bands, valid = rng.integers(1, 100, (count, *sides)).astype(dtype), scattered(rng, sides)
    stated = {"interleave": str(rng.choice(["pixel", "band"]))}
    if holes == "nodata":
        bands[:, ~valid] = stated["nodata"] = 120
    source = geotiff(tmp_path / "in.tif", bands, valid if holes == "mask" else None, **stated)
    image = pl.open(source, categorical=kind == "labels")
    image = image.threshold(90) if kind == "mask" else image.maximum(2) if seed % 5 else image
    cut_finely(monkeypatch, rng)
    if rng.random() < 0.3:
        monkeypatch.setattr("pipeline.formats.tiff.tiff_output._MANY_TILES", 1)
    if is_big := rng.random() < 0.3:
        monkeypatch.setattr("pipeline.formats.tiff.tiff_output._MOST_CLASSIC_BYTES", 1)
    side = int(rng.choice([32, 64, 128]))
    options = {"codec": str(rng.choice(["gzip", "zstd", "none"])), "chunks": (16, 16)}
    options |= {"tile": tuple(count if a == "c" else side for a in image.axes), "device": device}
    without = image.save(flat := tmp_path / "flat.tif", levels=1, **options)
    assert image.save(out, levels=4, **options).dropped == without.dropped

    assert_is_cog(out)
    assert (out.read_bytes()[2] == 43) == is_big
    levels, (first,) = by_gdal(out), by_gdal(flat)
    assert len(levels) == 4
    assert_same_bits(levels[0][0], first[0])
    assert (levels[0][1] == (valid if holes else True)).all() and (first[1] == levels[0][1]).all()
    assert_levels_follow(levels, kind)
    reopened = (pl.open(path, categorical=False) for path in (out, flat))
    ours, plain = (each.uniform(2).compute(device="cpu") for each in reopened)
    assert_same_bits(ours, plain)


@pytest.mark.parametrize(
    ("sides", "count"),
    [
        ((512, 512), 1),
        ((513, 20), 2),
        ((1024, 1024), 2),  # Its overview is exactly one tile.
        ((1100, 1024), 3),  # The first overview is exactly one tile wide, as the next images are.
        ((1100, 512), 3),
        ((600, 16), 2),
        ((3, 5000), 2),
    ],
    ids=str,
)
@pytest.mark.parametrize("codec", ["gzip", "none"])
def test_a_geotiff_is_a_valid_cog_by_default(sides, count, codec, tmp_path, out):
    bands = generate.image((1, *sides), "uint8")
    valid = scattered(np.random.default_rng(0), sides) if codec == "gzip" else None
    pl.open(geotiff(tmp_path / "in.tif", bands, valid)).save(out, codec=codec)
    assert cogeo.cog_validate(out, strict=True, quiet=True) == (True, [], [])
    levels = by_gdal(out)
    assert len(levels) == count
    assert_same_bits(levels[0][0], bands)
    assert_levels_follow(levels)


def test_a_palette_keeps_its_colours_on_every_level(tmp_path, out):
    colours = {0: (1, 2, 3, 255), 7: (200, 100, 0, 255)}
    bands = np.random.default_rng(0).choice([0, 7], (1, 600, 70)).astype("uint8")
    source = geotiff(tmp_path / "in.tif", bands, describe=lambda f: f.write_colormap(1, colours))
    pl.open(source).save(out)
    assert_is_cog(out)
    assert_levels_follow(by_gdal(out), "labels")
    with rasterio.open(out, overview_level=0) as level:
        assert level.colormap(1)[7] == colours[7]


def test_transparent_pixels_are_left_out_of_the_means(tmp_path, out):
    bands = generate.image((4, 600, 70), "uint8")
    bands[3] = 255 * scattered(np.random.default_rng(0), (600, 70))
    pl.open(geotiff(tmp_path / "in.tif", bands, photometric="rgb", alpha="yes")).save(out)
    assert_is_cog(out)
    assert_levels_follow(by_gdal(out))


def test_a_slice_takes_its_part_of_the_mask(tmp_path, out):
    valid = scattered(np.random.default_rng(0), (90, 80))
    image = pl.open(geotiff(tmp_path / "in.tif", generate.image((1, 90, 80), "uint8"), valid))
    image[11:, 20:77].save(out, levels=3)
    levels = by_gdal(out)
    np.testing.assert_array_equal(levels[0][1][0], valid[11:, 20:77])
    assert_levels_follow(levels)


@pytest.mark.parametrize("axes", ["yx", "xy", "tzcyx", "yxz", "zyxc"])
@pytest.mark.parametrize("codec", ["gzip", "none"])
def test_every_page_of_an_ome_tiff_has_its_subifds(axes, codec, device, tmp_path):
    shape = [{"y": 64, "x": 66, "c": 3}.get(letter, 2) for letter in axes]
    image = pl.open(generate.image(shape, "uint16"), axes=axes).uniform(2)
    options = {"codec": codec, "chunks": (16, 16), "device": device}
    image.save(out := tmp_path / "out.ome.tif", levels=3, **options)
    image.save(flat := tmp_path / "flat.ome.tif", levels=1, **options)
    with tifffile.TiffFile(out) as file, tifffile.TiffFile(flat) as plain:
        (series,) = file.series
        assert (series.kind, len(series.levels), len(file.pages)) == ("ome", 3, len(plain.pages))
        assert file.ome_metadata == plain.ome_metadata
        for page in file.pages:
            assert [each.subfiletype for each in page.aspage().pages] == [1, 1]
        plane = [series.axes.index(letter) for letter in "YX"]
        found = [np.moveaxis(level.asarray(), plane, (-2, -1)) for level in series.levels]
    assert_levels_follow([(level, np.ones(level.shape, bool)) for level in found])
    assert not faults(out)
    assert_same_bits(pl.open(out).compute(), pl.open(flat).compute())


@pytest.mark.parametrize(
    ("name", "sides", "count"),
    [("a.ome.tif", (2048, 40), 1), ("a.ome.tif", (2049, 40), 3), ("a.tif", (2049, 40), 1)],
)
def test_only_a_large_ome_tiff_gets_levels_by_default(name, sides, count, tmp_path):
    pl.open(np.ones(sides, "uint8")).save(tmp_path / name)
    with tifffile.TiffFile(tmp_path / name) as file:
        assert [len(series.levels) for series in file.series] == [count]


def test_the_levels_of_an_input_are_made_again_or_named_as_dropped(cli):
    tifffile.imwrite("plain.tif", generate.image((1100, 40), "uint8"))
    assert cli("run", "plain.tif", "a.tif", "--levels", 2, "--cluster", "none")[0] == 0
    assert "1100x40, 550x20" in cli("info", "a.tif")[1]
    assert pl.open("a.tif").save("b.tif").dropped == ()
    assert len(by_gdal("b.tif")) == 3
    assert pl.open("a.tif").save("c.tif", levels=1).dropped == ("the smaller levels",)


def test_levels_that_a_tiff_cannot_have_are_refused_before_any_work(tmp_path, out):
    stack = generate.image((3, 2, 16, 40), "uint16")
    imagej, before = pl.open(hyperstack(tmp_path / "in.tif", stack)), snapshot(tmp_path)
    for image, count, says in [
        (imagej, 2, r"is an ImageJ TIFF, which cannot hold a pyramid\. End it in \.ome\.tif"),
        (pl.open(stack[:, 0], axes="zyx"), 2, "is a TIFF of several pages"),
        (pl.open(stack[0, 0]), 6, "gives only 5"),
        (pl.open(stack[0, 0]), 0, "levels"),
    ]:
        with pytest.raises(ValueError, match=says):
            image.save(out, levels=count)
    assert snapshot(tmp_path) == before
    imagej.save(out, levels=1)
    assert_same_bits(tifffile.imread(out), stack)


@pytest.mark.parametrize(("tile", "fused"), [(16, 0), (32, 1), (None, 2)])
def test_levels_come_from_the_tiles_on_the_device(device, tile, fused, tmp_path, out):
    image = pl.open(geotiff(tmp_path / "in.tif", generate.image((1, 128, 128), "uint16")))
    image, options = image.gaussian(1), {"levels": 3, "chunks": 16, "tile": tile, "device": device}
    plan = str(image.plan(out, **options))
    assert f"{fused} smaller level" in plan if fused else "smaller level" not in plan
    image.save(out, **options)
    assert_is_cog(out)
    assert_levels_follow(by_gdal(out))


def masked(path):
    valid = scattered(np.random.default_rng(0), (100, 120))
    return pl.open(geotiff(path, generate.image((1, 100, 120), "uint16"), valid)).uniform(2)


@pytest.mark.parametrize("share", [0.3, 0.6, 0.8, 0.95])
def test_a_job_that_is_stopped_at_any_stage_resumes(share, tmp_path, out):
    image, options = masked(tmp_path / "in.tif"), {"levels": 3, "chunks": 16, "tile": 32}
    image.save(tmp_path / "unbroken.tif", **options)
    stopped(image, out, share, **options)
    assert not out.exists()
    for path in tmp_path.glob(".out.tif.partial/array/*/c/*/*"):
        path.write_bytes(b"torn")
    assert image.save(out, resume=True, **options).resumed >= min(1.5 * share, 1)
    assert_is_cog(out)
    for one, other in zip(by_gdal(out), by_gdal(tmp_path / "unbroken.tif"), strict=True):
        assert_same_bits(one[0], other[0])
        assert (one[1] == other[1]).all()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.tif", "out.tif", "unbroken.tif"]


def test_progress_counts_the_levels_and_their_assembly(tmp_path, out, monkeypatch):
    image, told, usual = masked(tmp_path / "in.tif"), [], Tiff.assemble

    def assemble(self, staged, record, path, advance):
        usual(self, staged, record, path, lambda pixels: (told.append(pixels), advance(pixels)))
        assert sum(told) == self.staged_pixels == 2 * (100 * 120 + 50 * 60 + 25 * 30)

    monkeypatch.setattr(Tiff, "assemble", assemble)
    shares = []
    image.save(out, levels=3, chunks=16, tile=32, progress=lambda n, of: shares.append(n / of))
    assert told and shares == sorted(shares) and shares[-1] == 1
    assert len({share for share in shares if 0.5 < share < 1}) > 6


@pytest.mark.parametrize(("page", "name"), [(2, "Level 1"), (4, "The mask of level 1")])
def test_verify_finds_a_level_that_is_wrong_or_damaged(page, name, cli, tmp_path, out):
    masked(tmp_path / "in.tif").save(out, levels=3, chunks=16)
    assert cli("verify", out)[0] == 0
    with tifffile.TiffFile(out, mode="r+b") as file:
        tags = file.pages[page].aspage().tags
        middle = tags["TileOffsets"].value[5]
        for key in ("TileOffsets", "TileByteCounts"):  # The first tile now shows the last.
            tags[key].overwrite((tags[key].value[-1], *tags[key].value[1:]))
    status, _, errors = cli("verify", out)
    assert status == 1 and f"{name} of {out} is not made from the level before it" in errors
    with out.open("r+b") as raw:
        raw.seek(middle)
        raw.write(b"damaged")
    assert any("Cannot read" in fault for fault in faults(out))


def test_a_cog_in_a_bucket(bucket, s3, tmp_path, out):
    image, options = masked(tmp_path / "in.tif"), {"levels": 3, "chunks": 64}
    stopped(image, f"{bucket}/out.tif", 0.8, **options)
    assert image.save(f"{bucket}/out.tif", resume=True, **options).resumed == 1
    (key,) = s3.find(bucket)
    out.write_bytes(s3.cat_file(key))
    assert_is_cog(out)
    assert_levels_follow(by_gdal(out))


def test_a_batch_makes_the_levels_of_its_images_in_memory(cli, tmp_path, monkeypatch):
    (tmp_path / "raw").mkdir()
    valid, held, usual = scattered(np.random.default_rng(0), (1100, 64)), [], Tiff.assemble
    for name, mask in {"a": valid, "b": None, "c": valid}.items():
        geotiff(f"raw/{name}.tif", generate.image((3, 1100, 64), "uint8"), mask)
    monkeypatch.setattr(
        Tiff, "assemble", lambda *given: (held.append(type(given[1].folder)), usual(*given))
    )
    job = {"version": 1, "input": "raw/*.tif", "output": "out/{name}.tif", "steps": ["uniform"]}
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    status, _, errors = cli("batch", "job.yaml", "--cluster", "none")
    assert status == 0, errors
    assert held == [Held] * 3
    for name in "abc":
        assert_is_cog(f"out/{name}.tif")
        levels = by_gdal(f"out/{name}.tif")
        assert len(levels) == 3
        assert_levels_follow(levels)


@pytest.mark.slow
def test_the_workers_of_a_cluster_make_the_levels(client, tmp_path, out):
    masked(tmp_path / "in.tif").save(out, levels=3, chunks=16, tile=32)
    assert_is_cog(out)
    levels = by_gdal(out)
    assert len(levels) == 3
    assert_levels_follow(levels)

"""TIFF in all its flavours, in and out."""

import json
import logging
import os
from pathlib import Path
from xml.etree import ElementTree

import generate
import numpy as np
import pytest
import tifffile
from generate import load, snapshot, stopped
from images import by_gdal, geotiff, hyperstack, levels, ome_tiff_in_two_files, ome_zarr, validated
from reference import DTYPES, assert_right, assert_same_bits

import pipeline as pl

BLUR = [{"gaussian": {"sigma": 1}}]
STACK = generate.image((5, 2, 37, 50), "uint16")
BANDS = generate.image((3, 70, 90), "uint8")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.tif"


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"byteorder": ">", "bigtiff": True},
        {"rowsperstrip": 5, "compression": "lzw", "predictor": True},
        {"tile": (16, 32)},
        {"tile": (16, 16), "compression": "zstd", "byteorder": ">"},
        {"tile": (2, 16, 16), "volumetric": True, "compression": "zlib"},
        {"compression": "packbits", "metadata": None},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("shape", "colour"),
    [
        ((5, 37, 50), {"photometric": "minisblack"}),
        ((5, 37, 50, 3), {"photometric": "rgb"}),
        ((3, 5, 37, 50), {"photometric": "rgb", "planarconfig": "separate"}),
    ],
)
def test_any_region_of_any_layout(layout, shape, colour, tmp_path):
    if layout.get("compression") in ("lzw", "zstd", "packbits"):
        pytest.importorskip("imagecodecs")
    image, rng = generate.image(shape, "uint16"), np.random.default_rng(0)
    if "planarconfig" in colour and "volumetric" not in layout:
        image = np.moveaxis(image, 0, 1)
    tifffile.imwrite(tmp_path / "in.tif", image, **layout, **colour)
    reader = pl.open(tmp_path / "in.tif")._node.op.reader
    for _ in range(8):
        box = tuple(range(*sorted(rng.choice(n + 1, 2, replace=False))) for n in image.shape)
        reader.read(box, found := np.empty([len(span) for span in box], "uint16"))
        assert_same_bits(found, image[np.ix_(*box)])


def test_pages_that_are_plain_but_apart(tmp_path):
    with tifffile.TiffWriter(tmp_path / "in.tif") as file:
        for plane in STACK[:, 0]:
            file.write(plane, metadata=None, rowsperstrip=8)
    image = pl.open(tmp_path / "in.tif")
    assert_right(image.gaussian(1).compute(tile=(2, 11, 13)), STACK[:, 0], BLUR, "zyx")
    assert "taken as z" in str(image.plan())


def test_only_the_tiles_that_are_needed_are_read(tmp_path):
    tifffile.imwrite(path := tmp_path / "in.tif", BANDS[0], tile=(16, 16), compression="zlib")
    with tifffile.TiffFile(path) as file, path.open("r+b") as raw:
        raw.seek(file.pages[0].dataoffsets[-1])
        raw.write(b"damaged")
    lazy = pl.open(path).to_dask(tile=16)
    assert_same_bits(lazy[:32, :32].compute(), BANDS[0, :32, :32])
    with pytest.raises(OSError, match=r"Cannot read .*in\.tif"):
        lazy.compute()


@pytest.mark.parametrize("flavour", [{}, {"imagej": True}, {"ome": True}, {"compression": "zlib"}])
@pytest.mark.parametrize("share", [0.001, 0.5, 0.9])
def test_a_file_that_is_cut_short_is_refused(flavour, share, tmp_path, monkeypatch):
    monkeypatch.setattr(logging.getLogger("tifffile"), "disabled", True)  # as a program may
    tifffile.imwrite(path := tmp_path / "in.tif", STACK, metadata={"axes": "ZCYX"}, **flavour)
    os.truncate(path, int(path.stat().st_size * share))
    with pytest.raises(ValueError, match=r"Cannot open .*in\.tif"):
        pl.open(path)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_is_written_tiled_and_lossless(dtype, out):
    pytest.importorskip("imagecodecs")
    image = generate.image((2, 40, 70), dtype)
    image[:, :16] = 0
    for codec in ("deflate", "zstd", "none"):
        pl.open(image, axes="cyx").save(out, codec=codec, chunks=(16, 32), overwrite=True)
        with tifffile.TiffFile(out) as file:
            assert file.pages[0].tile == (16, 32)
            assert_same_bits(file.asarray(), image)
        np.testing.assert_array_equal(by_gdal(out)[0], image)


@pytest.mark.parametrize("axes", ["yx", "xy", "yxc", "zyx", "yxz", "tzyxc", "cztyx", "zcyx", "ayx"])
@pytest.mark.parametrize("name", ["out.tif", "out.ome.tif"])
def test_every_axis_is_found_again(cli, axes, name):
    shape = [{"y": 20, "x": 35, "c": 3, "z": 4}.get(letter, 2) for letter in axes]
    image = pl.open(generate.store("in.zarr", generate.image(shape, "uint8")), axes=axes)
    if axes == "ayx" and "ome" in name:
        with pytest.raises(ValueError, match="OME-TIFF cannot hold"):
            image.save(name)
        return
    image.uniform(2).save(name)
    again = pl.open(name)
    turned = again.compute().transpose([again.axes.index(letter) for letter in axes])
    assert_same_bits(turned, image.uniform(2).compute())
    assert cli("verify", name)[0] == 0


def test_an_imagej_hyperstack_stays_one(tmp_path, out):
    report = pl.open(hyperstack(tmp_path / "in.tif", STACK)).gaussian("1um").save(out)
    with tifffile.TiffFile(out) as file:
        stated, series = file.imagej_metadata, file.series[0]
        assert (series.kind, series.axes, file.pages[0].resolution) == ("imagej", "ZCYX", (4, 2))
        assert (stated["unit"], stated["spacing"], stated["Info"]) == ("micron", 2, "a note")
        assert_right(series.asarray(), STACK, [{"gaussian": {"sigma": [0.5, 2, 4]}}], "zcyx")
    assert report.dropped == ()


def test_calibration_goes_from_format_to_format(tmp_path):
    report = pl.open(hyperstack(tmp_path / "in.tif", STACK)).save(tmp_path / "a.ome.zarr")
    assert report.dropped == ("ImageJ's display settings, notes and overlays",)
    (level,) = levels(tmp_path / "a.ome.zarr")
    assert validated(tmp_path / "a.ome.zarr") and [level.scale[a] for a in "zyx"] == [2, 0.5, 0.25]
    assert_same_bits(np.asarray(level.data), STACK.swapaxes(0, 1))
    pl.open(tmp_path / "a.ome.zarr").save(tmp_path / "b.ome.tif")
    with tifffile.TiffFile(tmp_path / "b.ome.tif") as file:
        pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
        assert [pixels[f"PhysicalSize{a}"] for a in "ZYX"] == [2, 0.5, 0.25]
        assert [each["Color"] for each in pixels["Channel"]] == [-16776961, 0x00FFFFFF]
        assert file.series[0].axes == "CZYX"
        assert_same_bits(file.asarray(), STACK.swapaxes(0, 1))
    assert pl.open(tmp_path / "b.ome.tif").gaussian("1um").plan().halo == (0, 2, 8, 16)


def test_names_stay_text(cli):
    names = ['"/><Evil a="&amp;', "µ\x1b[2J\0<b>"]
    omero = {"channels": [{"label": name} for name in names]}
    pl.open(ome_zarr("in.zarr", STACK[0], "cyx", omero=omero)).save("out.ome.tif")
    with tifffile.TiffFile("out.ome.tif") as file:
        root = ElementTree.fromstring(file.ome_metadata)
    found = [each.get("Name") for each in root.iterfind(".//{*}Channel")]
    assert found == [names[0], "µ\ufffd[2J\ufffd<b>"] and root.find(".//{*}Evil") is None
    assert "\x1b" not in cli("info", "in.zarr")[1]


def test_an_ome_tiff_in_several_files(tmp_path):
    source = ome_tiff_in_two_files(tmp_path / "good", "b.ome.tif", STACK[:2, 0])
    assert_same_bits(pl.open(source).compute(), STACK[:2, 0])
    with pytest.raises(ValueError, match="is the input"):
        pl.open(source).save(source.with_name("b.ome.tif"), overwrite=True)
    source.with_name("b.ome.tif").unlink()
    with pytest.raises(ValueError, match="Cannot open"):
        pl.open(source)
    with pytest.raises(ValueError, match="leads outside"):
        pl.open(ome_tiff_in_two_files(tmp_path / "bad", "../b.ome.tif", STACK[:2, 0]))


def test_one_of_several_images_has_to_be_named(cli):
    with tifffile.TiffWriter("in.ome.tif") as file:
        file.write(STACK[0], metadata={"axes": "CYX", "Channel": {"Name": ["488", "dapi"]}})
        file.write(STACK[1, 0], metadata={"PhysicalSizeX": 3, "PhysicalSizeXUnit": "nm"})
    status, _, error = cli("run", "in.ome.tif", "out.tif")
    assert status == 2 and "It holds 0, 1. Name one, as in in.ome.tif/0" in error
    assert json.loads(cli("info", "in.ome.tif/1", "--json")[1])["units"] == [None, "nanometer"]
    assert cli("run", "in.ome.tif/0", "out.tif", "uniform:channels=488", "--cluster=none")[0] == 0
    assert_right(
        tifffile.imread("out.tif"), STACK[0], [{"uniform": {"size": 3, "channels": [0]}}], "cyx"
    )
    assert cli("verify", "out.tif")[0] == 0


@pytest.mark.parametrize("interleave", ["pixel", "band"])
def test_a_geotiff_keeps_its_place_scale_and_holes(interleave, device, tmp_path, out):
    def describe(file):
        file.scales, file.offsets, file.descriptions = (0.1, 2, 3), (5, 6, 7), ("a", "<&>", "nir")
        file.update_tags(1, STATISTICS_MEAN=4, SENSOR="x")

    bands = generate.image((3, 70, 90))
    bands[:, 10:30, 20:60], bands[1, 50, 50] = -3.4e38, np.nan
    layout = {"interleave": interleave, "tiled": True, "blockxsize": 16, "blockysize": 16}
    source = geotiff(
        tmp_path / "in.tif", bands, describe=describe, nodata=-3.4e38, sparse_ok=True, **layout
    )
    report = pl.open(source).gaussian("20m").save(out, device=device)
    (_, valid, before), (result, still_valid, after) = by_gdal(source), by_gdal(out)
    valid &= bands == bands
    assert after == before
    assert report.dropped == ("what the steps make untrue (the bands' statistics)",)
    np.testing.assert_array_equal(still_valid, valid)
    assert_right(
        result, bands, [{"gaussian": {"sigma": [1, 2]}}], "cyx", valid, np.float32(-3.4e38)
    )
    assert b"STATISTICS" not in out.read_bytes() and b"SENSOR" in out.read_bytes()


@pytest.mark.parametrize("internal", ["YES", "NO"])
def test_a_mask_makes_holes_and_is_kept(cli, monkeypatch, internal, device, out):
    monkeypatch.setenv("GDAL_TIFF_INTERNAL_MASK", internal)
    mask = generate.image(BANDS.shape[1:]) > -50
    image, valid = pl.open(geotiff("in.tif", BANDS, mask)), np.broadcast_to(mask, BANDS.shape)
    image.gaussian(1).save(out, device=device, chunks=32)
    result, still_valid, stated = by_gdal(out)
    np.testing.assert_array_equal(still_valid, valid)
    assert_right(result, BANDS, BLUR, "cyx", valid)
    assert stated == by_gdal("in.tif")[2] and cli("verify", out)[0] == 0
    np.testing.assert_array_equal(image.to_dask().compute().mask[..., 0], ~mask)
    image.save("copy.tif")
    assert_same_bits(by_gdal("copy.tif")[0], BANDS)
    assert any("--nodata" in kind for kind in image.save("a.zarr").dropped)
    pl.open("in.tif", nodata=0).save("b.zarr")
    np.testing.assert_array_equal(load("b.zarr")[..., 0] == 0, ~mask | (BANDS[0] == 0))


def test_alpha_passes_through(device, tmp_path, out):
    bands = generate.image((4, 30, 40), "uint8")
    source = geotiff(tmp_path / "in.tif", bands, photometric="rgb", alpha="yes")
    pl.open(source).unsharp(1).linear(0.5, channels="red").save(out, device=device)
    steps = [
        {"unsharp": {"sigma": 1, "channels": [0, 1, 2]}},
        {"linear": {"scale": 0.5, "channels": [0]}},
    ]
    result, _, stated = by_gdal(out)
    assert_right(result, bands, steps, "cyx", np.broadcast_to(bands[3] > 0, bands.shape))
    assert_same_bits(result[3], bands[3])
    assert stated == by_gdal(source)[2]


def test_a_palette_is_not_averaged_and_is_kept(cli):
    palette = {index: (index, 0, 255 - index, 255) for index in range(256)}
    geotiff("in.tif", BANDS[:1], describe=lambda file: file.write_colormap(1, palette))
    status, _, error = cli("run", "in.tif", "out.tif", "gaussian:sigma=1")
    assert status == 2 and "--categorical no" in error
    assert cli("run", "in.tif", "out.tif", "median:size=3", "--cluster=none")[0] == 0
    with tifffile.TiffFile("in.tif") as before, tifffile.TiffFile("out.tif") as after:
        assert_same_bits(after.pages[0].colormap, before.pages[0].colormap)
    text = cli("run", "in.tif", "a.tif", "uniform", "--categorical=no", "--cluster=none")[1]
    assert "Dropped: the palette" in text


def test_it_appears_whole_or_not_at_all_and_is_resumed(monkeypatch, tmp_path, out):
    monkeypatch.setattr("pipeline.formats.tiff.tiff_output._MANY_TILES", 4)
    tifffile.imwrite(source := tmp_path / "in.tif", BANDS[0], tile=(16, 16))
    tifffile.imwrite(out, STACK[0, 0])
    image, old, options = pl.open(source).gaussian(1), out.read_bytes(), {"chunks": 16, "tile": 32}
    stopped(image, out, 0.5, overwrite=True, **options)
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"Cannot write .*out\.tif"):
        patch.setattr(tifffile.TiffWriter, "close", lambda _: 1 / 0)
        image.save(out, overwrite=True, resume=True, **options)
    assert out.read_bytes() == old
    assert image.save(out, overwrite=True, resume=True, **options).resumed == 1
    assert_right(tifffile.imread(out), BANDS[0], BLUR, "yx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.tif", "out.tif"]
    assert image.save(out, resume=True, **options).workers == 0


def test_an_input_that_changes_is_noticed(tmp_path, out):
    tifffile.imwrite(source := tmp_path / "in.tif", BANDS[0], tile=(16, 16))
    stopped(image := pl.open(source), out, 0.5, chunks=16, tile=16)
    tifffile.imwrite(source, BANDS[1], tile=(16, 16))
    with pytest.raises(OSError, match="has changed"):
        image.compute()
    with pytest.raises(ValueError, match="its input has changed"):
        pl.open(source).save(out, chunks=16, resume=True)


@pytest.mark.parametrize("make", [Path.mkdir, lambda path: path.write_text("years of work")])
def test_only_a_tiff_is_overwritten(make, tmp_path, out):
    make(out)
    before = snapshot(tmp_path)
    with pytest.raises(FileExistsError, match="not a TIFF file"):
        pl.open(BANDS[0]).save(out, overwrite=True)
    assert snapshot(tmp_path) == before

"""What a notebook shows of an image, its previews, and its job file."""

import base64
import io
import logging
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import generate
import numpy as np
import PIL.Image
import pytest
import yaml
import zarr
from generate import load, store
from images import geotiff, ome_zarr, plate
from reference import assert_same_bits

import pipeline as pl
from pipeline.core.units import Length
from pipeline.jobs.schema import job_schema
from pipeline.views.painting import scale_bar

VOLUME = generate.image((2, 12, 40, 50), "uint16")
NASTY = "<script>alert($1$)</script>"

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


@pytest.fixture
def cells():
    channels = [{"label": "DAPI", "color": "0000FF"}, {"label": NASTY, "color": "FF0000"}]
    return pl.open(ome_zarr("cells.zarr", VOLUME, "czyx", omero={"channels": channels}))


def panels(preview):
    """Return the three pictures of a preview, which are found by their frames."""
    sheet = np.asarray(PIL.Image.open(io.BytesIO(preview._repr_png_())))
    frame = (sheet == 200).all(axis=-1)
    top, *_, bottom = np.flatnonzero(frame.sum(axis=1) > 400)
    sides = np.flatnonzero(frame[top:bottom].all(axis=0))
    sides = [x for x in sides if not (frame[top, x - 1] and frame[top, x + 1])]
    return [sheet[top + 1 : bottom, left + 1 : right] for left, right in np.reshape(sides, (3, 2))]


def thumbnail(image):
    data = re.search(r"base64,([^\"]+)", image._repr_html_())[1]
    return np.asarray(PIL.Image.open(io.BytesIO(base64.b64decode(data))))


def test_an_image_shows_its_facts_as_text_and_runs_no_step(cells):
    page = cells.gaussian("1um").map(lambda block: 1 / 0)._repr_html_()
    for text in ("c 2, z 12, y 40, x 50", "µm", "DAPI, &lt;script&gt;", "gaussian:sigma=1um"):
        assert text in page
    assert "<script" not in page and "$1$" not in page
    picture = thumbnail(cells)
    assert picture[..., 0].any() and picture[..., 2].any() and not picture[..., 1].any()


def test_a_thumbnail_reads_a_few_chunks_or_none():
    array = zarr.create_array("in.zarr", shape=(10**5,) * 3, chunks=(8, 64, 64), dtype="uint8")
    array[50000, 49900:50100, 49900:50000] = 200
    assert 0 < thumbnail(pl.open("in.zarr").median(99)).mean() < 50
    zarr.create_array("one.zarr", shape=(20000, 20000), chunks=(20000, 20000), dtype="uint8")
    assert "chunks are too large" in pl.open("one.zarr")._repr_html_()
    assert "Dask array" in pl.open(pl.open(VOLUME[0]).to_dask())._repr_html_()
    store("bad.zarr", VOLUME[0], chunks=VOLUME.shape[1:])
    Path("bad.zarr/c/0/0/0").write_bytes(b"damaged")
    assert "No thumbnail: Cannot read" in pl.open("bad.zarr")._repr_html_()


def test_a_pyramid_gives_its_small_level():
    ome_zarr("in.zarr", generate.image((1100, 1200), "uint8"), "yx", levels=4, chunk=256)
    assert "level of 275x300 at y 0:275, x 0:300" in pl.open("in.zarr")._repr_html_()


def test_a_plan_draws_its_tiles_and_their_halo():
    page = pl.open(np.zeros((300, 600))).uniform(61).plan(tile=100, chunks=100)._repr_html_()
    drawing = ElementTree.fromstring(re.search("<svg.*</svg>", page)[0])
    image, halo, tile = (float(box.get("width")) for box in drawing.iter("rect"))
    assert (tile / image, halo / image) == pytest.approx((100 / 600, 160 / 600))
    assert drawing.find("g/path").get("d").count("M") == 2 + 5 and "18 of 100x100" in page


@pytest.mark.parametrize(
    ("position", "region"),
    [
        ({}, np.s_[0:2, 6, 12:28, 17:33]),
        ({"z": -1, "y": 0, "x": 49}, np.s_[0:2, 11, 0:16, 34:50]),
        ({"z": slice(None), "y": 7, "c": "dapi"}, np.s_[0:1, 0:12, 7, 17:33]),
        ({"x": (3, 9), "c": [1]}, np.s_[1:2, 6, 12:28, 3:9]),
    ],
)
def test_a_preview_has_the_pixels_of_the_whole_result(device, cells, position, region):
    image = cells.median(3).gaussian_laplace("1um")
    preview = image.preview(size=16, device=device, **position)
    assert preview.region == region
    assert_same_bits(preview.before, VOLUME[region])
    assert_same_bits(preview.after, image.compute(device=device)[region])
    assert (preview.difference == preview.after.astype(float) - preview.before).all()
    assert len(panels(preview)) == 3


def test_before_and_after_share_a_contrast_unless_one_would_be_flat():
    ramp = pl.open(np.tile(np.arange(512.0), (256, 1)))
    before, after, difference = (each[0].astype(int) for each in panels(ramp.linear(0.5).preview()))
    assert before[-1, 0] == 255 and abs(after - before / 2).max() <= 1.5
    assert difference[0].tolist() == [255] * 3 and difference[-1, 2] > 2 * difference[-1, 0]
    assert panels(ramp.threshold(100).preview())[1].max() == 255


def test_channels_have_their_colours_and_holes_are_set_apart(cells):
    before = panels(cells.preview())[0][:200]
    assert before[..., 0].std() > 20 < before[..., 2].std() and not before[..., 1].any()
    bands = np.where(np.arange(50) < 20, -9999, VOLUME[0, :1] / 6e4).astype("float32")
    preview = pl.open(geotiff("in.tif", bands, nodata=-9999)).gaussian(1).preview()
    assert np.isnan(preview.difference[:, :20]).all() and abs(preview.difference[:, 20:]).max() < 2
    before = panels(preview)[0]
    assert set(before[:200, :50].ravel()) == {110, 150} and before[:, -100:].std() > 20
    assert before.shape[0] / before.shape[1] == pytest.approx(40 * 20 / (50 * 10), 0.01)


def test_a_scale_bar_is_a_round_length():
    assert scale_bar(512, Length(0.5, -6)) == (pytest.approx(50 / 256), "50 µm")
    assert scale_bar(400, Length(30, 0)) == (pytest.approx(2 / 12), "2 km")
    assert scale_bar(90, None) == (20 / 90, "20 px")


@pytest.mark.parametrize(
    "values",
    [np.arange(9.0), np.full((5, 6), np.nan), np.zeros((1, 1), "int8"), np.full((4, 5, 3), np.inf)],
)
def test_odd_images_are_shown_too(values):
    image = pl.open(values).gaussian(1)
    assert image.preview()._repr_png_().startswith(b"\x89PNG") and thumbnail(image).size
    assert "<svg" in image.plan()._repr_html_()


def test_the_command(cli, cells):
    words = "preview cells.zarr median:size=3 -o check.png --at z=3,y=0:20,c=DAPI".split()
    for _ in range(2):
        assert cli(*words)[:2] == (0, "Wrote check.png: z 3, y 0:20, x 0:50\n")
    expected = cells.median(3).preview(z=3, y=slice(20), c="DAPI")._repr_png_()
    assert Path("check.png").read_bytes() == expected
    PIL.Image.new("L", (5, 5)).save("mine.png")
    for more, says in [
        ("-o mine.png", "is not a preview"),
        ("-o check.jpg", "must end in .png"),
        ("--at z=12", "12 long"),
        ("--at t=0", "names 't', but the axes are"),
        ("--at c=GFP", "no channel 'GFP'"),
        ("--at z=five", "--at is written"),
        ("--at z=:,x=:", "at most two"),
        ("--size 9999", "size"),
    ]:
        status, _, error = cli(*words, *more.split())
        assert status == 2 and says in error
    assert cli("preview", plate("plate.zarr", {"A/1/0": VOLUME[0, 0]}))[0] == 0


def test_what_was_tuned_is_what_the_batch_runs(cli):
    jsonschema = pytest.importorskip("jsonschema")
    store("raw/a b.zarr", VOLUME)
    Path("jobs").mkdir()
    open_options = {"axes": "czyx", "spacing": ("2um", "0.5um", "0.5um"), "nodata": np.uint16(7)}
    image = (
        pl.open("raw/a b.zarr", **open_options)
        .gaussian({"y": "1um", "x": 1 / 3}, mode="wrap")
        .laplace()
    )
    image = image.median(footprint=np.eye(3), along="yx", channels=1).linear(1e-7, -0.0)
    image = image.correlate(generate.mask((40, 40)), along="yx", mode="constant", cval=np.inf)
    for _ in range(2):
        image.write_job("jobs/j.yaml", input="raw/*.zarr", output="{name}.zarr", dtype=np.float64)
    text = Path("jobs/j.yaml").read_text()
    jsonschema.validate(yaml.safe_load(text), job_schema())
    assert "input: ../raw/*.zarr" in text and "sigma: {y: 1um," in text and len(text) < 900
    assert cli("batch", "jobs/j.yaml", "--cluster", "none")[0] == 0
    expected = image.compute(dtype="float64")
    assert_same_bits(load("a b.zarr"), expected)
    again = pl.open(VOLUME, **open_options).apply(image.steps)
    for each in (pl.read_job("jobs/j.yaml"), pl.read_job("jobs/j.yaml", VOLUME), again):
        assert each.steps == image.steps
        assert_same_bits(each.compute(dtype="float64"), expected)


def test_what_no_job_file_can_hold_is_refused(cells):
    np.save("z0.npy", VOLUME[0, 0])
    cells.write_job("mine.yaml", output="out.zarr")
    Path("mine.yaml").write_text(Path("mine.yaml").read_text() + "dtype: uint8\n")
    for image, path, options, says in [
        (cells.map(abs), "j.yaml", {}, "Python function"),
        (pl.open(VOLUME[0]), "j.yaml", {}, "Name the job's input"),
        (cells, "j.yaml", {"codek": "zstd"}, "Did you mean 'codec'"),
        (cells, "j.yaml", {"codec": "lzw"}, "codec"),
        (cells, "j.yaml", {"output_options": {"secret": "a"}}, "credentials"),
        (cells, "j.yaml", {"output": "{stem}.zarr"}, "braces"),
        (cells, "j.yaml", {"output": "cells.zarr"}, "holds the input"),
        (pl.open("z*.npy"), "j.yaml", {}, "not one stack"),
        (cells, "mine.yaml", {}, "exists"),
    ]:
        with pytest.raises(pl.PipelineError, match=says):
            image.write_job(path, **{"output": "out.zarr"} | options)
    assert not Path("j.yaml").exists()
    Path("sub").mkdir()
    zipped = Path(shutil.make_archive("all", "zip", "cells.zarr")).name
    for image in (cells, pl.open(zipped)):
        image.write_job("sub/j.yaml", output="out.zarr")
        assert pl.read_job("sub/j.yaml").shape == cells.shape


def test_progress_goes_to_a_log_and_on_request_to_the_terminal(caplog, capsys):
    image = pl.open(VOLUME[0]).gaussian(1)
    with caplog.at_level(logging.INFO, "pipeline"):
        image.save("out.zarr")
    assert re.fullmatch(r"progress   100%, .*B/s, 0.0 s left", caplog.messages[-1])
    assert capsys.readouterr() == ("", "")
    image.compute(progress=True)
    assert capsys.readouterr().err.startswith("progress   100%")

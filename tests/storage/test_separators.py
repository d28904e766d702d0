"""Zarr v2 arrays whose chunks are named with another separator than their metadata says."""

import json
import shutil
from pathlib import Path

import generate
import numpy as np
import pytest
import zarr
from generate import load, stopped, store
from images import ome_zarr, xarray_dataset
from marks import slow
from reference import assert_same_bits
from web_server import serving

import pipeline as pl
from pipeline.formats.zarr import zarr_input
from pipeline.storage import Disk, locate, separators

pytestmark = [
    pytest.mark.usefixtures("in_an_empty_folder"),
    pytest.mark.filterwarnings("error::pipeline.errors.PipelineWarning"),
]

IMAGE = generate.image((2, 12, 18), "uint16")
SPARSE = np.zeros((1, 20, 20), "uint16")
SPARSE[0, 13, 8] = 5  # With a chunk for each pixel, a sample misses this one.
MISMATCHES = [("/", None), ("/", "."), (".", "/")]


def misstate(folder, used, stated):
    """Rename the chunks of each array in `folder`, which have dots, and state another separator."""
    for path in list(Path(folder).rglob(".zarray")):
        for chunk in list(path.parent.glob("[0-9]*")):
            (new := chunk.parent / chunk.name.replace(".", used)).parent.mkdir(0o777, True, True)
            chunk.rename(new)
        metadata = json.loads(path.read_text()) | {"dimension_separator": stated}
        if not stated:
            del metadata["dimension_separator"]
        path.write_text(json.dumps(metadata))


@pytest.fixture(params=["disk", "zip", slow("bucket"), "web", "array", "array in a zip"])
def opened(request, tmp_path):
    """A function that opens in.zarr in one of these ways."""
    with serving(tmp_path) as server:

        def source():
            if "zip" in request.param:
                shutil.make_archive("in", "zip", "in.zarr")
            match request.param:
                case "bucket":
                    url = f"{request.getfixturevalue('bucket')}/in.zarr"
                    request.getfixturevalue("s3").put("in.zarr", url, True)
                    return url
                case "array":
                    return zarr.open_array("in.zarr", mode="r")
                case "array in a zip":
                    return zarr.open_array(zarr.storage.ZipStore("in.zip"), mode="r")
            return {"disk": "in.zarr", "zip": "in.zip", "web": f"{server.url}/in.zarr"}[
                request.param
            ]

        yield lambda: pl.open(source())


@pytest.mark.parametrize(("used", "stated"), MISMATCHES)
@pytest.mark.parametrize("order", "CF")
def test_the_pixels_are_read(opened, used, stated, order):
    values = IMAGE.copy()
    values[0, :6, :9] = 0  # The first chunk has no file.
    misstate(store("in.zarr", values, zarr_format=2, order=order), used, stated)
    assert_same_bits(opened().compute(device="cpu"), values)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.filterwarnings("ignore:.*no chunks")
def test_a_single_chunk_is_found_on_a_server_that_cannot_list(tmp_path, order, monkeypatch):
    monkeypatch.setattr(separators, "_SAMPLE", 12)
    misstate(store("in.zarr", SPARSE, zarr_format=2, chunks=(1, 1, 1), order=order), "/", None)
    with serving(tmp_path) as server:
        image = pl.open(f"{server.url}/in.zarr")
        assert "/in.zarr/0/13/8" not in server.seen
        assert_same_bits(image[:, 12:15, 6:9].compute(device="cpu"), SPARSE[:, 12:15, 6:9])


def test_an_ome_zarr_0_2_and_its_labels():
    values = IMAGE[None, None]
    misstate(ome_zarr("in.zarr", values, "tczyx", "0.2", labels=values % 3), "/", None)
    stopped(image := pl.open("in.zarr"), "out.ome.zarr", 0.5, tile=1)
    assert image.save("out.ome.zarr", resume=True).resumed
    assert_same_bits(load("out.ome.zarr/0"), values)
    assert_same_bits(load("out.ome.zarr/labels/cells/0"), values % 3)


def test_a_coordinate_of_two_dimensions():
    misstate(store("lat", IMAGE[0], zarr_format=2), "/", None)
    values = zarr_input.coordinate_values(zarr.open_array("lat", mode="r"), locate("lat"))
    assert_same_bits(values, IMAGE[0])


def test_an_xarray_store_keeps_such_a_coordinate():
    (dataset := xarray_dataset()).to_zarr("in.zarr", zarr_format=2)
    misstate("in.zarr", "/", None)
    (image := pl.open("in.zarr")).save("out.zarr", device="cpu")
    assert_same_bits(load("out.zarr/heat"), dataset["heat"].values)
    assert_same_bits(load("out.zarr/lat"), dataset["lat"].values)
    assert_same_bits(image.to_xarray(device="cpu")["lat"].values, dataset["lat"].values)


@pytest.mark.parametrize("order", "CF")
def test_the_metadata_is_believed_if_any_chunk_follows_it(order):
    misstate(store("in.zarr", IMAGE, zarr_format=2, order=order), "/", None)
    zarr.open_array("in.zarr")[1, 6:, 9:] = 7
    assert_same_bits(pl.open("in.zarr").compute(device="cpu"), load("in.zarr"))


def test_an_ordinary_array_takes_one_more_request_and_no_listing(tmp_path, monkeypatch):
    store("in.zarr", IMAGE, zarr_format=2)
    monkeypatch.delattr(Disk, "walk")
    assert pl.open("in.zarr").shape == IMAGE.shape
    with serving(tmp_path) as server:
        pl.open(f"{server.url}/in.zarr")
    assert {path: n for path, n in server.seen.items() if "/0" in path} == {"/in.zarr/0.0.0": 1}

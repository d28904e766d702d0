"""Stores that allow reading but not listing. They answer 403 for any name that they do not have."""

import shutil
from pathlib import Path
from typing import NamedTuple

import generate
import numpy as np
import object_store
import pytest
import tifffile
from generate import load, stopped, store
from images import ome_zarr, plate, xarray_dataset
from marks import slow
from reference import assert_same_bits
from web_server import serving

import pipeline as pl
from pipeline.formats.opening import open_source

IMAGE = generate.image((32, 48), "uint16")


class Store(NamedTuple):
    url: str
    options: dict
    withheld: set  # files that exist and are refused all the same
    upload: object

    def open(self, name):
        self.upload()
        return pl.open(f"{self.url}/{name}", storage_options=self.options)


@pytest.fixture(params=["web", slow("s3")])
def remote(request, tmp_path, monkeypatch):
    """A store that serves the working folder."""
    (folder := tmp_path / "served").mkdir()
    monkeypatch.chdir(folder)
    withheld = set()

    def is_refused(key):
        return key in withheld or not Path(key).is_file()

    if request.param == "web":
        with serving(folder) as server:
            server.headers = {"ETag": "same"}
            server.objection = lambda asked: 403 * is_refused(asked.path[1:])
            yield Store(server.url, {}, withheld, lambda: None)
        return
    s3, bucket = request.getfixturevalue("s3"), request.getfixturevalue("bucket")

    def upload():
        s3.pipe({f"{bucket}/{p}": p.read_bytes() for p in Path().rglob("*") if p.is_file()})

    def intercept(_, path):
        return (403, "AccessDenied") if is_refused(path[1:].partition("/")[2]) else None

    with object_store.proxy(intercept) as endpoint:
        yield Store(bucket, {"endpoint_url": endpoint}, withheld, upload)


@pytest.mark.parametrize(
    "layout", [{"shards": (32, 48)}, {"zarr_format": 2}, {"zarr_format": 2, "order": "F"}]
)
def test_an_array_is_read_and_a_refused_chunk_is_never_absent(remote, layout):
    store("in.zarr", IMAGE, **layout)
    Path("in.zarr/.zattrs").unlink(missing_ok=True)
    image = remote.open("in.zarr")
    assert_same_bits(image.compute(device="cpu"), IMAGE)
    remote.withheld.update(["in.zarr/c/0/0", "in.zarr/0.0"])
    for each in (image, remote.open("in.zarr")):
        with pytest.raises(OSError, match=r"in.zarr/(c/0/0|0.0): .*(Forbidden|AccessDenied)"):
            each.compute(device="cpu")


def test_an_absent_chunk_is_an_error_that_says_why(remote):
    store("in.zarr", np.where(np.arange(48) < 24, IMAGE, 0))
    with pytest.raises(OSError, match=r"c/\d/1: .* may not be listed also answers so"):
        remote.open("in.zarr").compute(device="cpu")


@pytest.mark.parametrize(("version", "labels"), [("0.4", IMAGE), ("0.5", None)])
def test_an_ome_zarr_keeps_its_metadata_and_labels(remote, tmp_path, version, labels):
    ome_zarr("in.ome.zarr", IMAGE, "yx", version, labels=labels, chunk=32)
    remote.open("in.ome.zarr").save(out := tmp_path / "out.ome.zarr", device="cpu")
    assert_same_bits(load(out / "0"), IMAGE)
    if labels is not None:
        assert_same_bits(load(out / "labels/cells/0"), labels)
    level = open_source(f"{remote.url}/in.ome.zarr/s0", options=remote.options)
    assert level.metadata.spacing == open_source("in.ome.zarr").metadata.spacing != (None, None)


def test_a_plate(remote, tmp_path):
    plate(Path("in.zarr"), {"A/1/0": IMAGE[:16, :16]})
    remote.open("in.zarr").save(out := tmp_path / "out.ome.zarr", device="cpu")
    assert_same_bits(load(out / "A/1/0/0"), IMAGE[:16, :16])


def test_an_xarray_store(remote):
    (dataset := xarray_dataset()).to_zarr("in.zarr", zarr_format=2, write_empty_chunks=True)
    frame = remote.open("in.zarr").to_xarray(device="cpu")
    assert_same_bits(frame["lat"].values, dataset["lat"].values)


def test_a_job_is_resumed(remote, tmp_path):
    store("in.zarr", IMAGE, zarr_format=2)
    stopped(image := remote.open("in.zarr"), out := tmp_path / "out.zarr", 0.5, tile=1)
    assert image.save(out, resume=True).resumed >= 0.5
    assert_same_bits(load(out), IMAGE)


@pytest.mark.filterwarnings("ignore:The store does not say")
def test_files(remote):
    tifffile.imwrite("in.tif", IMAGE)
    shutil.copy("in.tif", "no_suffix")
    shutil.make_archive("in", "zip", store("in.zarr", IMAGE))
    for name in ("in.tif", "no_suffix", "in.zip"):
        assert_same_bits(remote.open(name).compute(device="cpu"), IMAGE)


def test_an_n5_dataset(remote):
    tensorstore = pytest.importorskip("tensorstore")
    spec = {"driver": "n5", "kvstore": {"driver": "file", "path": "in.n5"}}
    stored = tensorstore.open(spec, create=True, dtype="uint16", shape=IMAGE.T.shape).result()
    stored.write(IMAGE.T).result()
    assert_same_bits(remote.open("in.n5").compute(device="cpu"), IMAGE)


@pytest.mark.parametrize("name", ["absent.zarr", "absent.tif", "absent.zip/a.zarr"])
def test_a_wrong_address_gets_the_stores_answer(remote, name):
    with pytest.raises(OSError, match=f"{name}: .*(Forbidden|AccessDenied)"):
        remote.open(name)


@pytest.mark.parametrize("name", ["s0/.zattrs", "labels/.zattrs"])
def test_withheld_metadata_is_an_error_where_absent_files_get_404(tmp_path, name):
    ome_zarr(tmp_path / "in.zarr", IMAGE, "yx", labels=IMAGE)
    with serving(tmp_path) as server, pytest.raises((OSError, ValueError), match="403"):
        server.objection = lambda asked: 403 * (asked.path == f"/in.zarr/{name}")
        pl.open(f"{server.url}/in.zarr").save(tmp_path / "out.ome.zarr", device="cpu")


def test_a_server_may_hide_every_name_that_starts_with_a_dot(tmp_path):
    ome_zarr(tmp_path / "in.zarr", IMAGE, "yx", "0.5")
    with serving(tmp_path) as server:
        server.objection = lambda asked: 403 * ("/." in asked.path)
        pl.open(f"{server.url}/in.zarr").save(tmp_path / "out.ome.zarr", device="cpu")
    assert_same_bits(load(tmp_path / "out.ome.zarr/0"), IMAGE)

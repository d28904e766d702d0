"""Inputs behind a real HTTP server, on loopback."""

import base64
import gzip
import re
import shutil
import time
from pathlib import Path

import generate
import numpy as np
import pytest
import tifffile
import zarr
from generate import load, snapshot, store
from images import by_gdal, geotiff, nodata_beside, ome_zarr, plate, validated
from marks import slow, slow_except
from peaks import peak_of
from reference import assert_same_bits
from web_server import downloads, gzipped, serving

import pipeline as pl
from pipeline.errors import PipelineWarning
from pipeline.storage import faults, locate

IMAGE = generate.image((64, 96), "uint16")


@pytest.fixture
def server(tmp_path, monkeypatch, in_an_empty_folder):
    monkeypatch.setattr(faults, "PAUSES", (0.01,) * 5)
    with serving(tmp_path) as server:
        yield server


@pytest.mark.parametrize("has_ranges", [True, slow(False)])
def test_every_kind_of_input(cli, server, has_ranges):
    server.has_ranges = has_ranges
    store("a b.zarr", IMAGE, chunks=(16, 16), shards=(32, 48))
    store("turned.zarr", IMAGE, zarr_format=2, order="F")
    shutil.make_archive("a", "zip", ome_zarr("a.ome.zarr", IMAGE, "yx", "0.5", 2, IMAGE))
    tifffile.imwrite("a.tif", IMAGE, tile=(16, 16), compression="zlib")
    for name in ("a%20b.zarr", "turned.zarr/", "a.ome.zarr", "a.zip", "a.tif?signature=hunter2"):
        image = pl.open(f"{server.url}/{name}")
        shutil.rmtree("out.ome.zarr", ignore_errors=True)
        image.save("out.ome.zarr")
        assert_same_bits(load("out.ome.zarr/0"), IMAGE)
        assert "hunter" not in cli("info", "out.ome.zarr")[1]
    assert "does not exist" in cli("info", f"{server.url}/absent.zarr")[2]
    assert "can only be read" in cli("run", "a.tif", f"{server.url}/out.zarr")[2]


def test_a_plate(server, tmp_path):
    plate(tmp_path / "in.zarr", {"A/1/0": IMAGE, "A/2/0": IMAGE[::-1]})
    pl.open(f"{server.url}/in.zarr").save(out := tmp_path / "out.ome.zarr")
    assert validated(out, "HCS")
    assert_same_bits(load(out / "A/2/0/0"), IMAGE[::-1])


def test_requests_are_made_side_by_side_and_tried_again(server, tmp_path):
    store(tmp_path / "in.zarr", IMAGE, chunks=(16, 16))
    waiting, most = [], [0]

    def slow_and_moody(request):
        waiting.append(request)
        most[0] = max(most[0], len(waiting))
        time.sleep(0.1 * ("/c/" in request.path))
        waiting.pop()
        return {1: 503, 2: 429}.get(server.seen[request.path])

    server.objection = slow_and_moody
    assert_same_bits(pl.open(f"{server.url}/in.zarr").compute(device="cpu"), IMAGE)
    assert most[0] > 8


def test_a_refused_chunk_is_an_error_and_credentials_open_it(cli, server):
    store("in.zarr", IMAGE)
    word = f"Basic {base64.b64encode(b'me:hunter2').decode()}"
    server.objection = lambda r: 403 * ("/c/1" in r.path and r.headers["Authorization"] != word)
    words = ["run", f"{server.url}/in.zarr", "out.zarr", "--cluster=none", "--overwrite"]
    status, _, error = cli(*words)
    assert status == 1 and "in.zarr/c/1/0: the server answers 403" in error
    assert cli(*words, "--input-option", f"headers={{Authorization: {word}}}")[0] == 0
    assert_same_bits(pl.open(words[1].replace("://", "://me:hunter2@")).compute(), IMAGE)


@pytest.mark.parametrize("sidecar", ["msk", "aux.xml"])
def test_a_passing_fault_does_not_hide_the_holes(server, sidecar):
    rasterio = pytest.importorskip("rasterio")

    pixels = np.where(IMAGE % 5, IMAGE, 0)[None]
    if sidecar == "msk":
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
            geotiff("in.tif", pixels, mask=pixels[0] != 0)
    else:
        nodata_beside(geotiff("in.tif", pixels, profile="BASELINE"), 0)
    url, name = f"{server.url}/in.tif", f"/in.tif.{sidecar}"
    server.objection = lambda r: 503 * (r.path == name and server.seen[name] < 3)
    pl.open(url).gaussian(1).save("out.tif", device="cpu")
    pl.open("in.tif").gaussian(1).save("local.tif", device="cpu")
    assert_same_bits(by_gdal("out.tif")[0], by_gdal("local.tif")[0])
    assert_same_bits(by_gdal("out.tif")[1], pixels != 0)

    server.objection = lambda r: 503 * (r.path == name)
    with pytest.raises(OSError, match=f"in.tif.{sidecar}: the server answers 503"):
        pl.open(url)


def test_a_server_may_refuse_to_say_what_it_has_not(server):
    tifffile.imwrite("in.tif", IMAGE)
    server.objection = lambda request: 403 * (request.path != "/in.tif")
    with pytest.warns(pl.PipelineWarning, match="does not say whether files such as"):
        assert_same_bits(pl.open(f"{server.url}/in.tif").compute(), IMAGE)


@pytest.mark.parametrize("name", ["in.tif.aux.xml", "in.tif.msk", "in.tfw"])
@pytest.mark.parametrize("answer", [401, 403, "login page"])
def test_a_side_file_that_is_withheld_is_not_taken_for_absent(server, name, answer):
    tifffile.imwrite("in.tif", IMAGE)
    Path(name).write_bytes(LOGIN)
    if answer != "login page":
        server.objection = lambda request: answer * (request.path == f"/{name}")
    with pytest.raises(OSError, match=name):
        pl.open(f"{server.url}/in.tif")


HTML = {"Content-Type": "text/html"}
LOGIN = b"\n<!DOCTYPE html>\n<html><body><form>Sign in</form></body></html>"
CHUNK_BYTES = 16 * 16 * 2
LAYOUTS = {
    "compressed": {},
    "raw": {"compressors": None},
    "sharded": {"shards": (32, 48), "compressors": None},
    "index first": {"shards": {"shape": (32, 48), "index_location": "start"}},
}


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_files_that_are_served_as_html_give_their_pixels(device, server, layout, has_ranges):
    server.headers, server.has_ranges, values = HTML, has_ranges, IMAGE.copy()
    values[0, 0], values[32:, 48:] = ord("<"), 0  # The zeros get no files.
    store("in.zarr", values, chunks=(16, 16), **layout)
    assert_same_bits(pl.open(f"{server.url}/in.zarr").compute(device=device, tile=16), values)


ANSWERS = {
    "a login page": (200, HTML, LOGIN),
    "a login page as long as a chunk": (200, {}, LOGIN.ljust(CHUNK_BYTES)),
    "a redirect to one": (302, {"Location": "/login"}, b""),
    "a redirect to one that is gone": (302, {"Location": "/gone?next=/in.zarr/c/1/1"}, b""),
    "JSON": (200, {"Content-Type": "application/json"}, b'{"error": "expired"}'),
    "nothing": (200, {}, b""),
    "no content": (204, {}, b""),
    "a part": (206, {"Content-Range": "bytes 0-511/9999"}, bytes(CHUNK_BYTES)),
    "no such range": (416, {}, bytes(CHUNK_BYTES)),
    "gone": 410,
}


@pytest.mark.parametrize("answer", ANSWERS.values(), ids=ANSWERS)
@pytest.mark.parametrize("layout", slow_except(LAYOUTS, "raw", "sharded"))
def test_any_other_answer_for_a_chunk_is_an_error(server, layout, answer):
    store("in.zarr", IMAGE, chunks=(16, 16), **LAYOUTS[layout])
    server.objection = lambda r: {
        "/in.zarr/c/1/1": answer,
        "/login": ANSWERS["a login page as long as a chunk"],
    }.get(r.path)
    with pytest.raises(OSError, match=r"Cannot read .*in.zarr/c/1/1"):
        pl.open(f"{server.url}/in.zarr").compute(device="cpu")


def test_a_login_page_for_the_whole_site_is_named(server):
    server.objection = lambda _: (200, HTML, LOGIN)
    for name in ("in.zarr", "in.tif"):
        with pytest.raises(OSError, match="a web page in place of the file"):
            pl.open(f"{server.url}/{name}")


def test_a_store_that_has_moved_keeps_its_absent_chunks(device, server):
    values = np.where(np.arange(96) < 48, IMAGE, 0)
    store("new.zarr", values)
    server.objection = lambda r: "old" in r.path and (301, {"Location": "/new" + r.path[4:]}, b"")
    assert_same_bits(pl.open(f"{server.url}/old.zarr").compute(device=device), values)


@pytest.mark.parametrize("fault", ["login page", "other range", "other file"])
def test_a_range_of_raw_pixels_is_the_one_that_was_asked_for(server, fault):
    np.save("in.npy", IMAGE)
    data, server.headers = Path("in.npy").read_bytes(), {"ETag": "first"}
    image, size = pl.open(f"{server.url}/in.npy"), len(data)
    answer = {
        "login page": (200, HTML, LOGIN.ljust(size)),
        "other range": (206, {"Content-Range": f"bytes 0-{size - 129}/{size}"}, data[:-128]),
        "other file": (200, {"ETag": "second"}, data[::-1]),
    }[fault]
    server.objection = lambda r: r.headers["Range"].startswith("bytes=128-") and answer
    with pytest.raises(OSError, match=r"Cannot read .*in.npy"):
        image.compute(device="cpu")


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_content_encoding_is_undone(server, layout):
    store("in.zarr", IMAGE, chunks=(16, 16), **layout)
    server.objection = gzipped
    assert_same_bits(pl.open(f"{server.url}/in.zarr").compute(device="cpu"), IMAGE)


@pytest.mark.parametrize("status", [200, 302, 404])
@pytest.mark.parametrize("layout", [{}, {"order": "F"}], ids=["C", "F"])
def test_a_content_encoding_is_undone_in_little_memory(server, layout, status):
    store("in.zarr", IMAGE, zarr_format=2, **layout)
    image = pl.open(f"{server.url}/in.zarr")
    image.compute(device="cpu")
    bomb = 20 * gzip.compress(bytes(10**7))
    answer = status, {"Content-Encoding": "gzip", "Location": "/in.zarr/0.0"}, bomb
    server.objection = lambda r: r.path == "/in.zarr/1.1" and answer
    peak, error = peak_of(lambda: image.compute(device="cpu"))
    assert peak < 30e6 and ("in.zarr/1.1: it is over" in str(error)) == (status == 200)


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize("suffix", [".tif", ".png", ".zip"])
def test_urls_that_differ_in_their_query_are_different_images(device, server, suffix, has_ranges):
    server.has_ranges = has_ranges
    images, urls = downloads(server, suffix)
    for image, opened in zip(images, [pl.open(url) for url in urls], strict=True):
        assert_same_bits(opened.compute(device=device), image)
    assert len({locate(url) for url in urls + urls}) == 3
    shutil.copy(f"2{suffix}", f"0{suffix}")  # No validator shows this change.
    assert_same_bits(pl.open(urls[0]).compute(device=device), images[2])


def test_a_batch_and_a_resume_tell_queries_apart_without_writing_them(cli, server, tmp_path):
    images, urls = downloads(server, ".tif")
    server.headers["Last-Modified"] = "Mon, 01 Jan 2024 00:00:00 GMT"
    job = f"version: 1\ninput: {urls}\noutput: out/{{name}}.zarr\ncluster: none\nsteps: []"
    Path("job.yaml").write_text(job)
    status, *printed = cli("batch", "job.yaml")
    outputs = sorted(Path("out").iterdir(), key=lambda path: load(path)[-1, 0])
    assert status == 0
    assert_same_bits(np.stack([load(path) for path in outputs]), np.stack(images))
    assert "3 skipped" in cli("batch", "job.yaml")[1]
    with pytest.raises(FileExistsError, match="another query"):
        pl.open(urls[1]).save(outputs[0], resume=True)
    assert "give the URL as --input" in "".join(cli("verify", outputs[0])[1:])
    assert cli("verify", outputs[0], "--input", urls[0])[0] == 0
    assert not re.search("hunter2|id=", f"{printed}{snapshot(tmp_path / 'out')}")
    with pytest.raises(ValueError, match="has a query"):
        pl.open(urls[0]).write_job("written.yaml", output="a.zarr")


def test_a_presigned_url_may_be_renewed(server):
    _, (url, other, _) = downloads(server, ".tif")
    server.headers["ETag"] = "same"
    pl.open(f"{url}&X-Amz-Date=1&X-Amz-Signature=a").save("out.zarr")
    assert (
        not pl.open(f"{url}&X-Amz-Date=2&X-Amz-Signature=b").save("out.zarr", resume=True).workers
    )
    with pytest.raises(FileExistsError, match="another query"):
        pl.open(f"{other}&X-Amz-Date=1&X-Amz-Signature=a").save("out.zarr", resume=True)


@pytest.mark.parametrize("validator", [None, "ETag", "Last-Modified"])
def test_the_stamp_is_0_only_without_a_validator(server, validator):
    Path("a").write_text("text")
    server.headers = {validator: "any"} if validator else {"ETag": ""}
    assert bool(locate(f"{server.url}/a").entry().stamp) == bool(validator)


@pytest.mark.filterwarnings("error::pipeline.errors.PipelineWarning")
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_store_with_no_chunks_says_so(server, layout):
    array = zarr.create_array("in.zarr", shape=(64, 96), dtype="u2", chunks=(16, 16), **layout)
    with pytest.warns(PipelineWarning, match="in.zarr has no chunks"):
        assert not pl.open(f"{server.url}/in.zarr").compute(device="cpu").any()
    array[40, 70] = 1
    assert pl.open(f"{server.url}/in.zarr").compute(device="cpu").sum() == 1

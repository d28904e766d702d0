"""Inputs behind a real HTTP server, on loopback."""

import base64
import functools
import http.server
import re
import shutil
import threading
import time
from collections import Counter
from pathlib import Path

import generate
import numpy as np
import pytest
import tifffile
from generate import load, store
from images import by_gdal, geotiff, nodata_beside, ome_zarr, plate, validated
from reference import assert_same_bits

import pipeline as pl
from pipeline.storage import faults

IMAGE = generate.image((64, 96), "uint16")


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, Path(self.translate_path(self.path))
        server.seen[self.path] += 1
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if status := server.objection(self):
            self.send_error(status)
        elif span and server.has_ranges and path.is_file():
            data, first = path.read_bytes(), int(span[1])
            part = data[first : int(span[2]) + 1]
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {first}-{first + len(part) - 1}/{len(data)}")
            self.send_header("Content-Length", str(len(part)))
            self.end_headers()
            self.wfile.write(part)
        else:
            super().do_GET()

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, *_):  # a client may hang up on a whole file
        pass


@pytest.fixture
def server(tmp_path, monkeypatch, in_an_empty_folder):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(faults, "PAUSES", (0.01,) * 5)
    with Server(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        server.seen, server.has_ranges, server.objection = Counter(), True, lambda _: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("has_ranges", [True, False])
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
    assert_same_bits(pl.open(f"{server.url}/in.tif").compute(), IMAGE)

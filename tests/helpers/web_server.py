"""An HTTP server on loopback that serves a folder, and misbehaves on request."""

import contextlib
import functools
import gzip
import http.server
import re
import threading
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tifffile
from generate import store


class Server(http.server.ThreadingHTTPServer):
    """A test may set any of these attributes while the server runs.

    Attributes:
        url: The address of the folder, with no slash at the end.
        seen: The number of GET requests for each path.
        has_ranges: Whether a Range header is obeyed.
        has_validators: Whether Last-Modified is sent.
        headers: If not empty, these are sent with a file instead of the usual headers.
        route: A function from the requested path to the path that is served.
        objection: A function that is given each GET request. It returns something false to serve
            the file, or else a status, `(status, reason)` or `(status, headers, body)`.
    """

    # Jobs open 32 connections at once. With a shorter queue, some wait seconds for TCP to retry.
    request_queue_size = 64

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), functools.partial(_Handler, directory=folder))
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.seen = Counter()
        self.has_ranges = True
        self.has_validators = True
        self.headers = {}
        self.route = str
        self.objection = lambda request: None

    def handle_error(self, *_):
        """Stay silent, since a client may hang up when it gets a whole file for a range."""


class _Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, Path(self.translate_path(self.server.route(self.path)))
        server.seen[self.path] += 1
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        answer = server.objection(self)
        if isinstance(answer, tuple) and len(answer) == 3:
            self.answer(*answer)
        elif isinstance(answer, tuple):
            self.send_error(*answer)
        elif answer:
            self.send_error(answer)
        elif span and server.has_ranges and path.is_file():
            data, first = path.read_bytes(), int(span[1])
            part = data[first : int(span[2]) + 1]
            sent = f"bytes {first}-{first + len(part) - 1}/{len(data)}"
            self.answer(206, {"Content-Range": sent, **server.headers}, part)
        elif server.headers and path.is_file():
            self.answer(200, server.headers, path.read_bytes())
        else:
            super().do_GET()

    def answer(self, status, headers, body):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def send_header(self, keyword, value):
        if keyword != "Last-Modified" or self.server.has_validators:
            super().send_header(keyword, value)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(folder):
    """Yield a running `Server` for the folder."""
    with Server(folder) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def gzipped(request):
    """An objection that answers as a store does for objects uploaded with a content encoding."""
    if (path := Path(request.path[1:])).is_file():
        return 200, {"Content-Encoding": "gzip"}, gzip.compress(path.read_bytes())
    return None


def downloads(server, suffix):
    """Serve three files of equal size and equal first bytes at /download?id=N.

    They are written to the current folder. Return their pixels and their URLs.
    """
    images = [np.full((96, 96), 7, "uint8") for _ in range(3)]
    for number, image in enumerate(images):
        image[-1] = number
        path = Path(f"{number}{suffix}")
        if suffix == ".png":
            pytest.importorskip("PIL.Image").fromarray(image).save(path, compress_level=0)
        elif suffix == ".zip":
            stored = store(f"{number}.zarr", image, compressors=None, chunks=image.shape)
            with zipfile.ZipFile(path, "w") as archive:
                for key in ("zarr.json", "c/0/0"):
                    archive.write(f"{stored}/{key}", key)
        else:
            tifffile.imwrite(path, image, tile=(16, 16))
    server.headers = {"Content-Type": "application/octet-stream"}
    server.route = lambda path: re.sub(r"^/download\?id=(\d).*", rf"/\1{suffix}", path)
    return images, [f"{server.url}/download?id={n}&token=hunter2" for n in range(3)]

"""An HTTP server on loopback whose connections share a link of limited speed."""

import contextlib
import functools
import http.server
import os
import re
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_LOOPBACK = "127.0.0.1"
_PACKET = 2**18  # bytes


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, folder: Path, bytes_per_second: float) -> None:
        super().__init__((_LOOPBACK, 0), functools.partial(_Handler, directory=str(folder)))
        self._speed, self._free_at, self._lock = bytes_per_second, 0.0, threading.Lock()

    def wait_for_link(self, size: int) -> None:
        """Packets cross the link one after another, so all transfers advance side by side."""
        with self._lock:
            now = time.monotonic()
            self._free_at = arrival = max(self._free_at, now) + size / self._speed
        time.sleep(arrival - now)


class _Handler(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def do_GET(self) -> None:
        if not (path := Path(self.translate_path(self.path))).is_file():
            return self.send_error(404)
        size = path.stat().st_size
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, stop = (int(span[1]), min(int(span[2]) + 1, size)) if span else (0, size)
        self.send_response(206 if span else 200)
        self.send_header("Content-Length", str(stop - start))
        if span:
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
        self.end_headers()
        with path.open("rb") as file:
            file.seek(start)
            while packet := file.read(min(_PACKET, stop - file.tell())):
                self.server.wait_for_link(len(packet))
                self.wfile.write(packet)
        return None

    def log_message(self, *_: Any) -> None:
        pass


@contextlib.contextmanager
def serving(folder: Path, bytes_per_second: float) -> Iterator[str]:
    """Serve the files in `folder`, and yield its URL."""
    os.environ["no_proxy"] = _LOOPBACK
    with _Server(folder, bytes_per_second) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{_LOOPBACK}:{server.server_port}"
        finally:
            server.shutdown()

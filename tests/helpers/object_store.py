"""moto's S3 server on loopback, and a proxy that can delay or refuse the requests to it."""

import contextlib
import http.client
import http.server
import os
import socket
import subprocess
import sys
import threading

import pytest
from processes import until

from pipeline.storage import claims


@contextlib.contextmanager
def running():
    """Gives a file system for the server, which s3:// leads to in the meantime."""
    s3fs = pytest.importorskip("s3fs")
    pytest.importorskip("moto")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    def is_up():
        with socket.socket() as trial:
            return trial.connect_ex(("127.0.0.1", port)) == 0

    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, **quiet) as server, pytest.MonkeyPatch.context() as patch:
        try:
            patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
            patch.setattr(claims, "BEAT", 0.3)
            until(is_up)
            s3fs.S3FileSystem.clear_instance_cache()  # those know an earlier server's port
            yield s3fs.S3FileSystem(use_listings_cache=False)
        finally:
            server.kill()


class _Forwarder(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # for Expect: 100-continue

    def do_GET(self):
        del self.headers["Expect"]
        self.close_connection = True
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if answer := self.server.intercept(self.command, self.path):
            status, code = answer
            headers = [("Connection", "close")]
            body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            if status is None:
                return
        else:
            with contextlib.closing(http.client.HTTPConnection(self.server.behind)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                reply = connection.getresponse()
                status, headers, body = reply.status, reply.getheaders(), reply.read()
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET


@contextlib.contextmanager
def proxy(intercept):
    """Gives an endpoint that passes a request on unless `intercept(method, path)` answers it.

    An answer is a status and an error code. With the status None, the connection is dropped.
    """
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Forwarder) as server:
        server.behind = os.environ["AWS_ENDPOINT_URL"].removeprefix("http://")
        server.intercept = intercept
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()

"""moto's S3 server on loopback, and a proxy that can delay or refuse the requests to it."""

import contextlib
import http.client
import http.server
import json
import os
import socket
import subprocess
import sys
import threading
from concurrent import futures

import pytest
from processes import until

from pipeline.storage import buckets, claims, locate


@contextlib.contextmanager
def running():
    """Start the server, make s3:// lead to it, and yield a file system for it."""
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
            s3fs.S3FileSystem.clear_instance_cache()  # They hold an earlier server's port.
            yield s3fs.S3FileSystem(use_listings_cache=False)
        finally:
            server.kill()


class _Proxy(http.server.ThreadingHTTPServer):
    request_queue_size = 64  # Jobs open 32 connections at once.


class _Forwarder(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # Expect: 100-continue needs it.

    def do_GET(self):
        del self.headers["Expect"]
        self.close_connection = True
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.watch(self.headers, body)
        if answer := self.server.intercept(self.command, self.path):
            status, code = answer
            headers = [("Connection", "close")]
            body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            body = code if isinstance(code, bytes) else body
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
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET


@contextlib.contextmanager
def proxy(intercept, watch=lambda headers, body: None):
    """Yield an endpoint that passes each request on, unless `intercept(method, path)` answers it.

    An answer is a status and an error code, or a status and the bytes of a body. With the status
    None, the connection is dropped. `watch` sees each request first.
    """
    with _Proxy(("127.0.0.1", 0), _Forwarder) as server:
        server.behind = os.environ["AWS_ENDPOINT_URL"].removeprefix("http://")
        server.intercept, server.watch = intercept, watch
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def http_address(out):
    return out.replace("s3:/", os.environ["AWS_ENDPOINT_URL"])


@contextlib.contextmanager
def killed(is_fatal):
    """Act as if the job were killed at the first write for which `is_fatal(method, key)` is true.

    Neither that write nor any later one reaches the store. The list that is yielded is empty until
    this has happened.
    """
    dead = []

    def mortal(name):
        real = getattr(buckets.S3Bucket, name)

        def method(folder, key, *rest):
            keys = list(key) if name == "remove" else [key]
            for each in keys:  # A batch of removals is not atomic.
                if dead or ("beat-" not in each and is_fatal(name, f"{folder}/{each}")):
                    dead.append(True)
                    raise RuntimeError("killed")
                real(folder, [each] if name == "remove" else each, *rest)

        return method

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(OSError, RuntimeError):
        for name in ("put", "copy", "remove"):
            patch.setattr(buckets.S3Bucket, name, mortal(name))
        yield dead


@contextlib.contextmanager
def late_claim(folder):
    """Start to claim the folder, and hold up the claim's first PUT request.

    Yield a function that lets the request through and returns the lease.
    """
    sent, go_on = threading.Event(), threading.Event()

    def delay(method, _):
        if method == "PUT" and not sent.is_set():
            sent.set()
            go_on.wait(60)

    with proxy(delay) as endpoint, futures.ThreadPoolExecutor() as pool:
        late = pool.submit(claims.Lease, locate(folder, options={"endpoint_url": endpoint}))
        assert sent.wait(60)
        try:
            yield lambda: go_on.set() or late.result()
        finally:
            go_on.set()


def make_public(s3, bucket):
    """Let anyone read the bucket's objects over plain HTTP."""
    name = bucket.removeprefix("s3://")
    rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
    rule["Resource"] = f"arn:aws:s3:::{name}/*"
    policy = json.dumps({"Statement": [rule], "Version": "2012-10-17"})
    s3.call_s3("put_bucket_policy", Bucket=name, Policy=policy)

"""MinIO's S3 server on loopback, with a second address at which every request is delayed."""

import contextlib
import http.client
import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fsspec

BUCKET = "s3://benchmark"
_LOOPBACK = "127.0.0.1"
_PROXIES = 4  # processes, so that none is held up by Python's lock
_PATIENCE = 60  # seconds
# Clients wait for each reply, so the start of a request is always the start of a read.
_REQUESTS = b"GET /", b"HEAD /", b"PUT /", b"POST /", b"DELETE /"


@contextlib.contextmanager
def running(minio: str, folder: Path, delay: float) -> Iterator[str]:
    """Serve an empty bucket from `folder`, and yield the endpoint that adds `delay` seconds.

    From then on, s3:// in this process leads straight to the server, and nowhere else.
    """
    with socket.create_server((_LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    user, password = "benchmark", secrets.token_hex(16)
    _aim_clients(f"http://{_LOOPBACK}:{port}", user, password)
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "MINIO_ROOT_USER": user,
        "MINIO_ROOT_PASSWORD": password,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",  # or it would ask its makers for the latest version
    }
    # --no-compat spares it the MD5 of each object, on cores that it shares with its clients.
    options = ["--quiet", "--no-compat", "--address", f"{_LOOPBACK}:{port}"]
    with contextlib.ExitStack() as stack:
        command = [minio, "server", *options, str(folder / "objects")]
        _wait_for(stack.enter_context(_process(command, env=env, stdout=sys.stderr)), port)
        listener = stack.enter_context(socket.create_server((_LOOPBACK, 0), backlog=1024))
        proxy = [__file__, listener.fileno(), port, delay]
        for _ in range(_PROXIES):
            command = [sys.executable, *map(str, proxy)]
            stack.enter_context(_process(command, pass_fds=[listener.fileno()]))
        fsspec.filesystem("s3").mkdir(BUCKET)
        yield f"http://{_LOOPBACK}:{listener.getsockname()[1]}"


def _aim_clients(endpoint: str, user: str, password: str) -> None:
    """Replace the user's AWS settings, and turn off every look-up of credentials."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=endpoint,
        AWS_ACCESS_KEY_ID=user,
        AWS_SECRET_ACCESS_KEY=password,
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        no_proxy=_LOOPBACK,
    )


@contextlib.contextmanager
def _process(command: list[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def _wait_for(server: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + _PATIENCE
    while server.poll() is None and time.monotonic() < deadline:
        connection = http.client.HTTPConnection(_LOOPBACK, port, timeout=_PATIENCE)
        with contextlib.suppress(OSError), contextlib.closing(connection):
            connection.request("GET", "/minio/health/cluster")
            if connection.getresponse().status == 200:
                return
        time.sleep(0.05)
    raise SystemExit("MinIO did not start.")


def _forward(source: socket.socket, target: socket.socket, delay: float) -> None:
    view = memoryview(buffer := bytearray(2**20))
    with contextlib.suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while size := source.recv_into(buffer):
            if delay and buffer.startswith(_REQUESTS, 0, size):
                time.sleep(delay)
            target.sendall(view[:size])
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def _serve(client: socket.socket, port: int, delay: float) -> None:
    with client, socket.create_connection((_LOOPBACK, port)) as server:
        replies = threading.Thread(target=_forward, args=(server, client, 0), daemon=True)
        replies.start()
        _forward(client, server, delay)
        replies.join()


def _proxy(descriptor: int, port: int, delay: float) -> None:
    """Pass the connections of an inherited socket on to `port`, and hold back each request."""
    with socket.socket(fileno=descriptor) as listener:
        while True:
            client, _ = listener.accept()
            threading.Thread(target=_serve, args=(client, port, delay), daemon=True).start()


if __name__ == "__main__":
    _proxy(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))

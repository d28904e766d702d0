"""A Dask preload for the schedulers and workers that we start. It keeps their pages private.

TLS does not cover Dask's HTTP ports, and any account on the machine can connect to loopback. The
pages there show paths, logs, exceptions and call stacks, so other accounts are turned away.
"""

import os
import sys
from pathlib import Path
from typing import Any

import dask.config

from pipeline.redaction import protect_logs


def preloads(role: str, given: Any = None) -> list[str]:
    """This module, after the preloads that the user has `given` or has configured for `role`."""
    own = given or dask.config.get(f"distributed.{role}.preload")
    return [*([own] if isinstance(own, str) else own), __name__]


def dask_setup(server: Any) -> None:
    """Dask calls this as the scheduler or worker starts."""
    protect_logs()
    if sys.platform != "linux":
        return
    serve = server.http_server.handle_stream

    def serve_owner(stream: Any, address: Any) -> None:
        if _peer_accounts(address[1], stream.socket.getsockname()[1]) <= {0, os.geteuid()}:
            serve(stream, address)
        else:
            stream.close()

    server.http_server.handle_stream = serve_owner


def _peer_accounts(peer_port: int, own_port: int) -> set[int]:
    """The user ids of this machine's sockets that connect the two ports. Linux lists them."""
    ends = f":{peer_port:04X}", f":{own_port:04X}"
    return {
        int(columns[7])
        for table in Path("/proc/net").glob("tcp*")
        for columns in map(str.split, table.read_text().splitlines()[1:])
        if columns[1].endswith(ends[0]) and columns[2].endswith(ends[1])
    }

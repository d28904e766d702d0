"""A Dask preload that keeps the HTTP pages of our schedulers and workers private.

TLS does not cover Dask's HTTP ports, and any account on the machine can connect to loopback. The
pages there show paths, logs, exceptions and call stacks, so other accounts are turned away. This is
a preload because a plugin can be registered only after the scheduler has begun to serve its pages.
"""

import os
import sys
from pathlib import Path
from typing import Any

import dask.config

from pipeline.internals.http_connections import filter_connections
from pipeline.redaction import protect_logs

_ROOT = 0


def preloads(role: str, given: Any = None) -> list[str]:
    """The preloads that the user has `given` or configured for `role`, followed by this module."""
    own = given or dask.config.get(f"distributed.{role}.preload")
    return [*([own] if isinstance(own, str) else own), __name__]


def dask_setup(server: Any) -> None:
    """Redact the logs and guard the HTTP port. Dask calls this as a scheduler or worker starts."""
    protect_logs()
    if sys.platform == "linux":
        filter_connections(server, _is_from_owner)


def _is_from_owner(peer_port: int, own_port: int) -> bool:
    """Whether no local account other than ours or root's has made this connection."""
    return _peer_user_ids(peer_port, own_port) <= {_ROOT, os.geteuid()}


def _peer_user_ids(peer_port: int, own_port: int) -> set[int]:
    """The owners of the local sockets that connect the two ports, from Linux's socket tables."""
    ends = f":{peer_port:04X}", f":{own_port:04X}"
    return {
        int(columns[7])
        for table in Path("/proc/net").glob("tcp*")
        for columns in map(str.split, table.read_text().splitlines()[1:])
        if columns[1].endswith(ends[0]) and columns[2].endswith(ends[1])
    }

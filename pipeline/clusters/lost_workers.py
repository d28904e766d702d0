"""What a local cluster that we start does when one of its workers dies."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import dask.config
from distributed import Client, SchedulerPlugin

from pipeline.internals.client_connections import drop_connections

_TIMEOUT_SETTING = "distributed.deploy.lost-worker-timeout"
_NEVER = "3650d"
# A request that looked the worker up just before it left must have begun to connect by then.
_SECONDS_BEFORE_DROPPING = 0.05

_lock = threading.Lock()
_open_clusters = 0
_users_timeout: Any = None


@contextlib.contextmanager
def waiting_for_restarts() -> Iterator[None]:
    """Within this block, a cluster waits for a dead worker for as long as its restart takes.

    By default a `LocalCluster` gives a worker up for good if it is absent 15 s after any of its
    deaths, even while its nanny is restarting it. Dask reads that timeout from the process's
    configuration at each death. So it is lifted until the last of our clusters has closed, in
    whichever order they close.
    """
    global _open_clusters, _users_timeout
    with _lock:
        _open_clusters += 1
        if (timeout := dask.config.get(_TIMEOUT_SETTING)) != _NEVER:
            _users_timeout = timeout
        dask.config.set({_TIMEOUT_SETTING: _NEVER})
    try:
        yield
    finally:
        with _lock:
            _open_clusters -= 1
            if not _open_clusters and dask.config.get(_TIMEOUT_SETTING) == _NEVER:
                dask.config.set({_TIMEOUT_SETTING: _users_timeout})


class DropConnections(SchedulerPlugin):
    """Stops a client from trying to fetch results from a worker that has left.

    The scheduler must run in the client's process, as that of a local cluster does.
    """

    def __init__(self, client: Client) -> None:
        self._client = client

    def remove_worker(self, scheduler: Any, worker: str, **details: Any) -> None:
        if self._client.status == "running" and (loop := self._client.loop):
            arguments = drop_connections, self._client, worker
            loop.add_callback(loop.call_later, _SECONDS_BEFORE_DROPPING, *arguments)

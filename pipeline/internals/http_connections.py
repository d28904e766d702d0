"""Filters the connections to the HTTP port of a Dask scheduler or worker.

This replaces `handle_stream` on the Tornado server in the undocumented attribute `http_server`.
Dask can be configured with further routes, but has no hook that runs before every request, and
Bokeh's pages and web sockets do not go through those routes at all.
"""

from collections.abc import Callable
from typing import Any


def filter_connections(server: Any, is_allowed: Callable[[int, int], bool]) -> None:
    """Close each new connection unless `is_allowed(peer_port, own_port)` is true."""
    handle_stream = server.http_server.handle_stream

    def handle_if_allowed(stream: Any, address: Any) -> None:
        if is_allowed(address[1], stream.socket.getsockname()[1]):
            handle_stream(stream, address)
        else:
            stream.close()

    server.http_server.handle_stream = handle_if_allowed

"""Drops a Dask client's connections to one worker.

This calls `remove` on `Client.rpc`, the client's undocumented connection pool. A client that
fetches results directly keeps trying to reach a dead worker until its connect timeout of 30 s.
Dask offers no public way to cancel that, and a shorter timeout would also fail busy workers.
"""

from typing import Any


def drop_connections(client: Any, address: str) -> None:
    """Close the connections to `address`, and abort attempts to make one.

    This must be called on the client's event loop.
    """
    client.rpc.remove(address)

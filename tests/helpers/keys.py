"""Connecting to a test's cluster, with its throw-away keys and without them."""

import asyncio
import ssl
import tempfile
from pathlib import Path

from distributed import Security
from distributed.core import rpc

from pipeline.clusters.workers import list_workers

_FOLDER = tempfile.TemporaryDirectory()


def tls_flags(security):
    """Return the options that `pipeline` and `dask worker` need to join the cluster."""
    folder = Path(tempfile.mkdtemp(dir=_FOLDER.name))
    cert, key = folder / "cert.pem", folder / "key.pem"
    cert.write_text(security.tls_client_cert)
    key.write_text(security.tls_client_key)
    return ["--tls-ca-file", str(cert), "--tls-cert", str(cert), "--tls-key", str(key)]


def is_answered(address, **connection):
    async def ask():
        async with rpc(address, connection_args=connection, timeout=0.5) as server:
            return await server.identity()

    try:
        return "type" in asyncio.run(ask())
    except OSError:
        return False


def assert_needs_its_keys(client):
    """Check that the scheduler and each worker and nanny answer only to the cluster's keys."""
    workers = list_workers(client)
    addresses = [client.scheduler.address, *workers, *(w["nanny"] for w in workers.values())]
    # These two trust the server, so that it is the server that turns them away.
    no_keys = ssl.create_default_context(cadata=client.security.tls_ca_file)
    no_keys.check_hostname = False
    other_keys = Security.temporary()
    other_keys.tls_ca_file = client.security.tls_ca_file
    for address in addresses:
        assert address.startswith("tls://127.0.0.1:")
        assert is_answered(address, **client.security.get_connection_args("client"))
        assert not is_answered(address.replace("tls://", "tcp://"))
        assert not is_answered(address, ssl_context=no_keys)
        assert not is_answered(address, **other_keys.get_connection_args("client"))

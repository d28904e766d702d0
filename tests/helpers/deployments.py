"""What a user sets up around a cluster: certificates, networks, a scheduler and MPI."""

import contextlib
import subprocess
import uuid

import pytest
from processes import dask, python


def write_certificates():
    """Write a new authority, certificate and key here, and return the options that name them."""
    trustme = pytest.importorskip("trustme")
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path("ca.pem")
    issued.cert_chain_pems[0].write_to_path("cert.pem")
    issued.private_key_pem.write_to_path("key.pem")
    return "--tls-ca-file ca.pem --tls-cert cert.pem --tls-key key.pem".split()


@contextlib.contextmanager
def joined_networks():
    """Make two network namespaces that are joined to each other and to nothing else.

    For each, yield the words that run a command in it, and its address.
    """
    names = [f"halo-{uuid.uuid4().hex[:8]}" for _ in range(2)]

    def ip(command, check=True):
        return subprocess.run(["ip", *command.split()], check=check, capture_output=True)

    try:
        try:
            for name in names:
                ip(f"netns add {name}")
            ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"needs the right to make network namespaces: {error}")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} address add 192.0.2.{number}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield [(("ip", "netns", "exec", name), f"192.0.2.{n}") for n, name in enumerate(names, 1)]
    finally:
        for name in names:
            with contextlib.suppress(OSError):
                ip(f"netns delete {name}", check=False)


def scheduler(host, *more, **options):
    """Run a scheduler, which writes its address to s.json, for the length of a `with` block."""
    where = ("--host", host, "--port", 0, "--dashboard-address", "127.0.0.1:0")
    return dask("scheduler", "--scheduler-file", "s.json", *where, *more, **options)


def run_under_mpi(ranks, *words):
    """Run a `pipeline` command under mpirun, even as root and with more ranks than cores."""
    lenient = {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    }
    before = ("mpirun", "-n", str(ranks))
    return python("-m", "pipeline", *words, "--cluster", "mpi", before=before, **lenient)

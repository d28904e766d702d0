"""An extra worker, named "guest", that joins a test's cluster from a process of its own."""

import os
import shutil
import time
from pathlib import Path

from keys import tls_flags
from processes import dask

import pipeline as pl
from pipeline.clusters.workers import list_workers


def guest_worker(client, **options):
    """Run the worker for the length of a `with` block, which is given its process."""
    own = ("--host", "127.0.0.1", "--nthreads", 1, "--no-nanny", "--no-dashboard")
    keys = tls_flags(client.security)
    return dask("worker", client.scheduler.address, *own, *keys, "--name", "guest", **options)


def guest_address(client):
    """Wait until the guest has joined a cluster of one worker, and return its address."""
    client.wait_for_workers(2, timeout=60)
    workers = list_workers(client)
    return next(address for address, about in workers.items() if about["name"] == "guest")


def another_package(folder, version):
    """Return options for a worker that imports the wrong `pipeline` from `folder`.

    It finds that version of this package, or an unrelated package if `version` is None.
    """
    if version:
        shutil.copytree(Path(pl.__file__).parent, folder / "pipeline")
        (folder / "pipeline/_version.py").write_text(f"__version__ = {version!r}")
    else:
        (folder / "pipeline").mkdir()
        (folder / "pipeline/__init__.py").touch()
    return {
        "cwd": folder,
        "PYTHONPATH": os.pathsep.join([str(folder), os.getenv("PYTHONPATH", "")]),
    }


def noting_pid(folder):
    """Return a slow function for `map` that leaves a file named after each process that runs it."""

    def function(block):
        (folder / f"pid-{os.getpid()}").touch()
        time.sleep(0.02)
        return block

    return function

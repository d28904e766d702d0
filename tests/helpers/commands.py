"""Run the `pipeline` command in a process of its own."""

import contextlib
import subprocess
import sys

import psutil
import zarr
from processes import until


@contextlib.contextmanager
def busy_command(folder, *words):
    """Start a long job and wait for its first chunks. Yield its process and that one's children."""
    array = zarr.create_array(folder / "in.zarr", shape=(9000, 9000), chunks=(300, 300), dtype="u1")
    array.with_config({"write_empty_chunks": True})[0, 0] = 0  # An empty store would warn.
    words = [*words, "--device", "cpu", "--tile", "300"]
    with subprocess.Popen(
        [sys.executable, "-m", "pipeline", *words],
        cwd=folder,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as job:
        try:
            until(lambda: list(folder.glob(".*.partial/array/c/1/*")) or job.poll() is not None)
            yield job, psutil.Process(job.pid).children(recursive=True)
        finally:
            job.kill()

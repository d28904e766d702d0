"""Other processes for tests: scripts, schedulers and workers, all on this machine."""

import contextlib
import os
import subprocess
import sys
import time


def python(*arguments, before=(), **environment):
    command = [*before, sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | environment, text=True, capture_output=True, timeout=200
    )


@contextlib.contextmanager
def dask(*arguments, before=(), cwd=None, **environment):
    """The `dask` command, running for as long as the block does."""
    command = [*before, sys.executable, "-m", "dask", *map(str, arguments)]
    process = subprocess.Popen(command, env=os.environ | environment, cwd=cwd)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)

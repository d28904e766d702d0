"""Other processes for tests: scripts, schedulers and workers, all on this machine."""

import contextlib
import os
import subprocess
import sys
import time

import psutil


def python(*arguments, before=(), **environment):
    """Run Python to its end. `before` is a command that wraps it, such as `unshare`."""
    command = [*before, sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | environment, text=True, capture_output=True, timeout=200
    )


@contextlib.contextmanager
def dask(*arguments, before=(), cwd=None, **environment):
    """Run the `dask` command for the length of a `with` block."""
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
    """Wait until `condition()` is true, and fail if that takes too long."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)


def kill_after_checkpoints(words, work):
    """Start a `pipeline` command, and kill it once its journal in `work` has three checkpoints."""
    process = subprocess.Popen([sys.executable, "-m", "pipeline", *map(str, words)])
    until(lambda: sum(path.read_text().count('"state"') for path in work.glob("done-*")) > 2)
    process.kill()
    process.wait()


def are_gone(processes):
    """Tell whether all these psutil processes have ended."""

    def is_gone(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(is_gone, processes))

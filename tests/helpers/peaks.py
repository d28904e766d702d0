"""The peak memory of an action."""

import ctypes
import re
import sys
import time
import tracemalloc
from pathlib import Path

import pytest

import pipeline as pl


def _bytes(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_of(action):
    """Return the most bytes that the action adds to this process, and its `PipelineError` if any.

    The figure is the kernel's, so it includes what C libraries allocate.
    """
    if sys.platform != "linux":
        pytest.skip("reads the peak from /proc")
    ctypes.CDLL(None).malloc_trim(0)  # Otherwise the reuse of freed memory would not show.
    Path("/proc/self/clear_refs").write_text("5")
    before, error = _bytes("VmRSS"), None
    try:
        action()
    except pl.PipelineError as raised:
        error = raised
    return _bytes("VmHWM") - before, error


def cheaply(action):
    """Return the action's result, and fail if Python used 20 MB or 10 s of CPU time for it."""
    started = time.process_time()
    tracemalloc.start()
    try:
        return action()
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 20e6 and time.process_time() - started < 10

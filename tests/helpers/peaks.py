"""The peak memory of an action, as the kernel counts it, so with what C libraries allocate."""

import ctypes
import re
import sys
from pathlib import Path

import pytest

import pipeline as pl


def _bytes(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_of(action):
    """How many bytes it adds to this process at most, and the `PipelineError` that ends it."""
    if sys.platform != "linux":
        pytest.skip("reads the peak from /proc")
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory could be used again unseen
    Path("/proc/self/clear_refs").write_text("5")
    before, error = _bytes("VmRSS"), None
    try:
        action()
    except pl.PipelineError as raised:
        error = raised
    return _bytes("VmHWM") - before, error

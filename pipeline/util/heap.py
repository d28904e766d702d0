"""Host memory: scratch stays in the C heap for reuse, and tiles go straight back to the system."""

import contextlib
import ctypes
import functools
import math
import mmap
import platform
from typing import Any

import numpy as np

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_REUSED = 32 * 2**20  # bytes
_SMALLEST_MAPPED = 2**20


@functools.cache
def reuse_freed_memory() -> None:
    """Fresh pages cost more than filtering or decoding what is put in them.

    glibc moves to these limits by itself once a program frees an array of this size, but not
    before, and never in a Dask worker, whose nanny fixes them far lower.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_REUSED)


def unpooled(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    """An empty array outside the heap, where each thread would keep the most that it ever held."""
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST_MAPPED or not hasattr(mmap, "MADV_HUGEPAGE"):
        return np.empty(shape, dtype)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)

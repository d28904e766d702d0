"""Controls how host memory is allocated.

Scratch arrays stay in the C heap for reuse, while the memory of tiles goes back to the system.
"""

import contextlib
import ctypes
import functools
import math
import mmap
import platform
from typing import Any

import numpy as np

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
LARGEST_REUSED = 32 * 2**20  # bytes
_SMALLEST_MAPPED = 2**20


@functools.cache
def reuse_freed_memory() -> None:
    """Make glibc keep freed arrays of up to 32 MiB for reuse.

    Faulting in fresh pages costs more than filtering or decoding the pixels in them. glibc raises
    its thresholds this far by itself, but only after the program has freed such an array. In a Dask
    worker it never does, because the nanny fixes them far lower.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, LARGEST_REUSED)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * LARGEST_REUSED)


def return_freed_memory() -> None:
    """Give the system what the threads have kept for reuse, before other work needs the room."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def unpooled(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    """Allocate an empty array whose memory goes back to the system as soon as it is freed.

    In the heap, each thread's arena would stay as large as it had ever been.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST_MAPPED or not hasattr(mmap, "MADV_HUGEPAGE"):
        return np.empty(shape, dtype)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)

"""Keep the C heap from handing each freed buffer back to the system."""

import ctypes
import functools
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
LARGEST_REUSED = 32 * 2**20  # bytes


@functools.cache
def reuse_freed_memory() -> None:
    """Fresh pages cost more than filtering or decoding what is put in them.

    glibc moves to these limits by itself once a program frees an array of this size, but not
    before, and never in a Dask worker, whose nanny fixes them far lower.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, LARGEST_REUSED)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * LARGEST_REUSED)

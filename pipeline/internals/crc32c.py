"""Computes a CRC-32C while other threads run.

google-crc32c releases the GIL only for `bytes`, so summing a chunk that lies in pinned memory or
in a memoryview stalls every thread of a worker. This calls the C library that its Linux and macOS
wheels link to, through ctypes, which releases the GIL for any buffer.
"""

import ctypes
import functools
import sys
from typing import Any

import numpy as np

_WORTH_RELEASING = 2**20  # bytes; for fewer, the wait to get the GIL back is longer than the sum


def crc32c(data: Any) -> int:
    """The checksum of a contiguous buffer."""
    import google_crc32c

    array = np.frombuffer(data, np.uint8)
    if array.size < _WORTH_RELEASING or sys.platform == "win32":
        return int(google_crc32c.value(array))
    return int(_native()(array.ctypes.data, array.size))


@functools.cache
def _native() -> Any:
    from google_crc32c import _crc32c

    prototype = ctypes.CFUNCTYPE(ctypes.c_uint32, ctypes.c_void_p, ctypes.c_size_t)
    return prototype(("crc32c_value", ctypes.CDLL(_crc32c.__file__)))

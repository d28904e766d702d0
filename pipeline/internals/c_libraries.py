"""Finds the C libraries inside numcodecs, imagecodecs and google-crc32c.

Those packages take one chunk for each Python call, and google-crc32c holds the GIL meanwhile. Their
extension modules contain or link to c-blosc, zstd, libdeflate and crc32c, whose own interfaces are
public and stable. Only the way to them is private.
"""

import ctypes
import functools
import importlib

_MODULES = {
    "blosc": "numcodecs.blosc",
    "ZSTD": "numcodecs.zstd",
    "libdeflate": "imagecodecs._deflate",
    "crc32c": "google_crc32c._crc32c",
}


@functools.cache
def function(name: str) -> int:
    """The address of a C function, or 0 in a build that does not export it, as on Windows."""
    try:
        module = importlib.import_module(_MODULES[name.partition("_")[0]])
        return ctypes.cast(ctypes.CDLL(module.__file__)[name], ctypes.c_void_p).value or 0
    except (ImportError, AttributeError):
        return 0

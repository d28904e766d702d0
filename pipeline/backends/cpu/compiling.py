"""The decorators that compile the CPU loops with Numba."""

import functools
import hashlib
import sys
from collections.abc import Callable
from importlib import resources
from typing import Any

import numba

from pipeline.core.primitives import MODES
from pipeline.internals.numba_cache import enable_cache
from pipeline.internals.numba_refcounts import njit_without_refcounts

# Numba's type hints lack some options, and do not accept NumPy's scalars as Python numbers.
_njit: Callable[..., Any] = numba.njit

# Compiles a small function that the loops call for each row. It is inlined, and may not allocate.
helper = njit_without_refcounts(error_model="numpy", forceinline=True)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a loop that releases the GIL, and cache its code on disk where that is possible."""
    loop: Callable[..., Any] = _njit(nogil=True, error_model="numpy")(function)
    enable_cache(loop, _code_version())
    return loop


@functools.cache
def _code_version() -> str:
    """Identify everything that decides a loop's code, apart from its signature and the CPU."""
    files = sorted(resources.files(__package__).iterdir(), key=lambda file: file.name)
    text = b"".join(file.read_bytes() for file in files if file.name.endswith(".py"))
    return f"{hashlib.sha256(text).hexdigest()} {numba.__version__} {sys.version} {MODES}"

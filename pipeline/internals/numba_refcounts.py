"""Compiles a Numba function that does not count references to its arrays.

This passes the private option `_nrt=False`. Counting takes atomic operations on every call, which
cost more than the work of a function that runs once for each row. No public option turns it off.
"""

from collections.abc import Callable
from typing import Any


def njit_without_refcounts(**options: Any) -> Callable[[Any], Callable[..., Any]]:
    """Like `numba.njit(**options)`, for a function that allocates no arrays."""
    import numba

    njit: Callable[..., Callable[[Any], Callable[..., Any]]] = numba.njit
    return njit(_nrt=False, **options)

"""Numba's compiler, with a disk cache that cannot hand out the wrong code.

Numba's own keeps an index of numbered files, written one after the other with no lock. A full disk
or two processes can leave it pointing at another filter's code, and it watches only one source
file. Here a file is named after everything that decides what is in it.
"""

import contextlib
import functools
import hashlib
import pickle
import sys
import uuid
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any

import numba

from pipeline.core.primitives import MODES

# Numba's hints lack some options, and describe NumPy's scalars as no Python number.
_njit: Callable[..., Any] = numba.njit
# For what is called once a row: counting references to its arrays would cost more than its work.
helper: Callable[[Any], Callable[..., Any]] = _njit(
    error_model="numpy", _nrt=False, forceinline=True
)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Releases the GIL. Uncached if no folder can be written, or Numba's cache has changed."""
    loop = _njit(nogil=True, error_model="numpy")(function)
    with contextlib.suppress(RuntimeError, AttributeError, ImportError):
        from numba.core.caching import FunctionCache

        cache: Any = FunctionCache(function)
        if hasattr(cache, "_cache_file"):
            cache._cache_file = _Files(Path(cache.cache_path), function.__name__)
            loop._cache = cache
    result: Callable[..., Any] = loop
    return result


class _Files:
    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name

    def load(self, key: object) -> Any:
        try:
            stored = self._path(key).read_bytes()
        except OSError:
            return None
        whole = hashlib.sha256(stored[32:]).digest() == stored[:32]
        return pickle.loads(stored[32:]) if whole else None

    def save(self, key: object, code: object) -> None:
        from numba.core.serialize import dumps

        stored, temporary = dumps(code), self._folder / f"{uuid.uuid4().hex}.tmp"
        with contextlib.suppress(OSError):
            try:
                temporary.write_bytes(hashlib.sha256(stored).digest() + stored)
                temporary.replace(self._path(key))
            finally:
                temporary.unlink(missing_ok=True)

    def flush(self) -> None:
        """There is no index to empty."""

    def _path(self, key: object) -> Path:
        digest = hashlib.sha256(f"{_sources()} {key!r}".encode()).hexdigest()
        return self._folder / f"{self._name}-{digest[:32]}.nbc"


@functools.cache
def _sources() -> str:
    folder = resources.files(__package__)
    text = b"".join((folder / f"{name}.py").read_bytes() for name in ("loops", "vectors"))
    return f"{hashlib.sha256(text).hexdigest()} {numba.__version__} {sys.version} {MODES}"

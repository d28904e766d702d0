"""Gives a Numba function a disk cache that is safe under concurrent processes.

Numba's `cache=True` writes an index and numbered data files one after the other, with no lock. A
full disk or a second process can leave the index pointing at the code for another signature. It
also watches only the function's own source file. Numba's settings choose the folder but not how it
is written, so this sets the dispatcher's private `_cache`, and that cache's private `_cache_file`.
"""

import contextlib
import hashlib
import pickle
import uuid
from pathlib import Path
from typing import Any

_CHECKSUM_BYTES = 32


def enable_cache(dispatcher: Any, version: str) -> None:
    """Cache a function that `numba.njit` has returned. Code of another `version` is never loaded.

    The function stays uncached if no folder can be written, or if Numba's cache has changed.
    """
    with contextlib.suppress(RuntimeError, AttributeError, ImportError):
        from numba.core.caching import FunctionCache
        from numba.core.serialize import dumps

        cache: Any = FunctionCache(dispatcher.py_func)
        if hasattr(cache, "_cache_file"):
            name = dispatcher.py_func.__name__
            cache._cache_file = _CacheFiles(Path(cache.cache_path), name, version, dumps)
            dispatcher._cache = cache


class _CacheFiles:
    """Stands in for Numba's `IndexDataCacheFile`, and needs no index.

    Each file is named after everything that decides its contents. It starts with a checksum, and is
    renamed into place once it is complete.
    """

    def __init__(self, folder: Path, name: str, version: str, dumps: Any) -> None:
        self._folder, self._name, self._version, self._dumps = folder, name, version, dumps

    def load(self, key: object) -> Any:
        try:
            stored = self._path(key).read_bytes()
        except OSError:
            return None
        checksum, pickled = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        return pickle.loads(pickled) if hashlib.sha256(pickled).digest() == checksum else None

    def save(self, key: object, code: object) -> None:
        pickled, temporary = self._dumps(code), self._folder / f"{uuid.uuid4().hex}.tmp"
        with contextlib.suppress(OSError):
            try:
                temporary.write_bytes(hashlib.sha256(pickled).digest() + pickled)
                temporary.replace(self._path(key))
            finally:
                temporary.unlink(missing_ok=True)

    def flush(self) -> None:
        """Do nothing, since there is no index to empty."""

    def _path(self, key: object) -> Path:
        digest = hashlib.sha256(f"{self._version} {key!r}".encode()).hexdigest()
        return self._folder / f"{self._name}-{digest[:32]}.nbc"

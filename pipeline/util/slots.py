"""Bounded caches whose caller decides whether and when to fill an entry."""

import functools
from typing import Any


def recent_slots(count: int) -> "functools._lru_cache_wrapper[list[Any]]":
    """Return a function that gives a list for each key. The `count` most recently used are kept."""
    return functools.lru_cache(count)(lambda *key: [])

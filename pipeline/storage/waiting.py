"""Threads that only wait for a remote store, so that few cores still make many requests."""

import functools
import os
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

AT_ONCE = 32


@functools.cache
def pool() -> futures.ThreadPoolExecutor:
    return futures.ThreadPoolExecutor(AT_ONCE, "pipeline-request")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.cache_clear)


def for_each(action: Callable[[T], R], items: Iterable[T], *, remote: bool) -> list[R]:
    """`action` may not call this in turn. None is still at work when this fails."""
    items = list(items)
    if not remote or len(items) < 2:
        return list(map(action, items))
    started = [pool().submit(action, item) for item in items]
    try:
        return [each.result() for each in started]
    finally:
        futures.wait([each for each in started if not each.cancel()])

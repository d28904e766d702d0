"""A thread pool for requests to remote stores, so that few cores can keep many in flight."""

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
    """Map `action` over `items`, in the pool if they are `remote`.

    `action` must not call this function, or the pool could deadlock. If one call fails, the others
    are cancelled or awaited before the error is raised.
    """
    items = list(items)
    if not remote or len(items) < 2:
        return list(map(action, items))
    started = [pool().submit(action, item) for item in items]
    try:
        return [each.result() for each in started]
    finally:
        futures.wait([each for each in started if not each.cancel()])

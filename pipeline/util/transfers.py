"""How much of a read or a write is done, while it is still under way.

All of a worker's threads share a slow disk or network, so their batches end together, and often
only after a good part of the job. The code that moves the bytes therefore calls `watch`.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_thread = threading.local()


class Transfer:
    """The read or write of one batch. Any thread may ask for its `share`."""

    def __init__(self) -> None:
        self._parts: list[tuple[Callable[[], float], float]] = []

    @property
    def share(self) -> float:
        return min(sum(count() / total for count, total in self._parts.copy()), 1)

    @contextlib.contextmanager
    def in_this_thread(self) -> Iterator[None]:
        outer, _thread.parts = getattr(_thread, "parts", None), self._parts
        try:
            yield
        finally:
            _thread.parts = outer


def watch(count: Callable[[], float], total: float) -> None:
    """Add a part to this thread's transfer, which has `total` files or requests in all its parts.

    `count` returns how many of this part's are done.
    """
    if (parts := getattr(_thread, "parts", None)) is not None and total:
        parts.append((count, total))


def watched(action: Callable[[T], R], total: int) -> Callable[[T], R]:
    """Return `action` such that each call, in any thread, counts as one of `total` requests."""
    requests: list[list[float]] = []  # each holds the share that is done of one request
    watch(lambda: sum(share for (share,) in requests.copy()), total)

    def call(item: T) -> R:
        _thread.request = request = [0.0]
        requests.append(request)
        try:
            return action(item)
        finally:
            _thread.request, request[0] = None, 1

    return call


def has_received(share: float) -> None:
    """Note how much has arrived of the `watched` request that this thread is making, if any."""
    if request := getattr(_thread, "request", None):
        request[0] = max(request[0], min(share, 1))

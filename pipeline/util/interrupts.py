"""Python drops an interrupt that arrives inside a finaliser, and Dask runs one for every task."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def keeping_interrupts() -> Iterator[Callable[[], None]]:
    """Gives a function that raises `KeyboardInterrupt` if one has been dropped."""
    if threading.current_thread() is not threading.main_thread():  # no other is interrupted
        yield lambda: None
        return
    before, dropped = sys.unraisablehook, threading.Event()

    def hear(unraisable: Any) -> None:
        if issubclass(unraisable.exc_type, KeyboardInterrupt):
            dropped.set()
        else:
            before(unraisable)

    def check() -> None:
        if dropped.is_set():
            raise KeyboardInterrupt

    sys.unraisablehook = hear
    try:
        yield check
    finally:
        sys.unraisablehook = before

"""Recovers interrupts that Python drops.

Python ignores a `KeyboardInterrupt` that is raised inside a finaliser, and Dask runs a finaliser
for every task. Such exceptions are passed to `sys.unraisablehook`, where they can be noted.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def keeping_interrupts() -> Iterator[Callable[[], None]]:
    """Yield a function that raises `KeyboardInterrupt` if one was dropped within this block."""
    if threading.current_thread() is not threading.main_thread():  # Only that one gets signals.
        yield lambda: None
        return
    previous_hook, dropped = sys.unraisablehook, threading.Event()

    def note_interrupt(unraisable: Any) -> None:
        if issubclass(unraisable.exc_type, KeyboardInterrupt):
            dropped.set()
        else:
            previous_hook(unraisable)

    def check() -> None:
        if dropped.is_set():
            raise KeyboardInterrupt

    sys.unraisablehook = note_interrupt
    try:
        yield check
    finally:
        sys.unraisablehook = previous_hook

"""Moves an interrupt from a moment at which it would be lost, or do harm, to a safe one."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def keeping_interrupts() -> Iterator[Callable[[], None]]:
    """Yield a function that raises `KeyboardInterrupt` if one was dropped within this block.

    Python ignores a `KeyboardInterrupt` that is raised inside a finaliser, and Dask runs one for
    every task. Such exceptions are passed to `sys.unraisablehook`, where they can be noted.
    """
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


@contextlib.contextmanager
def deferring_interrupts() -> Iterator[None]:
    """Let a short block finish, and only then handle a SIGINT that has arrived within it."""
    handler, arrived = signal.getsignal(signal.SIGINT), list[Any]()
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda *given: arrived.append(given))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(*arrived[0])

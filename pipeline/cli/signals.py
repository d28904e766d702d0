"""Ctrl-C, SIGTERM and SIGHUP all stop a command cleanly."""

import atexit
import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator

from pipeline.cli.terminal import FAILED

_CLEANUP_SECONDS = 10  # After this long, a further signal ends the process.


@contextlib.contextmanager
def stopping_once() -> Iterator[None]:
    """Raise `KeyboardInterrupt` on the first signal, and ignore more while the command cleans up.

    If cleaning up takes too long, another signal ends the process immediately. The job can still be
    resumed, as it can after `kill -9`.
    """
    first: list[float] = []

    def stop(number: int, frame: object) -> None:
        if not first:
            first.append(time.monotonic())
            raise KeyboardInterrupt
        if time.monotonic() - first[0] > _CLEANUP_SECONDS:
            os._exit(FAILED)

    before = {}
    if threading.current_thread() is threading.main_thread():
        for name in ("SIGINT", "SIGTERM", "SIGHUP"):  # A signal that nohup ignores stays ignored.
            number = getattr(signal, name, None)
            if number and signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                before[number] = signal.signal(number, stop)
    try:
        yield
    finally:
        for number, handler in before.items():
            if first:  # Keep ignoring the signals at exit, when Python removes its handlers.
                atexit.register(signal.signal, number, signal.SIG_IGN)
            else:
                signal.signal(number, handler)

"""Ctrl-C, SIGTERM and SIGHUP all stop a command cleanly."""

import atexit
import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator

from pipeline.cli.terminal import FAILED

_CLEANUP_SECONDS = 10  # seconds to clean up before a second signal ends the process


@contextlib.contextmanager
def stopping_once() -> Iterator[None]:
    """Raise `KeyboardInterrupt` on the first signal, and ignore more while the command cleans up.

    If cleaning up takes too long, another signal ends the process. That costs a job no more than
    being killed would.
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
        for name in ("SIGINT", "SIGTERM", "SIGHUP"):  # a signal that nohup has turned off stays off
            number = getattr(signal, name, None)
            if number and signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                before[number] = signal.signal(number, stop)
    try:
        yield
    finally:
        for number, handler in before.items():
            if first:  # keep ignoring them at exit, when Python drops its handlers
                atexit.register(signal.signal, number, signal.SIG_IGN)
            else:
                signal.signal(number, handler)

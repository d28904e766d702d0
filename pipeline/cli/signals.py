"""Ctrl-C, SIGTERM and SIGHUP all stop a command cleanly."""

import atexit
import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator

from pipeline.cli.terminal import FAILED

_TO_CLEAN_UP = 10  # seconds


@contextlib.contextmanager
def stopping_once() -> Iterator[None]:
    """The first raises `KeyboardInterrupt`. One that comes while the command cleans up is ignored,
    unless that has taken long: then it ends the process, which costs a job no more than a kill.
    """
    first: list[float] = []

    def stop(number: int, frame: object) -> None:
        if not first:
            first.append(time.monotonic())
            raise KeyboardInterrupt
        if time.monotonic() - first[0] > _TO_CLEAN_UP:
            os._exit(FAILED)

    before = {}
    if threading.current_thread() is threading.main_thread():
        for name in ("SIGINT", "SIGTERM", "SIGHUP"):  # but not one that nohup has turned off
            number = getattr(signal, name, None)
            if number and signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                before[number] = signal.signal(number, stop)
    try:
        yield
    finally:
        for number, handler in before.items():
            if first:  # Python drops its handlers as it exits
                atexit.register(signal.signal, number, signal.SIG_IGN)
            else:
                signal.signal(number, handler)

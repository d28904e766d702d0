"""Collects the warnings and errors that tifffile logs while it parses a file.

tifffile reports some damage only in its log, and then goes on with pages left out. This replaces
its function `logger`. A logging filter or handler will not do, because neither is called once the
program has disabled that logger, raised its level or called `logging.disable`.
"""

import contextlib
import logging
import threading
from collections.abc import Iterator

_thread = threading.local()


class _RecordingLogger(logging.Logger):
    """Keeps each warning and error, however the program has configured logging."""

    def __init__(self) -> None:
        super().__init__("tifffile")
        self.messages: list[str] = []

    def isEnabledFor(self, level: int) -> bool:
        return level >= logging.WARNING

    def handle(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


def _current_logger() -> logging.Logger:
    return getattr(_thread, "logger", None) or logging.getLogger("tifffile")


@contextlib.contextmanager
def captured_messages() -> Iterator[list[str]]:
    """Yield a list that collects what tifffile logs in this thread. Other threads log as usual."""
    import tifffile

    vars(tifffile.tifffile)["logger"] = _current_logger
    outer, recorder = getattr(_thread, "logger", None), _RecordingLogger()
    _thread.logger = recorder
    try:
        yield recorder.messages
    finally:
        _thread.logger = outer

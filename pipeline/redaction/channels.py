"""Redacts the exceptions, log records and warnings of other libraries."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any

from pipeline.internals.warning_format import rewrite_warnings
from pipeline.redaction.text import redacted


def redact_error(error: BaseException | None) -> None:
    """Redact an exception in place, along with every exception that it holds or was raised from.

    Each keeps its type, so that it is caught and retried as before.
    """
    for each in linked_errors(error):
        _redact_one(each)


def linked_errors(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an exception, and every one that it holds or was raised from."""
    pending, seen = [error], set[int]()
    while pending:
        if (each := pending.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            held = [*each.args, *vars(each).values(), *getattr(each, "exceptions", ())]
            pending += [each.__cause__, each.__context__]
            pending += [other for other in held if isinstance(other, BaseException)]
            yield each


def _redact_one(error: BaseException) -> None:
    with contextlib.suppress(AttributeError):  # rasterio derives them from its attributes
        error.args = tuple(map(_redacted_value, error.args))
    # The built-in exceptions keep the four named attributes outside of `vars`.
    for name in (*vars(error), "strerror", "filename", "filename2", "msg"):
        with contextlib.suppress(Exception):
            if isinstance(text := getattr(error, name), str) and (clean := redacted(text)) != text:
                setattr(error, name, clean)
    if hasattr(error, "__notes__"):
        error.__notes__ = list(map(_redacted_value, error.__notes__))
    with contextlib.suppress(Exception):  # A library's `__str__` may fail.
        if redacted(text := f"{error} {error!r}") != text:
            error.__class__ = _with_redacted_text(type(error))


def _redacted_value(value: Any) -> Any:
    """Return the value's redacted text if it shows a secret, and otherwise the value itself."""
    if isinstance(value, BaseException):
        return value
    with contextlib.suppress(Exception):
        text = value if isinstance(value, str) else repr(value)
        if (clean := redacted(text)) != text:
            return clean
    return value


def _with_redacted_text(kind: Any) -> Any:
    """Make a subclass of an exception type whose `str` and `repr` are redacted.

    This is for exceptions that build their text from other objects, such as an HTTP request.
    """
    members = {
        "__slots__": (),
        "__module__": kind.__module__,
        "__str__": lambda error: redacted(kind.__str__(error)),
        "__repr__": lambda error: redacted(kind.__repr__(error)),
    }
    return type(kind.__name__, (kind,), members)


@contextlib.contextmanager
def redacting_errors() -> Iterator[None]:
    """Redact any exception that leaves the block."""
    try:
        yield
    except BaseException as error:
        redact_error(error)
        raise


@functools.cache
def protect_logs() -> None:
    """Redact this process's log records and warnings from now on, whichever library makes them.

    This uses logging's record factory, because filters would leave gaps. A logger's filter does not
    see the records of its children, and a handler's filter does not cover handlers added later.
    """
    make_record = logging.getLogRecordFactory()

    def make_redacted_record(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        with contextlib.suppress(Exception):  # logging reports a faulty format string itself.
            _redact_record(record)
        return record

    logging.setLogRecordFactory(make_redacted_record)
    rewrite_warnings(redacted)


def _redact_record(record: logging.LogRecord) -> None:
    if record.exc_info:
        redact_error(record.exc_info[1])
    message = record.getMessage()
    if (clean := redacted(message)) == message:
        return
    # Some formatters read the arguments, so the record keeps them if that can be done safely.
    if isinstance(record.args, tuple):
        record.args = tuple(map(_redacted_value, record.args))
    with contextlib.suppress(TypeError):
        if redacted(message := record.getMessage()) == message:
            return
    record.msg, record.args = clean, ()

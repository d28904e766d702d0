"""Handle a store's errors: retry transient ones, and add the file's name to the others."""

import contextlib
import errno
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from pipeline.errors import PipelineError, brief, causes

T = TypeVar("T")

PAUSES = (0.1, 0.4, 1.5, 4, 9)  # seconds before each retry
_TRANSIENT = "EIO ESTALE EAGAIN EBUSY EMFILE ENFILE ENOTCONN ENETDOWN ENETUNREACH EHOSTUNREACH"
_TRANSIENT_ERRNOS = {
    getattr(errno, name, -1) for name in (*_TRANSIENT.split(), "EHOSTDOWN", "EREMOTEIO")
}
_TRANSIENT_CLASSES = {
    "ConnectionError",
    "TimeoutError",
    "Timeout",
    "HTTPClientError",
    "ClientPayloadError",
}
_TRANSIENT_CLASSES |= {"ChunkedEncodingError"}  # a reply that broke off


def is_transient(error: BaseException) -> bool:
    """Return whether a retry may help. Network libraries' errors are recognised by class name."""
    return any(
        getattr(each, "errno", None) in _TRANSIENT_ERRNOS
        or _TRANSIENT_CLASSES.intersection(kind.__name__ for kind in type(each).__mro__)
        for each in causes(error)
    )


def retry(action: Callable[..., T], *arguments: Any) -> T:
    """Call `action`, and retry after each of `PAUSES` for as long as its error is transient."""
    for pause in PAUSES:
        try:
            return action(*arguments)
        except Exception as error:
            if not is_transient(error):
                raise
        time.sleep(pause)
    return action(*arguments)


@contextlib.contextmanager
def wrap_errors(kind: type[PipelineError], verb: str, *place: object) -> Iterator[None]:
    """Re-raise other libraries' errors as `kind`, saying "Cannot `verb` `place`: the cause"."""
    try:
        yield
    except PipelineError:
        raise
    except Exception as error:
        raise kind(f"Cannot {verb} {'/'.join(map(str, place))}: {brief(error)}") from error

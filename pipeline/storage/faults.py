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
_TRANSIENT_CLASSES |= {"ClientConnectionError", "ServiceRequestError", "ServiceResponseError"}
_TRANSIENT_STATUSES = 408, 429, 500, 502, 503, 504


def is_transient(error: BaseException) -> bool:
    """Return whether a retry may help. Network libraries' errors are recognised by class name."""
    return any(
        getattr(each, "errno", None) in _TRANSIENT_ERRNOS
        or _status(each) in _TRANSIENT_STATUSES
        or _TRANSIENT_CLASSES.intersection(kind.__name__ for kind in type(each).__mro__)
        for each in causes(error)
    )


def is_refusal(error: BaseException) -> bool:
    """Return whether a store has denied access. gcsfs says so only in its message."""
    is_forbidden = isinstance(error, OSError) and str(error).startswith("Forbidden")
    return isinstance(error, PermissionError) or is_forbidden or _status(error) in (401, 403)


def _status(error: BaseException) -> object:
    """Return the HTTP status in an error of Azure's library or of gcsfs, or None."""
    return vars(error).get("status_code") or vars(error).get("code")


def retry(action: Callable[..., T], *arguments: Any) -> T:
    """Call `action`, and retry after each of `PAUSES` for as long as its error is transient."""
    for pause in PAUSES:
        try:
            return action(*arguments)
        except Exception as error:
            if not is_transient(error) or hasattr(error, "is_final"):
                raise
        time.sleep(pause)
    return action(*arguments)


def retry_finally(action: Callable[..., T], *arguments: Any) -> T:
    """Like `retry`, but a `retry` around this call does not start all over when it has failed."""
    try:
        return retry(action, *arguments)
    except Exception as error:
        vars(error)["is_final"] = True
        raise


@contextlib.contextmanager
def wrap_errors(kind: type[PipelineError], verb: str, *place: object) -> Iterator[None]:
    """Re-raise other libraries' errors as `kind`, saying "Cannot `verb` `place`: the cause"."""
    try:
        yield
    except PipelineError:
        raise
    except Exception as error:
        raise kind(f"Cannot {verb} {'/'.join(map(str, place))}: {brief(error)}") from error

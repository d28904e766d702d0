"""A store's errors: those that may pass are tried again, and the others get the file's name."""

import contextlib
import errno
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from pipeline.errors import PipelineError, brief, causes

T = TypeVar("T")

PAUSES = (0.1, 0.4, 1.5, 4, 9)  # seconds
_PASSING = "EIO ESTALE EAGAIN EBUSY EMFILE ENFILE ENOTCONN ENETDOWN ENETUNREACH EHOSTUNREACH"
_NUMBERS = {getattr(errno, name, -1) for name in (*_PASSING.split(), "EHOSTDOWN", "EREMOTEIO")}
_NAMES = {"ConnectionError", "TimeoutError", "Timeout", "HTTPClientError", "ClientPayloadError"}
_NAMES |= {"ChunkedEncodingError"}  # a reply that broke off


def is_transient(error: BaseException) -> bool:
    """Network libraries have classes of their own, which go by these names."""
    return any(
        getattr(each, "errno", None) in _NUMBERS
        or _NAMES.intersection(kind.__name__ for kind in type(each).__mro__)
        for each in causes(error)
    )


def retry(action: Callable[..., T], *arguments: Any) -> T:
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
    """Raises `kind`: "Cannot `verb` `place`: the cause"."""
    try:
        yield
    except PipelineError:
        raise
    except Exception as error:
        raise kind(f"Cannot {verb} {'/'.join(map(str, place))}: {brief(error)}") from error

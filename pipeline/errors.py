"""The errors that users see. Each is a `PipelineError` and the matching built-in.

`OSError` and `MemoryError` come first among the bases where another order would not survive Dask's
pickling.
"""

import difflib
import sys
from collections.abc import Iterable, Iterator

from pipeline.redaction import redact_error, redacted


class PipelineError(Exception):
    """Base of every error that this package raises on purpose.

    It holds no secret, and neither does the exception that it is raised from.
    """

    def __init__(self, message: object = "") -> None:
        super().__init__(redacted(str(message)))
        redact_error(sys.exception())

    def __init_subclass__(cls) -> None:
        # A built-in that comes first among the bases would not call the method above.
        if not issubclass(cls.__bases__[0], PipelineError) and "__init__" not in vars(cls):
            cls.__init__ = PipelineError.__init__  # type: ignore[method-assign]


class PipelineWarning(UserWarning):
    """The work goes on, but the user should know something about it or its result."""

    def __init__(self, message: object = "") -> None:
        super().__init__(redacted(str(message)))


class InvalidValueError(PipelineError, ValueError):
    """A parameter, option or file says something that cannot be done."""


class InvalidTypeError(PipelineError, TypeError):
    """A dtype or a kind of object that cannot be filtered."""


class ParameterNameError(InvalidValueError, TypeError):
    """A parameter is unknown or missing: a `ValueError` in text, a `TypeError` in a call."""


class InvalidIndexError(InvalidValueError, IndexError):
    """A slice or a position does not suit the image."""


class NotFoundError(PipelineError, FileNotFoundError):
    """A path does not exist."""


class OutputExistsError(PipelineError, FileExistsError):
    """Something is already where the output would go."""


class AccessError(PipelineError, OSError):
    """The system does not let a path be read or made."""


class MissingPackageError(ImportError, PipelineError):
    """An optional package is needed."""


class DeviceError(PipelineError, RuntimeError):
    """The device or cluster that was asked for cannot be used."""


class TooLargeError(MemoryError, PipelineError):
    """The work would not fit in memory."""


class RunError(PipelineError, RuntimeError):
    """Work started and then failed. Every other error is raised before any work."""


class DeviceMemoryError(MemoryError, RunError):
    """The GPU ran out of memory."""


class StoreError(OSError, RunError):
    """Pixels could not be read or written."""


class ReadError(StoreError):
    """The input could not be read."""


class DivergedError(RunError):
    """An iteration has given values that are not finite."""


class ClusterError(RunError):
    """The workers or the scheduler are gone."""


def suggest(word: object, known: Iterable[str]) -> str:
    """A sentence that names the closest of `known`, or all of them if none is close."""
    choices = list(known)
    close = difflib.get_close_matches(str(word).lower(), choices, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(choices)}."


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """`error`, then what it was raised from, and so on."""
    while error is not None:
        yield error
        error = error.__cause__


def root_cause(error: BaseException) -> BaseException:
    return list(causes(error))[-1]


def brief(error: BaseException) -> str:
    """Another library's error as one line."""
    if isinstance(error, OSError) and error.strerror:
        return redacted(error.strerror)
    lines = redacted(str(error)).strip().splitlines()  # before a secret can be cut in two
    return lines[0][:300] if lines else type(error).__name__

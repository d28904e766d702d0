"""The errors that users see. Each is a `PipelineError` and the matching built-in.

`OSError` and `MemoryError` come first among the bases where another order would not survive Dask's
pickling.
"""

import difflib
import sys
from collections.abc import Iterable, Iterator

from pipeline.redaction import redact_error, redacted


class PipelineError(Exception):
    """The base of every error that this package raises on purpose.

    Secrets are redacted from its message, and from the exception that it is raised from.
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
    """A dtype or a kind of object cannot be filtered."""


class ParameterNameError(InvalidValueError, TypeError):
    """A parameter is unknown or missing: a `ValueError` in text, a `TypeError` in a call."""


class InvalidIndexError(InvalidValueError, IndexError):
    """A slice or an index is not valid for the image."""


class NotFoundError(PipelineError, FileNotFoundError):
    """A path does not exist."""


class OutputExistsError(PipelineError, FileExistsError):
    """Something already exists where the output would go."""


class AccessError(PipelineError, OSError):
    """A path cannot be read or created."""


class MissingPackageError(ImportError, PipelineError):
    """An optional package is needed but is not installed."""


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
    """Return a sentence that suggests the closest of `known`, or lists all if none is close."""
    choices = list(known)
    close = difflib.get_close_matches(str(word).lower(), choices, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(choices)}."


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error`, then the exception that it was raised from, and so on."""
    while error is not None:
        yield error
        error = error.__cause__


def root_cause(error: BaseException) -> BaseException:
    return list(causes(error))[-1]


def brief(error: BaseException) -> str:
    """Summarise another library's error in one line, with secrets redacted."""
    if isinstance(error, OSError) and error.strerror:
        return redacted(error.strerror)
    lines = redacted(str(error)).strip().splitlines()  # redact first: cutting could split a secret
    return lines[0][:300] if lines else type(error).__name__

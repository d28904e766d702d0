"""Messages and exit statuses."""

import contextlib
import re
import shlex
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from pipeline.errors import SECRET, PipelineError, PipelineWarning, RunError, brief, redacted
from pipeline.text import printable

DONE, FAILED, REFUSED = 0, 1, 2


def status_of(error: BaseException) -> int:
    return (
        REFUSED if isinstance(error, PipelineError) and not isinstance(error, RunError) else FAILED
    )


def describe(error: BaseException) -> str:
    if isinstance(error, PipelineError):
        return printable(redacted(str(error)))
    path = f": {error.filename}" if isinstance(error, OSError) and error.filename else ""
    return f"{type(error).__name__}: {brief(error)}{path} (--debug shows where)"


def say(name: str, text: object) -> None:
    print(f"{name:<10} {printable(redacted(str(text)))}", flush=True)


@contextlib.contextmanager
def one_line_warnings() -> Iterator[None]:
    """Print each `PipelineWarning` as one line, without Python's file name and source line."""
    show_others = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
        if issubclass(category, PipelineWarning):
            print(f"warning: {printable(str(message))}", file=sys.stderr, flush=True)
        else:
            show_others(message, category, *where, **more)

    warnings.showwarning = show
    try:
        yield
    finally:
        warnings.showwarning = show_others


def show_traceback(error: BaseException) -> None:
    print(redacted("".join(traceback.format_exception(error))), end="", file=sys.stderr)


def say_how_to_resume(words: Sequence[str]) -> None:
    command = ["pipeline", *words, *(["--resume"] if "--resume" not in words else [])]
    for number, word in enumerate(command):  # the value of a store's option may be a secret
        before = command[number - 1] if not word.startswith("--") else word.partition("=")[0]
        if before in ("--input-option", "--output-option"):
            command[number] = re.sub(rf"({SECRET.pattern}\w*=).*", r"\1...", word)
    print(f"To go on: {shlex.join(map(redacted, command))}", file=sys.stderr, flush=True)

"""Messages, exit statuses and the progress display."""

import contextlib
import re
import shlex
import sys
import time
import traceback
from collections.abc import Iterator, Sequence

from pipeline.errors import PipelineError, RunError, brief, redacted
from pipeline.runtime.saving import OnProgress
from pipeline.text import duration_text, printable, size_text

DONE, FAILED, REFUSED = 0, 1, 2
_SECONDS_BETWEEN_LINES = 5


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


def show_traceback(error: BaseException) -> None:
    print(redacted("".join(traceback.format_exception(error))), end="", file=sys.stderr)


def say_how_to_resume(words: Sequence[str]) -> None:
    command = ["pipeline", *words, *(["--resume"] if "--resume" not in words else [])]
    for number, word in enumerate(command):  # the value of a store's option may be a secret
        before = command[number - 1] if not word.startswith("--") else word.partition("=")[0]
        if before in ("--input-option", "--output-option"):
            command[number] = re.sub(
                r"(?i)((?:key|secret|token|pass|header|string|cred|auth)\w*=).*", r"\1...", word
            )
    print(f"To go on: {shlex.join(map(redacted, command))}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress(pixel_bytes: int) -> Iterator[OnProgress]:
    """A bar on a terminal; elsewhere, a plain line now and then. Both go to standard error."""
    started = last_line = time.monotonic()
    first: dict[str, int] = {}

    def figures(done: int, total: int) -> str:
        if done == first.setdefault("done", done):  # a resumed job starts with some
            return "starting"
        rate = (done - first["done"]) / max(time.monotonic() - started, 1e-6)
        left = duration_text((total - done) / rate)
        return f"{100 * done // total}%, {size_text(rate * pixel_bytes)}/s, {left} left"

    def print_line(done: int, total: int) -> None:
        nonlocal last_line
        now = time.monotonic()
        text = figures(done, total)
        if text != "starting" and (done == total or now - last_line >= _SECONDS_BETWEEN_LINES):
            print(f"{'progress':<10} {text}", file=sys.stderr, flush=True)
            last_line = now

    if not sys.stderr.isatty():
        yield print_line
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress

    columns = ("progress  ", BarColumn(), "{task.description}")
    with Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task("starting", total=None)
        yield lambda done, total: bar.update(
            task, completed=done, total=total, description=figures(done, total)
        )

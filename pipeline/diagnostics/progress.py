"""How far a job is: a bar in a notebook or on a terminal, and plain lines in a file or a log."""

import contextlib
import html
import logging
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from pipeline.errors import InvalidTypeError
from pipeline.redaction import redacting_errors
from pipeline.util.interrupts import keeping_interrupts
from pipeline.util.text import duration_text, size_text

# Told the pixels done and the pixels in all, at the start and after each tile.
OnProgress = Callable[[int, int], None]
_Show = Callable[[float, str], None]  # is given the share that is done, and the figures as text

_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_BARS = 5, 0.2
_STARTING = "starting"
_log = logging.getLogger("pipeline")


def in_notebook() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


@contextlib.contextmanager
def following(
    pixel_bytes: int, wish: OnProgress | bool | None = True, *, quiet_for: float = 0
) -> Iterator[OnProgress]:
    """Show the progress of the job in this block, and redact any exception that ends it.

    `wish` is whether to show progress, or the user's function to call. With None, only a notebook
    shows it, once the job has taken `quiet_for` seconds.
    """
    if not (wish is None or isinstance(wish, bool) or callable(wish)):
        raise InvalidTypeError(f"progress is True, False or a function, not {wish!r}.")
    started, first = time.monotonic(), list[int]()
    with contextlib.ExitStack() as stack:
        stack.enter_context(redacting_errors())
        check_interrupts = stack.enter_context(keeping_interrupts())
        shows = [_lines(_log.info)]
        if in_notebook() and wish in (True, None):
            shows.append(stack.enter_context(_in_cell(0 if wish else quiet_for)))
        elif wish is True and sys.stderr.isatty():
            shows.append(stack.enter_context(_on_terminal()))
        elif wish is True:
            shows.append(_lines(lambda line: print(line, file=sys.stderr, flush=True)))

        def update(done: int, total: int) -> None:
            check_interrupts()
            first[:] = first or [done]  # a resumed job starts with some
            text = _STARTING
            if done > first[0]:
                rate = (done - first[0]) / max(time.monotonic() - started, 1e-6)
                left = duration_text((total - done) / rate)
                text = f"{100 * done // total}%, {size_text(rate * pixel_bytes)}/s, {left} left"
            for show in shows:
                show(done / max(total, 1), text)
            if callable(wish):
                wish(done, total)

        yield update


def _lines(write: Callable[[str], None]) -> _Show:
    last = time.monotonic()

    def show(share: float, text: str) -> None:
        nonlocal last
        if text != _STARTING and (share == 1 or time.monotonic() - last >= _SECONDS_BETWEEN_LINES):
            write(f"{'progress':<10} {text}")
            last = time.monotonic()

    return show


@contextlib.contextmanager
def _on_terminal() -> Iterator[_Show]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress

    columns = ("progress  ", BarColumn(), "{task.description}")
    with Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task(_STARTING, total=None)
        yield lambda share, text: bar.update(task, completed=share, total=1, description=text)


@contextlib.contextmanager
def _in_cell(quiet_for: float) -> Iterator[_Show]:
    """One output that is updated in place. Unlike a widget, it is saved with the notebook."""
    display: Any = sys.modules["IPython"].display
    started, handle, latest = time.monotonic(), None, 0.0
    due = started + quiet_for

    def draw(text: str) -> None:
        nonlocal handle
        bar = f'<progress value="{latest:.4f}" style="width:20em;vertical-align:middle"></progress>'
        content = {"text/html": f"{bar} {html.escape(text)}", "text/plain": f"progress   {text}"}
        if handle:
            handle.update(content, raw=True)
        else:
            handle = display.display(content, raw=True, display_id=True)

    def show(share: float, text: str) -> None:
        nonlocal due, latest
        latest = share
        if time.monotonic() >= due:
            draw(text)
            due = time.monotonic() + _SECONDS_BETWEEN_BARS

    try:
        yield show
    except BaseException:
        if handle:
            draw(f"stopped at {int(100 * latest)}%")
        raise
    if handle:
        draw(f"100%, done in {duration_text(time.monotonic() - started)}")

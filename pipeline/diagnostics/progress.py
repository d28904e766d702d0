"""Shows a job's progress: as a bar in a notebook or on a terminal, and as lines in a log."""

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

# This is called with the number of pixels done and the total, at the start and after each tile.
OnProgress = Callable[[int, int], None]
# This is called with the fraction that is done, and the text to show beside it.
_Show = Callable[[float, str], None]

_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_BARS = 5, 0.2
_STARTING = "starting"
_log = logging.getLogger("pipeline")


def in_notebook() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


@contextlib.contextmanager
def following(
    pixel_bytes: int, progress: OnProgress | bool | None = True, *, quiet_for: float = 0
) -> Iterator[OnProgress]:
    """Yield a callback that shows a job's progress, and redact any exception that ends the block.

    `progress` says whether to show progress, or is the user's own callback. If it is None, only a
    notebook shows progress, and only once the job has taken `quiet_for` seconds.
    """
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise InvalidTypeError(f"progress is True, False or a function, not {progress!r}.")
    started, done_at_start = time.monotonic(), list[int]()
    with contextlib.ExitStack() as stack:
        stack.enter_context(redacting_errors())
        check_interrupts = stack.enter_context(keeping_interrupts())
        shows = [_as_lines(_log.info)]
        if in_notebook() and progress in (True, None):
            shows.append(stack.enter_context(_in_notebook_cell(0 if progress else quiet_for)))
        elif progress is True and sys.stderr.isatty():
            shows.append(stack.enter_context(_on_terminal()))
        elif progress is True:
            shows.append(_as_lines(lambda line: print(line, file=sys.stderr, flush=True)))

        def update(done: int, total: int) -> None:
            check_interrupts()
            done_at_start[:] = done_at_start or [done]  # A resumed job does not start at 0.
            text = _STARTING
            if done > done_at_start[0]:
                rate = (done - done_at_start[0]) / max(time.monotonic() - started, 1e-6)
                left = duration_text((total - done) / rate)
                text = f"{100 * done // total}%, {size_text(rate * pixel_bytes)}/s, {left} left"
            for show in shows:
                show(done / max(total, 1), text)
            if callable(progress):
                progress(done, total)

        yield update


def _as_lines(write: Callable[[str], None]) -> _Show:
    last = time.monotonic()

    def show(fraction: float, text: str) -> None:
        nonlocal last
        if text != _STARTING and (
            fraction == 1 or time.monotonic() - last >= _SECONDS_BETWEEN_LINES
        ):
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
        yield lambda fraction, text: bar.update(task, completed=fraction, total=1, description=text)


@contextlib.contextmanager
def _in_notebook_cell(quiet_for: float) -> Iterator[_Show]:
    """Show a bar as a cell output that is updated in place.

    Unlike a widget, such an output is saved with the notebook.
    """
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

    def show(fraction: float, text: str) -> None:
        nonlocal due, latest
        latest = fraction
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

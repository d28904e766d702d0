"""The `pipeline` command. This package only parses arguments and writes to the terminal."""

import os
import sys
from collections.abc import Sequence

from pipeline import redaction
from pipeline.cli.arguments import parse
from pipeline.cli.signals import stopping_once
from pipeline.cli.terminal import (
    FAILED,
    describe,
    one_line_warnings,
    say_how_to_resume,
    show_error,
    show_traceback,
    status_of,
)
from pipeline.outputs.saving import RESUMABLE


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return 0 on success, 1 if it failed while running, or 2 if refused."""
    argv = sys.argv[1:] if argv is None else argv
    redaction.protect_logs()
    for word in argv:
        redaction.register_text(word)
    try:
        with stopping_once(), one_line_warnings():
            arguments = parse(argv)
            status: int = arguments.command(arguments)
        return status
    except KeyboardInterrupt:
        show_error("Interrupted.")
        if {"run", "batch"} & set(argv[:2]) and "--dry-run" not in argv:
            say_how_to_resume(argv)
        return FAILED
    except BrokenPipeError:  # The reader of the output, such as `head`, has closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except Exception as error:
        if "--debug" in argv:
            show_traceback(error)
        show_error(f"error: {describe(error)}")
        if RESUMABLE in getattr(error, "__notes__", ()):
            say_how_to_resume(argv)
        return status_of(error)

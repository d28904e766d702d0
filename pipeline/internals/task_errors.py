"""Rewrites the text of task errors as they reach a Dask scheduler.

This wraps the scheduler's handler in `stream_handlers["task-erred"]`. The dashboard shows that text
for any task, including the user's own. `SchedulerPlugin.transition` comes too late to change it:
by then the scheduler has stored it in two places, and every other plugin gets its own copy.
"""

from collections.abc import Callable
from typing import Any


def rewrite_task_errors(scheduler: Any, rewrite: Callable[[str], str]) -> None:
    """Pass the text of each failed task's exception and traceback through `rewrite`."""
    handle = scheduler.stream_handlers["task-erred"]

    def handle_rewritten(**message: Any) -> Any:
        for name in message.keys() & {"exception_text", "traceback_text"}:
            message[name] = rewrite(message[name])
        return handle(**message)

    scheduler.stream_handlers["task-erred"] = handle_rewritten

"""Adds a page to the dashboard of a running Dask scheduler.

This adds a handler to the undocumented `Scheduler.http_application`, and a tab to the list that
`distributed.dashboard.scheduler.template_variables` memoises. The public setting
`distributed.scheduler.http.routes` is read only when a scheduler is created, so it cannot serve a
scheduler that the user has already started. There is no setting for tabs.
"""

import contextlib
from typing import Any


def add_route(scheduler: Any, pattern: str, handler: type, arguments: dict[str, Any]) -> None:
    """Serve the paths that match `pattern` with a Tornado request handler."""
    scheduler.http_application.add_handlers(r".*", [(pattern, handler, arguments)])


def add_tab(scheduler: Any, name: str) -> None:
    """Link to the page `name` from Dask's navigation bar, if there is one."""
    with contextlib.suppress(Exception):  # Bokeh may be missing, and the page works without a tab.
        from distributed.dashboard.scheduler import template_variables

        if name not in (pages := template_variables(scheduler)["pages"]):
            pages.insert(1, name)

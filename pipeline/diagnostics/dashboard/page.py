"""The page at /pipeline. This runs in the scheduler, which keeps the figures that clients post."""

import contextlib
import json
from importlib import resources
from typing import Any

from tornado import web

from pipeline.redaction import protect_logs, redacted

POST = "halo_pipeline_post"  # the scheduler's operation that takes a job's figures
_MOST_JOBS = 50
_FILES = {"": "text/html", "page.js": "text/javascript", "page.css": "text/css"}


def add(dask_scheduler: Any) -> None:
    if POST not in dask_scheduler.handlers:
        board = _Board(dask_scheduler)
        _add_routes(dask_scheduler, board)
        dask_scheduler.handlers[POST] = board.put
        _redact_failures(dask_scheduler)


def _redact_failures(scheduler: Any) -> None:
    """Dask's own pages show the scheduler's log, and the text of any task's exception."""
    protect_logs()
    note_failure = scheduler.stream_handlers["task-erred"]

    def note_redacted(**message: Any) -> Any:
        for name in message.keys() & {"exception_text", "traceback_text"}:
            message[name] = redacted(message[name])
        return note_failure(**message)

    scheduler.stream_handlers["task-erred"] = note_redacted


class _Board:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._jobs: dict[str, dict[str, Any]] = {}

    def put(self, text: str) -> None:
        figures = json.loads(text)
        self._jobs[figures["id"]] = figures
        if len(self._jobs) > _MOST_JOBS:
            del self._jobs[min(self._jobs, key=lambda job: self._is_running(self._jobs[job]))]

    def _is_running(self, job: dict[str, Any]) -> bool:
        """One whose client has gone could not say that it has stopped."""
        return job["state"] == "running" and job["client"] in self._scheduler.clients

    def figures(self) -> dict[str, Any]:
        jobs = [
            job if job["state"] != "running" or self._is_running(job) else job | _LEFT
            for job in reversed(self._jobs.values())
        ]
        names = {address: str(worker.name) for address, worker in self._scheduler.workers.items()}
        return {"jobs": jobs, "names": names}


_LEFT = {"state": "stopped", "running": []}


class _Page(web.RequestHandler):
    def initialize(self, board: _Board) -> None:
        self._board = board

    def get(self, slash: str, name: str | None) -> None:
        self.set_header("Cache-Control", "no-store")
        self.set_header("Content-Security-Policy", "default-src 'self'; img-src 'self' data:")
        if name == "figures.json":
            self.set_header("Content-Type", "application/json")
            self.write(json.dumps(self._board.figures()))
        elif slash and not name:
            self.redirect("../pipeline")
        elif (kind := _FILES.get(name or "")) is None:
            raise web.HTTPError(404)
        else:
            self.set_header("Content-Type", f"{kind}; charset=utf-8")
            self.write((resources.files(__package__) / (name or "page.html")).read_bytes())


def _add_routes(scheduler: Any, board: _Board) -> None:
    """Dask has no public way to do this. The route holds under any prefix of the dashboard."""
    route = r"(?:/.*)?/pipeline(/?)((?<=/)\w+\.\w+)?", _Page, {"board": board}
    scheduler.http_application.add_handlers(r".*", [route])
    with contextlib.suppress(Exception):  # the tab is a nicety
        from distributed.dashboard.scheduler import template_variables

        if "pipeline" not in (pages := template_variables(scheduler)["pages"]):
            pages.insert(1, "pipeline")

"""The page at /pipeline. This runs in the scheduler, and keeps the figures that clients send."""

import json
from importlib import resources
from typing import Any

from distributed import SchedulerPlugin
from tornado import web

from pipeline.internals.dashboard_pages import add_route, add_tab
from pipeline.internals.task_errors import rewrite_task_errors
from pipeline.redaction import protect_logs, redacted

TOPIC = "halo-pipeline-jobs"  # Each event of this topic holds one job's figures, as JSON.
_MAX_JOBS = 50
_ROUTE = r"(?:/.*)?/pipeline(/?)((?<=/)\w+\.\w+)?"  # It matches under any prefix of the dashboard.
_CONTENT_TYPES = {"": "text/html", "page.js": "text/javascript", "page.css": "text/css"}


class JobsPlugin(SchedulerPlugin):
    """Keeps the newest figures of recent jobs, and serves the page that shows them."""

    name = "halo-pipeline-jobs"
    idempotent = True  # Every job registers the plugin, and the scheduler keeps the first.

    def __init__(self) -> None:
        self._jobs: dict[str, dict[str, Any]] = {}

    async def start(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        # Dask's own pages show the scheduler's log, and the text of any task's exception.
        protect_logs()
        rewrite_task_errors(scheduler, redacted)
        add_route(scheduler, _ROUTE, _PageHandler, {"plugin": self})
        add_tab(scheduler, "pipeline")

    def log_event(self, topic: str, msg: Any) -> None:
        if topic != TOPIC:
            return
        figures = json.loads(msg)
        self._jobs[figures["id"]] = figures
        if len(self._jobs) > _MAX_JOBS:  # Forget the oldest job, preferring one that has ended.
            del self._jobs[min(self._jobs, key=lambda job: self._is_running(self._jobs[job]))]

    def figures(self) -> dict[str, Any]:
        """The jobs, newest first, and the name of the worker at each address."""
        jobs = [
            job | {"state": "stopped", "running": []} if self._is_abandoned(job) else job
            for job in reversed(self._jobs.values())
        ]
        names = {address: str(worker.name) for address, worker in self._scheduler.workers.items()}
        return {"jobs": jobs, "names": names}

    def _is_running(self, job: dict[str, Any]) -> bool:
        return job["state"] == "running" and not self._is_abandoned(job)

    def _is_abandoned(self, job: dict[str, Any]) -> bool:
        """Whether the job's client disconnected before it could report that the job had ended."""
        return job["state"] == "running" and job["client"] not in self._scheduler.clients


class _PageHandler(web.RequestHandler):
    def initialize(self, plugin: JobsPlugin) -> None:
        self._plugin = plugin

    def get(self, slash: str, name: str | None) -> None:
        self.set_header("Cache-Control", "no-store")
        self.set_header("Content-Security-Policy", "default-src 'self'; img-src 'self' data:")
        if name == "figures.json":
            self.set_header("Content-Type", "application/json")
            self.write(json.dumps(self._plugin.figures()))
        elif slash and not name:
            self.redirect("../pipeline")
        elif (content_type := _CONTENT_TYPES.get(name or "")) is None:
            raise web.HTTPError(404)
        else:
            self.set_header("Content-Type", f"{content_type}; charset=utf-8")
            self.write((resources.files(__package__) / (name or "page.html")).read_bytes())

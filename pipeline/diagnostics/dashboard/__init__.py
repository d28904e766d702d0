"""Shows a job on the Dask dashboard: as a span, and on the page at /pipeline."""

import asyncio
import contextlib
import json
from collections.abc import Iterator
from typing import Any

from pipeline.diagnostics.monitor import Monitor
from pipeline.plan import Plan
from pipeline.redaction import redacted, redacted_data

_FLUSH_TIMEOUT = 2  # seconds


def add_page(client: Any) -> None:
    """Add the page to the client's scheduler. Errors are ignored, since no job needs the page."""
    from pipeline.diagnostics.dashboard import page

    with contextlib.suppress(Exception):
        client.register_plugin(page.JobsPlugin())


@contextlib.contextmanager
def watching(plan: Plan, title: str | None, client: Any) -> Iterator[Monitor]:
    """Yield the monitor of a job, and show its figures on the dashboard until the block ends.

    A job that has no title, such as a preview, is monitored but not shown.
    """
    publisher = _Publisher(client) if client is not None and title else None
    monitor = Monitor(plan, title or "", publisher.publish if publisher else None)
    state = "stopped"
    with contextlib.ExitStack() as stack:
        if publisher:
            from distributed import span

            stack.enter_context(span(redacted(f"{plan._name}: {title}")))
            stack.callback(publisher.flush)
        try:
            yield monitor
            state = "done"
        except Exception:
            state = "failed"
            raise
        finally:
            monitor.end(state)


class _Publisher:
    """Sends a job's figures to the scheduler as events, without making the job wait.

    If the scheduler is slow, figures that have been superseded are skipped.
    """

    def __init__(self, client: Any) -> None:
        self._client, self._lock = client, asyncio.Lock()
        self._newest: dict[str, Any] | None = None
        self._sending: Any = None
        self._has_page = False

    def publish(self, figures: dict[str, Any]) -> None:
        self._newest = figures
        if self._client.status == "running":
            loop = self._client.loop.asyncio_loop
            self._sending = asyncio.run_coroutine_threadsafe(self._send(figures), loop)

    async def _send(self, figures: dict[str, Any]) -> None:
        """This runs on the client's event loop, where its methods return awaitables."""
        from pipeline.diagnostics.dashboard import page

        async with self._lock:
            with contextlib.suppress(Exception):
                if figures is self._newest:
                    if not self._has_page:
                        await self._client.register_plugin(page.JobsPlugin())
                        self._has_page = True
                    text = json.dumps(redacted_data(figures) | {"client": self._client.id})
                    await self._client.log_event(page.TOPIC, text)

    def flush(self) -> None:
        """Wait briefly until the last figures have arrived."""
        with contextlib.suppress(Exception):
            self._sending.result(_FLUSH_TIMEOUT)

"""What the Dask dashboard shows of a job: its span, and the page at /pipeline."""

import asyncio
import contextlib
import json
from collections.abc import Iterator
from typing import Any

from pipeline.diagnostics.monitor import Monitor
from pipeline.plan import Plan
from pipeline.redaction import redacted, redacted_data

_PATIENCE = 2  # seconds


def add_page(client: Any) -> None:
    """No job fails for want of it."""
    from pipeline.diagnostics.dashboard import page

    with contextlib.suppress(Exception):
        client.run_on_scheduler(page.add)


@contextlib.contextmanager
def watching(plan: Plan, title: str | None, client: Any) -> Iterator[Monitor]:
    """A job with no title, such as a preview's, is not shown."""
    poster = _Poster(client) if client is not None and title else None
    watch, state = Monitor(plan, title or "", poster.post if poster else None), "stopped"
    with contextlib.ExitStack() as stack:
        if poster:
            from distributed import span

            stack.enter_context(span(redacted(f"{plan._name}: {title}")))
            stack.callback(poster.wait)
        try:
            yield watch
            state = "done"
        except Exception:
            state = "failed"
            raise
        finally:
            watch.end(state)


class _Poster:
    """The job does not wait for the scheduler. If that is slow, it gets only the newest figures."""

    def __init__(self, client: Any) -> None:
        self._client, self._turn = client, asyncio.Lock()
        self._newest: dict[str, Any] | None = None
        self._sending: Any = None
        self._has_page = False

    def post(self, figures: dict[str, Any]) -> None:
        self._newest = figures
        if self._client.status == "running":
            loop = self._client.loop.asyncio_loop
            self._sending = asyncio.run_coroutine_threadsafe(self._send(figures), loop)

    async def _send(self, figures: dict[str, Any]) -> None:
        from pipeline.diagnostics.dashboard import page

        async with self._turn:
            with contextlib.suppress(Exception):
                if figures is self._newest:
                    if not self._has_page:
                        await self._client.run_on_scheduler(page.add)
                        self._has_page = True
                    text = json.dumps(redacted_data(figures) | {"client": self._client.id})
                    await getattr(self._client.scheduler, page.POST)(text=text)

    def wait(self) -> None:
        with contextlib.suppress(Exception):
            self._sending.result(_PATIENCE)

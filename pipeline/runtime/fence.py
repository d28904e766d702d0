"""Stops a failed job's tasks from writing, so that its folder can be removed for good.

Dask cannot interrupt a running task, and a late write would make the folder anew.
"""

import contextlib
import threading
from collections import Counter
from collections.abc import Hashable, Iterator

from pipeline.errors import RunError

_changed = threading.Condition()
_active: Counter[Hashable] = Counter()
_closed: set[Hashable] = set()


@contextlib.contextmanager
def writing(job: Hashable) -> Iterator[None]:
    with _changed:
        if job in _closed:
            raise RunError("The job was stopped.")
        _active[job] += 1
    try:
        yield
    finally:
        with _changed:
            _active[job] -= 1
            if not _active[job]:
                del _active[job]
            _changed.notify_all()


def close(job: Hashable) -> None:
    """Refuse new writes in this process, and wait for those under way."""
    with _changed:
        _closed.add(job)
        _changed.wait_for(lambda: job not in _active, timeout=30)

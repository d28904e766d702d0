"""Fails when Dask's scheduler no longer queues the tasks that are marked as producing data."""

import threading

from dask.task_spec import Task
from distributed import Client
from processes import until

from pipeline.internals.root_tasks import as_root

GATE = threading.Event()


def wait_at_the_gate():
    return __import__(__name__).GATE.wait(30)


def test_the_scheduler_holds_back_marked_tasks_from_a_busy_worker():
    options = {"processes": False, "n_workers": 1, "threads_per_worker": 1}
    with Client(dashboard_address="127.0.0.1:0", **options) as client:
        scheduler, keys = client.cluster.scheduler, [f"{name}-1" for name in "abcde"]
        tasks = {key: as_root(Task(key, wait_at_the_gate)) for key in keys}
        futures = client.get(tasks, keys, sync=False)
        try:
            until(lambda: len(scheduler.tasks) == 5 and len(scheduler.queued) == 3, 10)
        finally:
            GATE.set()
        assert all(client.gather(futures))

"""Tells Dask's scheduler that a task produces data, so that it goes to the least busy worker.

This passes the private argument `_data_producer`, as `dask.array.from_array` does. Dask otherwise
decides that from the number of tasks in a group, and a job submits only a few at a time. Twenty or
more workers would then get them in turn, however busy they are.
"""

from typing import Any


def as_root(task: Any) -> Any:
    """A copy of a `dask.task_spec.Task` that has no dependencies. Anything else stays as it is."""
    from dask.task_spec import Task

    if type(task) is not Task or task.dependencies:
        return task
    return Task(task.key, task.func, *task.args, _data_producer=True, **task.kwargs)

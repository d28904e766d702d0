"""Turns the graph of any Dask array into `dask.task_spec` objects.

This calls `dask._task_spec.convert_legacy_graph`, as Dask's own schedulers do. A graph may still
hold tasks written as tuples, and a tuple cannot refer to a key that was submitted earlier. Dask
has no public function for the conversion.
"""

from collections.abc import Mapping
from typing import Any


def as_tasks(graph: Mapping[Any, Any]) -> dict[Any, Any]:
    """Each value of the result has `dependencies`, and is called with a mapping of their values."""
    from dask._task_spec import convert_legacy_graph

    return dict(convert_legacy_graph(dict(graph)))

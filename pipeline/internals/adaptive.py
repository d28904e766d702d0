"""Tells whether a Dask cluster scales adaptively.

This reads the private attribute `Cluster._adaptive`. `Cluster.adapt` returns the `Adaptive` object
to its caller, but neither the cluster nor the scheduler offers a public way to find it afterwards.
"""

from typing import Any


def is_adaptive(cluster: Any) -> bool:
    """Whether `cluster.adapt(...)` is in force. `cluster` is None for a client that has none."""
    adaptive = getattr(cluster, "_adaptive", None)
    return getattr(adaptive, "state", None) in ("starting", "running")

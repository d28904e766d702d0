"""The CPU's kernels for objects. `cuda/object_launches.py` has the same functions."""

from pipeline.backends.cpu.basins import climb, follow
from pipeline.backends.cpu.components import components, looked_up
from pipeline.backends.cpu.distance import distance_in_rows, lower_envelopes
from pipeline.backends.cpu.regions import add_geometry, add_values

__all__ = [
    "add_geometry",
    "add_values",
    "climb",
    "components",
    "distance_in_rows",
    "follow",
    "looked_up",
    "lower_envelopes",
]

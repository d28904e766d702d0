"""The CPU back end: Numba loops and NumPy calls that vectorise and release the GIL."""

from pipeline.backends.cpu import holes, sweeps
from pipeline.backends.cpu.arithmetic import arithmetic, fuses
from pipeline.backends.cpu.morphology import non_flat
from pipeline.backends.cpu.ranks import rank
from pipeline.backends.cpu.sliding import majority

__all__ = ["arithmetic", "fuses", "holes", "majority", "non_flat", "rank", "sweeps"]

"""The CPU kernels of `pipeline.backends.sweeps.SweepBackend`."""

import numpy as np

from pipeline.backends.sweeps import NaNs
from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box, slices
from pipeline.core.primitives import Sweeps


def settle(old: Array, new: Array, free: Box, counted: Box, nans: NaNs, change: Array) -> None:
    for axis, span in enumerate(free):
        for rim in (slice(span.start), slice(span.stop, None)):
            place = (*(slice(None),) * axis, rim)
            new[place] = old[place]
    was = old[slices(counted)]
    with np.errstate(all="ignore"):
        differences = new[slices(counted)] - was
    if nans is not NaNs.DIVERGED:
        differences[np.isnan(was if nans is NaNs.OLD_ARE_HOLES else new[slices(counted)])] = 0
    change[0] = np.maximum(differences.max(), -differences.min()) + 0  # adding 0 turns -0 into 0


def fused(primitive: Sweeps, block: Array, want: Box, changes: Array) -> Array | None:
    """Return None. The CPU needs no fused kernel, since it runs a round on a cached piece."""
    return None

"""The Jacobi heat problem, and a reference for iterated steps."""

import numpy as np

CROSS = [[0, 0.25, 0], [0.25, 0, 0.25], [0, 0.25, 0]]

JACOBI = {"correlate": {"weights": CROSS}}


def hot_plate(side):
    """Return a square of zeros whose left edge is one."""
    values = np.zeros((side, side))
    values[:, 0] = 1
    return values


def iterated(values, sweep, n, rim=None, tol=-1):
    """Apply `sweep` in float64, and return the result and the largest change of each sweep.

    It stops after `n` sweeps, or at a change of at most `tol`. `rim` gives the width of the fixed
    border along each axis.
    """
    values, changes = values.astype(float), []
    inside = tuple(slice(r, length - r) for r, length in zip(rim or (), values.shape, strict=False))
    while len(changes) < n and not (changes and changes[-1] <= tol):
        after = values.copy()
        after[inside] = sweep(values)[inside]
        changes.append(abs(after - values).max())
        values = after
    return values, changes

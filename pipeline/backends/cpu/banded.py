"""The CPU kernel of `pipeline.backends.banded`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from pipeline.backends.cpu.compiling import compiled, helper
from pipeline.core.dtypes import Array

_LEAST_ROW = 8  # elements; shorter rows are summed one element at a time


def multiply(starts: Array, weights: Array, values: Array, reading: str) -> Array:
    """`values` has three axes, and the matrix acts along the second."""
    result = np.empty((len(values), len(weights), values.shape[2]), weights.dtype)
    values = values.view()
    values.flags.writeable = False  # so that one compiled loop serves arrays of both kinds
    _loop(reading != "values", reading == "validity")(starts, weights, values, result)
    return result


@helper
def _read(value: Any, real: Any, skips_nan: bool, counts: bool) -> Any:
    if skips_nan and value != value:
        return real(0)
    return real(1) if counts else real(value)


@functools.cache
def _loop(skips_nan: bool, counts: bool) -> Callable[..., None]:
    @compiled
    def multiply_by_band(starts: Array, weights: Array, values: Array, result: Array) -> None:
        """Both ways add the taps in ascending order, so a block's shape cannot change a sum."""
        real, taps, inner = weights.dtype.type, weights.shape[1], values.shape[2]
        for outer in range(len(values)):
            plane, sums = values[outer].reshape(-1), result[outer].reshape(-1)
            for j in range(len(weights) if inner < _LEAST_ROW else 0):
                for x in range(inner):
                    total, first = real(0), starts[j] * inner + x
                    for t in range(taps):
                        value = plane[np.uint64(first + t * inner)]
                        total += weights[j, t] * _read(value, real, skips_nan, counts)
                    sums[np.uint64(j * inner + x)] = total
            for j in range(0 if inner < _LEAST_ROW else len(weights)):
                rows, row = values[outer, starts[j] :], result[outer, j]
                for x in range(inner):
                    row[x] = 0
                for t in range(0, taps - 3, 4):
                    a, b, c, d = rows[t], rows[t + 1], rows[t + 2], rows[t + 3]
                    p, q = weights[j, t], weights[j, t + 1]
                    r, s = weights[j, t + 2], weights[j, t + 3]
                    for x in range(inner):
                        total = row[x] + p * _read(a[x], real, skips_nan, counts)
                        total += q * _read(b[x], real, skips_nan, counts)
                        total += r * _read(c[x], real, skips_nan, counts)
                        row[x] = total + s * _read(d[x], real, skips_nan, counts)
                for t in range(taps - taps % 4, taps):
                    a, p = rows[t], weights[j, t]
                    for x in range(inner):
                        row[x] += p * _read(a[x], real, skips_nan, counts)

    return multiply_by_band

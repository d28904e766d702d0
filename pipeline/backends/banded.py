"""Multiply by a banded matrix along one axis of a block, on a CPU or on a GPU."""

import math
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.core.dtypes import Array, DType, is_cupy, namespace

# What is taken of each element: itself, 0 in place of NaN, or 0 for NaN and 1 for any other.
Reading = Literal["values", "valid values", "validity"]


class Band(NamedTuple):
    """out[j] is the sum of weights[j, t] * in[starts[j] + t]."""

    starts: NDArray[np.int64]
    weights: NDArray[np.float64]

    @classmethod
    def of(cls, matrix: NDArray[np.float64]) -> "Band":
        """The narrowest band that holds a dense matrix's weights."""
        is_used, columns = matrix != 0, matrix.shape[1]
        starts = is_used.argmax(axis=1)
        taps = (columns - is_used[:, ::-1].argmax(axis=1) - starts).max()
        starts = np.minimum(starts, columns - taps)
        return cls(starts, np.take_along_axis(matrix, starts[:, None] + np.arange(taps), axis=1))


def multiply(
    band: Band, values: Array, axis: int, dtype: DType, reading: Reading = "values"
) -> Array:
    """Return a new array of `dtype`, in which the sums are also taken."""
    before, after = values.shape[:axis], values.shape[axis + 1 :]
    values = namespace(values).ascontiguousarray(values, values.dtype.newbyteorder("="))
    values = values.reshape(math.prod(before), -1, math.prod(after))
    weights = np.ascontiguousarray(band.weights, dtype)
    if is_cupy(values):
        from pipeline.backends.cuda import banded as on_gpu
        from pipeline.backends.cuda.launch import start

        launch = on_gpu.plan(band.starts, weights, values.shape, values.dtype, reading)
        return start(launch, values, (*before, len(weights), *after))
    from pipeline.backends.cpu import banded as on_cpu

    return on_cpu.multiply(band.starts, weights, values, reading).reshape(*before, -1, *after)

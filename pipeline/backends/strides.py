"""How a kernel walks a view with any strides, so that the view need not be copied."""

from collections.abc import Sequence

import numpy as np

from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import Shape

_LONG_ROW = 16


def addressable(values: Array) -> Array:
    """Return `values`, or a copy if it is byte-swapped or does not lie at whole elements."""
    if isinstance(values, np.ndarray):
        is_whole = all(stride % values.itemsize == 0 for stride in values.strides)
        if not (is_whole and values.dtype.isnative and values.flags.aligned):
            return values.astype(values.dtype.newbyteorder("="), order="C")
    return values


def strides_of(values: Array) -> Shape:
    """Return the strides in elements."""
    return tuple(stride // values.itemsize for stride in values.strides)


def merged_axes(shape: Shape, *strides: Shape) -> list[Shape]:
    """Return as few axes as walk the same elements of some views, in the same order.

    Each is its length, followed by its stride in each view. There is always at least one.
    """
    axes: list[Shape] = []
    for length, *own in zip(shape, *strides, strict=True):
        if length > 1:
            continues = axes and axes[-1][1:] == tuple(length * each for each in own)
            axes.append((length * (axes.pop()[0] if continues else 1), *own))
    return axes or [(1, *[0] * len(strides))]


def extent_of(shape: Shape, strides: Shape) -> int:
    """Return the number of elements from a view's lowest address to its highest."""
    return 1 + sum((n - 1) * abs(stride) for n, stride in zip(shape, strides, strict=True))


def row_axis(shape: Sequence[int]) -> int:
    """Return the axis for an inner loop: the last one that is long, or else the longest."""
    return max(range(len(shape)), key=lambda axis: (min(shape[axis], _LONG_ROW), axis))


def unsigned(dtype: DType) -> DType:
    """Return the integer type that holds the bits of `dtype`."""
    return np.dtype(f"u{dtype.itemsize}")

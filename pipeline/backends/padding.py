"""Extend a NumPy or CuPy array beyond its edges, so that it holds all that a window reads."""

import numpy as np
from numpy.typing import NDArray

from pipeline.core.dtypes import Array, DType, namespace
from pipeline.core.geometry import Box
from pipeline.core.primitives import Mode, Window


def padded(primitive: Window, values: Array, box: Box, dtype: DType) -> Array:
    """Return the pixels that the windows of `box` read, padded by the mode. It may be a view."""
    xp = namespace(values)
    crop, outside = [], {}
    for axis, (span, length) in enumerate(zip(box, values.shape, strict=True)):
        start = span.start - primitive.before[axis]
        stop = start + len(span) + primitive.window.shape[axis] - 1
        if start < 0 or stop > length:
            outside[axis] = np.arange(start, stop)
            start, stop = 0, length
        crop.append(slice(start, stop))
    part = values[tuple(crop)]
    for axis, indices in outside.items():
        sources = xp.asarray(fold(indices, values.shape[axis], primitive.mode))
        part = part[(slice(None),) * axis + (sources,)]
    part = part.astype(dtype, copy=False)
    if primitive.mode == "constant":
        for axis, indices in outside.items():
            before, inside = np.searchsorted(indices, (0, values.shape[axis])).tolist()
            for edge in (slice(0, before), slice(inside, None)):
                part[(slice(None),) * axis + (edge,)] = scalar(primitive.cval, dtype)
    return part


def scalar(value: float, dtype: DType) -> np.generic:
    """Return `value` as a scalar of `dtype`, or the nearest value that `dtype` holds."""
    if dtype.kind != "f" and value == value:
        saturated: np.generic = dtype.type(
            min(max(value, np.iinfo(dtype).min), np.iinfo(dtype).max)
        )
        return saturated
    with np.errstate(all="ignore"):
        result: np.generic = np.float64(value).astype(dtype)
    return result


def fold(indices: NDArray[np.int64], length: int, mode: Mode) -> NDArray[np.int64]:
    """Return the pixel that each index reads by `mode`. For "constant" that is the nearest one."""
    if mode in ("nearest", "constant") or length == 1:
        return indices.clip(0, length - 1)
    period = {"wrap": length, "mirror": 2 * length - 2, "reflect": 2 * length}[mode]
    indices = indices % period
    return np.where(indices < length, indices, period - indices - (mode == "reflect"))

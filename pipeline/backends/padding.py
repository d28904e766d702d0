"""Extend a NumPy or CuPy array beyond its edges, so that it holds all that a window reads."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.core.dtypes import Array, DType, namespace
from pipeline.core.geometry import Box, slices, whole, within
from pipeline.core.primitives import Extended, Mode, Window

CONSTANT = -1  # in a table of indices, the value beyond the edge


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


def extended(primitive: Extended, values: Array, box: Box) -> tuple[Array, Box]:
    """Pad `values` where the windows of `box` leave it along the axes that have their own modes.

    Return the padded array, or `values` itself if none do, and the position of `box` in it.
    """
    xp, held = namespace(values), whole(values.shape)
    outer = list(held)
    for axis in primitive.modes:
        span, reach = box[axis], primitive.reach[axis]
        outer[axis] = range(min(span.start - reach, 0), max(span.stop + reach, values.shape[axis]))
    if tuple(outer) == held:
        return values, box
    result = xp.empty([len(span) for span in outer], values.dtype)
    result[slices(within(held, tuple(outer)))] = values
    for axis, mode in primitive.modes.items():
        span, length, others = outer[axis], values.shape[axis], (slice(None),) * axis
        for rim in filter(None, (range(span.start, 0), range(length, span.stop))):
            sources = _as_index(fold(np.arange(rim.start, rim.stop), length, mode) - span.start, xp)
            target = slice(rim.start - span.start, rim.stop - span.start)
            result[(*others, target)] = result[(*others, sources)]
    return result, within(box, tuple(outer))


def _as_index(indices: NDArray[np.int64], xp: Any) -> Any:
    """Return a slice for these indices if there is one, which saves sending them to a GPU."""
    first, last = int(indices[0]), int(indices[-1])
    step = int(np.sign(last - first))
    if (np.diff(indices) != step).any():
        return xp.asarray(indices)
    stop = last + (step or 1)
    return slice(first, None if stop < 0 else stop, step or 1)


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


def sources_of(start: int, count: int, length: int, mode: Mode) -> NDArray[np.int64]:
    """Return the pixel that each of `count` places from `start` on reads, or `CONSTANT`."""
    places = np.arange(start, start + count)
    pixels = fold(places, length, mode)
    return np.where(pixels == places, pixels, CONSTANT) if mode == "constant" else pixels


def fold(indices: NDArray[np.int64], length: int, mode: Mode) -> NDArray[np.int64]:
    """Return the pixel that each index reads by `mode`. For "constant" that is the nearest one."""
    if mode in ("nearest", "constant") or length == 1:
        return indices.clip(0, length - 1)
    period = {"wrap": length, "mirror": 2 * length - 2, "reflect": 2 * length}[mode]
    indices = indices % period
    return np.where(indices < length, indices, period - indices - (mode == "reflect"))

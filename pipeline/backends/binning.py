"""Reduce each bin of pixels to one, on NumPy and CuPy arrays alike.

Both add in the same order, axis by axis, so a pyramid level has the same bits on either device.
"""

import functools
import itertools
import math

import numpy as np

from pipeline.backends import medians
from pipeline.backends.accumulation import add_extremes, add_sums, empty_totals
from pipeline.backends.projection import EXTREMES, finished_sums, project
from pipeline.backends.strides import addressable
from pipeline.core.dtypes import FLOAT32, FLOAT64, Array, DType, namespace
from pipeline.core.geometry import Shape, ceil_div, cut
from pipeline.core.holes import neighbours


def binned(block: Array, factors: Shape, method: str, dtype: DType, *, has_holes: bool) -> Array:
    """Reduce each bin as `project` does a line. The last bin of an axis can be incomplete."""
    xp, block, shape = namespace(block), addressable(block), _bin_counts(block.shape, factors)
    if block.size == 0:
        return xp.empty(shape, dtype)
    if method in medians.METHODS:
        return _medians(block, factors, method, dtype, has_holes)
    if method in EXTREMES:
        return _reduced(block, factors, shape, method, block.dtype, has_holes)[0]
    work = FLOAT64 if dtype == FLOAT64 else _sum_dtype(block.dtype, factors)
    sums, counts = _reduced(block, factors, shape, "sum", work, has_holes)
    counts = _bin_sizes(block, factors, work) if counts is None else counts
    return finished_sums(sums, counts, method, dtype)


def maxima(block: Array, factors: Shape, shape: Shape, nodata: float | None) -> Array:
    """The maximum of each bin's valid pixels. The last bin of an axis takes all that remain."""
    if nodata is None:
        return _maxima(block, factors, shape)
    xp, dtype, valid = namespace(block), block.dtype, _has_data(block, nodata)
    lowest = dtype.type(-np.inf if dtype.kind == "f" else np.iinfo(dtype).min)
    found = _maxima(xp.where(valid, block, lowest), factors, shape)
    return xp.where(_maxima(valid, factors, shape), found, dtype.type(nodata))


def means(block: Array, factors: Shape, nodata: float | None, valid: Array | None) -> Array:
    """The mean of each bin, without the pixels that are `nodata` or not `valid`."""
    xp, dtype, work = namespace(block), block.dtype, _sum_dtype(block.dtype, factors)
    if nodata is not None:
        valid = _has_data(block, nodata) if valid is None else valid & _has_data(block, nodata)
    if valid is None and work == FLOAT32 and xp is not np and block.size:
        from pipeline.backends.cuda import bins, launch

        # One launch in place of a dozen, each of which costs more than a small level takes.
        fused, shape = bins.means(block.shape, block.strides, factors, dtype)
        return launch.start(fused, block, shape)
    if valid is None:
        counts = _bin_sizes(block, factors, work)
    else:
        block, counts = xp.where(valid, block, dtype.type(0)), _sums(valid, factors, work)
    with np.errstate(all="ignore"):
        mean = _sums(block, factors, work) / counts
        if dtype.kind == "f":
            result = mean.astype(dtype)
        else:  # a float64 cannot hold the largest 64-bit integers
            highest = work.type(np.iinfo(dtype).max - 2**11 * (dtype.itemsize == 8))
            result = xp.minimum(xp.rint(mean), highest).astype(dtype)
    if nodata is not None:
        own = dtype.type(nodata)
        result = xp.where(result == own, xp.where(mean < own, *neighbours(nodata, dtype)), result)
    return result if valid is None else xp.where(counts == 0, dtype.type(nodata or 0), result)


def _has_data(block: Array, nodata: float) -> Array:
    return (block == block) & (block != block.dtype.type(nodata))


def _sum_dtype(dtype: DType, factors: Shape) -> DType:
    """Return float32 if it holds the sum of any bin exactly, and otherwise float64."""
    is_exact = dtype.kind != "f" and math.prod(factors) * 256**dtype.itemsize <= 2**24
    return FLOAT32 if is_exact else FLOAT64


def _bin_counts(shape: Shape, factors: Shape) -> Shape:
    return tuple(map(ceil_div, shape, factors))


def _bin_sizes(block: Array, factors: Shape, work: DType) -> Array:
    """Return the number of pixels in each bin, as an array that broadcasts to the bins."""
    sizes = [each[:1] if each[0] == each[-1] else each for each in map(cut, block.shape, factors)]
    lines = np.ix_(*(np.array(each, work) for each in sizes))
    return namespace(block).asarray(functools.reduce(np.multiply, lines))


def _maxima(values: Array, factors: Shape, shape: Shape) -> Array:
    numbers = _as_numbers(values)
    found = _reduced(numbers, factors, shape, "max", numbers.dtype)[0]
    return found.view(bool) if values.dtype == bool else found


def _sums(values: Array, factors: Shape, work: DType) -> Array:
    shape = _bin_counts(values.shape, factors)
    return _reduced(_as_numbers(values), factors, shape, "sum", work)[0]


def _as_numbers(values: Array) -> Array:
    return values.view(np.uint8) if values.dtype == bool else addressable(values)


def _reduced(
    values: Array, factors: Shape, shape: Shape, method: str, dtype: DType, has_holes: bool = False
) -> tuple[Array, Array | None]:
    """Return the "max", "min" or "sum" of each bin, and for a sum with holes its valid pixels."""
    xp, counts = namespace(values), None
    axes = [axis for axis, factor in enumerate(factors) if factor > 1] or [0]
    for axis in axes:
        before = (slice(None),) * axis
        smaller = (*values.shape[:axis], shape[axis], *values.shape[axis + 1 :])
        totals = empty_totals(xp, smaller, method, dtype, has_holes=has_holes)
        is_counting = has_holes and method == "sum" and axis == axes[0]
        valid = xp.zeros(smaller, np.int64) if is_counting else None
        for bins, pixels, size in _runs(values.shape[axis], factors[axis], shape[axis]):
            slab, place = _split(values[*before, pixels], axis, size), (*before, bins, None)
            if method == "sum":
                add_sums(slab, axis + 1, totals[place], None if valid is None else valid[place])
            else:
                add_extremes(slab, axis + 1, totals[place], method, has_holes=has_holes)
        values, counts = totals, valid if is_counting else counts
    if counts is not None and len(axes) > 1:
        counts = _sums(counts, (*(1,) * axes[1], *factors[axes[1] :]), FLOAT64)
    return values, counts


def _medians(block: Array, factors: Shape, method: str, dtype: DType, has_holes: bool) -> Array:
    shape = _bin_counts(block.shape, factors)
    result, axes = namespace(block).empty(shape, dtype), range(block.ndim)
    for runs in itertools.product(*map(_runs, block.shape, factors, shape)):
        bins, pixels, sizes = zip(*runs, strict=True)
        part = block[pixels]
        for axis in reversed(axes):
            part = _split(part, axis, sizes[axis])
        part = part.transpose(*(2 * axis + 1 for axis in axes), *(2 * axis for axis in axes))
        lines = part.reshape(math.prod(sizes), *part.shape[block.ndim :])
        result[bins] = project(lines, 0, method, dtype, has_holes=has_holes)
    return result


def _runs(length: int, factor: int, count: int) -> list[tuple[slice, slice, int]]:
    """Return the bins, their pixels and their size: for the whole bins, and for an odd last one."""
    full = count if count * factor == length else count - 1
    runs = [(slice(full), slice(full * factor), factor)] if full > 0 else []
    if 0 <= full < count:
        runs.append((slice(full, count), slice(full * factor, length), length - full * factor))
    return runs


def _split(values: Array, axis: int, size: int) -> Array:
    """Return a view in which `axis` has become two: the bins, and the `size` pixels of each."""
    shape = values.shape
    return values.reshape(*shape[:axis], shape[axis] // size, size, *shape[axis + 1 :])

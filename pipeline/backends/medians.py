"""Exact medians along an axis: by sorting, or by radix selection in passes over its slabs.

The method "median" gives the mean of the two middle values, and "low-median" the lower one.
"""

from typing import Any

import numpy as np

from pipeline.backends.accumulation import DIGIT_BITS, add_digits
from pipeline.backends.keys import keys_of
from pipeline.backends.strides import unsigned
from pipeline.core.dtypes import FLOAT64, Array, DType, namespace
from pipeline.core.geometry import Shape
from pipeline.errors import InvalidValueError

METHODS = ("median", "low-median")
_COUNT: DType = np.dtype("uint32")


class Selection:
    """Finds the key of each pixel's lower middle value, one digit in each pass."""

    def __init__(
        self, shape: Shape, axis: int, method: str, source: DType, xp: Any, *, has_holes: bool
    ) -> None:
        self._axis, self._method, self._source, self._xp = axis, method, source, xp
        self._length, self._has_holes = shape[axis], has_holes
        if self._length > np.iinfo(_COUNT).max:
            raise InvalidValueError(
                f"A median of {self._length:,} values is not supported. "
                f"Take it over at most {np.iinfo(_COUNT).max:,}."
            )
        plane, key = (*shape[:axis], 1, *shape[axis + 1 :]), _key_dtype(source)
        self._shift = 8 * source.itemsize - DIGIT_BITS
        self._counts = xp.zeros((2**DIGIT_BITS, *plane), _COUNT)
        self._low = xp.zeros(plane, key)  # the digits that are known
        self._high = xp.full(plane, ~key.type(0), key)
        self._valid: Array = None  # the number of values that are not NaN
        self._rank: Array = None  # of the lower middle value, among those with the known digits

    @staticmethod
    def pixel_bytes(source: DType) -> int:
        """Return the bytes for each result pixel, with the temporary arrays of `result`."""
        return ((1 << DIGIT_BITS) + 2) * _COUNT.itemsize + 4 * _key_dtype(source).itemsize + 48

    def add(self, slab: Array, place: tuple[slice, ...], weight: int) -> None:
        state = self._low[place], self._high[place], self._counts[:, *place]
        add_digits(slab, self._axis, *state, self._shift, weight)

    def end_pass(self) -> bool:
        xp, totals = self._xp, self._counts
        for digit in range(1, len(totals)):
            totals[digit] += totals[digit - 1]
        if self._valid is None:
            self._valid = totals[-1].copy()
            self._rank = (xp.maximum(self._valid, 1) - 1) // 2
        self._low <<= DIGIT_BITS
        if self._shift == 0:
            # The upper middle value has the same prefix, or else it is the least key above that.
            rank = self._rank + (1 - self._valid % 2)
            self._high = xp.where(rank < totals[-1], self._low + self._digit(rank), self._high)
        digits = self._digit(self._rank)
        self._low += digits
        if self._shift == 0:
            return False
        totals *= totals <= self._rank
        self._rank -= totals.max(axis=0)
        totals.fill(0)
        self._shift -= DIGIT_BITS
        return True

    def result(self, dtype: DType) -> Array:
        keys = keys_of(self._source)
        low, high = (keys.values(each, self._source) for each in (self._low, self._high))
        is_missing = self._valid < (1 if self._has_holes else self._length)
        return _middle(low, high, is_missing, self._method, dtype)

    def _digit(self, rank: Array) -> Array:
        digits = self._xp.zeros(rank.shape, np.uint8)
        for total in self._counts[:-1]:
            digits += total <= rank
        return digits


def by_sorting(block: Array, axis: int, method: str, dtype: DType, *, has_holes: bool) -> Array:
    """Return the medians of a NumPy array, with a length of 1 along `axis`."""
    # NumPy has vector code to sort 32 and 64 bits on most CPUs.
    wide = np.dtype(f"{block.dtype.kind}{max(block.itemsize, 4)}")
    if axis < block.ndim - 1:
        # Planes that lie a power of two apart would evict each other while they are transposed.
        planes = np.moveaxis(block, axis, 0)
        padded = np.empty((len(planes), planes[0].size * 33 // 32), block.dtype)
        block = np.moveaxis(padded[:, : planes[0].size].reshape(planes.shape), 0, axis)
        block[...] = np.moveaxis(planes, 0, axis)
    lines = np.moveaxis(block, axis, -1).astype(wide, order="C")
    lines.sort()
    valid = np.full((*lines.shape[:-1], 1), lines.shape[-1])
    if wide.kind == "f" and np.isnan(lines[..., -1]).any():
        valid -= np.count_nonzero(np.isnan(lines), axis=-1, keepdims=True)
    low, high = (np.take_along_axis(lines, rank, -1) for rank in ((valid - 1) // 2, valid // 2))
    is_missing = valid < (1 if has_holes else lines.shape[-1])
    return np.moveaxis(_middle(low, high, is_missing, method, dtype), -1, axis)


def _middle(low: Array, high: Array, is_missing: Array, method: str, dtype: DType) -> Array:
    xp = namespace(low)
    with np.errstate(all="ignore"):
        if method == "median":
            low, high = low.astype(FLOAT64), high.astype(FLOAT64)
            low = xp.where(low == high, low, low / 2 + high / 2)
        result = low.astype(dtype, copy=False)
    if dtype.kind == "f":
        # A sort does not tell -0 from 0. Adding 0 would lose subnormal values on a GPU.
        bits = result.view(unsigned(dtype))
        bits *= bits != dtype.type(-0.0).view(bits.dtype)
        xp.copyto(result, dtype.type(np.nan), where=is_missing)
    return result


def _key_dtype(source: DType) -> DType:
    return np.promote_types(unsigned(source), np.uint32)

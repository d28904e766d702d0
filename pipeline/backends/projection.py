"""Project along an axis, of a block that is in memory or of a region that arrives in slabs.

The methods are "max", "min", "mean", "sum", "median" and "low-median". With holes, NaN is left out
and a pixel without a valid value is NaN. Without them, NaN spreads. Sums are added in float64,
plane by plane, so the bits do not depend on how the region is cut.
"""

import math
from typing import Any

import numpy as np

from pipeline.backends import medians
from pipeline.backends.accumulation import DIGIT_BITS, add_extremes, add_sums, empty_totals
from pipeline.backends.blocks import Device
from pipeline.core.dtypes import FLOAT64, Array, DType, is_cupy, namespace
from pipeline.core.geometry import Box, Shape, grown, pieces, shape_of, slices, whole

EXTREMES = ("max", "min")
# The median of a block is taken piece by piece, which bounds its memory.
_SORTED_VALUES = 2**18
_SELECTED_PIXELS = 2**21


def project(block: Array, axis: int, method: str, dtype: DType, *, has_holes: bool) -> Array:
    """Return the projection, without `axis`.

    `dtype` is the block's for "max", "min" and "low-median", and otherwise a float.
    """
    xp, plane = namespace(block), _flattened(block.shape, axis)
    if method not in medians.METHODS:
        return _in_passes(block, axis, method, dtype, has_holes).squeeze(axis)
    result = xp.empty(plane, dtype)
    piece = _median_piece(block.shape, axis, "gpu" if is_cupy(block) else "cpu")
    for box in pieces(whole(block.shape), piece):
        part, place = block[slices(box)], _place(box, axis)
        if is_cupy(block):
            result[place] = _in_passes(part, axis, method, dtype, has_holes)
        else:
            result[place] = medians.by_sorting(part, axis, method, dtype, has_holes=has_holes)
    return result.squeeze(axis)


class Projector:
    """Projects a region of `shape` slab by slab, in memory that does not depend on its length.

    Give it the whole region, call `end_pass`, and repeat while that returns True. On a GPU each
    method waits for its stream, so the next call may come from any thread.
    """

    def __init__(
        self,
        shape: Shape,
        axis: int,
        method: str,
        source: DType,
        dtype: DType,
        xp: Any,
        *,
        has_holes: bool,
    ) -> None:
        self._axis, self._source, self._dtype, self._xp = axis, source, dtype, xp
        self._state = _state(shape, axis, method, source, xp, has_holes)
        self._wait()

    def add(self, slab: Array, box: Box) -> None:
        """Add the pixels of `box`. For each result pixel, boxes must come in ascending order.

        Threads may add boxes at the same time if those share no result pixel.
        """
        self._state.add(slab, _place(box, self._axis), 1)
        self._wait()

    def add_constant(self, value: float, box: Box) -> None:
        """Add a box whose pixels are all 0 or all NaN, in the time that one plane takes."""
        if all(box):
            pixel = self._xp.full(1, value, self._source)
            plane = self._xp.broadcast_to(pixel, _flattened(shape_of(box), self._axis))
            self._state.add(plane, _place(box, self._axis), len(box[self._axis]))
            self._wait()

    def end_pass(self) -> bool:
        """Return whether the whole region has to be added once more."""
        again = self._state.end_pass()
        self._wait()
        return again

    def result(self) -> Array:
        result = self._state.result(self._dtype).squeeze(self._axis)
        self._wait()
        return result

    def _wait(self) -> None:
        if self._xp is not np:
            self._xp.cuda.get_current_stream().synchronize()


def passes(method: str, source: DType) -> int:
    """Return how many times a `Projector` needs the region."""
    return 8 * source.itemsize // DIGIT_BITS if method in medians.METHODS else 1


def state_bytes(method: str, source: DType) -> int:
    """Return the most bytes that a `Projector` takes for each result pixel, with the result."""
    if method in medians.METHODS:
        return medians.Selection.pixel_bytes(source)
    # A sum has its total, its count, a quotient, the result and two masks.
    return source.itemsize if method in EXTREMES else 4 * FLOAT64.itemsize + 2


def scratch_bytes(method: str, shape: Shape, axis: int, source: DType, device: Device) -> int:
    """Return the most bytes that `project` allocates, with its result."""
    pixels = math.prod(_flattened(shape, axis))
    if method not in medians.METHODS:
        return pixels * state_bytes(method, source)
    piece = tuple(map(min, _median_piece(shape, axis, device), shape))
    sorted_copy = math.prod(piece) * (2 * max(source.itemsize, 4) + 2) if device == "cpu" else 0
    state = math.prod(_flattened(piece, axis)) * state_bytes(method, source)
    return pixels * FLOAT64.itemsize + sorted_copy + state


def finished_sums(sums: Array, counts: Array, method: str, dtype: DType) -> Array:
    """Return the "sum" or "mean" as `dtype`, from the sums of `counts` valid values."""
    xp = namespace(sums)
    with np.errstate(all="ignore"):
        result = (sums / counts if method == "mean" else sums).astype(dtype, copy=False)
    # The bits of a NaN would depend on the order of an addition's operands.
    xp.copyto(result, dtype.type(np.nan), where=xp.isnan(result) | (counts == 0))
    return result


class _Totals:
    """The extreme or the sum of each pixel so far."""

    def __init__(
        self, shape: Shape, axis: int, method: str, source: DType, xp: Any, *, has_holes: bool
    ) -> None:
        self._axis, self._method, self._length = axis, method, shape[axis]
        self._has_holes, plane = has_holes, _flattened(shape, axis)
        kind, dtype = (method, source) if method in EXTREMES else ("sum", FLOAT64)
        self._totals = empty_totals(xp, plane, kind, dtype, has_holes=has_holes)
        self._counts = xp.zeros(plane, np.int64) if has_holes and kind == "sum" else None

    def add(self, slab: Array, place: tuple[slice, ...], weight: int) -> None:
        totals = self._totals[place]
        if self._method in EXTREMES:
            add_extremes(slab, self._axis, totals, self._method, has_holes=self._has_holes)
        else:
            counts = None if self._counts is None else self._counts[place]
            add_sums(slab, self._axis, totals, counts, weight)

    def end_pass(self) -> bool:
        return False

    def result(self, dtype: DType) -> Array:
        if self._method in EXTREMES:
            return self._totals
        counts = self._length if self._counts is None else self._counts
        return finished_sums(self._totals, counts, self._method, dtype)


def _state(
    shape: Shape, axis: int, method: str, source: DType, xp: Any, has_holes: bool
) -> _Totals | medians.Selection:
    kind = medians.Selection if method in medians.METHODS else _Totals
    return kind(shape, axis, method, source.newbyteorder("="), xp, has_holes=has_holes)


def _in_passes(block: Array, axis: int, method: str, dtype: DType, has_holes: bool) -> Array:
    state = _state(block.shape, axis, method, block.dtype, namespace(block), has_holes)
    for _ in range(passes(method, block.dtype)):
        state.add(block, _place(whole(block.shape), axis), 1)
        state.end_pass()
    return state.result(dtype)


def _median_piece(shape: Shape, axis: int, device: Device) -> Shape:
    pixels = _SELECTED_PIXELS if device == "gpu" else _SORTED_VALUES // shape[axis]
    piece = grown((1,) * len(shape), _flattened(shape, axis), pixels)
    return (*piece[:axis], shape[axis], *piece[axis + 1 :])


def _flattened(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], 1, *shape[axis + 1 :])


def _place(box: Box, axis: int) -> tuple[slice, ...]:
    """Return the index of the result pixels that `box` adds to."""
    return slices((*box[:axis], range(1), *box[axis + 1 :]))

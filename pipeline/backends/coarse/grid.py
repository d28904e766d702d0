"""The cells of a wide blur while they are added up and filtered, which happens on the host."""

import functools
import math
import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pipeline.backends import banded
from pipeline.backends.coarse.axis import CoarseAxis
from pipeline.backends.coarse.blur import Blur, Patch
from pipeline.backends.coarse.splines import Floats
from pipeline.core.dtypes import FLOAT64, Array
from pipeline.core.geometry import Box, Shape, grown, pieces, shape_of, slices, whole, within

_SLAB, _MOST_THREADS = 2**16, 16  # cells that one thread filters at a time
_ROWS = 256  # of one matrix, which is dense while it is built
# Around a valid pixel, the ends of the window may hold this many times their usual share of the
# valid weight. With more, the small errors there are no longer small against the rest.
_MOST_IN_THE_RIM = 4


class UnfitError(Exception):
    """The grid cannot give the result. The message says why, as a clause."""


class CellGrid:
    """The cells that the result in `box` needs. A large grid may be kept `in_file`."""

    def __init__(self, blur: Blur, box: Box, *, in_file: bool = False) -> None:
        self._blur, self._held, self._wanted = blur, blur.cells(blur.around(box)), blur.cells(box)
        shape = self.shape(blur, box)
        self._cells = _zeros_in_a_file(shape) if in_file else np.zeros(shape)

    @staticmethod
    def shape(blur: Blur, box: Box) -> Shape:
        """With holes, two more layers serve to check the accuracy."""
        return blur.layers + 2 * blur.has_holes, *shape_of(blur.cells(blur.around(box)))

    def add(self, patch: Patch) -> None:
        if not np.abs(patch.sums).max() < np.finfo(self._blur.work).max:
            raise UnfitError("the image has NaN or infinite values that are not nodata")
        self._cells[: len(patch.sums), *slices(within(patch.box, self._held))] += patch.sums

    def filtered(self) -> Array:
        """Filter the grid in place, and return the cells of the box in each layer."""
        blur, cells = self._blur, self._cells
        if blur.has_holes:
            cells[2], cells[3] = cells[1], cells[1]
        self._filter(cells[0], lambda axis: axis.kernel.weights, blur.cval)
        wanted = cells[:, *slices(within(self._wanted, self._held))]
        if blur.has_holes:
            self._filter(cells[1], lambda axis: axis.kernel.weights, 1)
            self._filter(cells[2], lambda axis: axis.kernel.weights + axis.rim, 1)
            self._check_weights(*wanted[1:])
        return wanted[: blur.layers]

    def _filter(self, layer: Array, weights: Callable[[CoarseAxis], Floats], cval: float) -> None:
        for number, axis in self._blur.axes.items():
            held, wanted = self._held[number], self._wanted[number]
            layer = _filter_along(layer, number, axis, weights(axis), held, wanted)
        if cval and any(axis.mode == "constant" for axis in self._blur.axes.values()):
            shares = [np.ones(length) for length in layer.shape]
            for number, axis in self._blur.axes.items():
                shares[number] -= axis.outside(self._wanted[number])
            for slab in _slabs(layer.shape):
                inside = (each[at] for each, at in zip(shares, slab, strict=True))
                layer[slab] += cval * (1 - functools.reduce(np.multiply.outer, inside))

    def _check_weights(self, weights: Array, with_rim: Array, valid: Array) -> None:
        usual = sum(axis.rim.sum() * axis.spacing for axis in self._blur.axes.values())
        for slab in _slabs(weights.shape):
            is_unsure = with_rim[slab] - weights[slab] > _MOST_IN_THE_RIM * usual * weights[slab]
            if (is_unsure & (valid[slab] > 0)).any():
                raise UnfitError("some valid pixels lie far from most others, among holes")


def _filter_along(
    layer: Array, number: int, axis: CoarseAxis, weights: Floats, held: range, wanted: range
) -> Array:
    """Filter in place along one axis, which holds the cells `held`. Return a view of `wanted`."""
    parts = [wanted[at : at + _ROWS] for at in range(0, len(wanted), _ROWS)]
    matrices = [axis.filtering(part, weights) for part in parts]
    lines = np.moveaxis(layer, number, 0)

    def filter_slab(slab: tuple[slice, ...]) -> None:
        own = lines[slab]
        before = np.array(own, order="C").reshape(len(own), -1)
        for part, (used, band) in zip(parts, matrices, strict=True):
            after = banded.multiply(band, before[used - held.start], 0, FLOAT64)
            own[part.start - held.start :][: len(part)] = after.reshape(-1, *own.shape[1:])

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        deque(pool.map(filter_slab, _slabs(lines.shape, len(lines))), maxlen=0)
    return np.moveaxis(lines[wanted.start - held.start : wanted.stop - held.start], 0, number)


def _slabs(shape: Shape, depth: int = 1) -> Iterator[tuple[slice, ...]]:
    """Cut an array into parts that are at least `depth` long along the first axis."""
    least = (depth, *(1,) * (len(shape) - 1))
    return map(slices, pieces(whole(shape), grown(least, shape, _SLAB)))


def _zeros_in_a_file(shape: Shape) -> Array:
    """The file has no name, so it goes with the array even if the process is killed."""
    try:
        with tempfile.TemporaryFile() as file:
            if hasattr(os, "posix_fallocate"):  # A full disk would otherwise crash the process.
                os.posix_fallocate(file.fileno(), 0, math.prod(shape) * FLOAT64.itemsize)
            return np.asarray(np.memmap(file, FLOAT64, "w+", shape=shape))
    except OSError as error:
        raise UnfitError(
            f"its coarse grid cannot be kept in the temporary folder ({error.strerror}), which "
            "TMPDIR sets"
        ) from None

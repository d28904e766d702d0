"""One axis of a coarse grid: where its cells lie, and the matrices that act along it."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pipeline.backends.banded import Band
from pipeline.backends.coarse import splines
from pipeline.backends.coarse.splines import Floats, Line
from pipeline.backends.padding import fold
from pipeline.core.primitives import Mode

Indices = NDArray[np.int64]

# The cell of the knot at the image's start. Before it are that of the knot outside, and one that
# holds just the first pixel, which the mode "nearest" repeats. The far end has the same two.
_ORIGIN = 2
_EXTRA_CELLS = 2 * _ORIGIN + 1
_RIM = 3  # cells on either side of a window's end, in which its fitted weights are least accurate


@dataclass(frozen=True, eq=False)
class CoarseAxis:
    """Knots divide the axis evenly, so reflecting or wrapping the image does the same to them.

    With no `intervals` between knots, the cells are the pixels and the kernel is exact.
    """

    length: int
    line: Line
    mode: Mode
    intervals: int = 0

    @classmethod
    def of(cls, length: int, line: Line, mode: Mode, allowed: float) -> "CoarseAxis":
        """The coarsest axis on which the errors of the weights add up to at most `allowed`."""
        intervals = math.ceil(length / splines.widest_spacing(line, allowed))
        return cls(length, line, mode, intervals * (3 * (intervals + _EXTRA_CELLS) < 2 * length))

    @property
    def size(self) -> int:
        """The number of its cells."""
        return self.intervals + _EXTRA_CELLS if self.intervals else self.length

    @property
    def spacing(self) -> float:
        return (self.length - (self.mode == "mirror")) / self.intervals if self.intervals else 1

    @cached_property
    def kernel(self) -> Line:
        """The weights on cells."""
        return splines.fitted(self.line, self.spacing) if self.intervals else self.line

    @cached_property
    def rim(self) -> Floats:
        """Weights like the kernel's, which bound its errors near the two ends of its window."""
        rim = np.zeros(len(self.kernel.weights))
        for end in (0, -1) if self.intervals else ():
            distances = np.abs(self.kernel.offsets - self.line.offsets[end] / self.spacing)
            rim[distances < _RIM] += abs(self.line.weights[end])
        return rim

    def cells(self, span: range) -> range:
        """The cells that these pixels are added to, and interpolated from."""
        if not self.intervals:
            return span
        first, last = self._first_cells(np.array([span[0], span[-1]])).tolist()
        return range(first - (span.start == 0), last + 4 + (span.stop == self.length))

    def around(self, span: range) -> range:
        """The pixels that the result in `span` depends on."""
        reach = self.line.reach
        if self.intervals:
            reach = math.ceil((self.kernel.reach + 5) * self.spacing)
        start, stop = span.start - reach, span.stop + reach
        if self.mode == "wrap" and (start < 0 or stop > self.length):
            return range(self.length)
        return range(max(start, 0), min(stop, self.length))

    @functools.lru_cache(maxsize=64)  # noqa: B019
    def reducing(self, span: range) -> Band:
        """The matrix from these pixels to their cells."""
        cells, taps = self.cells(span), min(math.ceil(4 * self.spacing) + 2, len(span))
        knots = np.arange(cells.start, cells.stop) - _ORIGIN
        starts = np.floor((knots - 2) * self.spacing - self._shift).astype(np.int64)
        pixels = starts.clip(span.start, span.stop - taps)[:, None] + np.arange(taps)
        weights = splines.spline(self._places(pixels) - knots[:, None])
        for cell, pixel in ((0, 0), (self.size - 1, self.length - 1)):
            if self.mode == "mirror":  # The pixel at the edge is its own mirror image.
                weights[pixels == pixel] /= 2
            if cell in cells:
                weights[cell - cells.start] = pixels[cell - cells.start] == pixel
        return Band(pixels[:, 0] - span.start, weights)

    @functools.lru_cache(maxsize=64)  # noqa: B019
    def interpolating(self, span: range) -> Band:
        """The matrix from their cells to these pixels."""
        pixels = np.arange(span.start, span.stop)
        first = self._first_cells(pixels)
        knots = first[:, None] + np.arange(4) - _ORIGIN
        weights = splines.spline(self._places(pixels)[:, None] - knots)
        return Band(first - self.cells(span).start, weights)

    def filtering(self, cells: range, weights: Floats) -> tuple[Indices, Band]:
        """The cells that `cells` are filtered from, and the matrix that does it.

        `weights` are the kernel's, or others of that length. `outside` has the part of any `cval`.
        """
        from scipy import sparse

        knots, matrix = self._toeplitz(cells, weights)
        rows, columns, values = map(np.concatenate, zip(*self._extension(knots), strict=True))
        used, columns = np.unique(columns, return_inverse=True)
        extension = sparse.csr_array((values, (rows, columns)), (len(knots), len(used)))
        return used, Band.of(matrix @ extension)

    def outside(self, cells: range) -> Floats:
        """For each of `cells`, the weight that its window gives to the constant beyond the edge."""
        if self.mode != "constant":
            return np.zeros(len(cells))
        knots = self._window(cells)
        return np.correlate(np.add(*self._beyond(knots)), self.kernel.weights)

    @property
    def _shift(self) -> float:
        """How far the first pixel lies from the first knot, about which the image is reflected."""
        return 0 if self.mode == "mirror" else 0.5

    def _places(self, pixels: Indices) -> Floats:
        return (pixels + self._shift) / self.spacing

    def _first_cells(self, pixels: Indices) -> Indices:
        knots: Indices = np.minimum(self._places(pixels).astype(np.int64), self.intervals - 1)
        return knots - 1 + _ORIGIN

    def _window(self, cells: range) -> range:
        """The knots, or the pixels, that the kernel takes in. They may lie outside the image."""
        start = cells.start - self.kernel.before - _ORIGIN * bool(self.intervals)
        return range(start, start + len(cells) + len(self.kernel.weights) - 1)

    def _toeplitz(self, cells: range, weights: Floats) -> tuple[range, Floats]:
        windows = np.lib.stride_tricks.sliding_window_view
        knots = self._window(cells)
        return knots, windows(np.pad(weights, len(cells) - 1), len(knots))[::-1]

    def _beyond(self, knots: range) -> Iterator[Floats]:
        """What ones before the image's start would add to these knots, and ones after its end."""
        if not self.intervals:
            yield (np.array(knots) < 0).astype(np.float64)
            yield (np.array(knots) >= self.length).astype(np.float64)
            return
        start, stop = (round(end * self.spacing) for end in (knots.start - 3, knots.stop + 3))
        for pixels in (np.arange(start, min(stop, 0)), np.arange(max(start, self.length), stop)):
            yield splines.spread(self._places(pixels), np.ones(len(pixels)), knots)

    def _extension(self, knots: range) -> Iterator[tuple[Indices, Indices, Floats]]:
        """The entries of the matrix from the image's cells to those of the extended image."""
        rows, at, count = np.arange(len(knots)), np.array(knots), self.intervals

        def entries(is_used: NDArray[np.bool_], cells: Indices) -> tuple[Indices, Indices, Floats]:
            return rows[is_used], cells[is_used], np.ones(np.count_nonzero(is_used))

        if not count:
            is_inside = (at >= 0) & (at < self.length)
            yield entries(is_inside | (self.mode != "constant"), fold(at, self.length, self.mode))
        elif self.mode in ("constant", "nearest"):
            yield entries((at >= -1) & (at <= count + 1), at + _ORIGIN)
            ends = zip((0, self.size - 1), self._beyond(knots), strict=True)
            for cell, sums in ends if self.mode == "nearest" else ():
                yield rows[sums != 0], np.full(np.count_nonzero(sums), cell), sums[sums != 0]
        else:  # A knot near an edge also gets pixels from the next repeat of the image.
            period, signs = (count, (1,)) if self.mode == "wrap" else (2 * count, (1, -1))
            for sign in signs:
                for lap in range(0, count + 3, period):
                    own = (sign * at + 1) % period - 1 + lap
                    yield entries(own <= count + 1, own + _ORIGIN)

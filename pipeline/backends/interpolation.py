"""Sample an image at affine coordinates, as `scipy.ndimage.affine_transform` does, box by box.

Coordinates come from whole-image indices by SciPy's float64 operations, in its order. So a pixel
does not depend on the box that it is computed in, and edges and ties fall as they do in SciPy.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline.backends.blocks import Device
from pipeline.backends.padding import scalar
from pipeline.backends.parts import filter_part
from pipeline.backends.sample_grid import AXES, SampleGrid
from pipeline.backends.strides import addressable, strides_of, unsigned
from pipeline.core.chain import Chain, Stage
from pipeline.core.dtypes import FLOAT32, FLOAT64, Array, DType, is_cupy, namespace
from pipeline.core.geometry import Box, Shape, shape_of, size_of, slices, within
from pipeline.core.primitives import Correlation

# The cubic B-spline's prefilter has the weights POLE ** |k|. Beyond these radii, they add up to
# less than 1e-7 and 1e-12.
_POLE = math.sqrt(3) - 2
_RADIUS = {FLOAT32: 13, FLOAT64: 22}


@dataclass(frozen=True)
class Sampling:
    """Where the result's pixels lie in the input: at `matrix @ index + offset` over `axes`."""

    axes: tuple[int, ...]  # one to three, ascending; the others pass through
    matrix: tuple[tuple[float, ...], ...]
    offset: tuple[float, ...]
    shape: Shape  # of the whole input
    order: int  # 0, 1 or 3
    outside: float | None  # the value beyond the edges, or None to mirror the image
    has_holes: bool = False

    @cached_property
    def taps(self) -> Shape:
        """The number of input pixels that a result pixel reads along each of `axes`."""
        return tuple(
            1
            if self.shape[axis] == 1 or all(value % 1 == 0 for value in (*row, offset))
            else self.order + 1
            for axis, row, offset in zip(self.axes, self.matrix, self.offset, strict=True)
        )

    def required(self, box: Box) -> Box:
        """Return the box of the input that `box` needs. It has an empty range if none is needed."""
        spans = list(self._tapped(box))
        if self.order == 3 and all(spans):
            halo = _RADIUS[FLOAT64]
            for axis in self._spline_axes:
                start, stop = spans[axis].start - halo, spans[axis].stop + halo
                spans[axis] = range(max(start, 0), min(stop, self.shape[axis]))
        return tuple(spans)

    def memory(self, box: Box, work: DType) -> int:
        """Return the most bytes that `sample` allocates, with its result."""
        result = size_of(box) * work.itemsize
        if not self._spline_axes:
            return result
        # The prefilter holds a copy of its input, and the input and result of one pass.
        prefilter = 3 * size_of(self.required(box)) * work.itemsize
        return prefilter + result + self.has_holes * (result + size_of(box))

    @cached_property
    def _spline_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, taps in zip(self.axes, self.taps, strict=True) if taps == 4)

    @cached_property
    def _lines(self) -> list[tuple[int, tuple[float, ...], float, int, int]]:
        """Each resampled axis, with its row of the matrix, its offset, last index and taps."""
        lines = []
        for axis, row, offset, taps in zip(
            self.axes, self.matrix, self.offset, self.taps, strict=True
        ):
            last = self.shape[axis] - 1
            if last == 0 and self.outside is None:  # every coordinate is mirrored to 0
                row, offset = (0.0,) * len(row), 0.0
            lines.append((axis, tuple(map(float, row)), float(offset), last, taps))
        return lines

    def _tapped(self, box: Box) -> Box:
        """Return the box of the pixels, or spline coefficients, that the kernel reads for `box`."""
        spans, ends = list(box), [(box[axis].start, box[axis].stop - 1) for axis in self.axes]
        if self.outside is not None:
            for _, row, offset, last, _ in self._lines:
                _trim(ends, row, offset, last)
        is_empty = any(first > last for first, last in ends)
        for axis, row, offset, last, taps in self._lines:
            low, high = _coordinates(ends, row, offset)
            if is_empty or (self.outside is not None and (high < 0 or low > last)):
                return tuple(range(0) if a in self.axes else span for a, span in enumerate(box))
            if self.outside is not None:
                low, high = max(low, 0), min(high, last)
            spans[axis] = _tap_range(low, high, last, taps)
        return tuple(spans)


def sample(
    sampling: Sampling, block: Array, held: Box, box: Box, work: DType, dtype: DType
) -> Array:
    """Return the result in `box`. `block` holds the box `held`, which contains the required one.

    Weights and sums are in `work`. `dtype` is `work`; or for order 0, the block's own; or for order
    1 without holes, an integer type, to which the result is rounded half to even.
    """
    xp, tapped, outside = namespace(block), sampling._tapped(box), _outside(sampling, dtype)
    if not all(tapped):
        return xp.full(shape_of(box), outside, dtype)
    block = addressable(block)
    if not sampling._spline_axes:
        return _interpolate(sampling, block, held, tapped, box, work, outside)
    prefilter = _prefilter(sampling.shape, sampling._spline_axes, block.dtype, work)
    device: Device = "gpu" if is_cupy(block) else "cpu"
    coefficients, _ = filter_part(prefilter, block, held, tapped, device, count=False)
    result = _interpolate(sampling, coefficients, tapped, tapped, box, work, outside)
    if sampling.has_holes:  # a hole has made NaN of every coefficient that it would affect
        linear = sample(dataclasses.replace(sampling, order=1), block, held, box, work, dtype)
        xp.copyto(result, linear, where=xp.isnan(result))
    return result


def _interpolate(
    sampling: Sampling, block: Array, held: Box, tapped: Box, box: Box, work: DType, outside: Array
) -> Array:
    """Run the kernel, whose result has the dtype of the scalar `outside`."""
    block, dtype, most_taps = block[slices(within(tapped, held))], outside.dtype, max(sampling.taps)
    is_copy = most_taps == 1 and dtype == block.dtype
    if is_copy:
        block, outside = block.view(unsigned(dtype)), outside.view(unsigned(dtype))
    unused, mirrors = AXES - len(sampling.axes), sampling.outside is None
    rows = [(*(0.0,) * unused, *row, offset) for _, row, offset, _, _ in sampling._lines]
    grid = SampleGrid(
        shape=shape_of(box),
        strides=strides_of(block),
        axes=(-1,) * unused + sampling.axes,
        rows=((0.0,) * (AXES + 1),) * unused + tuple(rows),
        taps=(1,) * unused + sampling.taps,
        lengths=(1,) * unused + tuple(sampling.shape[axis] for axis in sampling.axes),
        firsts=(0,) * unused + tuple(box[axis].start for axis in sampling.axes),
        held=(0,) * unused + tuple(tapped[axis].start for axis in sampling.axes),
        mirrors=mirrors,
        skips_holes=sampling.has_holes and most_taps == 2,
        is_copy=is_copy,
    )
    if is_cupy(block):
        from pipeline.backends.cuda import interpolation, launch

        planned = interpolation.plan(grid, block.shape, block.dtype, work, outside)
        return launch.start(planned, block, grid.shape).view(dtype)
    from pipeline.backends.cpu.interpolation import interpolate

    return interpolate(grid, block, work, outside).view(dtype)


def _outside(sampling: Sampling, dtype: DType) -> np.generic:
    value = sampling.outside or 0
    if dtype.kind != "f" and not math.isinf(value):
        value = round(value) if value == value else 0
    return scalar(value, dtype)


@functools.lru_cache(maxsize=32)
def _prefilter(shape: Shape, axes: tuple[int, ...], source: DType, work: DType) -> Chain:
    """Return the chain that turns pixels into the coefficients of a cubic B-spline."""
    radius = _RADIUS[work]
    line = _POLE ** np.abs(np.arange(-radius, radius + 1))
    primitives = []
    for axis in reversed(axes):
        before = tuple(radius * (other == axis) for other in range(len(shape)))
        weights = (line / line.sum()).reshape([2 * reach + 1 for reach in before])
        primitives.append(Correlation(weights != 0, before, "mirror", 0.0, weights))
    return Chain((Stage(tuple(primitives), work, work, None),), shape, source)


def _coordinates(
    ends: Sequence[tuple[int, int]], row: Sequence[float], offset: float
) -> tuple[float, float]:
    """Return the lowest and highest coordinate exactly as the kernels round them."""
    low = high = offset
    for (first, last), slope in zip(ends, row, strict=True):
        if slope > 0:
            low, high = low + first * slope, high + last * slope
        elif slope < 0:
            low, high = low + last * slope, high + first * slope
    return low, high


def _trim(ends: list[tuple[int, int]], row: Sequence[float], offset: float, edge: int) -> None:
    """Move the result's first and last indices past those whose coordinates all miss 0..edge."""
    low, high = _coordinates(ends, row, offset)
    if low >= 0 and high <= edge:
        return
    rounding = 1e-9 * (1 + abs(offset) + abs(low) + abs(high) + edge)
    for column, ((first, last), slope) in enumerate(zip(ends, row, strict=True)):
        if abs(slope) > rounding:
            # How far an index can move from where the coordinate is lowest, and where highest.
            rise = math.floor((edge - low + rounding) / abs(slope))
            fall = math.floor((high + rounding) / abs(slope))
            after_first, before_last = (rise, fall) if slope > 0 else (fall, rise)
            ends[column] = max(first, last - before_last), min(last, first + after_first)


def _tap_range(low: float, high: float, last: int, taps: int) -> range:
    """Return the indices that coordinates from `low` to `high` read, on an axis that mirrors."""
    if last == 0:
        return range(1)
    start, stop = _first_tap(low, taps), _first_tap(high, taps) + taps
    if min(low, start) >= 0 and stop <= last + 1:
        return range(start, stop)
    places = [low, high]
    if low < 0 or high > last:
        turns = range(math.ceil(low / last), math.floor(high / last) + 1)
        places = [_mirrored(low, last), _mirrored(high, last), *(t % 2 * last for t in turns[:2])]
    firsts = [_first_tap(at, taps) for at in places]
    indices = [min(abs(i), abs(2 * last - i)) for at in firsts for i in range(at, at + taps)]
    return range(min(indices), max(indices) + 1)


def _first_tap(coordinate: float, taps: int) -> int:
    return math.floor(coordinate + 0.5) if taps == 1 else math.floor(coordinate) - taps // 4


def _mirrored(coordinate: float, last: int) -> float:
    """Like SciPy, this leaves a coordinate less than a pixel past the end, and mirrors its taps."""
    rest = abs(coordinate) % (2 * last)
    return 2 * last - rest if rest >= last + (coordinate > 0) else rest

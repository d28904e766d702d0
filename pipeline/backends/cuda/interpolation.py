"""Plan launches of interpolation.cu."""

import math

import numpy as np

from pipeline.backends.cuda.kernel import MOST_INDEX, Kernel, Launch, Types, by_value
from pipeline.backends.sample_grid import SampleGrid
from pipeline.backends.strides import extent_of, row_axis
from pipeline.core.dtypes import DType
from pipeline.core.geometry import Shape, ceil_div

_THREADS = 128
_WARP = 32
_PIXELS_OF_A_THREAD = 32  # enough to repay finding its row
_LOADS_IN_FLIGHT = 16


def plan(grid: SampleGrid, held: Shape, source: DType, work: DType, outside: np.generic) -> Launch:
    """`held` is the block's shape. The result has the dtype of `outside`."""
    grid = _without_copied_axes(grid, held)
    shape, along = grid.shape, row_axis(grid.shape)
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    batch = max(_LOADS_IN_FLIGHT // max(math.prod(grid.taps), 2), 1)
    # A row is shared among enough threads, its lanes, for a warp to write adjacent pixels.
    batches = min(shape[along] * steps[along] // _WARP, _PIXELS_OF_A_THREAD) // batch
    lanes = ceil_div(shape[along], max(batches, 1) * batch)
    counts = (*shape[:along], lanes, *shape[along + 1 :])
    threads = math.prod(counts)
    is_small = max(threads, shape[along], *grid.lengths) < MOST_INDEX - _PIXELS_OF_A_THREAD
    is_small &= max(extent_of(held, grid.strides), math.prod(shape)) < 2 * MOST_INDEX
    defines = (
        ("Index", "i32" if is_small else "i64"),
        ("AXES", len(shape)),
        ("ALONG", along),
        ("PLACES", ",".join(map(str, grid.axes))),
        ("TAPS", ",".join(map(str, grid.taps))),
        ("VARIES", ",".join(str(int(varies)) for varies in grid.varies_along(along))),
        ("BATCH", batch),
        ("MIRRORS", int(grid.mirrors)),
        ("SKIPS_HOLES", int(grid.skips_holes)),
        ("IS_COPY", int(grid.is_copy)),
    )
    types = Types(source, work, work, outside.dtype, outside.dtype)
    kernel = Kernel("interpolation", "x".join(map(str, grid.taps)), types, _THREADS, defines)
    lasts = [length - 1 for length in grid.lengths]
    layout = (threads, shape[along], *counts, *grid.passing_strides, *steps)
    return Launch.of(
        kernel,
        ceil_div(threads, _THREADS),
        by_value((*layout, *lasts, *grid.held, *grid.pitches)),
        by_value(
            [*(value for row in grid.rows for value in row), *grid.firsts, *lasts], np.float64
        ),
        outside,
    )


def _without_copied_axes(grid: SampleGrid, held: Shape) -> SampleGrid:
    """Let an axis pass through if the result's indices along it are simply the block's."""
    axes = list(grid.axes)
    for a, (axis, row) in enumerate(zip(grid.axes, grid.rows, strict=True)):
        unit = [float(b == a) for b in range(len(axes))]
        is_shift = list(row) == [*unit, grid.held[a] - grid.firsts[a]] and grid.taps[a] == 1
        if is_shift and held[axis] == grid.shape[axis] and [r[a] for r in grid.rows] == unit:
            axes[a] = -1
    return grid._replace(axes=tuple(axes))

"""Plan the launch that answers a statistical query."""

import functools
import math
from typing import Any

import numpy as np

from pipeline.backends.cuda.kernel import WIDEST_ACCESS, Kernel, Launch, Table, Types, by_value
from pipeline.backends.queries import (
    DIGITS,
    FRACTION_BITS,
    MOST_WINDOWS,
    Distances,
    Intervals,
    Keys,
    Moments,
    Query,
    keys_of,
)
from pipeline.backends.strides import merged_axes
from pipeline.core.dtypes import FLOAT64, DType
from pipeline.core.geometry import Shape, ceil_div

_THREADS = 512
_PACKS = 16  # that a thread takes of each chunk
_MOST_AXES = 16
_SHORT_ROW = 8  # pixels
_MOST_MOMENTS = 1024  # blocks, each of which returns its own


def plan(
    query: Query, shape: Shape, strides: Shape, source: DType, dtype: DType, hole: Any
) -> tuple[Launch, Shape]:
    """Return the launch for a view of 1 to `MOST_INDEX` pixels, and the shape of its result.

    `strides` are in bytes. The pixels are of type `source`, and are taken as values of `dtype`.
    Counts are added to the launch's tally. Its result holds the `Moments`, if it finds those.
    """
    lengths, steps = zip(*_axes(shape, strides, source.itemsize), strict=True)
    pack, unused = WIDEST_ACCESS // source.itemsize, (0,) * (_MOST_AXES - len(lengths))
    # A row may start anywhere in its first pack.
    in_row = ceil_div(lengths[0] + (pack - 1) * (steps[0] == 1), pack)
    packs = in_row * math.prod(lengths[1:])
    chunks = ceil_div(packs, _THREADS * _PACKS)
    view = by_value([packs, in_row, len(lengths), *lengths, *unused, *steps, *unused])
    nodata = (0, 0) if hole is None else (1, keys_of(np.array([hole])).item())
    shared = (view, by_value(nodata, np.uint64))

    own: tuple[Any, ...]
    if isinstance(query, Keys):
        starts = (*query.starts, *(0,) * (MOST_WINDOWS - len(query.starts)))
        windows = [len(query.starts), query.shift, query.size, *starts]
        task, own = "KEYS", (by_value(windows, np.uint64),)
    elif isinstance(query, Distances):
        task = "DISTANCES"
        own = (np.float64(query.origin), np.uint64(query.start), np.int32(query.shift))
    elif isinstance(query, Intervals):
        task, own = "INTERVALS", (Table(query.edges), np.float64(query.scale), np.int32(query.bins))
    else:
        blocks = min(chunks, _MOST_MOMENTS)
        launch = Launch.of(_kernel("MOMENTS", source, dtype), blocks, *shared)
        return launch, (blocks * len(Moments._fields),)
    kernel = _kernel(task, source, dtype)
    return Launch(kernel, lambda resident: (min(chunks, resident), (*shared, *own))), (0,)


def _axes(shape: Shape, strides: Shape, itemsize: int) -> list[tuple[int, int]]:
    """The length and the stride in pixels of as few axes as possible. Rows lie along the first."""
    merged = reversed(merged_axes(shape, strides))
    axes = [(length, stride // itemsize) for length, stride in merged if length > 1]
    if axes and axes[0][0] < _SHORT_ROW:
        axes.sort(reverse=True)
    return axes or [(1, 1)]


@functools.cache
def _kernel(task: str, source: DType, dtype: DType) -> Kernel:
    types = Types(source, FLOAT64, FLOAT64, np.dtype("uint64"), dtype)
    defines = (
        (f"TASK_{task}", 1),
        ("PACKS", _PACKS),
        ("MOST_AXES", _MOST_AXES),
        ("MOST_WINDOWS", MOST_WINDOWS),
        ("DIGITS", DIGITS),
        ("FRACTION_BITS", FRACTION_BITS),
    )
    return Kernel("histograms", task.lower(), types, _THREADS, defines)

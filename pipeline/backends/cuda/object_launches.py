"""Launching the CUDA kernels for objects. The CPU's functions of these names say what they do."""

from typing import Any

import cupy
import numpy as np

from pipeline.backends.cuda import launch
from pipeline.backends.cuda.kernel import Kernel, by_value
from pipeline.backends.cuda.objects import EACH, ROWS, kernel
from pipeline.core.dtypes import Array
from pipeline.core.geometry import ceil_div
from pipeline.errors import DeviceMemoryError

_WORD = 32  # pixels
_MOST_WORDS, _MOST_INDEX = 2**28, 2**31 - 1  # for the kernels' 32-bit indices


def _start(own: Kernel, threads: int, first: Array, *arguments: Any) -> None:
    function, _ = launch.compiled(own, first.device.id)
    function((ceil_div(threads, own.threads),), (own.threads,), (first, *arguments))


def _check(count: int, most: int, block: Array) -> None:
    if count > most:
        raise DeviceMemoryError(
            f"A block of shape {block.shape} is too large for one kernel. Use pl.open, which cuts "
            "an image into tiles."
        )


def components(mask: Array, connectivity: int, wanted: bool) -> tuple[Array, Array]:
    _, depth, height, width = mask.shape
    in_row = ceil_div(width, _WORD)
    _check(count := mask.size // width * in_row, _MOST_WORDS, mask)
    geometry = by_value([count, in_row, depth, height, width])
    words, counts = cupy.empty((2, count), np.uint32)
    parents, roots = cupy.empty(count * _WORD // 2, np.uint32), cupy.empty(count, np.uint16)
    _start(kernel("pack"), count, mask, words, parents, geometry, np.int32(wanted))
    _start(kernel("join"), count, words, parents, geometry, np.int32(connectivity))
    _start(kernel("roots"), count, words, parents, roots, counts, geometry)
    totals = cupy.cumsum(counts, dtype=np.uint32)
    out, firsts = cupy.empty(mask.shape, np.uint32), cupy.empty(int(totals[-1]), np.int64)
    _start(kernel("write"), count, words, parents, roots, totals, out, firsts, geometry)
    return out, firsts.get()


def looked_up(table: Array, indices: Array) -> Array:
    out, size = cupy.empty(indices.shape, table.dtype), indices.size
    arguments = table, cupy.ascontiguousarray(indices), out, np.int64(size)
    _start(kernel("look_up", table.dtype), ceil_div(size, EACH), *arguments)
    return out


def distance_in_rows(mask: Array, out: Array, weight: float, unit: float) -> None:
    rows, width = mask.shape
    _check(width, _MOST_INDEX - 2 * _WORD, mask)
    numbers = np.int64(rows), np.int32(width), np.float64(weight), np.float64(unit)
    _start(kernel("rows"), rows * _WORD, mask, out, *numbers)


def lower_envelopes(squares: Array, weight: float, unit: float) -> None:
    planes, length, width = squares.shape
    stack, threads = cupy.empty(squares.size, np.uint64), planes * ceil_div(length, _WORD) * width
    shape = np.int64(planes), np.int32(length), np.int64(width)
    numbers = np.float64(weight), np.float64(unit)
    _start(kernel("envelopes"), threads, squares, stack, *shape, *numbers)


def climb(
    heights: Array, offsets: Array, steepness: Array, bounds: Array, targets: Array, crosses: Array
) -> None:
    _check(heights.size, _MOST_INDEX, heights)
    search = offsets, steepness, np.int32(len(offsets))
    geometry = by_value([heights.size, *heights.shape[1:]]), by_value(bounds)
    _start(kernel("climb"), heights.size, heights, *search, targets, crosses, *geometry)


def follow(targets: Array) -> None:
    _start(kernel("follow"), targets.size, targets, np.int64(targets.size))


def _columns(labels: Array) -> int:
    groups, depth, height, width = labels.shape
    return int(groups * depth * ceil_div(height, ROWS) * width)


def add_geometry(labels: Array, table: Array) -> bool:
    is_crowded, shape = cupy.zeros((), np.int32), by_value([*labels.shape, table.shape[1]])
    _start(kernel("geometry", labels.dtype), _columns(labels), labels, table, is_crowded, shape)
    return not is_crowded


def add_values(labels: Array, values: Array, geometry: Array, table: Array) -> None:
    own = kernel("values", labels.dtype, values.dtype)
    shape = by_value([*labels.shape, table.shape[1]])
    _start(own, _columns(labels), labels, values, geometry, table, shape)

"""Run a local threshold on a GPU, with local_thresholds.cu."""

import functools
import math

import numpy as np

from pipeline.backends.cuda.kernel import Defines, Kernel, Launch, Types, by_value
from pipeline.backends.cuda.separable import COLUMN_THREADS, column_blocks, plane_blocks
from pipeline.backends.local_thresholds import LocalThreshold
from pipeline.backends.stacks import Line, Stack
from pipeline.core.dtypes import FLOAT64, Array, DType
from pipeline.core.geometry import Box, shape_of, slices, within

_THREADS = 128
_RUN = 96
# The plane kernel sums its halo's columns again, so a taller box gets a column kernel along y.
_MOST_FUSED_ROWS = 96


def run(rule: LocalThreshold, stack: Stack, ranges: Array) -> Array:
    import cupy

    stack = stack._replace(pixels=cupy.ascontiguousarray(stack.pixels))
    result, inverses = cupy.empty(shape_of(stack.want), rule.dtype), cupy.asarray(1 / ranges)
    for box in stack.slabs():
        target = result[slices(within(box, stack.want))]
        _run_slab(rule, stack, box, inverses[slices(box[:1])], target)
    return result


def _run_slab(rule: LocalThreshold, stack: Stack, box: Box, inverses: Array, target: Array) -> None:
    import cupy

    from pipeline.backends.cuda.launch import start

    def outside(axis: int) -> Array:
        return by_value(rule.outside(stack.cval, axis), FLOAT64)

    *lines, x = stack.lines(rule.taps, box)
    values, images, last = stack.pixels[slices(box[:1])], len(box[0]), len(lines)
    depth = math.prod(line.out for line in lines[:-1]) if lines else 0
    rows = lines[-1].out if lines else images
    is_fused = lines and lines[-1].taps <= _MOST_FUSED_ROWS
    y = lines.pop() if is_fused else Line(rows, 0, rows, 1, x.mode, 0)
    for axis, line in enumerate(lines):
        inner = math.prod(stack.pixels.shape[axis + 2 :])
        kernel = column_kernel(values.dtype, axis > 0, rule.has_holes)
        own = by_value(line), np.int64(inner), outside(axis)
        launch = Launch.of(kernel, column_blocks(images, line, inner), *own)
        images *= line.out
        values = start(launch, values, (images, inner, rule.moments))
    centres = cupy.ascontiguousarray(stack.pixels[slices(box)])
    kernel = plane_kernel(centres.dtype, rule.dtype, bool(lines), rule.has_holes, rule.is_sauvola)
    numbers = math.prod(rule.taps), rule.k, rule.offset, rule.rounding
    launch = Launch.of(
        kernel,
        plane_blocks(len(box[0]) * depth or 1, y, x, kernel.threads),
        *(by_value(y), by_value(x), np.uint32(depth), outside(last - 1), outside(last)),
        by_value(numbers, FLOAT64),
    )
    start(launch, values, (0,), more=[inverses, centres, target])


def _defines(task: str, from_sums: bool, has_holes: bool) -> Defines:
    return (f"TASK_{task}", 1), ("FROM_SUMS", int(from_sums)), ("HOLES", int(has_holes))


@functools.cache
def column_kernel(source: DType, from_sums: bool, has_holes: bool) -> Kernel:
    types = Types(source, FLOAT64, FLOAT64, FLOAT64, FLOAT64)
    defines = _defines("COLUMN", from_sums, has_holes)
    return Kernel("local_thresholds", "column", types, COLUMN_THREADS, defines)


@functools.cache
def plane_kernel(
    pixels: DType, result: DType, from_sums: bool, has_holes: bool, is_sauvola: bool
) -> Kernel:
    types = Types(FLOAT64 if from_sums else pixels, FLOAT64, FLOAT64, result, pixels)
    defines = *_defines("PLANE", from_sums, has_holes), ("SAUVOLA", int(is_sauvola)), ("RUN", _RUN)
    return Kernel("local_thresholds", "plane", types, _THREADS, defines)

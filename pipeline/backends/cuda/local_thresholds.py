"""Run a local threshold on a GPU, with local_thresholds.cu."""

import functools
import math

import numpy as np

from pipeline.backends.cuda.kernel import Defines, Kernel, Launch, Types, by_value
from pipeline.backends.cuda.separable import COLUMN_THREADS, column_launch, plane_launch
from pipeline.backends.local_thresholds import LocalThreshold
from pipeline.backends.stacks import Line, Stack
from pipeline.core.dtypes import FLOAT64, Array, DType
from pipeline.core.geometry import Box, ceil_div, shape_of, slices, within
from pipeline.core.primitives import MODES

_THREADS = 128
_RUN = 96
# The plane kernel sums its halo's columns again, so a taller box gets a column kernel along y.
_MOST_FUSED_ROWS = 96
# With more taps than these, the segment kernel is faster on an H100.
_MOST_COLUMN_TAPS = 256
_MOST_FUSED_COLUMNS = 384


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

    lines, images, last = stack.lines(rule.taps, box), len(box[0]), len(rule.taps) - 1
    outs = [line.out for line in lines]
    depth, rows = (math.prod(outs[:-2]), outs[-2]) if last else (0, images)
    x = lines.pop() if lines[-1].taps <= _MOST_FUSED_COLUMNS else _unfiltered(outs[-1])
    is_fused = 0 < len(lines) == last and lines[-1].taps <= _MOST_FUSED_ROWS
    y = lines.pop() if is_fused else _unfiltered(rows)
    values = stack.pixels[slices(box[:1])]
    for axis, line in enumerate(lines):
        inner = math.prod(stack.pixels.shape[axis + 2 :])
        is_long = line.taps > _MOST_COLUMN_TAPS
        kernel = sums_kernel(values.dtype, axis > 0, rule.has_holes, is_long)
        launch = (_segment_launch if is_long else column_launch)(
            kernel, images, line, inner, outside(axis)
        )
        images *= line.out
        values = start(launch, values, (images, inner, rule.moments))
    centres = cupy.ascontiguousarray(stack.pixels[slices(box)])
    kernel = plane_kernel(centres.dtype, rule.dtype, bool(lines), rule.has_holes, rule.is_sauvola)
    numbers = math.prod(rule.taps), rule.k, rule.offset, rule.rounding
    own = np.uint32(depth), outside(last - 1), outside(last), by_value(numbers, FLOAT64)
    launch = plane_launch(kernel, len(box[0]) * depth or 1, y, x, *own)
    start(launch, values, (0,), more=[inverses, centres, target])


def _unfiltered(length: int) -> Line:
    return Line(length, 0, length, 1, MODES.index("nearest"), 0)


def _segment_launch(kernel: Kernel, images: int, line: Line, inner: int, outside: Array) -> Launch:
    segments = ceil_div(line.out + line.origin % line.taps, line.taps)
    blocks = ceil_div(images * segments * inner, kernel.threads)
    counts = map(np.int64, (inner, images, segments))
    return Launch.of(kernel, blocks, by_value(line), *counts, outside)


def _defines(task: str, from_sums: bool, has_holes: bool) -> Defines:
    return (f"TASK_{task}", 1), ("FROM_SUMS", int(from_sums)), ("HOLES", int(has_holes))


@functools.cache
def sums_kernel(source: DType, from_sums: bool, has_holes: bool, is_long: bool) -> Kernel:
    types = Types(source, FLOAT64, FLOAT64, FLOAT64, FLOAT64)
    task = "segment" if is_long else "column"
    defines = _defines(task.upper(), from_sums, has_holes)
    return Kernel("local_thresholds", task, types, COLUMN_THREADS, defines)


@functools.cache
def plane_kernel(
    pixels: DType, result: DType, from_sums: bool, has_holes: bool, is_sauvola: bool
) -> Kernel:
    types = Types(FLOAT64 if from_sums else pixels, FLOAT64, FLOAT64, result, pixels)
    defines = (
        *_defines("PLANE", from_sums, has_holes),
        ("SAUVOLA", int(is_sauvola)),
        ("RUN", _RUN),
        ("BLOCKS", 3 if has_holes else 6),
    )
    return Kernel("local_thresholds", "plane", types, _THREADS, defines)

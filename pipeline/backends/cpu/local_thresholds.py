"""Run a local threshold with three additions for each pixel and axis, whatever the window."""

import math

import numpy as np

from pipeline.backends.cpu.compiling import compiled, helper
from pipeline.backends.local_thresholds import LocalThreshold
from pipeline.backends.padding import sources_of
from pipeline.backends.stacks import Line, Stack
from pipeline.core.dtypes import FLOAT64, Array
from pipeline.core.geometry import Box, shape_of, slices, within
from pipeline.core.primitives import MODES


def run(rule: LocalThreshold, stack: Stack, ranges: Array) -> Array:
    result = np.empty(shape_of(stack.want), rule.dtype)
    numbers = float(math.prod(rule.taps)), rule.k, rule.offset, rule.rounding
    for box in stack.pieces(rule.reach):
        centres = stack.pixels[slices(box)].astype(FLOAT64, order="C").reshape(len(box[0]), -1)
        sums = _window_moments(rule, stack, box).reshape(rule.moments, *centres.shape)
        mask = np.empty(centres.shape, np.uint8)
        _compare(centres, sums, numbers, rule.is_sauvola, 1 / ranges[slices(box[:1])], mask)
        own = np.where(np.isnan(centres), np.nan, mask) if rule.has_holes else mask
        result[slices(within(box, stack.want))] = own.reshape(shape_of(box))
    return result


def _window_moments(rule: LocalThreshold, stack: Stack, box: Box) -> Array:
    """Return the sums over the windows of `box`, with the moments along a new first axis."""
    lines = stack.lines(rule.taps, box)
    sources = [_sources(line) for line in lines]
    read = [range(each[each >= 0].min(), each.max() + 1) for each in sources]
    pixels = stack.pixels[slices((box[0], *read))]
    sums = np.empty((rule.moments, *pixels.shape))
    sums[0] = pixels
    if rule.has_holes:
        sums[2] = sums[0] == sums[0]
        np.copyto(sums[0], 0, where=sums[2] == 0)
    with np.errstate(over="ignore"):
        np.square(sums[0], out=sums[1])
    for axis, (line, span) in enumerate(zip(lines, read, strict=True)):
        before, length, after = sums.shape[: axis + 2], len(span), sums.shape[axis + 3 :]
        values = sums.reshape(rule.moments, -1, length, math.prod(after))
        sums = np.empty((*before, line.out, *after))
        results = sums.reshape(rule.moments, -1, line.out, math.prod(after))
        window = sources[axis] - span.start, line.taps, line.origin % line.taps
        for moment, outside in enumerate(rule.outside(stack.cval, axis)):
            if after:
                _sum_columns(values[moment], results[moment], *window, outside)
            else:
                _sum_rows(values[moment, ..., 0], results[moment, ..., 0], *window, outside)
    return sums


def _sources(line: Line) -> Array:
    """Return the index of each input that the windows read, in order, or -1 for the constant."""
    return sources_of(line.first, line.out + line.taps - 1, line.length, MODES[line.mode])


# The two loops below cut the axis into segments of a window's length, at the whole image's
# multiples of it. A window is then the end of one segment and the start of the next, as in the
# maximum filter of van Herk. `phase` is the first result's place in its segment.


@compiled
def _sum_rows(
    values: Array, results: Array, sources: Array, taps: int, phase: int, outside: float
) -> None:
    count = results.shape[1]
    for row in range(len(values)):
        for start in range(-phase, count, taps):
            total = 0.0
            for i in range(start + taps - 1, max(start, 0) - 1, -1):
                total += outside if sources[i] < 0 else values[row, sources[i]]
                if i < count:
                    results[row, i] = total
            total = 0.0
            for i in range(start + 1, min(start + taps, count)):
                source = sources[i + taps - 1]
                total += outside if source < 0 else values[row, source]
                if i >= 0:
                    results[row, i] += total


@helper
def _add_row(totals: Array, plane: Array, source: int, outside: float) -> None:
    if source < 0:
        for j in range(len(totals)):
            totals[j] += outside
    else:
        for j in range(len(totals)):
            totals[j] += plane[np.uint64(source), j]


@compiled
def _sum_columns(
    values: Array, results: Array, sources: Array, taps: int, phase: int, outside: float
) -> None:
    count, totals = results.shape[1], np.empty(results.shape[2])
    for plane in range(len(values)):
        inputs, outputs = values[plane], results[plane]
        for start in range(-phase, count, taps):
            totals[:] = 0
            for i in range(start + taps - 1, max(start, 0) - 1, -1):
                _add_row(totals, inputs, sources[i], outside)
                for j in range(len(totals) if i < count else 0):
                    outputs[np.uint64(i), j] = totals[j]
            totals[:] = 0
            for i in range(start + 1, min(start + taps, count)):
                _add_row(totals, inputs, sources[i + taps - 1], outside)
                for j in range(len(totals) if i >= 0 else 0):
                    outputs[np.uint64(i), j] += totals[j]


@helper
def _is_above(
    x: float,
    n: float,
    total: float,
    squares: float,
    numbers: tuple[float, ...],
    is_sauvola: bool,
    inverse_r: float,
) -> bool:
    """Every term is multiplied by the count n, which keeps the sums of integers exact."""
    _, k, offset, rounding = numbers
    power = n * squares
    noise, variance = power * rounding, power - total * total
    spread = 0.0 if variance <= noise else math.sqrt(variance)
    excess = n * x - total
    excess = (0.0 if excess * excess <= noise * rounding else excess) + n * offset
    if is_sauvola:
        return n * excess > -k * total * (n - spread * inverse_r)
    return excess > -k * spread


@compiled
def _compare(
    centres: Array,
    sums: Array,
    numbers: tuple[float, ...],
    is_sauvola: bool,
    inverse_rs: Array,
    mask: Array,
) -> None:
    for image in range(len(centres)):
        totals, squares, counts = sums[0, image], sums[1, image], sums[-1, image]
        pixels, own, inverse_r = centres[image], mask[image], inverse_rs[image]
        for i in range(len(pixels)):
            n = counts[i] if len(sums) == 3 else numbers[0]
            own[i] = _is_above(pixels[i], n, totals[i], squares[i], numbers, is_sauvola, inverse_r)

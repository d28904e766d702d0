"""The CPU kernel of `pipeline.backends.accumulation`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pipeline.backends.accumulation import DIGIT_BITS, Task, Walk
from pipeline.backends.cpu.compiling import compiled, helper
from pipeline.backends.cpu.views import advance, flat, float16_table, number, offset_of
from pipeline.backends.keys import Keys
from pipeline.backends.strides import row_axis
from pipeline.core.dtypes import Array
from pipeline.core.geometry import Shape

# The lines that go through the planes together. Where each has cache lines of its own, they are
# only enough to hide the latency of an addition.
_MANY_LINES, _FEW_LINES = 2048, 8
_LONG_LINE = 32


def accumulate(walk: Walk, slab: Array, state: Sequence[Array]) -> None:
    dims = list(walk.dims)
    row = dims.pop(row_axis([length for length, _, _ in dims]))
    is_long = walk.length >= _LONG_LINE
    is_exact = walk.task == "extreme" or (
        walk.task == "sum" and slab.dtype.kind != "f" and slab.itemsize <= 2
    )
    arrays = [flat(array, writeable=True)[0] for array in state]
    _loop(walk.task, walk.keys, slab.itemsize, is_exact and is_long and walk.stride == 1)(
        *flat(slab),
        float16_table(slab.dtype),
        (arrays[0], arrays[len(arrays) // 2], arrays[-1]),
        np.array([(1, 0, 0), *dims]).T.copy(),
        row,
        (walk.length, walk.stride),
        _FEW_LINES if is_long and abs(row[1]) > abs(walk.stride) else _MANY_LINES,
        (walk.weight, walk.shift, walk.digit_stride),
    )


@helper
def _key(bits: Any, keys: Any) -> Any:
    flip, magnitude, infinity, _, nan_key = keys
    key = type(flip)(bits ^ flip ^ (magnitude if bits > magnitude else type(flip)(0)))
    return nan_key if type(flip)(bits & magnitude) > infinity else key


@helper
def _bits(key: Any, keys: Any) -> Any:
    flip, magnitude, infinity, nan, _ = keys
    bits = type(flip)(key ^ flip)
    bits = type(flip)(bits ^ magnitude) if bits > magnitude else bits
    return nan if type(flip)(bits & magnitude) > infinity else bits


@functools.cache
def _loop(task: Task, key_numbers: Keys, itemsize: int, is_by_line: bool) -> Callable[..., None]:
    """With `is_by_line`, the lines are contiguous and the order does not matter within one."""
    is_extreme, is_digits, skips_holes = task == "extreme", task == "digits", task == "valid_sum"
    keys = tuple(np.array(key_numbers, f"u{itemsize}"))

    @compiled
    def accumulate_rows(
        source: Array,
        origin: int,
        table: Array | None,
        state: tuple[Array, Array, Array],
        outer: Array,
        row: Shape,
        line: Shape,
        piece: int,
        counting: Shape,
    ) -> None:
        first, second, counts = state
        (width, pitch, step), (length, stride), (weight, shift, digit_stride) = row, line, counting
        position, lengths, strides, steps = np.zeros_like(outer[0]), outer[0], outer[1], outer[2]

        def add(at: int, place: int) -> None:
            to = np.uint64(place)
            if is_extreme:
                key = max(_key(first[to], keys), _key(source[np.uint64(at)], keys))
                first[to] = _bits(key, keys)
            elif is_digits:
                bits = source[np.uint64(at)]
                key = np.uint64(_key(bits, keys))
                digits = key >> np.uint64(shift)
                prefix, is_valid = digits >> np.uint64(DIGIT_BITS), (bits & keys[1]) <= keys[2]
                digit = np.int64(digits) & (2**DIGIT_BITS - 1)
                is_counted = is_valid & (prefix == first[to])
                counts[np.uint64(place + digit * digit_stride)] += weight * is_counted
                if shift == 0:
                    is_above = is_valid & (prefix > first[to])
                    second[to] = min(second[to], key if is_above else second[to])
            else:
                value = number(source, at, table, first.dtype.type)
                if skips_holes:
                    first[to] += value if value == value else -0.0
                    counts[to] += weight * (value == value)
                else:
                    first[to] += value

        while True:
            corner, target = origin + offset_of(position, strides), offset_of(position, steps)
            if is_by_line:
                for x in range(width):
                    start, to = corner + x * pitch, target + x * step
                    if is_extreme:
                        most = _key(first[to], keys)
                        for k in range(length):
                            most = max(most, _key(source[np.uint64(start + k)], keys))
                        first[to] = _bits(most, keys)
                    else:
                        total = np.int64(0)
                        for k in range(length):
                            total += np.int64(source[np.uint64(start + k)])
                        first[to] += total
            else:
                for left in range(0, width, piece):
                    count, place = min(piece, width - left), target + left * step
                    for k in range(length):
                        start = corner + left * pitch + k * stride
                        if pitch == 1 and step == 1:  # this one vectorises
                            for x in range(count):
                                add(start + x, place + x)
                        else:
                            for x in range(count):
                                add(start + x * pitch, place + x * step)
            if not advance(position, lengths):
                break

    return accumulate_rows

"""Adding the runs of a label image to a hash table, on the CPU. regions.cu names the fields."""

import numpy as np

from pipeline.backends.cpu.compiling import compiled, helper
from pipeline.core.dtypes import Array

_MOST_PROBES = 64
_GOLDEN, _HALF = np.uint64(0x9E3779B97F4A7C15), np.uint64(32)


@helper
def _slot(rows: Array, label: int) -> int:
    """The row of a label, which takes a free one if it has none. It is -1 in a crowded table."""
    mixed = np.uint64(label) * _GOLDEN  # The second round lets the label's highest bits count.
    slot = np.int64(((mixed ^ (mixed >> _HALF)) * _GOLDEN) >> _HALF)
    for probe in range(_MOST_PROBES):
        at = (slot + probe) & (len(rows) - 1)
        if rows[at, 0] == 0 or rows[at, 0] == label:
            rows[at, 0] = label
            return int(at)
    return -1


@helper
def _run_end(line: Array, start: int) -> int:
    stop = start + 1
    while stop < len(line) and line[stop] == line[start]:
        stop += 1
    return stop


@compiled
def add_geometry(labels: Array, table: Array) -> bool:
    """Return whether the table had room for all the labels."""
    groups, depth, height, width = labels.shape
    for number in range(groups * depth * height):
        group, z, y = number // (depth * height), number // height % depth, number % height
        line, rows, stop = labels[group, z, y], table[group], 0
        while stop < width:
            start, stop = stop, _run_end(line, stop)
            if line[start] == 0:
                continue
            at = _slot(rows, np.int64(line[start]))
            if at < 0:
                return False
            row, count = rows[at], stop - start
            row[1] += count
            row[2] = min(row[2], number * width + start)
            for axis, low, high in ((0, z, z), (1, y, y), (2, start, stop - 1)):
                row[3 + axis] += count * (low + high) // 2
                row[6 + axis] = min(row[6 + axis], low)
                row[9 + axis] = max(row[9 + axis], high + 1)
    return True


@compiled
def _add_values(labels: Array, values: Array, rows: Array, table: Array) -> None:
    for number in range(len(labels)):
        line, stop = labels[number], 0
        while stop < len(line):
            start, stop = stop, _run_end(line, stop)
            if line[start] == 0:
                continue
            row = table[_slot(rows, np.int64(line[start]))]
            count, least, greatest, total, squares, reference = row
            for x in range(start, stop):
                value = np.float64(values[number, x])
                if value != value:
                    continue
                if reference != reference:
                    reference = value if np.isfinite(value) else 0.0
                count, least, greatest = count + 1, min(least, value), max(greatest, value)
                total += value - reference
                squares += (value - reference) * (value - reference)
            row[0], row[1], row[2] = count, least, greatest
            row[3], row[4], row[5] = total, squares, reference


def add_values(labels: Array, values: Array, geometry: Array, table: Array) -> None:
    """Each label has the same row in `table` as in `geometry`."""
    lines = len(labels), -1, labels.shape[-1]
    values = values.astype(np.float32) if values.dtype == np.float16 else values
    for group in zip(labels.reshape(lines), values.reshape(lines), geometry, table, strict=True):
        _add_values(*group)

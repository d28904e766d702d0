"""Connected components on the CPU, by a union-find over the runs of each row."""

import numpy as np

from pipeline.backends.cpu.compiling import compiled, helper
from pipeline.core.dtypes import Array


@helper
def _root(parents: Array, run: int) -> int:
    while parents[run] != run:
        parents[run] = parents[parents[run]]
        run = parents[run]
    return run


@helper
def _join_rows(
    runs: Array, parents: Array, offsets: Array, row: int, other: int, slack: int
) -> None:
    """Join the runs of two rows that overlap, or with a `slack` of 1 also touch diagonally."""
    own, theirs = offsets[row], offsets[other]
    while own < offsets[row + 1] and theirs < offsets[other + 1]:
        if runs[own, 0] < runs[theirs, 1] + slack and runs[theirs, 0] < runs[own, 1] + slack:
            one, two = _root(parents, own), _root(parents, theirs)
            parents[max(one, two)] = min(one, two)
        if runs[own, 1] < runs[theirs, 1]:
            own += 1
        else:
            theirs += 1


@helper
def _mark_edges(line: Array, wanted: bool, marks: Array) -> int:
    """Mark where runs start and stop, and return how many marks that makes."""
    width, count = len(line), np.int32(0)
    marks[0], marks[width] = (line[0] != 0) == wanted, (line[width - 1] != 0) == wanted
    inner, following = marks[1:], line[1:]
    for x in range(width - 1):
        inner[x] = (line[x] != 0) != (following[x] != 0)
        count += np.int32(inner[x])
    return int(count + marks[0] + marks[width])


@compiled
def _runs(rows: Array, wanted: bool) -> tuple[Array, Array]:
    """The start and the stop of every run, and the index of each row's first run."""
    offsets, words = np.zeros(len(rows) + 1, np.int64), np.zeros(rows.shape[1] // 8 + 1, np.uint64)
    marks = words.view(np.uint8)
    for row in range(len(rows)):
        offsets[row + 1] = offsets[row] + _mark_edges(rows[row], wanted, marks) // 2
    edges, at = np.empty(2 * offsets[-1] + 1, np.int32), 0
    for row in range(len(rows)):
        _mark_edges(rows[row], wanted, marks)
        for word in range(len(words)):  # Most have no mark.
            for x in range(8 * word, 8 * (word + (words[word] != 0))):
                edges[at] = x
                at += marks[x]
    return edges[:-1].reshape(-1, 2), offsets


@compiled
def _numbered(runs: Array, offsets: Array, connectivity: int, out: Array) -> Array:
    groups, depth, height, width = out.shape
    parents = np.arange(len(runs))
    for row in range(groups * depth * height):
        z, y = row // height % depth, row % height
        for dz, dy in ((0, -1), (-1, -1), (-1, 0), (-1, 1)):
            steps = abs(dz) + abs(dy)
            if steps <= connectivity and z + dz >= 0 and 0 <= y + dy < height:
                other = row + dz * height + dy
                _join_rows(runs, parents, offsets, row, other, int(steps < connectivity))
    # A run's parent comes before it, and has already been replaced by its label.
    firsts, count, rows = np.empty(len(runs), np.int64), 0, out.reshape(-1, width)
    for row in range(len(rows)):
        rows[row] = 0
        for run in range(offsets[row], offsets[row + 1]):
            if parents[run] == run:
                firsts[count] = row * width + runs[run, 0]
                count += 1
                parents[run] = count
            else:
                parents[run] = parents[parents[run]]
            rows[row, runs[run, 0] : runs[run, 1]] = parents[run]
    return firsts[:count].copy()


def components(mask: Array, connectivity: int, wanted: bool) -> tuple[Array, Array]:
    """Label the foreground of a folded mask, or its background if `wanted` is false.

    Return the labels, which are in raster order, and the flat index of each one's first pixel.
    """
    out = np.empty(mask.shape, np.uint32)
    return out, _numbered(*_runs(mask.reshape(-1, mask.shape[-1]), wanted), connectivity, out)


@compiled
def _look_up(table: Array, indices: Array, out: Array) -> None:
    for at in range(len(indices)):
        out[at] = table[indices[at]]


def looked_up(table: Array, indices: Array) -> Array:
    """Like `table[indices]`, which would first copy the uint32 indices to a wider type."""
    out = np.empty(indices.shape, table.dtype)
    _look_up(table, np.ascontiguousarray(indices).reshape(-1), out.reshape(-1))
    return out

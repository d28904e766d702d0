"""A footprint as runs of pixels along one axis, so that a filter costs by its rows, not its area.

For a minimum or maximum, the method is from Urbach and Wilkinson, "Efficient 2-D grayscale
morphological transformations with arbitrary flat structuring elements" (2008). A table holds the
extremum of the run of some length that starts at each pixel. Two entries cover any run of up to
twice that length, and the table grows to that length in the same way.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.core.geometry import Shape

Integers = NDArray[np.int64]


class Runs(NamedTuple):
    """Runs in a flat array."""

    starts: Integers  # from the window's corner
    lengths: Integers  # in pixels
    stride: int  # from one pixel of a run to the next

    @property
    def stops(self) -> Integers:
        """The offset of the pixel that follows each run."""
        return self.starts + self.lengths * self.stride

    def where(self, some: NDArray[np.bool_]) -> "Runs":
        return Runs(self.starts[some], self.lengths[some], self.stride)


class Level(NamedTuple):
    """One length of the table: how to get it from the one before, and what to look up in it."""

    distance: int  # each entry takes in the one this far after it; 0 for the pixels themselves
    offsets: Integers


def flat_strides(shape: Shape) -> Integers:
    """Return the strides of a contiguous array, in elements."""
    return np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], np.int64)


def count_runs(window: NDArray[np.bool_], axis: int) -> int:
    lines = np.moveaxis(window, axis, 0)
    return int(np.count_nonzero(lines[0]) + np.count_nonzero(lines[1:] > lines[:-1]))


def best_axis(window: NDArray[np.bool_]) -> int:
    """Return the first of the axes along which the window has the fewest runs."""
    return min(range(window.ndim), key=lambda a: (window.shape[a] == 1, count_runs(window, a)))


def runs_of(window: NDArray[np.bool_], axis: int, strides: Integers) -> Runs:
    """Return the window's runs along `axis`, in an array with these strides."""
    edges = np.diff(np.moveaxis(window, axis, -1).astype(np.int8), prepend=0, append=0)
    first, after = np.argwhere(edges > 0), np.argwhere(edges < 0)
    moved = np.append(np.delete(strides, axis), strides[axis])
    return Runs(first @ moved, after[:, -1] - first[:, -1], int(strides[axis]))


def cover(runs: Runs, span: int) -> Integers:
    """Return the starts of the fewest runs of `span` pixels that cover `runs`. None is shorter."""
    counts = -(-runs.lengths // span)
    run = np.repeat(np.arange(len(counts)), counts)
    index = np.arange(len(run)) - (np.cumsum(counts) - counts)[run]
    return np.sort(
        runs.starts[run] + np.minimum(index * span, runs.lengths[run] - span) * runs.stride
    )


def levels(runs: Runs, growth_cost: float) -> Iterator[Level]:
    """Plan the extremum of `runs`, where growing the table costs as much as so many look-ups."""
    span, distance = 1, 0
    while len(lengths := runs.lengths):
        # A length that many runs have is worth a table of its own, as each then takes one look-up.
        near, counts = np.unique(
            lengths[(lengths > span) & (lengths < 2 * span)], return_counts=True
        )
        longer = int(min(near[counts > growth_cost], default=min(2 * span, lengths.max())))
        later = lengths >= longer
        saved = (-lengths[later] // longer - -lengths[later] // span).sum()
        later &= saved > growth_cost
        yield Level(distance, cover(runs.where(~later), span))
        runs, span, distance = runs.where(later), longer, (longer - span) * runs.stride


def twins(rows: NDArray[np.floating]) -> Integers:
    """Return pairs of indices of equal rows. A row that is left over is paired with itself."""
    order = np.lexsort(rows.T)
    index, is_new = np.arange(len(rows)), np.ones(len(rows) + 1, bool)
    is_new[1:-1] = (rows[order[1:]] != rows[order[:-1]]).any(axis=1)
    firsts = index[(index - np.maximum.accumulate(index * is_new[:-1])) % 2 == 0]
    return np.stack([order[firsts], order[firsts + ~is_new[firsts + 1]]], axis=1)

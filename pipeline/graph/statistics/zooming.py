"""Li's threshold for types that have too many values to count each one.

The iteration only needs the count and the sum of the values on each side of a threshold. So it runs
on *cells* of values, each taken to lie at its own mean. That is exact except in the cell that holds
the threshold, and a further pass divides the cells around that one finely. The cells are spaced as
floats are, by distance from the least value, so outliers take no precision from the rest.
"""

from collections.abc import Sequence

import numpy as np

from pipeline.backends.queries import DIGIT_BITS, DIGITS, FRACTION_BITS, Distances, Tally
from pipeline.core.dtypes import Array
from pipeline.graph.statistics import criteria
from pipeline.graph.statistics.population import Procedure

_COARSE = 44  # the bits of a float64 that a coarse cell spans, which makes 256 cells an octave
_WINDOW = _COARSE + 4  # a zoom divides 16 coarse cells
_MOST_ZOOMS = 4


def li(low: float, high: float, count: int) -> Procedure:
    """Find the threshold of `count` finite values, whose extremes are `low` and `high`."""
    last = _bits(high - low) >> _COARSE
    queries = [Distances(low, max(last + 1 - DIGITS, 0) << _COARSE, _COARSE)]
    while True:
        # Counting the coarse cells again costs less than keeping them for thousands of groups.
        threshold, is_exact = _on_cells(queries, (yield tuple(queries)), count)
        bits, zooms = _bits(threshold), queries[1:]
        if is_exact or len(zooms) == _MOST_ZOOMS or any(_covers(each, bits) for each in zooms):
            return low + threshold
        start = max((bits >> _COARSE << _COARSE) - 2 ** (_WINDOW - 1), 0)
        queries.append(Distances(low, start, _WINDOW - DIGIT_BITS))


def _on_cells(
    queries: Sequence[Distances], tallies: Sequence[Tally], count: int
) -> tuple[float, bool]:
    """Return the threshold on the finest cells, and whether no cell near it has any values."""
    # Each cell is a column: the bits at which it starts, its count, and the bits of its mean.
    cells = np.zeros((3, 0), np.int64)
    for query, tally in zip(queries, tallies, strict=True):
        cells = np.hstack([cells[:, ~_covers(query, cells[0])], _cells(query, tally)])
    starts, counts, means = cells[:, cells[0].argsort()]
    if zeros := count - counts.sum():  # values before the first cell are too small to matter
        counts, means = np.append(zeros, counts), np.append(0, means)
    threshold = criteria.li(means.view(np.float64), counts)
    return threshold, bool(np.abs(starts - _bits(threshold)).min() > 2**_WINDOW)


def _cells(query: Distances, tally: Tally) -> Array:
    counts, fractions = tally.dense(query.bins).reshape(DIGITS, 2).T
    used = counts.nonzero()[0]
    starts = query.start + (used << query.shift)
    # Within a cell, a float is a linear function of its bits.
    within = fractions[used] / counts[used] * 2 ** (query.shift - FRACTION_BITS)
    return np.stack([starts, counts[used], starts + within.astype(np.int64)])


def _covers(query: Distances, bits: Array) -> Array:
    return (query.start <= bits) & (bits - query.start < DIGITS << query.shift)


def _bits(distance: float) -> int:
    return int(np.float64(distance).view(np.int64))

"""Histograms whose edges all the groups share."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.backends.queries import Extent, Intervals, values_of
from pipeline.core.dtypes import Array
from pipeline.errors import InvalidValueError
from pipeline.graph.reduction import Reduction, Scan
from pipeline.graph.statistics.population import Population, Procedure

# While the range is unknown, the count of every value is kept for all the groups. If they could
# have more values than this between them, a pass finds the range first.
_MOST_KEPT = 2**25


@dataclass(frozen=True)
class Histogram(Reduction):
    """Each group's counts, and the edges, as `np.histogram` gives them in float64."""

    population: Population
    bins: int | tuple[float, ...]  # their number, or their edges
    range: tuple[float, float] | None = None  # by default, that of the finite values

    def __post_init__(self) -> None:
        if not isinstance(self.bins, tuple):
            if self.bins < 1:
                raise InvalidValueError(f"A histogram needs at least one bin, not {self.bins}.")
        elif len(self.bins) < 2 or not (np.array(self.bins[:-1]) <= self.bins[1:]).all():
            raise InvalidValueError("A histogram needs two or more edges, in rising order.")
        if self.range and not -math.inf < self.range[0] <= self.range[1] < math.inf:
            raise InvalidValueError(
                f"A histogram's range must be two finite numbers in rising order, not {self.range}."
            )

    @property
    def passes(self) -> int:
        population = self.population
        if isinstance(self.bins, tuple) or self.range:
            return 1
        is_small = math.prod(population.groups) * population.every_value.size <= _MOST_KEPT
        return 1 if population.digits == 1 and is_small else 2

    def run(self, scan: Scan) -> tuple[Array, Array]:
        population, tables = self.population, None
        if isinstance(self.bins, tuple):
            intervals = Intervals(len(self.bins) - 1, self.bins)
        elif self.range:
            intervals = _spanning(self.bins, [self.range])
        elif self.passes == 2:
            intervals = _spanning(self.bins, population.ask(scan, self._extremes).values())
        else:
            tables = population.ask(scan, self._table)
            intervals = _spanning(self.bins, (values for values, _ in tables.values()))
        if tables is None:
            counts = population.ask(scan, functools.partial(self._counts, intervals))
        else:
            counts = {at: rebinned(values, n, intervals) for at, (values, n) in tables.items()}
        return population.gathered(counts, np.zeros(intervals.bins), np.int64), intervals.edges

    def _table(self) -> Procedure:
        return self.population.finite(*(yield (self.population.every_value,)))

    def _extremes(self) -> Procedure:
        if self.population.digits == 1:
            values, _ = yield from self._table()
            return [*values[:1], *values[-1:]]
        (moments,) = yield (Extent(),)
        keys = [moments.low, moments.high] if moments.finite else []
        return values_of(keys, self.population.keyed)

    def _counts(self, intervals: Intervals) -> Procedure:
        if self.population.digits == 1:
            values, counts = yield from self._table()
            return rebinned(values, counts, intervals)
        (tally,) = yield (intervals,)
        return tally.dense(intervals.bins)


def rebinned(values: Array, counts: Array, intervals: Intervals) -> Array:
    """The count in each interval, from sorted values and their counts."""
    edges = intervals.edges
    ends = values.searchsorted(edges)
    ends[-1] = values.searchsorted(edges[-1], side="right")
    return np.diff(np.concatenate([[0], counts.cumsum()])[ends])


def _spanning(bins: int, groups: Iterable[Any]) -> Intervals:
    """Equal bins over the sorted values of all the groups, with NumPy's rules for no range."""
    ends = [float(values[at]) for values in groups if len(values) for at in (0, -1)] or [0.0, 1.0]
    low, high = min(ends), max(ends)
    return Intervals(bins, (low - 0.5, high + 0.5) if low == high else (low, high))

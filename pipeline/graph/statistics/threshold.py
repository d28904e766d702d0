"""Thresholds that are chosen from the values themselves."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pipeline.backends.queries import MOST_BINS, Extent, Intervals, Keys, Tally, values_of
from pipeline.core.dtypes import Array
from pipeline.errors import InvalidValueError
from pipeline.graph.reduction import Reduction, Scan
from pipeline.graph.statistics import criteria, zooming
from pipeline.graph.statistics.histogram import rebinned
from pipeline.graph.statistics.population import Population, Procedure

THRESHOLDS = ("otsu", "li", "triangle", "yen")

_BINS = 256


@dataclass(frozen=True)
class AutoThreshold(Reduction):
    """Each group's threshold, as scikit-image finds it from the finite values.

    Integers have a bin for each value, unless they span more than `MOST_BINS`, and floats have 256
    bins. A constant group gives its value, and an empty one gives NaN.
    """

    population: Population
    method: str

    def __post_init__(self) -> None:
        if self.method not in THRESHOLDS:
            raise InvalidValueError(
                f"There is no threshold method {self.method!r}. Use one of {', '.join(THRESHOLDS)}."
            )

    @property
    def passes(self) -> int:
        if self.population.digits == 1:
            return 1
        return 3 if self.method == "li" and not self._has_integers else 2

    def run(self, scan: Scan) -> Array:
        procedure = self._of_narrow if self.population.digits == 1 else self._of_wide
        return self.population.gathered(self.population.ask(scan, procedure), np.nan)

    @property
    def _has_integers(self) -> bool:
        return self.population.logical.kind != "f"

    def _of_narrow(self) -> Procedure:
        values, counts = self.population.finite(*(yield (self.population.every_value,)))
        if len(values) < 2:
            return values[0] if len(values) else math.nan
        low, high = values[0], values[-1]
        if self._has_integers:
            return self._by_value(Tally((values - low).astype(np.int32), counts), low)
        if self.method == "li":
            return low + criteria.li(values - low, counts)
        intervals = Intervals(_BINS, (low, high))
        return self._by_interval(Tally.of(rebinned(values, counts, intervals)), intervals)

    def _of_wide(self) -> Procedure:
        (moments,) = yield (Extent(),)
        if not moments.finite:
            return math.nan
        low, high = map(float, values_of([moments.low, moments.high], self.population.keyed))
        span = moments.high - moments.low
        if not span:
            return low
        if self._has_integers and span < MOST_BINS:
            (tally,) = yield (Keys((moments.low,), 0, span + 1),)
            return self._by_value(tally, low)
        if self.method == "li":
            return (yield from zooming.li(low, high, moments.finite))
        intervals = Intervals(_BINS, (low, high))
        (tally,) = yield (intervals,)
        return self._by_interval(tally, intervals)

    def _by_value(self, tally: Tally, low: float) -> float:
        """The threshold of integers, whose bins count from the least of them."""
        if self.method == "li":
            return low + criteria.li(tally.bins.astype(np.float64), tally.counts, tolerance=0.5)
        return self._chosen(tally, lambda bins: low + bins)

    def _by_interval(self, tally: Tally, intervals: Intervals) -> float:
        edges = intervals.edges
        return self._chosen(tally, lambda bins: (edges[bins] + edges[bins + 1]) / 2)

    def _chosen(self, tally: Tally, centre: Callable[[Array], Array]) -> float:
        if len(tally.bins) == 1:  # the values differ only in their last bit
            return float(centre(tally.bins[0]))
        if self.method == "otsu":
            return criteria.otsu(centre(tally.bins), tally.counts)
        return float(centre((criteria.yen if self.method == "yen" else criteria.triangle)(*tally)))

"""Counts, extremes, means, standard deviations and percentiles."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.backends.queries import MOMENTS, Extent, Moments, Tally, values_of
from pipeline.core.dtypes import FLOAT64, Array, DType, is_wide
from pipeline.errors import InvalidValueError
from pipeline.graph.reduction import Reduction, Scan
from pipeline.graph.statistics.population import Population, Procedure
from pipeline.graph.statistics.selection import first_digit, select


@dataclass(frozen=True)
class Percentiles(Reduction):
    """Each group's percentiles, as `np.percentile` gives them in float64, along a last axis."""

    population: Population
    percentiles: tuple[float, ...]

    def __post_init__(self) -> None:
        for each in self.percentiles:
            if not 0 <= each <= 100:
                raise InvalidValueError(f"A percentile must be from 0 to 100, not {each}.")

    @property
    def passes(self) -> int:
        return self.population.digits if self.percentiles else 1

    def run(self, scan: Scan) -> Any:
        found = self.population.ask(scan, self._of_group)
        return self.population.gathered(found, [np.nan] * len(self.percentiles))

    def _of_group(self) -> Procedure:
        first = (first_digit(self.population),)
        return (yield from select(self.population, self.percentiles, *(yield first)))


@dataclass(frozen=True)
class Summary(Percentiles):
    """Arrays of each group's "count", "min", "max", "mean", "std" and "percentiles".

    The extremes are float64, except that 64-bit integers keep their type if no group is empty.
    """

    def run(self, scan: Scan) -> dict[str, Array]:
        population = self.population
        rows = population.ask(scan, self._of_group)

        def column(name: str, empty: Any, dtype: Any = FLOAT64) -> Array:
            found = {group: row[name] for group, row in rows.items() if name in row}
            return population.gathered(found, empty, dtype)

        counts = column("count", 0, np.int64)
        is_exact = is_wide(population.keyed) and counts.all()
        extremes = (0, population.keyed) if is_exact else (np.nan, FLOAT64)
        return {
            "count": counts,
            **{name: column(name, *extremes) for name in ("min", "max")},
            **{name: column(name, np.nan) for name in ("mean", "std")},
            "percentiles": column("percentiles", [np.nan] * len(self.percentiles)),
        }

    def _of_group(self) -> Procedure:
        population, first = self.population, first_digit(self.population)
        if population.digits == 1:
            (tally,) = yield (first,)
            moments = _moments(tally, population.keyed)
        elif self.percentiles:
            tally, moments = yield (first, Extent(sums=True))
        else:
            (moments,) = yield (Extent(sums=True),)
            return _described(moments, population.keyed)
        selection = select(population, self.percentiles, tally)
        del tally
        return _described(moments, population.keyed) | {"percentiles": (yield from selection)}


def _moments(tally: Tally, dtype: DType) -> Moments:
    """The moments, from the count of each value."""
    values, parts = values_of(tally.bins, dtype), np.zeros(len(tally.bins), MOMENTS)
    parts["low"] = parts["high"] = tally.bins
    parts["centre"], parts["finite"] = values, tally.counts * np.isfinite(values)
    parts["below"], parts["above"] = (tally.counts * (values == end) for end in (-np.inf, np.inf))
    return Moments.of(parts)


def _described(moments: Moments, dtype: DType) -> dict[str, Any]:
    ends = [-math.inf] * bool(moments.below) + [math.inf] * bool(moments.above)
    if ends:
        mean, std = sum(ends), math.nan
    elif moments.finite:
        offset = moments.deviations / moments.finite
        variance = moments.squares / moments.finite - offset * offset
        mean, std = moments.centre + offset, math.sqrt(max(variance, 0))
    else:
        return {}
    if moments.finite:
        ends += values_of([moments.low, moments.high], dtype).tolist()
    count = moments.finite + moments.below + moments.above
    return {"count": count, "min": min(ends), "max": max(ends), "mean": mean, "std": std}

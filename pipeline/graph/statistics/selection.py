"""Exact percentiles by radix selection: each pass finds the next digit of the wanted keys."""

from collections.abc import Sequence

import numpy as np

from pipeline.backends.queries import DIGIT_BITS, DIGITS, MOST_WINDOWS, Keys, Tally, values_of
from pipeline.core.dtypes import Array
from pipeline.graph.statistics.population import Population, Procedure


def first_digit(population: Population) -> Keys:
    """The query of the first pass."""
    if population.digits == 1:
        return population.every_value
    return Keys((0,), DIGIT_BITS * (population.digits - 1), DIGITS)


def select(population: Population, percentiles: Sequence[float], first: Tally) -> Procedure:
    """Find the percentiles, given the answer to `first_digit`."""
    count = int(first.counts.sum())
    if not count or not percentiles:
        return np.full(len(percentiles), np.nan)
    places = (count - 1) * (np.array(percentiles, np.float64) / 100)
    ranks = np.concatenate([np.floor(places), np.ceil(places)]).astype(np.int64)
    keys, query = np.zeros(len(ranks), np.uint64), first_digit(population)
    _narrow(keys, ranks, [query], [first])
    del first
    for shift in range(query.shift - DIGIT_BITS, -1, -DIGIT_BITS):
        starts = np.unique(keys).tolist()
        queries = tuple(
            Keys(tuple(starts[at : at + MOST_WINDOWS]), shift, DIGITS)
            for at in range(0, len(starts), MOST_WINDOWS)
        )
        _narrow(keys, ranks, queries, (yield queries))
    lower, upper = values_of(keys, population.keyed).astype(np.float64).reshape(2, -1)
    return _between(lower, upper, places % 1)


def _narrow(keys: Array, ranks: Array, queries: Sequence[Keys], tallies: Sequence[Tally]) -> None:
    """Add the next digit to each key, and make its rank count among the keys that begin so."""
    prefixes = keys.copy()
    for query, tally in zip(queries, tallies, strict=True):
        before = np.concatenate([[0], tally.counts.cumsum()])
        for window, start in enumerate(query.starts):
            own = prefixes == start
            wanted = ranks[own] + before[tally.bins.searchsorted(window * query.size)]
            found = before.searchsorted(wanted, side="right") - 1
            keys[own] += (tally.bins[found] % query.size).astype(np.uint64) << query.shift
            ranks[own] = wanted - before[found]


def _between(lower: Array, upper: Array, fraction: Array) -> Array:
    """Interpolate from the nearer end, as NumPy does. Next to an infinity, return that infinity."""
    with np.errstate(all="ignore"):
        gap = upper - lower
        usual = np.where(fraction < 0.5, lower + gap * fraction, upper - gap * (1 - fraction))
        return np.where(np.isinf(lower) | np.isinf(upper), lower + upper, usual)

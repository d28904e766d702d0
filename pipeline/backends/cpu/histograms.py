"""Histograms and moments on the CPU, of pieces that are small enough to stay in its caches."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from pipeline.backends.cpu.compiling import compiled
from pipeline.backends.queries import (
    DIGITS,
    FRACTION_BITS,
    Binning,
    Distances,
    Keys,
    Moments,
    Tally,
    keys_of,
)
from pipeline.core.dtypes import Array, DType, is_wide

_LARGEST = float(np.finfo(np.float64).max)


def valid(piece: Array, dtype: DType, hole: Any) -> Array:
    """The pixels that are neither NaN nor `hole`, as a flat array of `dtype`."""
    values = np.ascontiguousarray(piece, piece.dtype.newbyteorder("=")).reshape(-1)
    if values.dtype.kind == "f" and (missing := np.isnan(values)).any():
        values = values[~missing]
    if hole is not None and (missing := values == hole).any():
        values = values[~missing]
    if values.dtype == dtype:
        return values
    with np.errstate(invalid="ignore"):
        integers = np.rint(values).astype(dtype)
    if is_wide(dtype):  # the largest of these round up to a float that is out of range
        integers[values >= float(np.iinfo(dtype).max)] = np.iinfo(dtype).max
    return integers


def count(query: Binning, pieces: Iterable[Array]) -> Array:
    """The count of every bin of `query`."""
    table = np.zeros(query.bins, np.int64)
    if isinstance(query, Keys):
        starts = np.array(query.starts, np.uint64)
        for values in pieces:
            keys = _read_only(keys_of(values))
            if query.size == 256**keys.itemsize:
                _count_all(keys, table)
            else:
                _count_keys(keys, starts, np.uint64(query.shift), np.uint64(query.size), table)
    elif isinstance(query, Distances):
        for values in pieces:
            bits = np.subtract(values, query.origin, dtype=np.float64).view(np.uint64)
            _count_distances(bits, np.uint64(query.start), np.uint64(query.shift), table)
    else:
        edges = query.edges
        for values in pieces:
            _count_intervals(_for_loops(values), edges, query.scale, table)
    return table


def count_few(query: Keys, values: Array) -> Tally:
    """The same count without a table, for far fewer values than there are bins."""
    keys, starts = keys_of(values).astype(np.uint64), np.array(query.starts, np.uint64)
    places = (keys - starts[:, None]) >> np.uint64(query.shift)  # an earlier key wraps past the end
    windows, _ = inside = np.nonzero(places < query.size)
    bins, counts = np.unique(windows * query.size + places[inside].astype(int), return_counts=True)
    return Tally(bins.astype(np.int32), counts)


def moments(values: Array, sums: bool) -> Moments:
    if not values.size:
        return Moments()
    extremes = np.array([values.min(), values.max()])
    if np.isinf(extremes).any():
        below, above = (int(np.count_nonzero(values == end)) for end in (-np.inf, np.inf))
        return moments(values[np.isfinite(values)], sums)._replace(below=below, above=above)
    low, high = keys_of(extremes).tolist()
    return Moments(values.size, low, high, *(_sums(_for_loops(values)) if sums else ()))


def _for_loops(values: Array) -> Array:
    """Numba has no float16."""
    return _read_only(values.astype(np.float32) if values.dtype == np.float16 else values)


def _read_only(values: Array) -> Array:
    """Numba would otherwise compile a loop twice, for arrays that can be written and for others."""
    view = values.view()
    view.flags.writeable = False
    return view


@compiled
def _count_all(keys: Array, table: Array) -> None:
    for at in range(len(keys)):
        table[keys[at]] += 1


@compiled
def _count_keys(keys: Array, starts: Array, shift: Any, size: Any, table: Array) -> None:
    places = np.empty(len(keys), np.uint32)
    for window, start in enumerate(starts):
        # The window's keys are collected without a branch, which could not be predicted.
        found = np.uint64(0)
        for at in range(len(keys)):
            place = (np.uint64(keys[at]) - start) >> shift  # an earlier key wraps past the end
            places[found] = place
            found += np.uint64(place < size)
        _count_all(places[:found], table[window * np.int64(size) :])


@compiled
def _count_distances(bits: Array, start: Any, shift: Any, table: Array) -> None:
    cells = table.reshape(DIGITS, 2)
    for each in bits:
        fine = (each - start) >> (shift - np.uint64(FRACTION_BITS))
        cell = fine >> np.uint64(FRACTION_BITS)
        if cell < np.uint64(DIGITS):
            cells[cell, 0] += 1
            cells[cell, 1] += np.int64(fine) & (2**FRACTION_BITS - 1)


@compiled
def _count_intervals(values: Array, edges: Array, scale: float, table: Array) -> None:
    low, high = max(edges[0], -_LARGEST), min(edges[-1], _LARGEST)
    last, uppers = len(table) - 1, edges[1:]
    guesses = np.empty(len(values), np.uint32)
    for at in range(len(values)):  # this loop vectorises
        guess = (np.float64(values[at]) - low) * scale
        guesses[at] = np.int32(min(guess, last) if guess > 0 else 0.0)
    for at in range(len(values)):
        x, place = np.float64(values[at]), guesses[at]
        if edges[place] <= x < uppers[place] and x >= low:
            table[place] += 1
        elif low <= x <= high:  # bisect for the last bin that starts at or before x
            first, length = 0, last + 1
            while length > 1:
                half = length // 2
                first += half * (edges[first + half] <= x)
                length -= half
            table[first] += 1


@compiled
def _sums(values: Array) -> tuple[float, float, float]:
    """Return a centre, which is the mean of a sample, and the two sums of `Moments` about it."""
    first, sample, offset = np.float64(values[0]), values[::64], 0.0
    for value in sample:
        offset += np.float64(value) - first
    centre, deviations, squares = first + offset / len(sample), 0.0, 0.0
    for value in values:
        deviation = np.float64(value) - centre
        deviations += deviation
        squares += deviation * deviation
    return centre, deviations, squares

"""What the statistics kernels can be asked about some pixels, and what they answer.

A value's *key* is an unsigned integer of the same width, such that keys sort as the values do.
"""

from typing import Any, NamedTuple

import numpy as np

from pipeline.core.dtypes import Array, DType

DIGIT_BITS = 16
DIGITS = 2**DIGIT_BITS  # the bins of one window of keys
MOST_WINDOWS = 16
MOST_BINS = 2**22  # in all the windows of one query
FRACTION_BITS = 20


def keys_of(values: Array) -> Array:
    """The keys of a NumPy array without NaN. The two zeros of a float have the same key."""
    kind, size = values.dtype.kind, values.dtype.itemsize
    if kind == "u":
        return values
    bits, sign = values.view(f"i{size}"), 8 * size - 1
    if kind == "f":
        negative = bits >> sign
        bits = bits & (2**sign - 1)
        bits ^= negative
        bits -= negative
    return bits.view(f"u{size}") ^ 2**sign


def values_of(keys: Any, dtype: DType) -> Array:
    """The inverse of `keys_of`."""
    size = dtype.itemsize
    unsigned, sign = np.asarray(keys, f"u{size}"), 2 ** (8 * size - 1)
    if dtype.kind == "u":
        return unsigned
    bits = (unsigned ^ sign).view(f"i{size}")
    if dtype.kind == "i":
        return bits
    return np.copysign(np.abs(bits).view(dtype), np.sign(bits).astype(dtype))


class Keys(NamedTuple):
    """Count the keys in some windows, each of which has `size` bins of `2**shift` keys."""

    starts: tuple[int, ...]  # the first key of each window
    shift: int
    size: int

    @property
    def bins(self) -> int:
        return len(self.starts) * self.size


class Distances(NamedTuple):
    """Count and sum `value - origin` as a float64, in `DIGITS` cells that divide up its bits.

    Cell i begins at the bits `start + (i << shift)`, and bin 2i has its count. Bin 2i + 1 has the
    sum of the next `FRACTION_BITS` bits. That is an integer, so the order of adding has no effect.
    """

    origin: float
    start: int
    shift: int

    @property
    def bins(self) -> int:
        return int(2 * DIGITS)


class Intervals(NamedTuple):
    """Count the finite values between edges, as `np.histogram` does in float64."""

    bins: int
    bounds: tuple[float, ...]  # all the edges, or only the first and last of equal bins

    @property
    def edges(self) -> Array:
        if len(self.bounds) > self.bins:
            return np.array(self.bounds, np.float64)
        return np.linspace(self.bounds[0], self.bounds[1], self.bins + 1)

    @property
    def scale(self) -> float:
        """The mean number of bins in a unit, from which a kernel guesses a value's bin."""
        return self.bins / (self.bounds[-1] - self.bounds[0] or 1.0)


class Extent(NamedTuple):
    """Find the `Moments`. Without `sums`, only the counts and the extremes have to be right."""

    sums: bool = False


Binning = Keys | Distances | Intervals
Query = Binning | Extent


class Tally(NamedTuple):
    """The answer to a `Binning`: the bins that are not empty, in order, and their counts."""

    bins: Array
    counts: Array

    @classmethod
    def of(cls, table: Array) -> "Tally":
        bins = (table != 0).nonzero()[0]
        return cls(bins.astype(np.int32), table[bins])

    def dense(self, size: int) -> Array:
        table = np.zeros(size, np.int64)
        table[self.bins] = self.counts
        return table

    def merged(self, other: "Tally") -> "Tally":
        if np.array_equal(self.bins, other.bins):
            return Tally(self.bins, self.counts + other.counts)
        bins, counts = (np.concatenate(pair) for pair in zip(self, other, strict=True))
        order = bins.argsort(kind="stable")
        firsts = np.flatnonzero(np.diff(bins[order], prepend=-1))
        return Tally(bins[order[firsts]], np.add.reduceat(counts[order], firsts))


class Moments(NamedTuple):
    """The answer to an `Extent`. All but the last two fields are of the finite values alone.

    The sums are taken about a centre near the mean, so that nothing cancels.
    """

    finite: int = 0  # how many there are
    low: int = 2**64 - 1  # the least key
    high: int = 0
    centre: float = 0.0
    deviations: float = 0.0  # the sum of `value - centre`
    squares: float = 0.0  # the sum of its squares
    below: int = 0  # how many values are -inf
    above: int = 0

    @classmethod
    def of(cls, parts: Any) -> "Moments":
        """Combine the moments of some parts, given as a list or as an array of `MOMENTS`."""
        parts = np.asarray(parts, MOMENTS)
        below, above = int(parts["below"].sum()), int(parts["above"].sum())
        parts = parts[parts["finite"] > 0]
        if not len(parts):
            return cls(below=below, above=above)
        counts, centres, deviations = parts["finite"], parts["centre"], parts["deviations"]
        finite, low, high = int(counts.sum()), int(parts["low"].min()), int(parts["high"].max())
        with np.errstate(all="ignore"):
            centre = centres[0] + ((centres - centres[0]) * (counts / finite)).sum()
            moves = centres - centre
            moved = deviations + counts * moves
            squares = parts["squares"] + moves * (deviations + moved)
            sums = float(centre), float(moved.sum()), float(squares.sum())
        return cls(finite, low, high, *sums, below, above)

    def merged(self, other: "Moments") -> "Moments":
        return Moments.of([self, other])


# The layout of `struct Moments` in histograms.cu.
MOMENTS = np.dtype(list(zip(Moments._fields, "i8 u8 u8 f8 f8 f8 i8 i8".split(), strict=True)))

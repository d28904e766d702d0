"""The formulas that choose a threshold from a histogram.

Each takes the bins that are not empty, in order, with their counts. There are at least two.
Otsu's and Yen's criteria have flat peaks, so rounding decides between neighbouring bins. They round
to float32 where scikit-image does, in order to choose the same one.
"""

import math

import numpy as np

from pipeline.core.dtypes import Array

_MOST_ITERATIONS = 10_000


def otsu(levels: Array, counts: Array) -> float:
    """The level that maximises the variance between the classes (Otsu, 1979)."""
    weights = counts.astype(np.float32)
    (low, high), (low_sum, high_sum) = _both_sides(weights), _both_sides(weights * levels)
    return float(levels[np.argmax(low * high * (low_sum / low - high_sum / high) ** 2)])


def yen(bins: Array, counts: Array) -> int:
    """The bin that maximises the entropic correlation of the classes (Yen et al., 1995)."""
    # With more pixels than float32 can count, its rounding errors would outweigh a sparse tail.
    total = int(counts.sum())
    shares = counts.astype(np.float32 if total <= 2**24 else np.float64) / total
    low, (low_squares, high_squares) = shares.cumsum()[:-1], _both_sides(shares**2)
    with np.errstate(divide="ignore"):
        correlation = np.log(1 / (low_squares * high_squares) * (low * (1 - low)) ** 2)
    return int(bins[correlation.argmax()])


def triangle(bins: Array, counts: Array) -> int:
    """The bin furthest below the line from the peak to the far end (Zack et al., 1977)."""
    first, peak, last = (int(bins[at]) for at in (0, counts.argmax(), -1))
    end, direction = (last, -1) if peak - first < last - peak else (first, 1)
    width, height = abs(peak - end), int(counts.max())
    heights = np.bincount(bins - first, counts)[::direction][:width]
    length = math.sqrt(width**2 + height**2)
    distances = height / length * np.arange(width) - width / length * heights
    return end + direction * int(distances.argmax())


def li(distances: Array, counts: Array, tolerance: float | None = None) -> float:
    """The threshold of least cross entropy, by the iteration of Li and Tam (1998).

    The values and the result are distances above the least value. From the mean, each step goes to
    the logarithmic mean of the two classes' means, until it is no longer than `tolerance`. That is
    half the least gap between values by default.
    """
    tolerance = tolerance or np.diff(distances).min() / 2
    (low, high), (low_sum, high_sum) = _both_sides(counts), _both_sides(counts * distances)
    threshold = (low_sum[0] + high_sum[0]) / (low[0] + high[0])
    for _ in range(_MOST_ITERATIONS):
        split = distances[1:-1].searchsorted(threshold, side="right")
        background, foreground = low_sum[split] / low[split], high_sum[split] / high[split]
        if background == 0:
            break
        previous = threshold
        threshold = (foreground - background) / (math.log(foreground) - math.log(background))
        if not abs(threshold - previous) > tolerance:
            break
    return float(threshold)


def _both_sides(terms: Array) -> tuple[Array, Array]:
    """For a cut after each term but the last, the sums of the terms before it and after it."""
    return terms[:-1].cumsum(), terms[:0:-1].cumsum()[::-1]

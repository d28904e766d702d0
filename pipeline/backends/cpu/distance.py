"""The distance transform's loops on the CPU. distance.cu does the same arithmetic."""

import numpy as np

from pipeline.backends.cpu.compiling import compiled, helper
from pipeline.core.dtypes import Array


@helper
def _stored(square: float, unit: float) -> float:
    return np.sqrt(np.float64(np.float32(square))) * unit if unit else square


@helper
def _to_ends(at: int, start: int, stop: int, length: int, weight: float) -> float:
    """The squared distance from a pixel of a run to the background at the run's ends."""
    before = float(at - start + 1) if start > 0 else np.inf
    gap = min(before, float(stop - at) if stop < length else np.inf)
    return weight * (gap * gap)


@compiled
def distance_in_rows(mask: Array, out: Array, weight: float, unit: float) -> None:
    """Fill `out` with `weight` times the squared distance to the background in the same row."""
    width = mask.shape[1]
    for row in range(len(mask)):
        line, own, start = mask[row], out[row], 0
        own[:] = 0
        for stop in range(width + 1):
            if stop == width or line[stop] == 0:
                for x in range(start, stop):
                    own[x] = _stored(_to_ends(x, start, stop, width, weight), unit)
                start = stop + 1


@helper
def _height(base: float, gap: float, weight: float) -> float:
    return base + weight * (gap * gap)


@helper
def _envelope(
    plane: Array, x: int, start: int, stop: int, stack: Array, weight: float, unit: float
) -> None:
    """Each pixel of a run is the tip of a parabola. `stack` gets those that are ever lowest."""
    count = 0
    for at in range(stop - start):
        base = np.float64(plane[start + at, x])
        if base == np.inf:
            continue
        own = _height(base, at, weight)
        while count > 1:
            first, second = stack[count - 2, 0], stack[count - 1, 0]
            middle = _height(stack[count - 1, 1], second, weight)
            rise = middle - _height(stack[count - 2, 1], first, weight)
            if rise * (at - second) < (own - middle) * (second - first):
                break
            count -= 1
        stack[count, 0], stack[count, 1] = at, base
        count += 1
    lowest = 0
    for at in range(stop - start):
        best = _height(stack[lowest, 1], at - stack[lowest, 0], weight) if count else np.inf
        while lowest + 1 < count:
            following = _height(stack[lowest + 1, 1], at - stack[lowest + 1, 0], weight)
            if following > best:
                break
            best, lowest = following, lowest + 1
        best = min(best, _to_ends(start + at, start, stop, len(plane), weight))
        plane[start + at, x] = _stored(best, unit)


@compiled
def lower_envelopes(squares: Array, weight: float, unit: float) -> None:
    """Extend squared distances along the middle of three axes, in place.

    The background cuts each line into runs, which do not affect one another.
    """
    _, length, width = squares.shape
    stack, starts = np.empty((length, 2)), np.empty(width, np.int64)
    for plane in squares:
        starts[:] = 0
        for at in range(length):
            for x in range(width):
                if plane[at, x] == 0:
                    if starts[x] < at:
                        _envelope(plane, x, starts[x], at, stack, weight, unit)
                    starts[x] = at + 1
        for x in range(width):
            _envelope(plane, x, starts[x], length, stack, weight, unit)

"""The compiled loops of the CPU back end.

There is no fast-math, so a loop's vector body and its scalar tail give the same bits. Hot loops
index with unsigned integers: Numba's test for negative indices would stop them vectorising.
"""

import numba
import numpy as np

from pipeline.dtypes import Array
from pipeline.ops import MODES

_compiled = numba.njit(nogil=True, cache=True, error_model="numpy")

_MIRROR, _NEAREST, _CONSTANT, _WRAP = map(MODES.index, ("mirror", "nearest", "constant", "wrap"))
_LENGTH, _START, _OUT, _TAPS, _BEFORE = range(5)  # the fields of a `Dim`
_PIECE = 2048  # values summed at a time, so that the sums stay in the L1 cache


@_compiled
def _source_index(index: int, length: int, mode: int) -> int:
    """Where `index` lands on an axis of `length`; -1 for the constant."""
    if 0 <= index < length:
        return index
    if mode == _CONSTANT:
        return -1
    if mode == _NEAREST or length == 1:
        return 0 if index < 0 else length - 1
    if mode == _WRAP:
        return index % length
    last = 2 * length - (2 if mode == _MIRROR else 1)
    index %= last if mode == _MIRROR else last + 1
    return index if index < length else last - index


@_compiled
def _source_row(above: Array, out_row: int, tap_row: int, mode: int) -> int:
    """The input row that a row of the window reads for an output row; -1 for the constant."""
    row, stride = 0, 1
    for axis in range(len(above) - 1, -1, -1):
        out_row, position = divmod(out_row, above[axis, _OUT])
        tap_row, tap = divmod(tap_row, above[axis, _TAPS])
        position += above[axis, _START] + tap - above[axis, _BEFORE]
        index = _source_index(position, above[axis, _LENGTH], mode)
        if index < 0:
            return -1
        row += index * stride
        stride *= above[axis, _LENGTH]
    return row


@_compiled
def _pad_row(
    row: Array, first: int, pixels: int, pitch: int, mode: int, cval: float, padded: Array
) -> None:
    """Copy `pixels` pixels from `first` on into `padded`, continuing the row past its ends."""
    length = len(row) // pitch
    inside_from = min(max(-first, 0), pixels)
    inside_to = max(min(length - first, pixels), inside_from)
    source, target = np.uint64((first + inside_from) * pitch), np.uint64(inside_from * pitch)
    for i in range(np.uint64((inside_to - inside_from) * pitch)):
        padded[target + np.uint64(i)] = row[source + np.uint64(i)]
    for start, stop in ((0, inside_from), (inside_to, pixels)):
        for pixel in range(start, stop):
            index = _source_index(first + pixel, length, mode)
            for i in range(pitch):
                padded[pixel * pitch + i] = cval if index < 0 else row[index * pitch + i]


@_compiled
def _add_taps(sums: Array, count: int, values: Array, offsets: Array, weights: Array) -> None:
    tap = 0
    while tap + 4 <= len(weights):
        a, b, c, d = offsets[tap], offsets[tap + 1], offsets[tap + 2], offsets[tap + 3]
        wa, wb, wc, wd = weights[tap], weights[tap + 1], weights[tap + 2], weights[tap + 3]
        for j in range(count):
            i = np.uint64(j)
            half = sums[i] + wa * values[a + i] + wb * values[b + i]
            sums[i] = half + wc * values[c + i] + wd * values[d + i]
        tap += 4
    for rest in range(tap, len(weights)):
        a, wa = offsets[rest], weights[rest]
        for j in range(count):
            i = np.uint64(j)
            sums[i] += wa * values[a + i]


@_compiled
def correlate(
    source: Array,
    result: Array,
    above: Array,
    along: Array,
    pitch: int,
    tap_rows: Array,
    firsts: Array,
    offsets: Array,
    weights: Array,
    mode: int,
    cval: float,
) -> None:
    """Correlate flat arrays seen as rows.

    The window's row `tap_rows[k]` holds the taps `firsts[k]:firsts[k + 1]`, each at its entry of
    `offsets` along the row.
    """
    in_width, out_width = along[_LENGTH] * pitch, along[_OUT] * pitch
    piece = _PIECE // pitch
    sums = np.empty(piece * pitch, weights.dtype)
    padded = np.empty((piece + along[_TAPS] - 1) * pitch, weights.dtype)
    for left in range(0, along[_OUT], piece):  # outermost, so that a window's rows stay cached
        pixels = min(piece, along[_OUT] - left)
        count = pixels * pitch
        first, span = along[_START] + left - along[_BEFORE], pixels + along[_TAPS] - 1
        for out_row in range(len(result) // out_width):
            sums[:count] = 0
            for k in range(len(tap_rows)):
                taps = slice(firsts[k], firsts[k + 1])
                index = _source_row(above, out_row, tap_rows[k], mode)
                if index < 0:
                    padded[: span * pitch] = cval
                elif first >= 0 and first + span <= along[_LENGTH]:
                    inside = source[index * in_width + first * pitch :]
                    _add_taps(sums, count, inside, offsets[taps], weights[taps])
                    continue
                else:
                    row = source[index * in_width : (index + 1) * in_width]
                    _pad_row(row, first, span, pitch, mode, cval, padded)
                _add_taps(sums, count, padded, offsets[taps], weights[taps])
            target = np.uint64(out_row * out_width + left * pitch)
            for i in range(count):
                result[target + np.uint64(i)] = sums[i]


@_compiled
def affine(source: Array, result: Array, scale: float, offset: float) -> None:
    for i in range(len(source)):
        result[i] = source[i] * scale + offset


@_compiled
def round_to_integers(source: Array, result: Array, low: int, high: int) -> tuple[int, int]:
    """Round half to even and clip; NaN becomes 0. Returns how many were clipped, and NaN."""
    clipped = nans = 0
    too_high = float(high) + 1.0  # a power of two: exact even where `high` is not
    for i in range(len(source)):
        value = np.rint(source[i])
        if value != value:
            result[i] = 0
            nans += 1
        elif value < low:
            result[i] = low
            clipped += 1
        elif value >= too_high:
            result[i] = high
            clipped += 1
        else:
            result[i] = value
    return clipped, nans

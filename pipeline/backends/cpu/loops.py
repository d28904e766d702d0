"""The compiled loops of the CPU back end.

There is no fast-math, so a loop's vector body and its scalar tail give the same bits.
"""

import functools
from collections.abc import Callable

import numpy as np
from llvmlite.binding import get_host_cpu_features

from pipeline.backends.cpu.compiling import compiled, helper
from pipeline.backends.cpu.vectors import SELECT_BYTES, copy, select, weighted_sum
from pipeline.backends.passes import Dim
from pipeline.core.dtypes import Array, DType
from pipeline.core.primitives import MODES

_MIRROR, _NEAREST, _CONSTANT, _WRAP = map(MODES.index, ("mirror", "nearest", "constant", "wrap"))
_LENGTH, _START, _OUT, _TAPS, _BEFORE = range(5)  # the fields of a `Dim`
_PIECE = 4096  # values of a row that are taken at a time, so that a window's rows stay cached
# Bytes that are summed at once: eight registers' worth, or fewer for a short row.
_WIDE, _NARROW = 512 if get_host_cpu_features().get("avx512f") else 256, 64


def plain(values: Array, dtype: DType) -> Array:
    """Return `values` as a contiguous, aligned, writable array, as the loops require."""
    with np.errstate(over="ignore"):
        return np.require(values, dtype, ("C", "A", "W"))


@helper
def _source_index(index: int, length: int, mode: int) -> int:
    """Map `index` into an axis of `length` by the edge mode. Return -1 for the constant."""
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


@helper
def _source_row(above: Array, out_row: int, tap_row: int, mode: int) -> int:
    """Return the input row that window row `tap_row` reads for `out_row`; -1 for the constant."""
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


@helper
def _corner_row(above: Array, out_row: int, mode: int) -> int:
    """Return the input row under the window's first row, or -1 if any of its rows is outside."""
    rest = out_row
    for axis in range(len(above) - 1, -1, -1):
        rest, position = divmod(rest, above[axis, _OUT])
        position += above[axis, _START] - above[axis, _BEFORE]
        if position < 0 or position + above[axis, _TAPS] > above[axis, _LENGTH]:
            return -1
    return int(_source_row(above, out_row, np.int64(0), mode))


@helper
def _pad_row(
    source: Array,
    row: int,
    length: int,
    pitch: int,
    first: int,
    pixels: int,
    mode: int,
    cval: float,
    padded: Array,
    to: int,
) -> None:
    """Copy `pixels` pixels of a row, from `first` on, to padded[to:], padding by the mode."""
    start = row * length * pitch
    inside_from = pixels if row < 0 else min(max(-first, 0), pixels)
    inside_to = max(min(length - first, pixels), inside_from)
    if inside_to > inside_from:
        count = (inside_to - inside_from) * pitch
        copy(padded, to + inside_from * pitch, source, start + (first + inside_from) * pitch, count)
    for outside in range(pixels - (inside_to - inside_from)):
        pixel = outside if outside < inside_from else outside + inside_to - inside_from
        index = -1 if row < 0 else _source_index(first + pixel, length, mode)
        for i in range(pitch):
            padded[to + pixel * pitch + i] = (
                cval if index < 0 else source[start + index * pitch + i]
            )


@compiled
def pad(
    source: Array, result: Array, above: Array, along: Array, pitch: int, mode: int, cval: float
) -> None:
    """Copy a box of a flat array seen as rows, and fill what sticks out of it by the mode."""
    length, first, pixels = along[_LENGTH], along[_START], along[_OUT]
    for out_row in range(len(result) // (pixels * pitch)):
        row, to = _source_row(above, out_row, np.int64(0), mode), out_row * pixels * pitch
        _pad_row(source, row, length, pitch, first, pixels, mode, cval, result, to)


@compiled
def correlate(
    source: Array,
    result: Array,
    above: Array,
    along: Array,
    pitch: int,
    tap_rows: Array,
    row_steps: Array,
    firsts: Array,
    offsets: Array,
    weights: Array,
    mode: int,
    cval: float,
    padded: Array,
) -> None:
    """Correlate flat arrays seen as rows.

    The window's row `tap_rows[k]` lies `row_steps[k]` input rows after its first. It holds the taps
    `firsts[k]:firsts[k + 1]`, each at its entry of `offsets`. `padded` has a row for each k.
    """
    size, length, out_width = source.itemsize, along[_LENGTH], along[_OUT] * pitch
    spare, slot = padded.ravel(), padded.shape[1]
    taps = np.empty(len(weights), np.int64)
    for left in range(0, along[_OUT], _PIECE // pitch):
        pixels = min(_PIECE // pitch, along[_OUT] - left)
        count = pixels * pitch
        first, span = along[_START] + left - along[_BEFORE], pixels + along[_TAPS] - 1
        for out_row in range(len(result) // out_width):
            corner = _corner_row(above, out_row, mode)
            for k in range(len(tap_rows)):
                row = (
                    corner + row_steps[k]
                    if corner >= 0
                    else _source_row(above, out_row, tap_rows[k], mode)
                )
                if row >= 0 and first >= 0 and first + span <= length:
                    address = np.int64(source.ctypes.data) + (row * length + first) * pitch * size
                else:
                    _pad_row(source, row, length, pitch, first, span, mode, cval, spare, k * slot)
                    address = np.int64(spare.ctypes.data) + k * slot * size
                for tap in range(firsts[k], firsts[k + 1]):
                    taps[tap] = address + offsets[tap] * size
            target = np.int64(result.ctypes.data) + (out_row * out_width + left * pitch) * size
            # The last vector overlaps the one before it, so that it does not run past the row.
            if count * size >= _WIDE:
                for at in range(0, count, _WIDE // size):
                    weighted_sum(target, taps, weights, min(at, count - _WIDE // size), _WIDE)
            elif count * size >= _NARROW:
                for at in range(0, count, _NARROW // size):
                    weighted_sum(target, taps, weights, min(at, count - _NARROW // size), _NARROW)
            else:
                for at in range(count):
                    weighted_sum(target, taps, weights, at, 0)


@compiled
def affine(source: Array, result: Array, scale: float, offset: float) -> None:
    for i in range(len(source)):
        result[i] = source[i] * scale + offset


@compiled
def _sum(x: Array, other: Array, result: Array, a: float, b: float) -> None:
    for i in range(len(x)):
        result[i] = a * x[i] + b * other[i]


@compiled
def _length(x: Array, other: Array, result: Array, a: float, b: float) -> None:
    for i in range(len(x)):
        result[i] = np.sqrt(np.float64(x[i]) * x[i] + np.float64(other[i]) * other[i])


@compiled
def _root(x: Array, other: Array, result: Array, a: float, b: float) -> None:
    for i in range(len(x)):
        square = x[i] - other[i] * other[i]
        result[i] = np.sqrt(0.0 if square < 0 else square)


BLENDS = {"sum": _sum, "length": _length, "root": _root}


@compiled
def log_weights(differences: Array, result: Array, log_weight: float, scale: float) -> None:
    floor = np.float32(-80)  # Below this, exp gives subnormals, which are slow and add nothing.
    for i in range(len(result)):
        scaled = differences[i] * scale
        value = log_weight - scaled * scaled
        result[i] = floor if value < floor else value


@compiled
def add_weighted(differences: Array, weights: Array, shift: Array, mass: Array) -> None:
    floor = np.float32(1e-34)
    for i in range(len(shift)):
        weight = np.float32(0) if weights[i] < floor else weights[i]
        shift[i] += weight * differences[i]
        mass[i] += weight


@compiled
def round_to_integers(
    source: Array, result: Array, low: int, high: int, lowest: float, too_high: float
) -> tuple[int, int]:
    """Round half to even and clip, with NaN as 0. Return the numbers of clipped and NaN values.

    `too_high` is `high` + 1. That is a power of two, so a float holds it exactly, unlike `high`.
    """
    clipped = nans = 0
    for i in range(len(source)):
        value = np.rint(source[i])
        under, over, missing = value < lowest, value >= too_high, value != value
        whole = result.dtype.type(np.float32(0) if under | over | missing else value)
        result[i] = low if under else high if over else whole
        clipped += under | over
        nans += missing
    return clipped, nans


@functools.lru_cache(maxsize=64)
def network_loop(program: str, pixels: int) -> Callable[..., None]:
    """Return a loop that runs a selection network (see `select`) on `pixels` rows at a time."""

    @compiled
    def run(
        source: Array,
        result: Array,
        outer: Array,
        y: Array,
        x: Array,
        pitch: int,
        mode: int,
        cval: float,
        rows: Array,
        padded: Array,
    ) -> None:
        """Run the network over `source`.

        `rows` holds the window's plane and row for each row that the network reads. `padded` has a
        scratch row for each of those, and then one for each result that cannot be written in place.
        """
        size, length, out_width = source.itemsize, x[_LENGTH], x[_OUT] * pitch
        lanes, spare, slot = SELECT_BYTES // size, padded.ravel(), padded.shape[1]
        sources, targets = np.empty(len(rows), np.int64), np.empty(pixels, np.int64)
        for plane in range(len(result) // (out_width * y[_OUT])):
            for top in range(0, y[_OUT], pixels):
                height = min(pixels, y[_OUT] - top)
                for left in range(0, x[_OUT], _PIECE // pitch):
                    count = min(_PIECE // pitch, x[_OUT] - left) * pitch
                    first, span = x[_START] + left - x[_BEFORE], count // pitch + x[_TAPS] - 1
                    whole = count >= lanes
                    for k in range(len(rows)):
                        layer = _source_row(outer, plane, rows[k, 0], mode)
                        row = _source_index(
                            y[_START] + top + rows[k, 1] - y[_BEFORE], y[_LENGTH], mode
                        )
                        row = -1 if layer < 0 or row < 0 else layer * y[_LENGTH] + row
                        if whole and row >= 0 and first >= 0 and first + span <= length:
                            sources[k] = (
                                np.int64(source.ctypes.data) + (row * length + first) * pitch * size
                            )
                        else:
                            _pad_row(
                                source, row, length, pitch, first, span, mode, cval, spare, k * slot
                            )
                            sources[k] = np.int64(spare.ctypes.data) + k * slot * size
                    corner = (plane * y[_OUT] + top) * out_width + left * pitch
                    for k in range(pixels):
                        if whole and k < height:
                            targets[k] = (
                                np.int64(result.ctypes.data) + (corner + k * out_width) * size
                            )
                        else:
                            targets[k] = np.int64(spare.ctypes.data) + (len(rows) + k) * slot * size
                    for at in range(0, count, lanes):
                        select(program, source, sources, targets, min(at, max(count - lanes, 0)))
                    for k in range(0 if whole else height):
                        copy(result, corner + k * out_width, spare, (len(rows) + k) * slot, count)

    return run


def padded_rows(rows: int, along: Dim, pitch: int, dtype: DType) -> Array:
    """Allocate scratch rows with room for a piece, its halo and one vector past its end."""
    width = (min(along.out, _PIECE // pitch) + along.taps - 1) * pitch + SELECT_BYTES
    return np.zeros((rows, width), dtype)


@compiled
def select_among_valid(
    values: Array, valid: Array, corners: Array, offsets: Array, ranks: Array, found: Array
) -> None:
    """Set found[:, i] to the values at ranks[n] among the n valid pixels at corners[i] + offsets.

    A window with no valid pixel is skipped. The first of the two ranks must equal the second, or be
    one less.
    """
    some = np.empty(len(offsets), values.dtype)
    for i in range(len(corners)):
        count, spoiled = 0, False
        for offset in offsets:
            some[count] = value = values[corners[i] + offset]
            count += valid[corners[i] + offset]
            if value != value:
                found[:, i], spoiled = value, True
        if spoiled or count == 0:
            continue
        rank, low, high = ranks[count, 1], 0, count - 1
        while low < high:  # Hoare's selection
            pivot, left, right = some[rank], low, high
            while left <= right:
                while some[left] < pivot:
                    left += 1
                while some[right] > pivot:
                    right -= 1
                if left <= right:
                    some[left], some[right] = some[right], some[left]
                    left, right = left + 1, right - 1
            if right < rank:
                low = left
            if rank < left:
                high = right
        found[0, i] = some[:rank].max() if ranks[count, 0] < rank else some[rank]
        found[1, i] = some[rank]

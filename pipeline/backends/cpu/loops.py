"""The compiled loops of the CPU back end.

There is no fast-math, so a loop's vector body and its scalar tail give the same bits. Hot loops
index with unsigned integers: Numba's test for negative indices would stop them vectorising.

They are in one file because Numba's disk cache does not notice a change in another.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from pipeline.dtypes import Array, DType
from pipeline.ops import MODES

# Numba's hints describe neither the scalars that a loop takes nor an intrinsic's hidden argument.
_Decorator = Callable[[Any], Callable[..., Any]]
_compiled: _Decorator = numba.njit(nogil=True, cache=True, error_model="numpy")
_intrinsic: _Decorator = intrinsic

_MIRROR, _NEAREST, _CONSTANT, _WRAP = map(MODES.index, ("mirror", "nearest", "constant", "wrap"))
_LENGTH, _START, _OUT, _TAPS, _BEFORE = range(5)  # the fields of a `Dim`
_PIECE = 2048  # values summed at a time, so that the sums stay in the L1 cache
VECTOR_BYTES = 512  # that one step of a selection network works on


def plain(values: Array, dtype: DType) -> Array:
    """`values` as the one kind of array that the loops are compiled for. Copies only if it must."""
    with np.errstate(over="ignore"):
        return np.require(values, dtype, ("C", "A", "W"))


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
def _sum(x: Array, other: Array, result: Array, a: float, b: float) -> None:
    for i in range(len(x)):
        result[i] = a * x[i] + b * other[i]


@_compiled
def _length(x: Array, other: Array, result: Array, a: float, b: float) -> None:
    for i in range(len(x)):
        result[i] = np.sqrt(np.float64(x[i]) * x[i] + np.float64(other[i]) * other[i])


@_compiled
def _root(x: Array, other: Array, result: Array, a: float, b: float) -> None:
    for i in range(len(x)):
        square = x[i] - other[i] * other[i]
        result[i] = np.sqrt(0.0 if square < 0 else square)


BLENDS = {"sum": _sum, "length": _length, "root": _root}


@_compiled
def log_weights(differences: Array, result: Array, log_weight: float, scale: float) -> None:
    floor = np.float32(-80)  # below it, exp gives subnormals, which are slow and count for nothing
    for i in range(len(result)):
        scaled = differences[i] * scale
        value = log_weight - scaled * scaled
        result[i] = floor if value < floor else value


@_compiled
def add_weighted(differences: Array, weights: Array, shift: Array, mass: Array) -> None:
    floor = np.float32(1e-34)
    for i in range(len(shift)):
        weight = np.float32(0) if weights[i] < floor else weights[i]
        shift[i] += weight * differences[i]
        mass[i] += weight


@_compiled
def round_to_integers(
    source: Array, result: Array, low: int, high: int, lowest: float, too_high: float
) -> tuple[int, int]:
    """Round half to even and clip; NaN becomes 0. Returns how many were clipped, and NaN.

    `too_high` is `high` + 1, a power of two, which a float holds exactly where `high` it may not.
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


@_intrinsic
def _exchange(context: Any, scratch: Any, target: Any, a: Any, b: Any, highest: Any) -> Any:
    """scratch[target:] = the minima or maxima of scratch[a:] and scratch[b:], over VECTOR_BYTES.

    Written in LLVM's vector types, since a loop this short would spend its time starting up.
    """
    if not isinstance(highest, numba.types.BooleanLiteral):
        return None
    kind = scratch.dtype

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(scratch)(context, builder, arguments[0]).data
        vector = ir.VectorType(context.get_data_type(kind), 8 * VECTOR_BYTES // kind.bitwidth)
        to, left, right = (
            builder.bitcast(builder.gep(data, [at]), vector.as_pointer()) for at in arguments[1:4]
        )
        x, y = (builder.load(pointer, align=1, typ=vector) for pointer in (left, right))
        order = ">" if highest.literal_value else "<"
        if isinstance(kind, numba.types.Float):  # a NaN on either side wins
            wins = builder.or_(
                builder.fcmp_ordered(order, x, y), builder.fcmp_unordered("!=", x, x)
            )
        else:
            wins = (builder.icmp_signed if kind.signed else builder.icmp_unsigned)(order, x, y)
        builder.store(builder.select(wins, x, y), to, align=1)
        return context.get_dummy_value()

    return numba.types.none(scratch, target, a, b, highest), emit


@_compiled
def run_network(
    source: Array,
    result: Array,
    outer: Array,
    y: Array,
    x: Array,
    pitch: int,
    mode: int,
    cval: float,
    rows: Array,
    steps: Array,
    outputs: Array,
    row_length: int,
    scratch: Array,
) -> None:
    """Run a selection network over flat arrays seen as planes of rows, a vector at a time."""
    in_width, out_width = x[_LENGTH] * pitch, x[_OUT] * pitch
    piece = VECTOR_BYTES // source.itemsize // pitch
    starts = np.empty(len(rows), np.int64)
    for plane in range(len(result) // (out_width * y[_OUT])):
        for top in range(0, y[_OUT], len(outputs)):
            for k in range(len(rows)):
                layer = _source_row(outer, plane, rows[k, 0], mode)
                row = _source_index(y[_START] + top + rows[k, 1] - y[_BEFORE], y[_LENGTH], mode)
                starts[k] = -1 if layer < 0 or row < 0 else (layer * y[_LENGTH] + row) * in_width
            for left in range(0, x[_OUT], piece):
                pixels = min(piece, x[_OUT] - left)
                first, span = x[_START] + left - x[_BEFORE], pixels + x[_TAPS] - 1
                for k in range(len(rows)):
                    to = k * row_length
                    if starts[k] < 0:
                        scratch[to : to + span * pitch] = cval
                    elif first >= 0 and first + span <= x[_LENGTH]:
                        _copy(scratch, to, source, starts[k] + first * pitch, span * pitch)
                    else:
                        whole_row = source[starts[k] : starts[k] + in_width]
                        _pad_row(whole_row, first, span, pitch, mode, cval, scratch[to:])
                for step in range(len(steps)):
                    low, high, a, b = steps[step, 0], steps[step, 1], steps[step, 2], steps[step, 3]
                    if low >= 0:
                        _exchange(scratch, low, a, b, False)
                    if high >= 0:
                        _exchange(scratch, high, a, b, True)
                for k in range(min(len(outputs), y[_OUT] - top)):
                    to = (plane * y[_OUT] + top + k) * out_width + left * pitch
                    _copy(result, to, scratch, outputs[k], pixels * pitch)


@_intrinsic
def _copy(context: Any, target: Any, to: Any, source: Any, start: Any, count: Any) -> Any:
    """target[to:][:count] = source[start:][:count], as one memcpy."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        into, out_of = (
            builder.gep(context.make_array(kind)(context, builder, array).data, [at])
            for kind, array, at in ((target, *arguments[:2]), (source, *arguments[2:4]))
        )
        cgutils.raw_memcpy(builder, into, out_of, arguments[4], target.dtype.bitwidth // 8)
        return context.get_dummy_value()

    return numba.types.none(target, to, source, start, count), emit


@_compiled
def slide_histogram(
    keys: Array,
    found: Array,
    starts: Array,
    window: Array,
    leaving: Array,
    entering: Array,
    rank: int,
    levels: int,
    last_is_nan: bool,
) -> None:
    """found[r, i] = the key of `rank` among keys[starts[r] + i + window].

    A coarse histogram is walked from where the last answer lay, and a fine one within that bin.
    """
    shift = np.uint32(3 if levels <= 256 else 5)
    fine = np.zeros(levels, np.int32)
    coarse = np.zeros((levels >> shift) + 1, np.int32)
    for r in range(len(starts)):
        at = starts[r]
        for offset in window:
            fine[keys[at + offset]] += 1
            coarse[keys[at + offset] >> shift] += 1
        index = below = 0  # a coarse bin, and the keys in those before it
        for i in range(found.shape[1]):
            if i:
                for k in range(len(leaving)):
                    old, new = keys[at + leaving[k]], keys[at + entering[k]]
                    fine[old] -= 1
                    fine[new] += 1
                    coarse[old >> shift] -= 1
                    coarse[new >> shift] += 1
                    below += int(np.int64(new >> shift) < index) - int(
                        np.int64(old >> shift) < index
                    )
                at += np.uint64(1)
            while below > rank:
                index -= 1
                below -= coarse[index]
            while below + coarse[index] <= rank:
                below += coarse[index]
                index += 1
            key = index << int(shift)
            left = rank - below - fine[key]
            while left >= 0:
                key += 1
                left -= fine[key]
            found[r, i] = levels - 1 if last_is_nan and fine[levels - 1] else key
        for offset in window:
            fine[keys[at + offset]] = 0
            coarse[keys[at + offset] >> shift] = 0

"""Ranks and majorities of large windows on the CPU, from a histogram that slides along each row.

A step reads only the two ends of each of the window's runs. The values of a piece are replaced by
keys, which number them in ascending order and so keep the histogram small. Holes get the next key.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pipeline.backends import runs
from pipeline.backends.cpu.compiling import compiled, helper
from pipeline.backends.padding import padded
from pipeline.backends.passes import Pass
from pipeline.backends.strides import unsigned
from pipeline.core.dtypes import Array
from pipeline.core.geometry import piece_shape, pieces, shape_of, slices, within
from pipeline.core.primitives import Window

_PIECE = 2**14
_MAX_UNSORTED_LEVELS = 2**12  # integers of a smaller range are their own keys


class Rows(NamedTuple):
    """The window of pixel i of row r holds keys[starts[r] + i + taps]."""

    keys: Array
    starts: Array
    taps: Array
    leaving: Array  # the taps that a step drops
    entering: Array  # and those that it adds, both from the corner before the step
    hole: int  # the key of holes, which is the number of other keys
    has_nan: bool  # whether the key before it stands for NaN


def ranks(each: Pass, values: Array, valid: Array | None, wanted: Array) -> Array:
    """Return the values at the ranks wanted[n] of each window, where n of its pixels are valid.

    The last row of `wanted` serves for any larger n. The result has a first axis for the ranks. A
    window with no valid pixel may give any value.
    """
    return _slide(each, values, valid, wanted.shape[1], lambda *of: _find_ranks(*of, wanted))


def majority(each: Pass, block: Array, valid: Array | None) -> Array:
    (result,) = _slide(each, block, valid, 1, _find_majority)
    if result.dtype.kind == "f":
        result += 0  # turns -0 into 0
    return result


def _slide(
    each: Pass, values: Array, valid: Array | None, count: int, find: Callable[[Rows, Array], None]
) -> Array:
    """Return `count` values for each pixel. `find` gives their keys, by row, pixel and value."""
    primitive, shape = each.primitive, shape_of(each.box)
    assert isinstance(primitive, Window)
    axis = len(shape) - 1 - runs.best_axis(primitive.window.T)
    window = np.moveaxis(primitive.window, axis, -1)
    least = [2 * taps if taps > 1 else 1 for taps in primitive.window.shape]
    least[axis] = max(2 * least[axis], 128)
    result = np.empty((count, *shape), values.dtype)
    for piece in pieces(each.box, piece_shape(shape, least, _PIECE)):
        levels, keys = _keys(np.moveaxis(padded(primitive, values, piece, values.dtype), axis, -1))
        if valid is not None:
            present = padded(dataclasses.replace(primitive, cval=1.0), valid, piece, valid.dtype)
            keys[np.moveaxis(present, axis, -1) == 0] = len(levels)
        target = np.moveaxis(result[:, *slices(within(piece, each.box))], (axis + 1, 0), (-2, -1))
        found = np.empty(target.shape, np.uint32)
        find(_rows(keys, levels, window), found.reshape(-1, *target.shape[-2:]))
        target[...] = levels[found]
    return result


def _rows(keys: Array, levels: Array, window: Array) -> Rows:
    strides = runs.flat_strides(keys.shape)
    own = runs.runs_of(window, window.ndim - 1, strides)
    corners = np.argwhere(np.ones(np.subtract(keys.shape, window.shape)[:-1] + 1, bool))
    starts, taps, leaving, entering = (
        offsets.astype(np.uint64)  # an unsigned index needs no check of its sign
        for offsets in (corners @ strides[:-1], runs.cover(own, 1), own.starts, own.stops)
    )
    has_nan = bool(levels[-1] != levels[-1])
    return Rows(keys.ravel(), starts, taps, leaving, entering, len(levels), has_nan)


def _keys(part: Array) -> tuple[Array, Array]:
    """Return ascending levels, with any NaN last, and the index of each pixel's."""
    if part.dtype.kind != "f":
        low, high = part.min(), part.max()
        if (count := int(high) - int(low) + 1) <= _MAX_UNSORTED_LEVELS:
            keys = (part - low).view(unsigned(part.dtype)).astype(np.uint32, order="C")
            return np.arange(count).astype(part.dtype) + low, keys
    levels, keys = np.unique(part, return_inverse=True)
    return levels, np.ascontiguousarray(keys.reshape(part.shape), np.uint32)


@compiled
def _find_ranks(rows: Rows, found: Array, wanted: Array) -> None:
    """Search a coarse histogram from the last answer's bin, and then a fine one within it."""
    keys, starts, taps, leaving, entering, hole, has_nan = rows
    shift = np.uint32(3 if hole <= 256 else 5)
    fine = np.zeros(hole + 1, np.int32)
    coarse = np.zeros((hole >> shift) + 1, np.int32)
    for r in range(len(starts)):
        at = starts[r]
        for offset in taps:
            fine[keys[at + offset]] += 1
            coarse[keys[at + offset] >> shift] += 1
        index = below = 0  # the current coarse bin, and the number of keys in lower bins
        for i in range(found.shape[1]):
            if i:
                for k in range(len(leaving)):
                    old, new = keys[at + leaving[k]], keys[at + entering[k]]
                    fine[old] -= 1
                    fine[new] += 1
                    coarse[old >> shift] -= 1
                    coarse[new >> shift] += 1
                    below += int(np.int64(new >> shift) < index)
                    below -= int(np.int64(old >> shift) < index)
                at += np.uint64(1)
            present = len(taps) - fine[hole]
            if present == 0 or (has_nan and fine[hole - 1]):
                found[r, i] = hole - 1
                continue
            for which in range(found.shape[2]):
                rank = wanted[min(present, len(wanted) - 1), which]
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
                found[r, i, which] = key
        for offset in taps:
            fine[keys[at + offset]] = 0
            coarse[keys[at + offset] >> shift] = 0


@helper
def _score(counts: Array, key: int, hole: int) -> Array:
    """Return a number that is highest for the commonest key, and the lowest such key in a tie."""
    return 0 if key == hole else np.int64(counts[key]) << 32 | hole - np.int64(key)


@compiled
def _find_majority(rows: Rows, found: Array) -> None:
    """Only a key that enters can overtake the commonest, unless that has become rarer."""
    keys, starts, taps, leaving, entering, hole, has_nan = rows
    counts = np.zeros(hole + 1, np.int32)
    for r in range(len(starts)):
        at = starts[r]
        for offset in taps:
            counts[keys[at + offset]] += 1
        best = score = 0
        for i in range(found.shape[1]):
            if i:
                for k in range(len(leaving)):
                    old, new = keys[at + leaving[k]], keys[at + entering[k]]
                    if old != new:
                        counts[old] -= 1
                        counts[new] += 1
                at += np.uint64(1)
            before, score = score, _score(counts, best, hole)
            if 2 * (score >> 32) > len(taps) - counts[hole]:
                pass  # it has more than half
            elif i and score >= before:
                for offset in entering:
                    score = max(score, _score(counts, keys[at + offset - np.uint64(1)], hole))
            elif hole < len(taps):
                for key in range(hole):
                    score = max(score, _score(counts, key, hole))
            else:
                for offset in taps:
                    score = max(score, _score(counts, keys[at + offset], hole))
            best = hole - (score & 0xFFFFFFFF)
            found[r, i, 0] = hole - 1 if has_nan and counts[hole - 1] else best
        for offset in taps:
            counts[keys[at + offset]] = 0

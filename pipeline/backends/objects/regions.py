"""The size, position and intensities of each label in one block.

The labels may be any integers, so the kernels add up their rows in a hash table. Each group has its
own part of that table.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pipeline.backends.objects.kernels import kernels_for
from pipeline.core.dtypes import Array, namespace, on_host

_LARGEST = np.iinfo(np.int64).max
# The rows as they start. regions.cu names their fields.
_NO_GEOMETRY = np.array([0, 0, _LARGEST, *[0] * 3, *[_LARGEST] * 3, *[0] * 3], np.int64)
_NO_VALUES = np.array([0, math.inf, -math.inf, 0, 0, math.nan])
_PIXELS_PER_SLOT, _LEAST_SLOTS, _GROWTH = 512, 256, 4
BYTES_PER_PIXEL = 8  # enough for one object in every 100 pixels


class Values(NamedTuple):
    """What is known of one channel's pixels in each object, without NaN.

    The sums are of the differences from `base`. That keeps a small spread of large values accurate,
    and the sums of integers exact.
    """

    counts: Array
    least: Array
    greatest: Array
    sums: Array
    squares: Array

    @property
    def base(self) -> Array:
        return base_of(self.least)

    def sums_from(self, old: Array, new: Array) -> tuple[Array, Array]:
        """Return `sums` and `squares`, which are taken from `old`, as taken from `new`."""
        with np.errstate(all="ignore"):
            shift = old - new
            moved = self.sums + self.counts * shift
            return moved, self.squares + shift * (self.sums + moved)


def base_of(least: Array) -> Array:
    return np.where(np.isfinite(least), least, 0)


class Regions(NamedTuple):
    """An entry for each label of each group, in that order. Positions have rows for z, y and x."""

    groups: Array
    labels: Array
    pixels: Array
    firsts: Array  # the flat index of the first pixel
    position_sums: Array
    starts: Array
    stops: Array
    channels: list[Values]


def geometry(labels: Array, expected: int) -> Regions:
    """`labels` is a folded block, in which about `expected` labels are thought to be."""
    return measured(labels, (), expected)


def measured(labels: Array, channels: Iterable[Array], expected: int = 0) -> Regions:
    """Each of `channels` is a folded block like `labels`."""
    xp, kernels, (groups, *lengths) = namespace(labels), kernels_for(labels), labels.shape
    size = math.prod(lengths)
    wanted = max(size // _PIXELS_PER_SLOT, 2 * expected // groups, min(_LEAST_SLOTS, 2 * size))
    slots = 1 << (wanted - 1).bit_length()
    while True:
        rows = _table(xp, groups, slots, _NO_GEOMETRY)
        if kernels.add_geometry(labels, rows):
            break
        slots *= _GROWTH
    used = xp.flatnonzero(rows[..., 0])
    used = used[xp.argsort(rows.reshape(groups * slots, -1)[used, 0].astype(labels.dtype))]
    used = used[xp.argsort(used // slots, kind="stable")] if groups > 1 else used

    def columns_of(table: Array) -> Array:
        return on_host(xp.ascontiguousarray(table.reshape(groups * slots, -1)[used].T))

    def values_of(channel: Array) -> Values:
        kernels.add_values(labels, channel, rows, own := _table(xp, groups, slots, _NO_VALUES))
        *columns, reference = columns_of(own)
        values = Values(*(column.copy() for column in columns))  # Each is freed by itself.
        sums, squares = values.sums_from(np.where(values.counts, reference, 0), values.base)
        return values._replace(sums=sums, squares=squares)

    found, group = columns_of(rows), on_host(used) // slots
    columns = found[0].astype(labels.dtype), found[1], found[2], found[3:6], found[6:9], found[9:]
    return Regions(group, *columns, list(map(values_of, channels)))


def _table(xp: Array, groups: int, slots: int, empty: Array) -> Array:
    rows = xp.empty((groups, slots, len(empty)), empty.dtype)
    rows[...] = xp.asarray(empty)
    return rows

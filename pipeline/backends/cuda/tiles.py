"""The host's side of tile.cuh: tiles of a result, and the boxes of the input held for them."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.backends.cuda.kernel import MOST_INDEX, Defines, by_value
from pipeline.backends.passes import Dim, Pass, as_rows, dims_of
from pipeline.backends.runs import flat_strides
from pipeline.core.geometry import Shape, ceil_div
from pipeline.core.primitives import Mode, Window

MULTIPROCESSORS = 128  # roughly; with fewer blocks than this, some of a large GPU is idle
_LONGEST = 2**13  # axes that are longer still are tiled alike


class Layout(NamedTuple):
    """A pass's axes as a kernel sees them. The last has `pitch` values in each pixel."""

    dims: tuple[Dim, ...]
    mode: Mode
    pitch: int
    offset_bytes: int  # of an index into the input

    @classmethod
    def of(cls, each: Pass, *, interleaved: bool) -> "Layout":
        """With `interleaved`, a few channels after the last filtered axis count as part of it."""
        assert isinstance(each.primitive, Window)
        dims, pitch = dims_of(each), 1
        if interleaved:
            above, last, pitch = as_rows(dims)
            dims = [*above, last]
        offset_bytes = 4 if math.prod(each.shape) <= MOST_INDEX else 8
        return cls(tuple(dims), each.primitive.mode, pitch, offset_bytes)

    @property
    def taps(self) -> Shape:
        return tuple(dim.taps for dim in self.dims)

    @property
    def pitches(self) -> Shape:
        return (*(1 for _ in self.dims[1:]), self.pitch)

    @property
    def out(self) -> Shape:
        """The result's shape, in values."""
        return tuple(dim.out * pitch for dim, pitch in zip(self.dims, self.pitches, strict=True))

    @property
    def typical(self) -> "Layout":
        """The layout to plan for. Its lengths are rounded, so similar blocks share a kernel."""
        outs = (min(_power_of_two(dim.out), _LONGEST) for dim in self.dims)
        dims = (Dim(out, 0, out, taps) for out, taps in zip(outs, self.taps, strict=True))
        return self._replace(dims=tuple(dims))

    def tile_limits(self, size: int) -> Shape:
        """Return the longest that tiles of up to `size` values need be. One of each size fits."""
        lengths = list(map(_power_of_two, self.out))
        filtered = math.prod(n for n, taps in zip(lengths, self.taps, strict=True) if taps > 1)
        others = max(size // filtered, 1)
        limits = [n if k > 1 else min(n, others) for n, k in zip(lengths, self.taps, strict=True)]
        return (*limits[:-1], size)

    def held(self, tile: Shape, taps: Shape) -> Shape:
        """Return the shape of what a tile reads for a window of shape `taps`."""
        return tuple(n + (k - 1) * p for n, k, p in zip(tile, taps, self.pitches, strict=True))

    def tap_strides(self, held: Shape) -> NDArray[np.int64]:
        """Return the distance between neighbouring taps along each axis of a held box."""
        return flat_strides(held) * np.array(self.pitches, np.int64)

    def tile_counts(self, tile: Shape) -> Shape:
        return tuple(map(ceil_div, self.out, tile))

    def defines(self, tile: Shape, held: Shape) -> Defines:
        return (
            ("DIMS", len(tile)),
            ("TILE_SHAPE", ",".join(map(str, tile))),
            ("HELD_SHAPE", ",".join(map(str, held))),
            ("PITCH", self.pitch),
            ("MODE", self.mode.upper()),
            ("Offset", f"i{8 * self.offset_bytes}"),
        )

    def frame(self, tile: Shape) -> Any:
        """Return the kernel's `Frame`."""
        lengths = [dim.length for dim in self.dims]
        axes = zip(
            lengths,
            (dim.first for dim in self.dims),
            self.out,
            flat_strides((*lengths[:-1], lengths[-1] * self.pitch)),
            flat_strides(self.out),
            self.tile_counts(tile),
            strict=True,
        )
        return by_value([*itertools.chain(*axes), math.prod(self.tile_counts(tile))])


def tile_shapes(limits: Shape, size: int) -> Iterator[Shape]:
    """Yield the shapes within `limits` that have `size` elements, which is a power of two."""
    if not limits:
        yield from [()] * (size == 1)
        return
    for power in range(min(limits[0], size).bit_length()):
        yield from ((1 << power, *rest) for rest in tile_shapes(limits[1:], size >> power))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()

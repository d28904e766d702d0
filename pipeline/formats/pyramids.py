"""The smaller levels of an image: their geometry, and their pixels."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.dtypes import FLOAT32, FLOAT64, Array
from pipeline.geometry import Box, Shape, ceil_div, cells, shape_of, slices, within
from pipeline.holes import neighbours
from pipeline.storage import Reader
from pipeline.storage.chunk_files import ChunkFiles

_SMALL_ENOUGH = 256  # pixels along the longest axis of the last level
_AS_FINE = math.sqrt(2)  # halving a coarser axis would take the pixels further from a cube
_CHUNKS_IN_WORK = 12  # as stored, decoded, summed and counted in wider floats, and encoded


class Level(NamedTuple):
    shape: Shape
    factors: Shape  # from the level before


def halvings(shape: Shape, sizes: Sequence[float | None]) -> Iterator[Level]:
    """Of the finest axes each time, without end. `sizes` are those of a pixel, or None off space.

    An odd last pixel is left out, so that every pixel of a level stands for as many.
    """
    while True:
        long = {a: size for a, size in enumerate(sizes) if size and shape[a] > 1}
        limit = _AS_FINE * min(long.values(), default=0)
        factors = tuple(1 + (long.get(axis, math.inf) < limit) for axis in range(len(shape)))
        shape = tuple(n // factor for n, factor in zip(shape, factors, strict=True))
        sizes = [size and size * factor for size, factor in zip(sizes, factors, strict=True)]
        yield Level(shape, factors)


def planned(shape: Shape, sizes: Sequence[float | None]) -> Iterator[Level]:
    for level in halvings(shape, sizes):
        if max(n for n, size in zip(shape, sizes, strict=True) if size) <= _SMALL_ENOUGH:
            return
        shape = level.shape
        yield level


def like(shapes: Sequence[Shape], is_space: Sequence[bool]) -> Iterator[Level]:
    """Levels of these shapes after the first, or the nearest that whole factors give."""
    shape = shapes[0]
    for wanted in shapes[1:]:
        steps = [
            _step(n, m) if space else (n, 1)
            for n, m, space in zip(shape, wanted, is_space, strict=True)
        ]
        level = Level(*zip(*steps, strict=True))
        if level.shape != shape:
            shape = level.shape
            yield level


def _step(length: int, wanted: int) -> tuple[int, int]:
    near = max(round(length / wanted), 1)
    for factor in (1, 2, near, near - 1, near + 1):
        if factor and wanted in (length // factor, ceil_div(length, factor)):
            return wanted, factor
    return length // near, near


@dataclass(frozen=True, eq=False)
class Derivation:
    """An array each of whose pixels is the mean of a box of another's, or the first of that box.

    Holes do not count in a mean.
    """

    source: Reader
    files: ChunkFiles
    factors: Shape
    averages: bool = False
    nodata: float | None = None

    @property
    def thread_bytes(self) -> int:
        chunks = max(
            math.prod(self._piece) * math.prod(self.factors), math.prod(self.source.chunks)
        )
        return (
            _CHUNKS_IN_WORK * max(chunks, math.prod(self.files.chunks)) * self.files.dtype.itemsize
        )

    @functools.cached_property
    def _piece(self) -> Shape:
        """What one chunk of the source gives, where that is a whole number of pixels."""
        lengths = zip(self.source.chunks, self.factors, self.files.chunks, strict=True)
        return tuple(own if n % factor else min(n // factor, own) for n, factor, own in lengths)

    def pixels(self, box: Box) -> Array:
        result = np.empty(shape_of(box), self.files.dtype)
        for piece in cells(box, self._piece):
            spans = zip(piece, self.factors, self.source.shape, strict=True)
            needed = tuple(range(s.start * f, min(s.stop * f, n)) for s, f, n in spans)
            block = np.empty(shape_of(needed), self.source.dtype)
            self.source.read(needed, block)
            first = tuple(slice(None, None, factor) for factor in self.factors)
            result[slices(within(piece, box))] = (
                self._mean(block) if self.averages else block[first]
            )
        return result

    def _mean(self, block: Array) -> Array:
        dtype, nodata = block.dtype, self.nodata
        is_exact = dtype.kind != "f" and math.prod(self.factors) * 256**dtype.itemsize <= 2**24
        work = FLOAT32 if is_exact else FLOAT64
        if nodata is None:
            lines = zip(block.shape, self.factors, strict=True)
            sizes = [_sums(np.ones(n), (factor,), work) for n, factor in lines]
            sizes = [each[:1] if each[0] == each[-1] else each for each in sizes]
            counts = functools.reduce(np.multiply, np.ix_(*sizes))
        else:
            valid = (block == block) & (block != dtype.type(nodata))
            block, counts = np.where(valid, block, 0), _sums(valid, self.factors, work)
        with np.errstate(all="ignore"):
            mean = _sums(block, self.factors, work) / counts
            if dtype.kind == "f":
                result = mean.astype(dtype)
            else:
                highest = np.iinfo(dtype).max if dtype.itemsize < 8 else np.iinfo(dtype).max - 2**11
                result = np.minimum(np.rint(mean), highest).astype(dtype)
        if nodata is not None:
            own = dtype.type(nodata)
            result = np.where(
                result == own, np.where(mean < own, *neighbours(nodata, dtype)), result
            )
            result[counts == 0] = own
        return result


def _sums(values: Array, factors: Shape, work: np.dtype[np.floating]) -> Array:
    for axis, factor in enumerate(factors):
        if factor > 1:
            lines = np.moveaxis(values, axis, 0)
            total = lines[::factor].astype(work)
            for start in range(1, factor):
                more = lines[start::factor]
                total[: len(more)] += more
            values = np.moveaxis(total, 0, axis)
    return values.astype(work, copy=False)

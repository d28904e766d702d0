"""The smaller levels of an image: their geometry, and their pixels."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.dtypes import FLOAT32, FLOAT64, Array
from pipeline.core.geometry import Box, Shape, ceil_div, cells, shape_of, slices, within
from pipeline.core.holes import neighbours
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


class SpecialChannels(NamedTuple):
    """The channels of an image that a plain mean would get wrong."""

    axis: int | None = None  # the channel axis; with None, the image is its channel 0
    masks: tuple[int, ...] = ()  # they take each box's maximum, so that thin objects survive
    alpha: int | None = None  # where it is 0, the other channels have holes

    def stated(self) -> dict[str, Any]:
        """For the `metadata` of an OME-Zarr's `multiscales`."""
        both = {"max_channels": list(self.masks), "alpha_channel": self.alpha}
        return {key: value for key, value in both.items() if value}

    @classmethod
    def read(cls, stated: Mapping[str, Any], axis: int | None) -> "SpecialChannels":
        return cls(axis, tuple(stated.get("max_channels", ())), stated.get("alpha_channel"))


@dataclass(frozen=True, eq=False)
class Derivation:
    """A pyramid level, each of whose pixels comes from a box of the level before.

    It is the mean of the box's valid pixels, or the first pixel if the level does not average.
    """

    source: Reader
    files: ChunkFiles
    factors: Shape
    averages: bool = False
    nodata: float | None = None
    special: SpecialChannels = field(default_factory=SpecialChannels)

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
        for cell in cells(box, self._piece):
            for piece, is_mask in self._by_kind(cell):
                result[slices(within(piece, box))] = (
                    self._maximum(piece) if is_mask else self._reduced(piece)
                )
        return result

    def _by_kind(self, box: Box) -> Iterator[tuple[Box, bool]]:
        """The box cut into runs of channels, each with whether those are masks."""
        axis, masks, _ = self.special
        if axis is None or not masks:
            yield box, bool(masks)
            return
        for is_mask, group in itertools.groupby(box[axis], masks.__contains__):
            run = list(group)
            yield _on_channels(box, axis, range(run[0], run[-1] + 1)), is_mask

    def _read(self, box: Box, *, with_rest: bool = False) -> Array:
        """The source's pixels for `box`. The rest is what no whole box covers at an axis's end."""
        needed = tuple(
            range(s.start * f, n if with_rest and s.stop == own else min(s.stop * f, n))
            for s, f, n, own in zip(
                box, self.factors, self.source.shape, self.files.shape, strict=True
            )
        )
        block = np.empty(shape_of(needed), self.source.dtype)
        self.source.read(needed, block)
        return block

    def _maximum(self, box: Box) -> Array:
        block, shape = self._read(box, with_rest=True), shape_of(box)
        if self.nodata is None:
            return _maxima(block, self.factors, shape)
        nodata = block.dtype.type(self.nodata)
        valid = (block == block) & (block != nodata)
        lowest = block.dtype.type(-np.inf if block.dtype.kind == "f" else np.iinfo(block.dtype).min)
        maxima = _maxima(np.where(valid, block, lowest), self.factors, shape)
        return np.where(_maxima(valid, self.factors, shape), maxima, nodata)

    def _reduced(self, box: Box) -> Array:
        block, (axis, _, alpha) = self._read(box), self.special
        if not self.averages:
            return block[tuple(slice(None, None, factor) for factor in self.factors)]
        if axis is None or alpha is None:
            return self._mean(block, None)
        is_alpha = np.array(box[axis]).reshape(-1, *[1] * (block.ndim - axis - 1)) == alpha
        opacity = self._read(_on_channels(box, axis, range(alpha, alpha + 1)))
        return self._mean(block, is_alpha | (opacity != 0))

    def _mean(self, block: Array, valid: Array | None) -> Array:
        dtype, nodata = block.dtype, self.nodata
        is_exact = dtype.kind != "f" and math.prod(self.factors) * 256**dtype.itemsize <= 2**24
        work = FLOAT32 if is_exact else FLOAT64
        if nodata is not None:
            has_data = (block == block) & (block != dtype.type(nodata))
            valid = has_data if valid is None else valid & has_data
        if valid is None:
            lines = zip(block.shape, self.factors, strict=True)
            sizes = [_sums(np.ones(n), (factor,), work) for n, factor in lines]
            sizes = [each[:1] if each[0] == each[-1] else each for each in sizes]
            counts = functools.reduce(np.multiply, np.ix_(*sizes))
        else:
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
        if valid is not None:
            result[counts == 0] = nodata or 0
        return result


def _on_channels(box: Box, axis: int, channels: range) -> Box:
    return (*box[:axis], channels, *box[axis + 1 :])


def _maxima(values: Array, factors: Shape, shape: Shape) -> Array:
    """The last box along each axis takes all the pixels that remain."""
    for axis, (factor, length) in enumerate(zip(factors, shape, strict=True)):
        if factor > 1:
            lines = np.moveaxis(values, axis, 0)
            boxed, rest = lines[: length * factor], lines[length * factor :]
            most = boxed[::factor].copy(order="K")
            for start in range(1, factor):
                more = boxed[start::factor]
                np.maximum(most[: len(more)], more, out=most[: len(more)])
            for line in rest:
                most[-1] = np.maximum(most[-1], line)
            values = np.moveaxis(most, 0, axis)
    return values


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

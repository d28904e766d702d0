"""The shapes of an image's pyramid levels, and the rule by which each is downsampled."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pipeline.core.axes import CHANNEL
from pipeline.core.geometry import Shape, ceil_div
from pipeline.core.spec import ImageSpec
from pipeline.storage import Reader
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.util import values

_SMALL_ENOUGH = 256  # pixels along the longest axis of the last level
_AS_FINE = math.sqrt(2)  # halving a coarser axis would make the pixels less isotropic

read_levels = values.integer(1, 64)


class LevelGeometry(NamedTuple):
    shape: Shape
    factors: Shape  # the downsampling factors from the previous level


def halvings(shape: Shape, sizes: Sequence[float | None]) -> Iterator[LevelGeometry]:
    """Yield levels endlessly, each time halving the axes with the smallest pixel size.

    `sizes` holds the pixel size of each axis, or None for one that is not spatial. An odd last
    pixel is dropped, so that every pixel of a level covers the same number of pixels.
    """
    while True:
        long = {a: size for a, size in enumerate(sizes) if size and shape[a] > 1}
        limit = _AS_FINE * min(long.values(), default=0)
        factors = tuple(1 + (long.get(axis, math.inf) < limit) for axis in range(len(shape)))
        shape = tuple(n // factor for n, factor in zip(shape, factors, strict=True))
        sizes = [size and size * factor for size, factor in zip(sizes, factors, strict=True)]
        yield LevelGeometry(shape, factors)


def planned(shape: Shape, sizes: Sequence[float | None]) -> Iterator[LevelGeometry]:
    for level in halvings(shape, sizes):
        if max(n for n, size in zip(shape, sizes, strict=True) if size) <= _SMALL_ENOUGH:
            return
        shape = level.shape
        yield level


def continued(
    shape: Shape, sizes: Sequence[float | None], levels: Sequence[LevelGeometry], count: int
) -> list[LevelGeometry]:
    """Return `levels`, extended by further halvings until there are `count` in all."""
    for level in levels:
        shape = level.shape
        sizes = [size and size * factor for size, factor in zip(sizes, level.factors, strict=True)]
    return [*levels, *itertools.islice(halvings(shape, sizes), max(count - len(levels), 0))]


def like(shapes: Sequence[Shape], is_space: Sequence[bool]) -> Iterator[LevelGeometry]:
    """Yield levels with the shapes `shapes[1:]`, or the nearest that integer factors give."""
    shape = shapes[0]
    for wanted in shapes[1:]:
        steps = [
            _step(n, m) if space else (n, 1)
            for n, m, space in zip(shape, wanted, is_space, strict=True)
        ]
        level = LevelGeometry(*zip(*steps, strict=True))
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

    axis: int | None = None  # None if the image has none, and counts as channel 0
    masks: tuple[int, ...] = ()  # these take each block's maximum, so that thin objects survive
    alpha: int | None = None  # where it is 0, the other channels have holes

    @classmethod
    def of(cls, result: ImageSpec, letters: str) -> "SpecialChannels":
        """Return those of an image whose axes are stored in the order of `letters`."""
        axis = letters.index(CHANNEL) if CHANNEL in letters else None
        return cls(axis, result.masks, result.holes.alpha if result.holes else None)

    def stated(self) -> dict[str, Any]:
        """Return these channels as stored in the `metadata` of an OME-Zarr's `multiscales`."""
        both = {"max_channels": list(self.masks), "alpha_channel": self.alpha}
        return {key: value for key, value in both.items() if value}

    @classmethod
    def read(cls, stated: Mapping[str, Any], axis: int | None) -> "SpecialChannels":
        return cls(axis, tuple(stated.get("max_channels", ())), stated.get("alpha_channel"))


@dataclass(frozen=True, eq=False)
class Derivation:
    """An output array that is computed from a stored one: a pyramid level, or a copy."""

    source: Reader
    files: ChunkFiles
    factors: Shape
    averages: bool = False
    nodata: float | None = None
    special: SpecialChannels = field(default_factory=SpecialChannels)
    valid: Reader | None = None  # a mask of `source`, as `Source.valid` is

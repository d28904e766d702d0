"""A block seen as a stack of images, which is how ridge filters and local thresholds take it."""

import abc
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

from pipeline.backends.blocks import Device
from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import Box, Shape, piece_shape, pieces, shape_of
from pipeline.core.primitives import MODES, Mode

_SLAB = 2**24  # pixels: enough to fill a GPU, and few enough to keep the temporary arrays small
_LEAST_DEPTH = 16  # of a slab, in planes
_CACHED_PIECE = 2**17  # pixels; a CPU's caches hold several float arrays of this size
_REACHES_IN_A_PIECE = 8  # the least length of a piece; shorter ones redo too much of the halo


class Line(NamedTuple):
    """A window along one axis, as separable.cuh takes it."""

    length: int  # of the input
    first: int  # the input's index under the first tap of the first result
    out: int  # the number of results
    taps: int
    mode: int  # an index in `MODES`
    origin: int  # the first result's index in the whole image


class Stack(NamedTuple):
    """The first axis counts the images, and all others are filtered.

    Around `want`, the pixels hold the filter's halo, or end where the image does.
    """

    pixels: Array
    want: Box
    corner: Shape  # the index of the first of `pixels` in the whole image
    modes: tuple[Mode, ...]  # for each filtered axis
    cval: float

    def lines(self, taps: Shape, box: Box) -> list[Line]:
        """Return the centred window along each filtered axis, for the results in `box`."""
        axes = zip(self.pixels.shape[1:], box[1:], taps, self.modes, self.corner[1:], strict=True)
        return [
            Line(length, span.start - n // 2, len(span), n, MODES.index(mode), at + span.start)
            for length, span, n, mode, at in axes
        ]

    def slabs(self) -> Iterator[Box]:
        """Split `want` for a GPU. Each part of the result is contiguous."""
        return pieces(self.want, slab_shape(shape_of(self.want)))

    def pieces(self, reach: Shape) -> Iterator[Box]:
        """Split `want` for a CPU."""
        return pieces(self.want, cached_shape(shape_of(self.want), reach))


def slab_shape(shape: Shape) -> Shape:
    slab = piece_shape(shape, (1, _LEAST_DEPTH, *shape[2:]), _SLAB)
    return slab if slab[1] == shape[1] else (1, *slab[1:])


def cached_shape(shape: Shape, reach: Shape) -> Shape:
    least = [1, *(_REACHES_IN_A_PIECE * each for each in reach)]
    least[-1] = max(least[-1], 512)  # short rows vectorise badly
    return piece_shape(shape, least, _CACHED_PIECE)


@dataclass(frozen=True, eq=False)
class StackFilter(abc.ABC):
    """A filter that has one parameter whose value can differ from image to image of a stack."""

    dtype: DType  # of its result

    @property
    @abc.abstractmethod
    def reach(self) -> Shape:
        """The radius of its window along each filtered axis."""

    @property
    @abc.abstractmethod
    def effort(self) -> float:
        """The work for a pixel, in units of a small filter's."""

    @property
    def is_reproducible(self) -> bool:
        """Whether the CPU and a GPU give the same bits."""
        return False

    @abc.abstractmethod
    def shifted(self, error: float) -> Self:
        """Return the filter for the CPU with an error in what it finds before its formula."""

    @abc.abstractmethod
    def scratch(self, device: Device) -> int:
        """Return the bytes of temporary arrays for each pixel of a slab or a piece."""

    @abc.abstractmethod
    def run(self, stack: Stack, values: Array) -> Array:
        """Return the result in `stack.want`. `values` is on the host, with one for each image."""

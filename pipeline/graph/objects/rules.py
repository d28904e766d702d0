"""What the steps on objects differ in: how a block is cut into pieces, and what those become."""

import abc
import dataclasses
import itertools
import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np

from pipeline.backends.objects import basins, regions
from pipeline.backends.objects.kernels import kernels_for
from pipeline.backends.objects.seams import Joined, Links
from pipeline.backends.objects.space import Space
from pipeline.core.dtypes import Array, DType, namespace, on_host
from pipeline.core.geometry import Box, Shape, within
from pipeline.errors import TooLargeError

_COMPONENT_BYTES = 16  # for each pixel: the labels, and the runs of a noisy mask
_AT_ONCE = 2**20  # pieces that are numbered


class Found(NamedTuple):
    pieces: Array  # a folded block, in which they are numbered from 1
    values: Array  # on the host, one for each piece
    links: Links | None = None


@dataclass(frozen=True)
class Rule(abc.ABC):
    space: Space
    dtype: DType  # of the result
    connectivity: int  # across seams. It is 0 if pieces are not joined where they touch.

    doing: ClassVar[str]
    background: ClassVar[int] = 0  # what a pixel of no piece becomes
    bytes_per_pixel: ClassVar[int] = _COMPONENT_BYTES + regions.BYTES_PER_PIXEL

    @property
    def halo(self) -> Shape:
        return (0,) * len(self.space.shape)

    def on_image_of(self, shape: Shape) -> Self:
        return dataclasses.replace(self, space=Space(shape, self.space.axes))

    @abc.abstractmethod
    def found(self, block: Array, held: Box, cell: Box) -> Found:
        """Find the pieces in `cell`. `block` is folded, and `held` is the cell with its halo."""

    @abc.abstractmethod
    def results(self, values: Array, joined: Joined) -> Array:
        """Return what each piece of the whole image becomes. It may change `values`."""


class Labelling(Rule):
    """A piece's value is the index of its first pixel. Objects are numbered in that order."""

    doing = "labelling"
    bytes_per_pixel = _COMPONENT_BYTES

    def found(self, block: Array, held: Box, cell: Box) -> Found:
        pieces, firsts = kernels_for(block).components(block, self.connectivity, True)
        return Found(pieces, self.space.in_image(firsts, cell))

    def results(self, values: Array, joined: Joined) -> Array:
        joined.combine(np.minimum, values)
        if len(values) < 2**32 and (values[1:] > values[:-1]).all():  # as they are for one block
            return np.arange(1, len(values) + 1, dtype=self.dtype)
        firsts = np.sort(values)
        firsts = firsts[np.append(True, firsts[1:] != firsts[:-1])]
        if len(firsts) > np.iinfo(self.dtype).max:
            raise TooLargeError(
                f"There are {len(firsts):,} objects, which is too many for {self.dtype}. Give the "
                "step dtype=uint64."
            )
        numbers = np.empty(len(values), self.dtype)
        for part in (slice(at, at + _AT_ONCE) for at in range(0, len(values), _AT_ONCE)):
            numbers[part] = np.searchsorted(firsts, values[part], "right")
        return numbers


@dataclass(frozen=True)
class Watershed(Labelling):
    """Its block is a distance map. Pieces are joined where a pixel climbs from one to another."""

    search: basins.Search

    doing = "splitting objects"
    bytes_per_pixel = basins.BYTES_PER_PIXEL + regions.BYTES_PER_PIXEL

    @property
    def halo(self) -> Shape:
        reach = dict(zip(self.space.axes[::-1], self.search.reach[::-1], strict=False))
        return tuple(2 * reach.get(axis, 0) for axis in range(len(self.space.shape)))

    def found(self, block: Array, held: Box, cell: Box) -> Found:
        space = self.space
        own = basins.basins(block, space.padded(within(cell, held), range(1)), self.search)
        links = Links(space.in_image(own.crossing, held), own.crossing_pieces)
        return Found(own.pieces, space.in_image(own.firsts, cell), links)


class HoleFilling(Rule):
    """The pieces are of the background. The value says whether one touches the image's edge."""

    doing, background = "finding holes", 1

    def found(self, block: Array, held: Box, cell: Box) -> Found:
        pieces, firsts = kernels_for(block).components(block, self.connectivity, False)
        is_open = namespace(block).zeros(len(firsts) + 1, bool)
        for at, axis in enumerate(self.space.axes, pieces.ndim - len(self.space.axes)):
            span, length = cell[axis], self.space.shape[axis]
            for index in [0] * (span.start == 0) + [-1] * (span.stop == length):
                is_open[pieces[*(slice(None),) * at, index]] = True
        return Found(pieces, on_host(is_open)[1:])

    def results(self, values: Array, joined: Joined) -> Array:
        joined.combine(np.logical_or, values)
        return (~values).astype(self.dtype)


@dataclass(frozen=True)
class SmallInMask(Rule):
    """A piece's value is its number of pixels."""

    least: int

    doing = "finding small objects"

    def found(self, block: Array, held: Box, cell: Box) -> Found:
        pieces, firsts = kernels_for(block).components(block, self.connectivity, True)
        return Found(pieces, regions.geometry(pieces, len(firsts)).pixels.copy())

    def results(self, values: Array, joined: Joined) -> Array:
        joined.combine(np.add, values)
        return (values >= self.least).astype(self.dtype)


class SmallInLabels(SmallInMask):
    """A piece is all of one label in a block. Pieces belong together if their labels are equal."""

    def found(self, block: Array, held: Box, cell: Box) -> Found:
        xp, own = namespace(block), regions.geometry(block, 0)
        pieces = xp.zeros(block.shape, np.uint32)
        edges = np.searchsorted(own.groups, np.arange(len(block) + 1)).tolist()
        for group, (first, stop) in enumerate(itertools.pairwise(edges)):
            inside = block[group] != 0
            ranks = xp.searchsorted(xp.asarray(own.labels[first:stop]), block[group][inside])
            pieces[group][inside] = (ranks + (first + 1)).astype(np.uint32)
        rows = np.empty(len(own.labels), [("group", "i8"), ("label", self.dtype), ("pixels", "i8")])
        rows["group"] = self.space.groups_in_image(own.groups, cell)
        rows["label"], rows["pixels"] = own.labels, own.pixels
        return Found(pieces, rows)

    def results(self, values: Array, joined: Joined) -> Array:
        order = np.lexsort((values["label"], values["group"]))
        groups, labels = values["group"][order], values["label"][order]
        is_new = np.append(False, (groups[1:] != groups[:-1]) | (labels[1:] != labels[:-1]))
        Joined(order, np.cumsum(is_new)).combine(np.add, values["pixels"])
        return np.where(values["pixels"] >= self.least, values["label"], 0).astype(self.dtype)


def least_pixels(size: float) -> int:
    """An object of exactly this size stays, even if converting a unit has rounded the size up."""
    return math.ceil(size * (1 - 1e-11))

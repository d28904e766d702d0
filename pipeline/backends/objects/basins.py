"""The basins of a distance map. A pixel's neighbourhood alone decides where it climbs to.

The pixels around it form *shells*: its neighbours, their neighbours, and so on. It climbs to the
steepest higher pixel in the first shell that has one. Of two equal pixels, the earlier in raster
order is the higher. Only pixels *in sight* count, to which a straight line stays within the mask.
The search ends at the given radius, or at a shell with nothing in sight. A pixel that finds no
higher one is a summit, and its basin is all the pixels that climb to it.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from pipeline.backends.objects import regions
from pipeline.backends.objects.kernels import kernels_for
from pipeline.core.dtypes import FLOAT32, Array, namespace, on_host
from pipeline.core.geometry import SURFACE, Box, slices

BYTES_PER_PIXEL = 26  # of a block with its halo


class Search(NamedTuple):
    """How far a pixel looks along z, y and x, in pixels, and the size of a pixel along each."""

    radii: tuple[float, ...]
    sizes: tuple[float, ...]

    @property
    def reach(self) -> tuple[int, ...]:
        """A size of 0 marks an axis that the image lacks."""
        pairs = zip(self.radii, self.sizes, strict=True)
        return tuple(max(int(radius * SURFACE), 1) if size else 0 for radius, size in pairs)


class Basins(NamedTuple):
    """The parts of basins that lie in one box, numbered from 1."""

    pieces: Array
    firsts: Array  # for each piece, the flat index of its first pixel in the box
    crossing: Array  # the flat indices in the block of the pixels that climb into or out of the box
    crossing_pieces: Array


@functools.lru_cache(maxsize=4)
def _offsets(search: Search) -> tuple[Array, Array]:
    """The rows (z, y, x, shell) of the pixels to look at, in order, and 1 over their distances."""
    grids = np.ogrid[tuple(slice(-each, each + 1) for each in search.reach)]
    shares = sum((grid / max(r, 0.5)) ** 2 for grid, r in zip(grids, search.radii, strict=True))
    shells = functools.reduce(np.maximum, map(np.abs, grids))
    found = np.argwhere((shells == 1) | ((shells > 1) & (shares <= SURFACE))) - search.reach
    shell, lengths = np.abs(found).max(axis=1), np.linalg.norm(found * search.sizes, axis=1)
    order = np.lexsort((lengths, shell))
    rows = np.column_stack([found, shell])[order].astype(np.int32)
    return np.ascontiguousarray(rows), (1 / lengths[order]).astype(FLOAT32)


def basins(heights: Array, inner: Box, search: Search) -> Basins:
    """`heights` is a folded block. It holds the box `inner` with a halo of twice the reach.

    A path is followed through the inner half of the halo, so that most basins stay in one piece.
    """
    xp, kernels = namespace(heights), kernels_for(heights)
    offsets, steepness = map(xp.asarray, _offsets(search))
    bounds = np.array([[s.start, s.stop, r] for s, r in zip(inner, search.reach, strict=True)])
    targets, crosses = xp.empty(heights.shape, np.int32), xp.empty(heights.shape, bool)
    kernels.climb(heights, offsets, steepness, bounds, targets, crosses)
    kernels.follow(targets.reshape(-1))
    crossing = xp.flatnonzero(crosses)
    ends = targets[:, *slices(inner)] + np.int32(1)  # The background has no target, so it gets 0.
    found = regions.geometry(ends, 0)
    numbers = xp.zeros(math.prod(heights.shape) + 1, np.uint32)
    numbers[xp.asarray(found.labels)] = xp.arange(1, len(found.labels) + 1, dtype=np.uint32)
    crossing_pieces = numbers[targets.reshape(-1)[crossing] + 1]
    pieces = kernels.looked_up(numbers, ends.view(np.uint32))
    return Basins(pieces, found.firsts, on_host(crossing), on_host(crossing_pieces))

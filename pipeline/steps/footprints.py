"""The windows of rank filters and morphology, and the primitives that run over them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pipeline.core.geometry import SURFACE, Shape
from pipeline.core.primitives import NonFlat, Primitive, Rank, rank_at
from pipeline.steps.edges import Edges
from pipeline.steps.kernels import along_axis
from pipeline.steps.step import MOST_TAPS, per_axis
from pipeline.steps.weights import check_window_size
from pipeline.util.values import number

RADIUS = per_axis(number(0, MOST_TAPS // 2), float)

_MAX_SINGLE_PASS_TAPS = 27  # up to this size, one pass over a box beats a 1-D pass per axis


def ellipsoid(
    radii: Mapping[int, float], ndim: int, most: Mapping[int, int]
) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
    """Return an ellipsoid's pixels, and their squared distances from its centre, in radii.

    Along the axes in `most`, it is cut off that many pixels from the centre.
    """
    reach = {a: min(int(r * SURFACE**0.5), most.get(a, MOST_TAPS)) for a, r in radii.items()}
    check_window_size(math.prod(2 * each + 1 for each in reach.values()))
    squares = np.zeros((1,) * ndim)
    for axis, each in reach.items():
        if each:
            line = (np.arange(-each, each + 1) / radii[axis]) ** 2
            squares = squares + along_axis(line, axis, ndim).astype(np.float64)
    return squares <= SURFACE, squares


@dataclass(frozen=True, eq=False)
class Footprint:
    """A window around each pixel, with one dimension for each axis of the image."""

    shape: Shape
    centre: tuple[int, ...]
    edges: Edges
    pixels: NDArray[np.bool_] | None = None  # None for a box, which may be too large for an array
    heights: NDArray[np.float64] | None = None  # SciPy's `structure`

    @cached_property
    def window(self) -> NDArray[np.bool_]:
        if self.pixels is not None:
            return self.pixels
        check_window_size(math.prod(self.shape))
        return np.ones(self.shape, bool)

    def mirrored(self) -> "Footprint":
        return replace(
            self,
            centre=tuple(n - 1 - at for n, at in zip(self.shape, self.centre, strict=True)),
            pixels=None if self.pixels is None else np.flip(self.pixels),
            heights=None if self.heights is None else np.flip(self.heights),
        )

    def ranked(self, percent: float) -> list[Primitive]:
        taps = int(np.count_nonzero(self.window))
        rank = rank_at(percent, taps)
        if rank in (0, taps - 1):
            return self.extremum(highest=rank > 0)
        return [self.edges.window(Rank, self.window, self.centre, rank, percent)]

    def extremum(self, *, highest: bool) -> list[Primitive]:
        """Return the primitives of a minimum or maximum filter."""
        if self.heights is not None and self.heights[self.window].any():
            heights = np.where(self.window, self.heights if highest else -self.heights, 0.0)
            return [self.edges.window(NonFlat, self.window, self.centre, heights, highest)]
        return [
            self.edges.window(Rank, window, centre, (int(np.count_nonzero(window)) - 1) * highest)
            for window, centre in self._passes()
        ]

    def _passes(self) -> list[tuple[NDArray[np.bool_], tuple[int, ...]]]:
        """Split a large box into a 1-D pass for each axis, whose cost hardly depends on its size.

        A box with several modes is split too, as each pass can then have its own.
        """
        is_large = math.prod(self.shape) > _MAX_SINGLE_PASS_TAPS
        is_box = self.pixels is None or self.pixels.all()
        if not (is_box and (is_large or self.edges.others(self.shape))):
            return [(self.window, self.centre)]
        return [
            (
                np.ones([taps if other == axis else 1 for other in range(len(self.shape))], bool),
                tuple(at * (other == axis) for other, at in enumerate(self.centre)),
            )
            for axis, taps in enumerate(self.shape)
            if taps > 1
        ]

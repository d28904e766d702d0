"""The op for `peaks`. A peak is a plateau of equal pixels, so it is labelled like any object."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pipeline.backends import Counts, Device
from pipeline.backends.objects import regions
from pipeline.backends.objects.kernels import kernels_for
from pipeline.backends.objects.seams import Joined
from pipeline.core.dtypes import Array, namespace, working_float
from pipeline.core.geometry import (
    SURFACE,
    Box,
    cells,
    clipped,
    size_of,
    slices,
    whole,
    widened,
    within,
)
from pipeline.core.spec import ImageSpec
from pipeline.graph.objects.measuring import Summarising
from pipeline.graph.objects.pieces import CellSummary, PieceTable
from pipeline.graph.objects.rules import Found
from pipeline.graph.tabling import Tabling

_BYTES_PER_PIXEL = 56
_MERGED_BY = {"first": np.minimum, "value": np.minimum, "pixels": np.add, "position": np.add}


@dataclass(frozen=True, eq=False)
class Plateaus(Summarising):
    """Its inputs are the image, its maximum within the radii, and perhaps a mask of where to look.

    A plateau is no peak if any of its pixels has a higher one within the radii.
    """

    radii: Mapping[int, float]
    axes: str
    inputs: int

    @property
    def halo(self) -> Mapping[str, int]:
        return {self.axes[axis]: 1 for axis in self.space.axes}

    @property
    def table(self) -> Tabling:
        space = self.space
        new = functools.partial(PieceTable, space, len(space.axes), self.cell, self._peaks)
        return Tabling(new, size_of(whole(space.shape)))

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        return ImageSpec.plain(self.space.shape, np.dtype("uint8"), self.axes)

    def underlying(self, box: Box) -> tuple[Box, ...]:
        return (box,) * self.inputs

    def required(self, box: Box) -> tuple[Box, ...]:
        held = clipped(widened(box, [self.halo.get(a, 0) for a in self.axes]), self.space.shape)
        return (held, held, box)[: self.inputs]

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        (pixels, highest, *masks), xp = inputs, namespace(inputs[0])
        pixels, inner = (
            pixels.astype(working_float(pixels.dtype), copy=False),
            slices(within(box, self.required(box)[0])),
        )
        lowest = pixels.dtype.type(-math.inf)
        beside = xp.where(pixels < highest, pixels, lowest)
        for axis in self.space.axes:
            beside = _with_neighbours(beside, axis)
        is_top = (pixels == highest)[inner]
        for mask in masks:
            is_top &= mask > 0
        # The lowest value rules out a plateau that goes on into pixels with a higher one nearby.
        values = xp.where(beside[inner] == pixels[inner], lowest, pixels[inner])
        parts = ((cell, slices(within(cell, box))) for cell in cells(box, self.cell))
        summaries = (self._summary(is_top[at], values[at], cell) for cell, at in parts)
        return self.reporting(box, pixels, *summaries)

    def _summary(self, is_top: Array, values: Array, cell: Box) -> CellSummary:
        space, mask = self.space, self.space.folded(is_top).view(np.uint8)
        pieces, firsts = kernels_for(mask).components(mask, len(space.axes), True)
        own = regions.measured(pieces, [space.folded(values)], len(firsts))
        fields = [("first", "i8"), ("pixels", "i8"), ("value", "f8")]
        rows = np.empty(len(firsts), [*fields, ("position", "f8", (len(space.axes),))])
        rows["first"], rows["pixels"] = space.in_image(firsts, cell), own.pixels
        rows["value"], corner = own.channels[0].least, [cell[axis].start for axis in space.axes]
        rows["position"] = own.position_sums[-len(corner) :].T + np.outer(own.pixels, corner)
        return CellSummary.of(Found(pieces, rows), cell, space, len(space.axes))

    def _peaks(self, rows: Array, joined: Joined) -> Array:
        """One row for each peak, in raster order. `position` becomes the centre of its plateau."""
        own_firsts = rows["first"].copy()
        for name, ufunc in _MERGED_BY.items():
            joined.combine(ufunc, rows[name])
        is_flat = rows["pixels"] == math.prod(self.space.shape[axis] for axis in self.space.axes)
        rows = rows[(own_firsts == rows["first"]) & (rows["value"] > -math.inf) & ~is_flat]
        rows = rows[np.argsort(rows["first"])]
        rows["position"] /= rows["pixels"][:, None]
        return rows[self._are_apart(rows)]

    def _are_apart(self, rows: Array) -> Array:
        """Only equal peaks can still be too close to each other. The first of those stays."""
        from scipy.spatial import KDTree

        _, ranks, counts = np.unique(rows["value"], return_inverse=True, return_counts=True)
        stays, tied = np.ones(len(rows), bool), np.flatnonzero(counts[ranks] > 1)
        indices = np.unravel_index(rows["first"][tied], self.space.shape)
        apart = [2 * each for each in (ranks[tied], *(indices[a] for a in self.space.others))]
        radii = [max(self.radii[axis], 0.5) for axis in self.space.axes]
        points = np.column_stack([rows["position"][tied] / radii, *apart])
        tree, reach, is_kept = KDTree(points), math.sqrt(SURFACE), np.ones(len(tied), bool)
        is_close = np.isfinite(tree.query(points, [2], distance_upper_bound=reach)[0][:, 0])
        for at in np.flatnonzero(is_close):
            if is_kept[at]:
                is_kept[tree.query_ball_point(points[at], reach)] = False
                is_kept[at] = True
        stays[tied] = is_kept
        return stays

    def memory(self, box: Box, device: Device) -> int:
        return size_of(self.required(box)[0]) * _BYTES_PER_PIXEL


def _with_neighbours(pixels: Array, axis: int) -> Array:
    """The maximum of each pixel and its two neighbours along an axis."""
    xp, result = namespace(pixels), pixels.copy()
    early, late = ((*(slice(None),) * axis, each) for each in (slice(-1), slice(1, None)))
    xp.maximum(result[early], pixels[late], out=result[early])
    xp.maximum(result[late], pixels[early], out=result[late])
    return result

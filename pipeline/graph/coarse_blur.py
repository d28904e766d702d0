"""The op for a blur that is so wide that it is computed on a coarse grid, and needs no halo.

An earlier pass reduces the input to the grid. The op's second input is that grid once it has been
filtered, so that a task is sent only the cells under its tile.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.backends import Counts, Device
from pipeline.backends.coarse import Blur, CellGrid, Patch, UnfitError
from pipeline.core.dtypes import FLOAT64, Array
from pipeline.core.geometry import (
    Box,
    Selection,
    hull,
    moved,
    shape_of,
    size_of,
    slices,
    whole,
    within,
)
from pipeline.core.spec import ImageSpec
from pipeline.formats import Source
from pipeline.graph.crop import Crop
from pipeline.graph.filter import Filter
from pipeline.graph.node import Node, Op
from pipeline.graph.read import Read
from pipeline.graph.reduction import Reduction, Scan

_LAYER = "#"  # the letter of a grid's first axis


@dataclass(frozen=True, eq=False)
class Coarsening(Reduction):
    """Gives the filtered cells for `box` of a blur, or else the `UnfitError` that says why not."""

    blur: Blur
    box: Box
    in_file: bool = False

    @property
    def size(self) -> int:
        """The bytes of its grid."""
        return math.prod(CellGrid.shape(self.blur, self.box)) * FLOAT64.itemsize

    @property
    def purpose(self) -> str:
        return "to reduce it to a coarse grid"

    def run(self, scan: Scan) -> Any:
        failures = list[UnfitError]()

        def receive(patches: list[Patch]) -> None:
            try:
                for patch in () if failures else patches:
                    grid.add(patch)
            except UnfitError as error:
                failures.append(error.with_traceback(None))

        try:
            grid = CellGrid(self.blur, self.box, in_file=self.in_file)
            scan(self, receive)
            return failures[0] if failures else grid.filtered()
        except UnfitError as error:
            return error.with_traceback(None)  # which would keep the grid alive

    def partial(self, block: Array, box: Box) -> list[Patch]:
        corner = [span.start for span in self.blur.around(self.box)]
        return [self.blur.reduced(block, moved(box, corner))]

    def merge(self, one: list[Patch], other: list[Patch]) -> list[Patch]:
        """Patches overlap, so they are joined. Joining those of like size copies each few times."""
        patches = [*one, *other]
        while len(patches) > 1 and size_of(patches[-2].box) < 2 * size_of(patches[-1].box):
            pair = patches.pop(), patches.pop()
            box = hull(*(each.box for each in pair))
            patches.append(Patch(box, np.zeros((self.blur.layers, *shape_of(box)))))
            for each in pair:
                with np.errstate(all="ignore"):
                    patches[-1].sums[:, *slices(within(each.box, box))] += each.sums
        return patches


@dataclass(frozen=True, eq=False)
class CoarseBlur(Op):
    """It can compute any part of the box that its grid is for."""

    coarsening: Coarsening
    direct: Filter | None  # the same blur with a halo, for an image that the grid cannot serve
    has_grid: bool = False

    @classmethod
    def node(cls, coarsening: Coarsening, direct: Filter, like: Node) -> Node:
        """A node to take the place of `like`. Its grid is still to be filled."""
        blur, spec = coarsening.blur, like.spec
        shape = blur.layers, *shape_of(blur.cells(coarsening.box))
        blank = Read(Source(np.broadcast_to(np.zeros(()), shape)))
        grid = Node(blank, (), ImageSpec.plain(shape, FLOAT64, _LAYER + spec.axes))
        return Node(cls(coarsening, direct), (like.inputs[0], grid), spec, like.key)

    def completed(self, node: Node, cells: Array | UnfitError) -> Node:
        """Its `node` with the value of its reduction."""
        image, grid = node.inputs
        if isinstance(cells, UnfitError):
            assert self.direct
            return dataclasses.replace(node, op=self.direct, inputs=(image,))
        op, grid = dataclasses.replace(self, has_grid=True), grid.with_op(Read(Source(cells)))
        return dataclasses.replace(node, op=op, inputs=(image, grid))

    @property
    def is_reproducible(self) -> bool:
        return False

    @property
    def reduction(self) -> Reduction | None:
        return None if self.has_grid else self.coarsening

    def reduced(self, *inputs: Node) -> Node:
        spec, blur = inputs[0].spec, self.coarsening.blur
        selection = Selection(blur.around(self.coarsening.box), (*range(len(spec.shape)),))
        op = _Region(selection, spec.axes, blur)
        return Node(op, inputs[:1], ImageSpec.plain(selection.shape, spec.dtype, spec.axes))

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        return ImageSpec.plain(inputs[0].shape, self.coarsening.blur.work, inputs[0].axes)

    def required(self, box: Box) -> tuple[Box, ...]:
        blur = self.coarsening.blur
        cells = within(blur.cells(box), blur.cells(self.coarsening.box))
        return box if blur.has_holes else whole((0,) * len(box)), (range(blur.layers), *cells)

    def underlying(self, box: Box) -> tuple[Box, ...]:
        return (box,)

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        pixels, cells = inputs
        return self.coarsening.blur.interpolated(cells, box, pixels), Counts()

    def memory(self, box: Box, device: Device) -> int:
        blur, itemsize = self.coarsening.blur, self.coarsening.blur.work.itemsize
        each = blur.layers * itemsize + blur.has_holes
        return size_of(box) * each + blur.scratch(box, itemsize)

    def for_workers(self) -> "CoarseBlur":
        return dataclasses.replace(self, direct=None)


@dataclass(frozen=True)
class _Region(Crop):
    """The part of an image that is reduced to a grid. Its memory is what the reduction takes."""

    blur: Blur

    def memory(self, box: Box, device: Device) -> int:
        copy = size_of(box) * self.blur.work.itemsize
        return copy + self.blur.scratch(self.required(box)[0], FLOAT64.itemsize)

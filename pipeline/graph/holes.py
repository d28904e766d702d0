"""Holes on their way between ops. An op that computes new values gets and gives them as NaN."""

import dataclasses
from dataclasses import dataclass

from pipeline.backends import Counts, Device
from pipeline.backends.losses import as_exact_floats
from pipeline.core.axes import CHANNEL
from pipeline.core.dtypes import Array, DType, namespace, working_float
from pipeline.core.geometry import Box, Shape, size_of, slices, within
from pipeline.core.spec import ImageSpec
from pipeline.formats import Source
from pipeline.graph.filter import takes_mask
from pipeline.graph.node import Node, Op
from pipeline.graph.read import OpenOptions, Read


@dataclass(frozen=True)
class MarkHoles(Op):
    """Gives the pixels as floats, with NaN in the holes.

    If there is a `mask_shape`, a second input of that shape is 0 in the holes.
    """

    work: DType
    mask_shape: Shape | None = None  # a length of 1 stands for a whole axis
    nodata: float | None = None
    alpha: tuple[int, int, int] | None = None  # the channel axis, its length, and alpha's index
    is_exact: bool = False  # whether to fail where a float would round a 64-bit integer

    @property
    def takes_samples(self) -> bool:
        return not self.is_exact

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        return dataclasses.replace(inputs[0], unrounded=self.work)

    def underlying(self, box: Box) -> tuple[Box, ...]:
        return (box,)

    def required(self, box: Box) -> tuple[Box, ...]:
        own = list(box)
        if self.alpha:
            own[self.alpha[0]] = range(self.alpha[1])
        if self.mask_shape is None:
            return (tuple(own),)
        spans = zip(own, self.mask_shape, strict=True)
        return tuple(own), tuple(span if length > 1 else range(1) for span, length in spans)

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        pixels, xp = inputs[0], namespace(inputs[0])
        is_hole = xp.zeros(pixels.shape, bool)
        if self.nodata is not None:
            is_hole |= pixels == pixels.dtype.type(self.nodata)
        if self.alpha:
            alpha = (*(slice(None),) * self.alpha[0], slice(self.alpha[2], self.alpha[2] + 1))
            is_hole |= pixels[alpha] == 0
            is_hole[alpha] = False
        if self.mask_shape:
            is_hole |= inputs[1] == 0
        if self.is_exact:
            pixels = as_exact_floats(xp.where(is_hole, pixels.dtype.type(0), pixels), self.work)
        result = xp.where(is_hole, self.work.type("nan"), pixels.astype(self.work, copy=False))
        return result[slices(within(box, self.required(box)[0]))], Counts()

    def memory(self, box: Box, device: Device) -> int:
        return size_of(self.required(box)[0]) * (2 * self.work.itemsize + 2)


def with_mask(node: Node) -> Node:
    """The node with NaN where its mask is 0. A `Filter` finds any other holes by itself."""
    mask = _mask_of(node.spec)
    return Node.of(MarkHoles(working_float(node.spec.dtype), mask.spec.shape), node, mask)


def with_nan_holes(node: Node) -> Node:
    """The node itself if it has no holes or has them all as NaN, and else one that does."""
    spec, is_stored = node.spec, node.spec.unrounded is None
    if not spec.holes:
        return node
    masks = [_mask_of(spec)] if takes_mask(spec) else []
    nodata = spec.nodata if is_stored and spec.nodata == spec.nodata else None
    alpha = None
    if spec.holes.alpha:
        alpha = spec.axes.index(CHANNEL), spec.length(CHANNEL), spec.holes.alpha
    if spec.passed.kind == "f" and not (masks or alpha or nodata is not None):
        return node
    work, shape = working_float(spec.passed), masks[0].spec.shape if masks else None
    is_exact = spec.passed.kind != "f" and spec.passed.itemsize == 8
    return Node.of(MarkHoles(work, shape, nodata, alpha, is_exact), node, *masks)


def _mask_of(spec: ImageSpec) -> Node:
    valid = spec.valid.view("uint8") if spec.valid.dtype == bool else spec.valid
    return Node.of(Read(Source(valid), OpenOptions(spec.axes)))

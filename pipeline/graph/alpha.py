"""Keeping an alpha channel true across ops that combine pixels, or that fill holes."""

import math
from dataclasses import dataclass

import numpy as np

from pipeline.backends import Counts, Device
from pipeline.core.axes import CHANNEL
from pipeline.core.dtypes import Array, namespace
from pipeline.core.geometry import Box, size_of
from pipeline.core.spec import ImageSpec
from pipeline.graph.node import Node, Op


@dataclass(frozen=True)
class SetAlpha(Op):
    """Changes the alpha of transparent pixels, in an image of floats whose holes are NaN."""

    axis: int
    count: int  # of the channels
    index: int  # of the alpha channel
    itemsize: int
    filled: float  # the alpha of such a pixel if one of its colours has a value
    empty: float  # and if none has

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        return inputs[0]

    def underlying(self, box: Box) -> tuple[Box, ...]:
        return (box,)

    def required(self, box: Box) -> tuple[Box, ...]:
        return ((*box[: self.axis], range(self.count), *box[self.axis + 1 :]),)

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        xp, before, wanted = namespace(inputs[0]), (slice(None),) * self.axis, box[self.axis]
        pixels, number = inputs[0].copy(), inputs[0].dtype.type
        alpha = pixels[*before, self.index : self.index + 1]
        alpha[...] = xp.where(alpha == 0, number("nan"), alpha)
        is_empty = xp.isnan(pixels).all(self.axis, keepdims=True)
        new = xp.where(is_empty, number(self.empty), number(self.filled))
        xp.copyto(alpha, new, where=xp.isnan(alpha))
        return xp.ascontiguousarray(pixels[*before, wanted.start : wanted.stop]), Counts()

    def memory(self, box: Box, device: Device) -> int:
        return size_of(self.required(box)[0]) * (2 * self.itemsize + 2)


def over_visible_pixels(op: Op, image: Node) -> Node:
    """Add an op that leaves out holes, so that it leaves out their alpha too."""
    return renewed(Node.of(op, _with_alpha(image, math.nan)))


def renewed(image: Node) -> Node:
    """The image with its holes transparent, and opaque where a hole has been filled."""
    return _with_alpha(image, 0.0)


def _with_alpha(image: Node, empty: float) -> Node:
    spec = image.spec
    if not (spec.holes and (index := spec.holes.alpha)):
        return image
    dtype = image.sources[0].spec.dtype  # No step rescales alpha, whatever dtype it gives.
    opaque = 1.0 if dtype.kind == "f" else float(np.iinfo(dtype).max)
    if (own := spec.content.channels[index].dtype).kind != "f":
        opaque = min(opaque, float(np.iinfo(own).max))
    where = spec.axes.index(CHANNEL), spec.length(CHANNEL), index
    return Node.of(SetAlpha(*where, spec.passed.itemsize, opaque, empty), image)

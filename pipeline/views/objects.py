"""Previews of objects. In a large image they are found within the region alone, to be quick."""

import dataclasses
import functools
import math
from dataclasses import dataclass

import numpy as np

from pipeline.backends import Counts, Device
from pipeline.core.axes import SPACE
from pipeline.core.dtypes import Array
from pipeline.core.geometry import (
    Box,
    Selection,
    clipped,
    hull,
    shape_of,
    size_of,
    whole,
    widened,
    within,
)
from pipeline.core.spec import ImageSpec
from pipeline.graph import Crop, Node, Op
from pipeline.graph.evaluate import demands
from pipeline.graph.objects.pieces import OnWholeImage
from pipeline.views.regions import View

_MOST_PIXELS = 2**24  # in which objects are found
_LEAST_DEPTH = 4  # planes on each side of the one that is shown


def has_objects(image: Node) -> bool:
    return any(isinstance(node.op, OnWholeImage) for node in image.nodes)


def is_large(image: Node) -> bool:
    nodes = (node for node in image.nodes if isinstance(node.op, OnWholeImage))
    return any(math.prod(node.spec.shape) > _MOST_PIXELS for node in nodes)


def slab(view: View, spec: ImageSpec) -> Box:
    """The view's box with some planes on each side, since objects in a volume extend into those."""
    box = view.crop.box
    depth = max(_MOST_PIXELS // size_of(box) // 2, _LEAST_DEPTH)
    hidden = [letter in SPACE and letter not in view.shown for letter in spec.axes]
    return clipped(widened(box, [depth * each for each in hidden]), spec.shape)


def within_region(root: Node) -> Node:
    """Let each step on objects take the part that `root` needs of it for the whole image.

    What a statistic is taken from stays exact, since later jobs reuse the value.
    """
    exact = {each.key for node in root.nodes if node.op.reduction for each in node.upstream}
    keys = [n.key for n in root.nodes if isinstance(n.op, OnWholeImage) and n.key not in exact]
    for key in reversed(keys):
        for node, boxes in demands(root, whole(root.spec.shape)).items():
            if node.key == key:
                root = root.rewritten(
                    functools.partial(_in_box, key, functools.reduce(hull, boxes))
                )
    return root


def _in_box(key: int, box: Box, node: Node) -> Node:
    if node.key != key or not isinstance(node.op, OnWholeImage):
        return node
    (source,), crop = node.inputs, Crop(Selection(box, (*range(len(box)),)), node.spec.axes)
    part = Node(crop, (source,), ImageSpec.plain(shape_of(box), source.spec.passed, crop.axes))
    found = Node.of(node.op.on_image_of(shape_of(box)), part)
    return dataclasses.replace(node, op=_Placed(box), inputs=(found,))


@dataclass(frozen=True)
class _Placed(Op):
    """Puts its input at `box` of a larger image, of which nothing else is ever needed."""

    box: Box
    keeps_grid = False

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        raise NotImplementedError

    def required(self, box: Box) -> tuple[Box, ...]:
        return (within(box, self.box),)

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        return inputs[0], Counts()


def running_out(pixels: Array, box: Box, spec: ImageSpec) -> Array:
    """The values other than 0 on those sides of `box` beyond which the image goes on."""
    sides, filled = [np.empty(0, pixels.dtype)], np.ma.filled(pixels, 0)
    for axis, (span, letter) in enumerate(zip(box, spec.axes, strict=True)):
        ends = [0] * (span.start > 0) + [-1] * (span.stop < spec.shape[axis])
        if letter in SPACE and len(span) > 1:
            sides += [filled.take(end, axis).ravel() for end in ends]
    values = np.unique(np.concatenate(sides))
    return values[(values > 0) & (values != spec.nodata)]


def remark(cut: list[float], shown: Array, spec: ImageSpec) -> list[str]:
    """What the user is told of the objects that run out of the region."""
    if not spec.is_categorical:
        return ["An object runs out of the region."] * bool(len(cut))
    labels = np.unique(shown[shown != 0])
    if not (count := int(np.isin(labels, cut).sum())):
        return []
    return [
        f"{count:,} of {len(labels):,} objects {'runs' if count == 1 else 'run'} out of the region."
    ]

"""Slices with a step, and single channels. Both start with a `Crop`."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pipeline.backends import Counts, Device
from pipeline.core.axes import CHANNEL
from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box, Selection, Shape, shape_of, size_of, whole
from pipeline.core.spec import ImageSpec
from pipeline.errors import InvalidValueError
from pipeline.graph import metadata, results
from pipeline.graph.crop import Crop, read_index
from pipeline.graph.holes import with_nan_holes
from pipeline.graph.node import Node, Op
from pipeline.graph.stack import stacked
from pipeline.steps import selection
from pipeline.steps.channels import index_of
from pipeline.storage import Reader


@dataclass(frozen=True)
class Stride(Op):
    """Takes the pixels of `spans`, which have a step, and reach both ends of each axis."""

    spans: Box
    itemsize: int
    keeps_grid = False

    @property
    def skips(self) -> Shape:
        return tuple(abs(span.step) for span in self.spans)

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        (spec,), shape = inputs, shape_of(self.spans)
        own = {a: span for a, span in zip(spec.axes, self.spans, strict=True) if span.step != 1}
        steps, starts = np.diag([s.step for s in own.values()]), [s.start for s in own.values()]
        result = metadata.after_regrid(spec, "".join(own), steps, starts, shape)
        if isinstance(spec.valid, Reader):
            channels, nodata = spec.content.channels, results.nodata_of(spec)
            return results.computed(result, inputs, channels, spec.passed, None, nodata=nodata)
        return dataclasses.replace(
            result, valid=None if spec.valid is None else self._of(spec.valid)
        )

    def _of(self, pixels: Array) -> Array:
        return pixels[tuple(slice(None, None, span.step) for span in self.spans)]

    def required(self, box: Box) -> tuple[Box, ...]:
        taken = (span[own.start : own.stop] for span, own in zip(self.spans, box, strict=True))
        return (tuple(map(_hull, taken)),)

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        return self._of(inputs[0]).copy(), Counts()

    def memory(self, box: Box, device: Device) -> int:
        return size_of(box) * self.itemsize


def _hull(span: range) -> range:
    return range(min(span[0], span[-1]), max(span[0], span[-1]) + 1) if span else range(0)


def build_crop(step: selection.Crop, image: Node, others: Mapping[str, Node]) -> Node:
    return with_selection(image, read_index(step.items, image.spec.shape, image.spec.axes))


def with_selection(image: Node, wanted: Selection) -> Node:
    """`wanted` may have steps other than 1."""
    box = tuple(span if span.step == 1 else _hull(span) for span in wanted.box)
    image = Node.of(Crop(Selection(box, wanted.kept), image.spec.axes), image)
    every = whole(image.spec.shape)
    spans = [own[:: s.step] for own, s in zip(every, wanted.of_axes(wanted.box), strict=True)]
    if CHANNEL in image.spec.axes and spans[axis := image.spec.axes.index(CHANNEL)].step != 1:
        marked = with_nan_holes(image)
        parts = [with_channels(marked, range(c, c + 1), keeps_axis=True) for c in spans[axis]]
        image, spans[axis] = stacked(parts, CHANNEL), range(len(parts))
    if any(span.step != 1 for span in spans):
        image = with_nan_holes(image) if isinstance(image.spec.valid, Reader) else image
        image = Node.of(Stride(tuple(spans), image.spec.passed.itemsize), image)
    return image


def build_channel(step: selection.Channel, image: Node, others: Mapping[str, Node]) -> Node:
    return with_channel(image, step.name)


def with_channel(image: Node, name: int | str) -> Node:
    spec = image.spec
    names = spec.channels or spec.metadata.channels[:1] * (CHANNEL not in spec.axes)
    if CHANNEL not in spec.axes and name not in (0, *names):
        raise InvalidValueError(
            f"there is no channel {name!r}, since the axes are {spec.axes!r}. If one of them "
            "holds channels, name it c with --axes (axes= in Python)."
        )
    if spec.axes == CHANNEL:
        raise InvalidValueError("the image has no other axis, so a channel is a single number.")
    if (index := index_of(name, spec.length(CHANNEL), names)) >= spec.length(CHANNEL):
        last = spec.length(CHANNEL) - 1
        raise InvalidValueError(f"there is no channel {index}. They run from 0 to {last}.")
    if spec.holes and spec.holes.alpha not in (None, index):  # its holes are known only from alpha
        image = _with_own_holes(image)
    return with_channels(image, range(index, index + 1), keeps_axis=False)


def _with_own_holes(image: Node) -> Node:
    marked = with_nan_holes(image)
    content = marked.spec.content._replace(has_new_holes=True)
    return dataclasses.replace(marked, spec=dataclasses.replace(marked.spec, content=content))


def with_channels(image: Node, channels: range, *, keeps_axis: bool) -> Node:
    spec = image.spec
    box = (
        channels if a == CHANNEL else range(n) for a, n in zip(spec.axes, spec.shape, strict=True)
    )
    kept = (axis for axis, letter in enumerate(spec.axes) if keeps_axis or letter != CHANNEL)
    node = Node.of(Crop(Selection(tuple(box), tuple(kept)), spec.axes), image)
    if spec.holes and spec.holes.alpha and spec.content.has_new_holes:  # alpha no longer marks them
        own, nodata = node.spec, results.nodata_of(spec)
        own = results.computed(own, [own], own.content.channels, own.passed, None, nodata=nodata)
        node = dataclasses.replace(node, spec=own)
    return node

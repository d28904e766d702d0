"""The op that joins images along an axis."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.backends import Counts, Device
from pipeline.backends.losses import check_exact_as_floats
from pipeline.core.axes import CHANNEL
from pipeline.core.dtypes import Array, DType, is_wide, namespace
from pipeline.core.geometry import Box, shape_of, size_of
from pipeline.core.spec import ImageSpec
from pipeline.errors import InvalidValueError
from pipeline.graph import metadata, results
from pipeline.graph.holes import with_nan_holes
from pipeline.graph.matching import matched
from pipeline.graph.metadata import packing
from pipeline.graph.node import Node, Op
from pipeline.graph.placement import Placement, position_of
from pipeline.graph.read import origin
from pipeline.steps import selection
from pipeline.util.text import shape_text


@dataclass(frozen=True, eq=False)
class Stack(Op):
    axis: int
    placements: tuple[Placement, ...]
    spans: tuple[range, ...]  # where each input lies along the axis
    passed: DType
    labels: Sequence[str] | None = None
    is_checked: bool = False  # whether 64-bit integers become floats, which must not round them
    keeps_grid = False

    @property
    def takes_samples(self) -> bool:
        return not self.is_checked

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        letter = self.placements[0].result_axes[self.axis]
        spec = metadata.after_stack(inputs, letter, self.axis, self.labels)
        own = [each.content.channels for each in inputs]
        if letter == CHANNEL:
            channels = list(itertools.chain(*own))
        else:
            channels = [results.merged(each) for each in zip(*own, strict=True)]
        # One image's nodata value may be a valid value of another.
        marks = {repr(mark := results.nodata_of(each)): mark for each in inputs}
        nodata = mark if len(marks) == 1 else None
        return results.computed(spec, inputs, channels, self.passed, None, nodata=nodata)

    def _parts(self, box: Box) -> list[range]:
        """The part of `box` along the axis that each input supplies."""
        wanted = box[self.axis]
        return [range(max(s.start, wanted.start), min(s.stop, wanted.stop)) for s in self.spans]

    def required(self, box: Box) -> tuple[Box, ...]:
        found = []
        for placement, span, part in zip(
            self.placements, self.spans, self._parts(box), strict=True
        ):
            own = range(part.start - span.start, part.stop - span.start)
            needed = placement.required((*box[: self.axis], own, *box[self.axis + 1 :]))
            found.append(needed if part else (range(0),) * len(needed))
        return tuple(found)

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        result, first = namespace(inputs[0]).empty(shape_of(box), self.passed), box[self.axis].start
        for placement, part, pixels in zip(self.placements, self._parts(box), inputs, strict=True):
            if part and self.is_checked:
                check_exact_as_floats(pixels)
            if part:
                place = (*(slice(None),) * self.axis, slice(part.start - first, part.stop - first))
                result[place] = placement.arranged(pixels)
        return result, Counts()

    def memory(self, box: Box, device: Device) -> int:
        return size_of(box) * self.passed.itemsize


def build(step: selection.Stack, image: Node, others: Mapping[str, Node]) -> Node:
    letter = (
        step.along if len(step.along) == 1 else image.spec.axis_names.letter(step.along, "along")
    )
    return stacked([image, *(others[name] for name in step.names())], letter, step.labels)


def stacked(images: Sequence[Node], letter: str, labels: Sequence[str] | None = None) -> Node:
    names = [f"image {number}" for number in range(1, len(images) + 1)]
    nodes = matched([*map(with_nan_holes, images)], names, ignoring=letter)
    first = nodes[0].spec
    for number, spec in enumerate((each.spec for each in nodes[1:]), 2):
        if _without(spec, letter) != _without(first, letter):
            raise InvalidValueError(
                f"the images must have the same axes and lengths apart from {letter}, but image 1 "
                f"is {shape_text(first.shape)} ({first.axes}) and image {number} is "
                f"{shape_text(spec.shape)} ({spec.axes})."
            )
    axis = first.axes.index(letter) if letter in first.axes else position_of(letter, first.axes)
    axes = first.axes if letter in first.axes else first.axes[:axis] + letter + first.axes[axis:]
    edges = [0, *itertools.accumulate(each.spec.length(letter) for each in nodes)]
    count = edges[-1] if letter == CHANNEL else first.length(CHANNEL)
    if labels is not None and len(labels) != count:
        raise InvalidValueError(f"labels has {len(labels)} names, but there are {count} channels.")
    placements = tuple(Placement.of(each.spec, axes) for each in nodes)
    spans = tuple(itertools.starmap(range, itertools.pairwise(edges)))
    passed = np.result_type(*{each.spec.passed for each in nodes})
    is_checked = passed.kind == "f" and any(is_wide(each.spec.passed) for each in nodes)
    result = Node.of(Stack(axis, placements, spans, passed, labels, is_checked), *nodes)
    packings = packing.declared(result.spec)
    for node, name, span in zip(nodes, names, spans, strict=True):
        kept = packings[span.start : span.stop] if letter == CHANNEL else packings
        if origin(node).options.unpack is None and kept != packing.declared(node.spec):
            packing.check_unpacked(node.spec, f"{name}, which is not packed like the others,")
    return result


def _without(spec: ImageSpec, letter: str) -> list[tuple[str, int]]:
    return sorted(pair for pair in zip(spec.axes, spec.shape, strict=True) if pair[0] != letter)

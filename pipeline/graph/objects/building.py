"""Adding the steps on objects to a graph."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.backends.objects.basins import Search
from pipeline.backends.objects.space import Space
from pipeline.core.content import Channel, Content
from pipeline.core.spec import ImageSpec
from pipeline.errors import InvalidValueError
from pipeline.graph import calc, metadata
from pipeline.graph.node import Node, Op
from pipeline.graph.objects import inputs, rules, sizes
from pipeline.graph.objects.distance import Distance
from pipeline.graph.objects.inputs import MASK
from pipeline.graph.objects.pieces import Objects
from pipeline.steps import objects as steps
from pipeline.steps import with_letters
from pipeline.steps.arithmetic import Calc
from pipeline.steps.step import CURRENT
from pipeline.steps.weights import MOST_WEIGHTS

_MASK = Channel(MASK, "mask", is_filtered=True, is_thresholded=True)


def build(given: steps.ObjectStep, image: Node, others: Mapping[str, Node]) -> Node:
    step: Any = with_letters(given, (spec := image.spec).axis_names)
    space = sizes.space_along(spec, step.filtered(spec.axes))
    if isinstance(step, steps.RemoveSmall):
        return _keeping_holes(_remove_small(step, image, space), image)
    mask = inputs.as_mask(image, step.kind, takes_labels=isinstance(step, steps.Distance))
    if isinstance(step, steps.FillHoles):
        op = Objects(rules.HoleFilling(space, MASK, step.connectivity))
        return _keeping_holes(_node(op, mask, spec, _MASK, "threshold"), image)
    if isinstance(step, steps.Distance):
        distance = _distance(sizes.Scale.of(spec, space), spec)
        channel = Channel(np.dtype("float32"), is_filtered=True, is_exact=False)
        return _keeping_holes(_node(distance, mask, spec, channel, "unknown"), image)
    labels = Channel(np.dtype(step.dtype), "labels", is_filtered=True)
    if isinstance(step, steps.Label):
        op = Objects(rules.Labelling(space, labels.dtype, step.connectivity))
        return _node(op, mask, spec, labels, "unknown")
    distance = dataclasses.replace(_distance(sizes.Scale.of(spec, space), spec), unit=1.0)
    op = Objects(rules.Watershed(space, labels.dtype, 0, _search(step, spec, space, distance)))
    return _node(op, Node.of(distance, mask), spec, labels, "unknown")


def _remove_small(step: steps.RemoveSmall, image: Node, space: Space) -> Node:
    spec = image.spec
    least = rules.least_pixels(sizes.size_in_pixels(step, step.min_size, spec, space))
    if not inputs.is_labels(spec):
        op = Objects(rules.SmallInMask(space, MASK, step.connectivity, least))
        mask = inputs.as_mask(image, step.kind, takes_labels=True)
        return _node(op, mask, spec, _MASK, "threshold")
    labels = inputs.as_labels(image)
    channel = Channel(labels.spec.passed, "labels", is_filtered=True)
    op = Objects(rules.SmallInLabels(space, channel.dtype, 0, least))
    return _node(op, labels, spec, channel, "selection")


def _distance(scale: sizes.Scale, spec: ImageSpec) -> Distance:
    """The sums are in units of the shortest side, so that those of square pixels are integers."""
    unit = min(scale.sizes.values())
    return Distance(spec.shape, {a: size / unit for a, size in reversed(scale.sizes.items())}, unit)


def _search(step: steps.Split, spec: ImageSpec, space: Space, distance: Distance) -> Search:
    radii, every = sizes.radii_in_pixels(step, "min_distance", spec, space), range(len(spec.shape))
    by_axis = ([each.get(axis, 0.0) for axis in every] for each in (radii, distance.sizes))
    search = Search(*(space.padded(each, 0.0) for each in by_axis))
    if (pixels := math.prod(2 * reach + 1 for reach in search.reach)) > MOST_WEIGHTS:
        raise InvalidValueError(
            f"min_distance reaches over {pixels:,} pixels, and the limit is {MOST_WEIGHTS:,}. Give "
            "a smaller one, or bin the image first."
        )
    return search


def _node(op: Op, source: Node, spec: ImageSpec, channel: Channel, effect: str) -> Node:
    """The result lies where the image `spec` does, and has new values and no holes."""
    spec = dataclasses.replace(
        spec,
        dtype=channel.dtype,
        content=Content(channel.dtype, (channel,) * len(spec.content.channels)),
        nodata=None,
        holes=None,
        valid=None,
        unrounded=None,
        metadata=dataclasses.replace(spec.metadata, nodata=None, alpha=None),
    )
    return Node(op, (source,), metadata.after_values(spec, effect))


def _keeping_holes(result: Node, image: Node) -> Node:
    """The holes have counted as background. Unless 0 marks them, they become holes again."""
    holes = image.spec.holes
    if not holes or (holes == (0, False, None) and image.spec.unrounded is None):
        return result
    return calc.build(
        Calc("where(given == given, image)"), result, {CURRENT: result, "given": image}
    )

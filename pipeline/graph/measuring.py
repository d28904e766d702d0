"""The pixels that `stats` and `histogram` measure: those that `compute` would give."""

import numpy as np

from pipeline.core.axes import CHANNEL
from pipeline.core.dtypes import working_float
from pipeline.graph.building import finished, with_steps
from pipeline.graph.metadata import packing
from pipeline.graph.node import Node
from pipeline.graph.read import origin
from pipeline.graph.statistics import Population
from pipeline.steps.arithmetic import Calc
from pipeline.steps.selection import Crop


def check_unpacked(image: Node, name: str) -> None:
    """Refuse packed values, unless the user has said whether to unpack them."""
    if origin(image).options.unpack is None:
        packing.check_unpacked(image.spec, name)


def as_measured(image: Node, per: str) -> tuple[Node, Population]:
    """A finished graph in which every hole is NaN or a nodata value, and what its pixels are."""
    check_unpacked(image, "the image")
    if (alpha := image.spec.alpha) and CHANNEL not in per:  # It is not pooled with the colours.
        colours = ",".join(f":{alpha}" if a == CHANNEL else ":" for a in image.spec.axes)
        image = with_steps(image, [Crop(colours)])
    spec, node = image.spec, finished(image)
    if spec.holes and (spec.holes.masked or spec.holes.alpha):  # An integer could not mark them.
        is_whole = spec.dtype.kind == "f" or all(each.is_exact for each in spec.content.channels)
        limits = None if is_whole else np.iinfo(spec.dtype)
        text = f"clip(rint(image), {limits.min}, {limits.max})" if limits else "image"
        node = finished(with_steps(image, [Calc(text)]), working_float(spec.dtype))
    axes = tuple(map(spec.axes.index, per))
    return node, Population(spec.shape, axes, node.spec.dtype, spec.dtype, node.spec.nodata)

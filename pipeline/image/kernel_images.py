"""Reading an image whole, to serve as the weights or the PSF of a step."""

import math
from typing import Any

import numpy as np

from pipeline import graph
from pipeline.core.holes import as_floats
from pipeline.errors import InvalidValueError
from pipeline.execution.computing import compute
from pipeline.execution.planning import RunOptions
from pipeline.formats import open_source
from pipeline.graph import OpenOptions
from pipeline.image.base import ImageBase
from pipeline.steps.weights import KernelImage, check_count

_USUAL_AXES = "tczyx"


def read(given: Any, name: str) -> KernelImage:
    """`given` is an `Image`, or anything that `pl.open` takes. Its holes become NaN."""
    if isinstance(given, ImageBase):
        node, has_axes = given._node, True
    else:
        source = open_source(given)
        has_axes = bool(source.metadata.names)
        axes = None if has_axes else _USUAL_AXES[-len(source.shape) :]
        node = graph.opened(source, OpenOptions(axes))
    if found := graph.origin(node).source.collection:
        raise InvalidValueError(
            f"{name} is a {found.kind} of images. Name one, as in {found.folder / found.images[0]}"
        )
    check_count(math.prod(node.spec.shape), name)
    node = graph.finished(node)
    on_gpu = any(graph.origin(each).source.on_gpu for each in node.sources)
    pixels, _ = compute(node, None, RunOptions("gpu" if on_gpu else "cpu"), every_gpu=False)
    spec = node.spec
    values = np.ma.filled(as_floats(pixels, spec.nodata or None), np.nan)
    return KernelImage(values, spec.axes if has_axes else "", spec.spacing, spec.channels)

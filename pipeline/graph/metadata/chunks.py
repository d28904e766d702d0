"""The chunks that an output inherits once the image has a new shape."""

import dataclasses
import math

from pipeline.core.axes import CHANNEL, SPACE
from pipeline.core.spec import ImageSpec
from pipeline.storage.layout import default_chunks, fitted

_ENOUGH = 2**20  # pixels in a chunk


def refitted(spec: ImageSpec, source: ImageSpec) -> ImageSpec:
    """Fit the chunks to the shape of `spec`, and widen those that have become small.

    They regain the size that they had in `source`. If they were small only because it was, they
    grow further.
    """
    if not (spec.layout and source.layout):
        return spec
    old = dict(zip(source.axes, source.layout.chunks, strict=True))
    space = [axis for axis, letter in enumerate(spec.axes) if letter in SPACE]
    was_cut_short = any(old.get(a, 0) >= source.length(a) < spec.length(a) for a in SPACE)
    wanted = _ENOUGH if was_cut_short else min(math.prod(old.values()), _ENOUGH)
    chunks, usual = (
        list(fitted(spec.layout, spec.shape).chunks),
        default_chunks(spec.shape, spec.axes),
    )
    if spec.axes[-1] == CHANNEL and old.get(CHANNEL, 1) >= source.length(CHANNEL):
        chunks[-1] = max(chunks[-1], usual[-1])  # interleaved channels stay together
    while 2 * math.prod(chunks) <= wanted and (short := [a for a in space if chunks[a] < usual[a]]):
        axis = min(short, key=lambda axis: chunks[axis] / usual[axis])
        chunks[axis] = min(2 * chunks[axis], spec.shape[axis])
    layout = dataclasses.replace(spec.layout, chunks=tuple(chunks))
    return dataclasses.replace(spec, layout=fitted(layout, spec.shape))


def capped(spec: ImageSpec) -> ImageSpec:
    """Replace chunks that are larger than usual, for an op that needs much memory per pixel."""
    usual = default_chunks(spec.shape, spec.axes)
    if not spec.layout or math.prod(spec.layout.unit) <= math.prod(usual):
        return spec
    chunks = tuple(map(min, spec.layout.chunks, usual))
    layout = dataclasses.replace(spec.layout, chunks=chunks, shards=None)
    return dataclasses.replace(spec, layout=layout)

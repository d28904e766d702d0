"""Any part of an image's result, from a block that holds the part's halo.

Boxes here count from the image's corner. Along a periodic axis they run on past its ends, where
the image repeats.
"""

import itertools

from pipeline.backends.blocks import Counts, Device, filter_block
from pipeline.dtypes import Array, namespace
from pipeline.geometry import (
    Box,
    cells,
    cut_at_multiples,
    folded,
    shape_of,
    slices,
    within,
)
from pipeline.stages import Chain, with_halo


def filter_part(
    chain: Chain, block: Array, held: Box, part: Box, device: Device, *, count: bool
) -> tuple[Array, Counts]:
    """The result in `part`, as a new array. `block` holds the pixels of the box `held`."""
    around = chain.around(part)
    pixels = gather(block, held, around)

    def through(last: int, box: Box) -> tuple[Array, Counts]:
        stage, axes = chain.stages[last], range(len(box))
        periodic = [stage.periodic(axis) for axis in axes]
        # A stage that does not wrap must meet the image's edge, so it takes each repeat by itself.
        spans = (
            [span] if wraps else cut_at_multiples(span, length)
            for span, length, wraps in zip(box, chain.shape, periodic, strict=True)
        )
        result, counts = None, []
        for segment in itertools.product(*spans):
            need = tuple(map(with_halo, segment, map(stage.halo, axes), chain.shape, periodic))
            c = stage.channel_axis
            values, own = filter_block(
                stage,
                through(last - 1, need)[0] if last else pixels[slices(within(need, around))],
                device,
                want=within(segment, need),
                first_channel=0 if c is None else need[c].start % chain.shape[c],
                count=count and stage is chain.stages[-1],
            )
            if segment == box:
                return values, own
            if result is None:
                result = namespace(values).empty(shape_of(box), values.dtype)
            result[slices(within(segment, box))] = values
            counts.append(own)
        return result, Counts.total(counts)

    return through(len(chain.stages) - 1, part)


def gather(block: Array, held: Box, box: Box) -> Array:
    """The pixels of `box`. It may stick out of `held` along an axis that is held whole."""
    outside = [b.start < h.start or b.stop > h.stop for b, h in zip(box, held, strict=True)]
    box, shape = within(box, held), shape_of(held)
    if not any(outside):
        return block[slices(box)]
    result = namespace(block).empty(shape_of(box), block.dtype)
    for cell in cells(box, shape):
        result[slices(within(cell, box))] = block[slices(folded(cell, shape))]
    return result

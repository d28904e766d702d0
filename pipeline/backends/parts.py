"""Compute any part of an image's result from a block that holds the part and its halo.

Boxes here are in image coordinates. Along a periodic axis they can extend past the image's ends,
where the image repeats.
"""

import itertools
from dataclasses import dataclass

from pipeline.backends.blocks import Device, filter_block
from pipeline.backends.losses import Counts
from pipeline.core.chain import Chain, with_halo
from pipeline.core.dtypes import Array, namespace
from pipeline.core.geometry import (
    Box,
    cells,
    cut_at_multiples,
    folded,
    shape_of,
    slices,
    whole,
    with_edges_outside,
    within,
)


def filter_part(
    chain: Chain, block: Array, held: Box, part: Box, device: Device, *, count: bool
) -> tuple[Array, Counts]:
    """Return the result in `part` as a new array. `block` holds the pixels of the box `held`."""
    around = chain.around(part)
    run = _Run(chain, gather(block, held, around), around, device, count)
    return run.through(len(chain.stages) - 1, part)


@dataclass(frozen=True)
class _Run:
    chain: Chain
    pixels: Array
    held: Box
    device: Device
    count: bool

    def through(self, last: int, box: Box) -> tuple[Array, Counts]:
        """Return the result in `box` of the stages up to and including `last`."""
        stage, shape = self.chain.stages[last], self.chain.shape
        periodic = [stage.periodic(axis) for axis in range(len(box))]
        halo = [stage.halo(axis) for axis in range(len(box))]
        mixed = [bool(stage.sweeps and stage.sweeps.mixes_modes(a)) for a in range(len(box))]
        mixed = [mixes and wraps for mixes, wraps in zip(mixed, periodic, strict=True)]
        # A stage that must see the image's edges handles each periodic repeat separately.
        spans = (
            [span] if wraps and not mixes else cut_at_multiples(span, length)
            for span, length, wraps, mixes in zip(box, shape, periodic, mixed, strict=True)
        )
        result, counts, c = None, [], stage.channel_axis
        for segment in itertools.product(*spans):
            need = tuple(map(with_halo, segment, halo, shape, periodic))
            block = (
                self.through(last - 1, need)[0] if last else gather(self.pixels, self.held, need)
            )
            want = within(segment, need)
            if any(mixed):
                turned, want = with_edges_outside(segment, need, shape, mixed)
                block = gather(block, whole(block.shape), turned)
            values, own = filter_block(
                stage,
                block,
                self.device,
                want=want,
                first_channel=0 if c is None else need[c].start % shape[c],
                count=self.count and stage is self.chain.stages[-1],
            )
            if segment == box:
                return values, own
            if result is None:
                result = namespace(values).empty(shape_of(box), values.dtype)
            result[slices(within(segment, box))] = values
            counts.append(own)
        return result, Counts.total(counts)


def gather(block: Array, held: Box, box: Box) -> Array:
    """Return the pixels of `box`, which may wrap around any axis that `held` covers entirely."""
    outside = [b.start < h.start or b.stop > h.stop for b, h in zip(box, held, strict=True)]
    box, shape = within(box, held), shape_of(held)
    if not any(outside):
        return block[slices(box)]
    result = namespace(block).empty(shape_of(box), block.dtype)
    for cell in cells(box, shape):
        result[slices(within(cell, box))] = block[slices(folded(cell, shape))]
    return result

"""The result where the input holds nothing but its fill value, at no cost for each pixel."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.backends import Device, filter_part
from pipeline.core.chain import Chain
from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box, whole
from pipeline.core.primitives import Function, Sweeps


@dataclass(frozen=True)
class Blank:
    """The result of a blank image differs from pixel to pixel only within a halo of the edges.

    So that of one with just its edges and a pixel between them stands for it, bit for bit.
    """

    chain: Chain
    pixels: Array

    @classmethod
    def of(cls, chain: Chain, fill: Any, device: Device) -> "Blank | None":
        """None if such regions have to be filtered like any other."""
        if not is_predictable(chain):
            return None
        lengths = [min(n, 2 * h + 1) for n, h in zip(chain.shape, chain.halo, strict=True)]
        if any(primitive.channels is not None for primitive in chain.primitives):
            axis = chain.stages[0].channel_axis
            assert axis is not None
            lengths[axis] = chain.shape[axis]
        small = dataclasses.replace(chain, shape=tuple(lengths))
        box, image = whole(small.shape), np.full(small.shape, fill, chain.source)
        pixels, counts = filter_part(small, image, box, box, device, count=True)
        return None if any(counts) else cls(chain, pixels)  # the report must count every pixel

    def within(self, box: Box) -> Array:
        pixels = self.distinct(box)
        for axis in reversed(range(len(box))):
            places = self._places(axis, np.arange(box[axis].start, box[axis].stop))
            pixels = pixels.take(places - places[0], axis)
        return pixels

    def distinct(self, box: Box) -> Array:
        """The few pixels that those of `box` are copies of."""
        ends = (self._places(axis, np.array([s[0], s[-1]])) for axis, s in enumerate(box))
        return self.pixels[tuple(slice(first, last + 1) for first, last in ends)]

    def _places(self, axis: int, indices: Array) -> Array:
        length, halo = self.chain.shape[axis], self.chain.halo[axis]
        if self.pixels.shape[axis] == length:
            return indices
        return np.minimum(indices, halo) + np.maximum(indices - (length - 1 - halo), 0)


def is_predictable(chain: Chain) -> bool:
    return not any(isinstance(primitive, Function | Sweeps) for primitive in chain.primitives)

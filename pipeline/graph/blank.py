"""The pixels of a region for which the store has no chunks, found without filtering them."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import Box, Shape, shape_of


@dataclass(frozen=True)
class Blank:
    """An image that differs from pixel to pixel only within `halo` of its edges.

    A filtered constant is such an image. `pixels` holds just those edges and one pixel between
    them, which stands for the whole interior.
    """

    pixels: Array
    shape: Shape
    halo: Shape
    crops: tuple[Callable[[Box], Box], ...] = ()  # each takes a box back to the uncropped image

    @classmethod
    def constant(cls, value: Any, dtype: DType, shape: Shape) -> "Blank":
        return cls(np.full((1,) * len(shape), value, dtype), shape, (0,) * len(shape))

    @property
    def value(self) -> Any:
        """The value of every pixel, or None if they differ."""
        bits = self.pixels.view(f"u{self.pixels.itemsize}")
        return self.pixels.flat[0] if bits.min() == bits.max() else None

    def cropped(self, uncrop: Callable[[Box], Box]) -> "Blank":
        return dataclasses.replace(self, crops=(uncrop, *self.crops))

    def within(self, box: Box) -> Array:
        """The pixels of `box`."""
        pixels = self.distinct(box)
        for axis, span in reversed(list(enumerate(self._uncropped(box)))):
            places = self._places(axis, np.arange(span.start, span.stop))
            pixels = pixels.take(places - places[0], axis)
        return pixels.reshape(shape_of(box))

    def distinct(self, box: Box) -> Array:
        """The few pixels that those of `box` are copies of."""
        spans = enumerate(self._uncropped(box))
        ends = (self._places(axis, np.array([span[0], span[-1]])) for axis, span in spans)
        return self.pixels[tuple(slice(first, last + 1) for first, last in ends)]

    def _uncropped(self, box: Box) -> Box:
        for uncrop in self.crops:
            box = uncrop(box)
        return box

    def _places(self, axis: int, indices: Array) -> Array:
        length, halo = self.shape[axis], self.halo[axis]
        if self.pixels.shape[axis] == length:
            return indices
        return np.minimum(indices, halo) + np.maximum(indices - (length - 1 - halo), 0)

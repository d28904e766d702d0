"""The blocks along one axis that a user's function is called on."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.core.dtypes import Array
from pipeline.core.geometry import ceil_div


class Window(NamedTuple):
    seen: range  # what the function gets; it passes the image's end only if the image is shorter
    used: range  # the part of the function's result that is wanted
    weights: Array | None = None  # for `used`, if a neighbour overlaps it


@dataclass(frozen=True)
class BlockGrid:
    """With a `size`, the blocks lie at fixed places, so the tiles cannot change the result.

    The last block is moved back to end with the image. The function therefore sees the image's true
    edges, and no padding. Without a `size`, a block is whatever is wanted with its halo.
    """

    length: int
    halo: int = 0
    size: int | None = None
    blend: int = 0  # the overlap of two blocks' results, beyond their halos

    @property
    def stride(self) -> int:
        return (self.size or 0) - 2 * self.halo - self.blend

    @property
    def count(self) -> int:
        return ceil_div(max(self.length - self.size, 0), self.stride) + 1 if self.size else 1

    def seen(self, wanted: range) -> range:
        """The pixels of the image that the blocks for `wanted` hold."""
        if self.size is None:
            return range(
                max(wanted.start - self.halo, 0), min(wanted.stop + self.halo, self.length)
            )
        numbers = self._numbers(wanted)
        last = self._start(numbers.stop - 1)
        return range(self._start(numbers.start), min(last + self.size, self.length))

    def windows(self, wanted: range) -> list[Window]:
        if self.size is None:
            return [Window(self.seen(wanted), wanted)]
        found = []
        for number in self._numbers(wanted):
            is_first, is_last = number == 0, number == self.count - 1
            low = 0 if is_first else number * self.stride + self.halo
            high = self.length if is_last else (number + 1) * self.stride + self.halo + self.blend
            used, weights = range(max(low, wanted.start), min(high, wanted.stop)), None
            if self.blend:  # The two ramps of an overlap add up to 1.
                centres = np.arange(used.start, used.stop) + 0.5
                rising = 1 if is_first else np.minimum((centres - low) / self.blend, 1)
                falling = 1 if is_last else np.minimum((high - centres) / self.blend, 1)
                weights = np.ones(len(used)) * rising * falling
            found.append(
                Window(range(start := self._start(number), start + self.size), used, weights)
            )
        return found

    def _start(self, number: int) -> int:
        return max(min(number * self.stride, self.length - (self.size or 0)), 0)

    def _numbers(self, wanted: range) -> range:
        """The blocks whose results reach into `wanted`."""
        ends = wanted.start - self.halo - self.blend, wanted.stop - 1 - self.halo
        first, last = (min(max(end // self.stride, 0), self.count - 1) for end in ends)
        return range(first, last + 1)

"""Treat transparent pixels as holes.

Steps filter each channel separately, so they cannot look at alpha. A stage before them sees all the
channels, and writes NaN into the colour channels wherever alpha is 0.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from pipeline.core.chain import Stage
from pipeline.core.dtypes import Array, DType, namespace
from pipeline.core.primitives import Function, Primitive


class _AlphaFunction(Function):
    """A function from this module, as opposed to one that the user passed to `Image.map`."""


def has_alpha_holes(primitives: Iterable[Primitive]) -> bool:
    return any(isinstance(primitive, _AlphaFunction) for primitive in primitives)


@dataclass(frozen=True)
class Alpha:
    axis: int
    count: int  # number of channels
    index: int  # index of the alpha channel
    colours: tuple[int, ...]  # the channels that steps filter; the others keep their values

    def to_holes(self, work: DType) -> Stage:
        """Return the stage that turns each transparent pixel into a hole."""
        function = _AlphaFunction(self._hide_transparent, {self.axis: self.count}, None)
        return Stage((function,), work, work, self.axis)

    def from_holes(self, work: DType) -> Stage:
        """Return the stage that makes holes transparent, for a result with no nodata value."""
        function = _AlphaFunction(self._make_transparent, {self.axis: self.count}, None)
        return Stage((function,), work, work, self.axis)

    def _hide_transparent(self, block: Array) -> Array:
        is_transparent = self._channel(block, self.index) == 0
        for colour in self.colours:
            values = self._channel(block, colour)
            values[...] = namespace(block).where(is_transparent, math.nan, values)
        return block

    def _make_transparent(self, block: Array) -> Array:
        alpha = self._channel(block, self.index)
        for colour in self.colours:
            alpha *= ~namespace(block).isnan(self._channel(block, colour))
        return block

    def _channel(self, block: Array, index: int) -> Array:
        return block[(slice(None),) * self.axis + (slice(index, index + 1),)]

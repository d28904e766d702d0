"""Transparent pixels as holes.

Steps take channels one by one, so a stage before them sees all channels and writes NaN into the
colours wherever alpha is 0.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from pipeline.core.chain import Stage
from pipeline.core.dtypes import Array, DType, namespace
from pipeline.core.primitives import Function, Primitive


class _AlphaFunction(Function):
    """One of ours, as opposed to a function that the user gave to `map`."""


def has_alpha_holes(primitives: Iterable[Primitive]) -> bool:
    return any(isinstance(primitive, _AlphaFunction) for primitive in primitives)


@dataclass(frozen=True)
class Alpha:
    axis: int
    count: int  # of the channels
    index: int  # of the alpha channel
    colours: tuple[int, ...]  # the channels that steps filter; the others keep their values

    def to_holes(self, work: DType) -> Stage:
        """The stage that makes a hole of each transparent pixel."""
        function = _AlphaFunction(self._hide_transparent, {self.axis: self.count}, None)
        return Stage((function,), work, work, self.axis)

    def from_holes(self, work: DType) -> Stage:
        """The stage that makes each hole transparent, for a result with no other mark for one."""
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

"""Give a step's windows the edge mode of each axis, although a `Window` has only one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.core.primitives import Extended, Mode, Primitive, Window


class Edges(NamedTuple):
    """How a step extends the image beyond its edges."""

    modes: Mapping[int, Mode]  # by the index of each filtered axis
    cval: float

    def main_mode(self, shape: Sequence[int]) -> Mode:
        """Return the mode that the kernel of a window with this shape applies itself.

        It is "constant" if any axis has that, so that `Extended` only ever repeats pixels.
        """
        modes = [mode for axis, mode in self.modes.items() if shape[axis] > 1]
        modes = modes or list(self.modes.values())
        return "constant" if "constant" in modes else modes[-1]

    def others(self, shape: Sequence[int]) -> dict[int, Mode]:
        """Return the modes that differ from the main one, for the axes along which it is long."""
        main = self.main_mode(shape)
        return {axis: m for axis, m in self.modes.items() if shape[axis] > 1 and m != main}

    def extended(self, primitive: Primitive, shape: Sequence[int]) -> Primitive:
        """Add the other modes to a primitive that reads a window of this shape in the main mode."""
        others = self.others(shape)
        return Extended(primitive, others) if others else primitive

    def window(
        self,
        kind: Callable[..., Window],
        window: NDArray[np.bool_],
        before: tuple[int, ...],
        *fields: Any,
    ) -> Primitive:
        """Return a window primitive with these edges. `fields` are those that `kind` adds."""
        mode = self.main_mode(window.shape)
        return self.extended(kind(window, before, mode, self.cval, *fields), window.shape)

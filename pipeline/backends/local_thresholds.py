"""Compare each pixel with a threshold from the mean and the standard deviation of its window.

The sums are separable and in float64. They never subtract a value that has left the window, so a
NaN or an outlier affects only the windows that hold it. The order in which they add depends only
on a pixel's place in the whole image, so tiles change no bit.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pipeline.backends.blocks import Device
from pipeline.backends.stacks import Stack, StackFilter
from pipeline.core.dtypes import Array, is_cupy
from pipeline.core.geometry import Shape


@dataclass(frozen=True, eq=False)
class LocalThreshold(StackFilter):
    """The threshold is m (1 + k (s / r - 1)) - offset for Sauvola, and else m - k s - offset.

    Its parameter is r. With `has_holes`, a NaN is left out of the windows, and stays NaN.
    """

    taps: Shape
    is_sauvola: bool
    k: float
    offset: float
    has_holes: bool
    has_exact_sums: bool

    @property
    def reach(self) -> Shape:
        return tuple(taps // 2 for taps in self.taps)

    @property
    def effort(self) -> float:
        return 2 + min(sum(self.taps) / 64, 6)

    @property
    def is_reproducible(self) -> bool:
        return self.has_exact_sums

    @property
    def moments(self) -> int:
        """How many sums a window needs: of the values and their squares, and perhaps a count."""
        return 2 + self.has_holes

    @property
    def rounding(self) -> float:
        """The most relative error of the sums. A difference that is below it counts as none.

        Otherwise, rounding errors would decide whether a flat region is above its own mean.
        """
        return 0.0 if self.has_exact_sums else 2 * math.ulp(1) * (sum(self.taps) + 1)

    def outside(self, cval: float, axis: int) -> Array:
        """Return the moments beyond the edge, once they are summed along the axes before `axis`."""
        if self.has_holes and math.isnan(cval):
            return np.zeros(3)
        return np.array([cval, cval * cval, 1][: self.moments]) * math.prod(self.taps[:axis])

    def shifted(self, error: float) -> Self:
        return replace(self, offset=self.offset + error)

    def scratch(self, device: Device) -> int:
        return 8 * self.moments * (3 if device == "cpu" else min(len(self.taps), 2))

    def run(self, stack: Stack, values: Array) -> Array:
        if is_cupy(stack.pixels):
            from pipeline.backends.cuda import local_thresholds as on_gpu

            return on_gpu.run(self, stack, values)
        from pipeline.backends.cpu import local_thresholds as on_cpu

        return on_cpu.run(self, stack, values)

"""The parts of a wide blur that go between pixels and cells, on a CPU or on a GPU."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pipeline.backends import banded
from pipeline.backends.coarse.axis import CoarseAxis
from pipeline.backends.coarse.splines import Line
from pipeline.core.dtypes import FLOAT64, Array, DType, namespace, on_host
from pipeline.core.geometry import Box, Shape, shape_of, size_of
from pipeline.core.primitives import Correlation

# The most that the errors of one axis's weights may add up to. The errors cancel on a constant, so
# a pixel's is at most half of this times the range of the values, and about a tenth at an edge.
_MISFIT = 1.1e-5
_LEAST_WEIGHT = 1 / 30  # A derivative's weights add up to less, and so must their errors.


class Patch(NamedTuple):
    """What some pixels add to the cells in `box`. The sums have a first axis for the layers."""

    box: Box
    sums: Array


@dataclass(frozen=True, eq=False)
class Blur:
    """A separable correlation. With holes, which are NaN, it is a mean of the valid pixels."""

    axes: Mapping[int, CoarseAxis]
    cval: float
    has_holes: bool
    work: DType

    @classmethod
    def of(
        cls, lines: Sequence[Correlation], shape: Shape, work: DType, has_holes: bool, gain: float
    ) -> "Blur | None":
        """None if cells cannot stand for these 1-D passes, whose errors grow by `gain` later on."""
        constants = {line.cval for line in lines if line.mode == "constant"} or {0.0}
        cval, are_means = constants.pop(), all(line.is_average for line in lines)
        if constants or not math.isfinite(cval) or ((has_holes or cval) and not are_means):
            return None
        axes = {}
        for each in lines:
            (axis,), total = each.reach, float(np.abs(each.weights).sum())
            if not (each.is_average or total <= 1):
                return None
            allowed = _MISFIT * min(total / _LEAST_WEIGHT, 1) / gain
            line = Line(each.weights.ravel(), each.before[axis])
            axes[axis] = CoarseAxis.of(shape[axis], line, each.mode, allowed)
        return cls(axes, cval, has_holes, work)

    @property
    def layers(self) -> int:
        """A grid has a layer for the pixels, and one for their validity if there are holes."""
        return 1 + self.has_holes

    @property
    def shrinking(self) -> float:
        """The number of pixels for each cell."""
        return math.prod(axis.length / axis.size for axis in self.axes.values())

    @cached_property
    def coarse_axes(self) -> tuple[int, ...]:
        """In the order of reducing. The one that meets every pixel runs across rows, not along."""
        axes = sorted(a for a, axis in self.axes.items() if axis.intervals)
        return *axes[-2:], *axes[-3::-1]

    def cells(self, box: Box) -> Box:
        return tuple(self.axes[a].cells(s) if a in self.axes else s for a, s in enumerate(box))

    def around(self, box: Box) -> Box:
        """The pixels that the result in `box` depends on."""
        return tuple(self.axes[a].around(s) if a in self.axes else s for a, s in enumerate(box))

    def reduced(self, pixels: Array, box: Box) -> Patch:
        """The sums are on the host. In float64, the order of adding patches hardly matters."""
        layers = []
        for reading in ("valid values", "validity") if self.has_holes else ("values",):
            sums = pixels
            for axis in self.coarse_axes:
                band = self.axes[axis].reducing(box[axis])
                sums = banded.multiply(band, sums, axis, FLOAT64, reading)
                reading = "values"
            layers.append(on_host(sums))
        return Patch(self.cells(box), np.stack(layers))

    def interpolated(self, cells: Array, box: Box, pixels: Array) -> Array:
        """The result in `box`, from its filtered cells. The input's `pixels` show the holes."""
        xp, layers = namespace(cells), []
        for values in cells.astype(self.work):
            for axis in reversed(self.coarse_axes):
                band = self.axes[axis].interpolating(box[axis])
                values = banded.multiply(band, values, axis, self.work)
            layers.append(values)
        result, *weights = layers
        if weights:
            with np.errstate(all="ignore"):
                result /= weights[0]
            xp.copyto(result, pixels, where=xp.isnan(pixels))
        return result

    def scratch(self, box: Box, itemsize: int) -> int:
        """The bytes of the arrays between the pixels in `box` and their cells, and of those."""
        shape, cells, size = list(shape_of(box)), self.cells(box), 0
        for axis in self.coarse_axes:
            shape[axis] = len(cells[axis])
            size += math.prod(shape)
        return itemsize * (size + self.layers * size_of(cells))

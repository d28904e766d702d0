"""The op for `normalize` and the automatic thresholds: arithmetic with a statistic of the image."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from pipeline.backends import Counts, Device
from pipeline.core.content import Channel
from pipeline.core.dtypes import Array, DType, namespace, working_float
from pipeline.core.expressions import Call, Name
from pipeline.core.geometry import Box, size_of
from pipeline.core.spec import ImageSpec
from pipeline.errors import RunError
from pipeline.graph import finding, statistics
from pipeline.graph.calc import Kernel
from pipeline.graph.filter import chosen_channels
from pipeline.graph.finding import Finder
from pipeline.graph.holes import with_nan_holes
from pipeline.graph.node import Node
from pipeline.steps.pointwise import Normalize, Threshold

_PIXEL, _LOW, _RANGE = Name("image"), Name("low"), Name("range")
_ABOVE = Call("greater", (_PIXEL, _LOW))
_SCALED = Call("divide", (Call("subtract", (_PIXEL, _LOW)), _RANGE))


@dataclass(frozen=True, eq=False)
class ByStatistic(Finder):
    """Each value is a threshold, or a low and a high percentile."""

    kernel: Kernel

    def with_value(self, value: Any) -> Self:
        if self.kernel.tree == _SCALED and np.isinf(np.array(value, float)).any():
            raise RunError(
                f"{self.label}: a percentile is infinite. Leave out such pixels first, as with "
                "where:mask=isfinite(image)."
            )
        return super().with_value(value)

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        return self.kernel.infer(inputs[0], inputs)

    def required(self, box: Box) -> tuple[Box, ...]:
        return (box,)

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        (pixels,), dtype, own = inputs, self.kernel.operands[_LOW].dtype, self.values_in(box)
        if self.kernel.tree == _ABOVE:
            tables = [_rounded_down(own, dtype)]
        else:
            low, high = own[..., 0], own[..., 1]
            tables = [low.astype(dtype), np.where(high > low, high - low, 1).astype(dtype)]
        arrays = [namespace(pixels).asarray(self.per.arranged(each)) for each in tables]
        return self.kernel.run(box, [pixels, *arrays]), Counts()

    def memory(self, box: Box, device: Device) -> int:
        return size_of(box) * self.kernel.passed.itemsize


def _rounded_down(values: Array, dtype: DType) -> Array:
    """A pixel of `dtype` is above the result exactly if it is above the float64 value."""
    if dtype.kind != "f":
        return np.asarray(np.floor(values)).astype(dtype)
    near = values.astype(dtype)
    return np.where(near > values, np.nextafter(near, dtype.type(-np.inf)), near)


def build(step: Normalize | Threshold, image: Node, others: Mapping[str, Node]) -> Node:
    spec, chosen = (image := with_nan_holes(image)).spec, chosen_channels(step, image.spec)
    per = finding.groups_of(finding.letters_of(step.per, spec), spec, chosen)
    channel = finding.measurements(spec, chosen, "have no such statistic")
    group = finding.population_of(spec, per.axes)
    statistic: statistics.AutoThreshold | statistics.Percentiles
    if isinstance(step, Normalize):
        tree, statistic = _SCALED, statistics.Percentiles(group, (step.low, step.high))
        constants = dict.fromkeys((_LOW, _RANGE), Channel(working_float(spec.passed)))
    else:
        tree, statistic = _ABOVE, statistics.AutoThreshold(group, str(step.value))
        constants = {_LOW: channel._replace(dtype=spec.passed, kind="intensity")}
    kernel = Kernel.of(tree, {_PIXEL: spec}, spec.axes, chosen, constants)
    return Node.of(ByStatistic(kernel, statistic=statistic, per=per, label=str(step)), image)

"""The op for `normalize` and the automatic thresholds: arithmetic with a statistic of the image."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.backends import Counts, Device
from pipeline.core.axes import CHANNEL
from pipeline.core.content import Channel
from pipeline.core.dtypes import Array, DType, namespace, working_float
from pipeline.core.expressions import Call, Name
from pipeline.core.geometry import Box, size_of
from pipeline.core.spec import ImageSpec
from pipeline.errors import InvalidValueError, RunError
from pipeline.graph import results, statistics
from pipeline.graph.calc import Kernel
from pipeline.graph.filter import chosen_channels
from pipeline.graph.holes import with_nan_holes
from pipeline.graph.node import Node, Op
from pipeline.graph.placement import Placement
from pipeline.graph.reduction import Reduction
from pipeline.steps.pointwise import Normalize, Threshold

_MOST_GROUPS = 100_000
_PIXEL, _LOW, _RANGE = Name("image"), Name("low"), Name("range")
_ABOVE = Call("greater", (_PIXEL, _LOW))
_SCALED = Call("divide", (Call("subtract", (_PIXEL, _LOW)), _RANGE))


@dataclass(frozen=True, eq=False)
class ByStatistic(Op):
    """`value` has a threshold, or a low and a high percentile, for each position along `per`."""

    kernel: Kernel
    statistic: statistics.AutoThreshold | statistics.Percentiles
    per: Placement
    label: str  # the step as text
    value: Array | None = None

    @property
    def reduction(self) -> Reduction | None:
        return self.statistic if self.value is None else None

    @property
    def takes_samples(self) -> bool:
        return self.value is not None

    def with_value(self, value: Any) -> "ByStatistic":
        value = np.array(value, float)
        if self.kernel.tree == _SCALED and np.isinf(value).any():
            raise RunError(
                f"{self.label}: a percentile is infinite. Leave out such pixels first, as with "
                "where:mask=isfinite(image)."
            )
        return dataclasses.replace(self, value=value)

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        return self.kernel.infer(inputs[0], inputs)

    def required(self, box: Box) -> tuple[Box, ...]:
        return (box,)

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        assert self.value is not None
        (pixels,), dtype = inputs, self.kernel.operands[_LOW].dtype
        own = self.value[*(slice(span.start, span.stop) for span in self.per.required(box)), ...]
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
    per = letters_of(step.per, spec)
    if chosen and CHANNEL not in per:
        raise InvalidValueError("per must include c, since the step leaves some channels out.")
    channels = [spec.content.channels[c] for c in chosen or range(len(spec.content.channels))]
    if (channel := results.merged(channels)).kind == "labels":
        raise InvalidValueError(
            "the values are labels, which have no such statistic. If they are measurements, give "
            "--categorical no (categorical=False in Python)."
        )
    # Only if every channel holds integers can they be counted as such.
    is_whole = spec.content.dtype.kind != "f" and results.merged(spec.content.channels).is_exact
    logical, axes = spec.content.dtype if is_whole else spec.passed, map(spec.axes.index, per)
    group = statistics.Population(spec.shape, tuple(axes), spec.passed, logical)
    statistic: statistics.AutoThreshold | statistics.Percentiles
    if isinstance(step, Normalize):
        tree, statistic = _SCALED, statistics.Percentiles(group, (step.low, step.high))
        constants = dict.fromkeys((_LOW, _RANGE), Channel(working_float(spec.passed)))
    else:
        tree, statistic = _ABOVE, statistics.AutoThreshold(group, str(step.value))
        constants = {_LOW: channel._replace(dtype=spec.passed, kind="intensity")}
    kernel = Kernel.of(tree, {_PIXEL: spec}, spec.axes, chosen, constants)
    groups = Placement(per, tuple(map(spec.length, per)), spec.axes)
    return Node.of(ByStatistic(kernel, statistic, groups, str(step)), image)


def letters_of(per: Any, spec: ImageSpec) -> str:
    """The axes that have a statistic for each position, given `per` as `read_per` returns it."""
    chosen = "" if per == "none" else spec.axis_names.letters(per, "per") if per else f"t{CHANNEL}"
    letters = "".join(letter for letter in spec.axes if letter in chosen)
    if (count := math.prod(map(spec.length, letters))) > _MOST_GROUPS:
        raise InvalidValueError(
            f"per={letters} gives {count:,} statistics, and the limit is {_MOST_GROUPS:,}. For a "
            "value for each pixel, use project."
        )
    return letters

"""The op for `astype`. After it, an image is as if it had been saved in that dtype and opened."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from pipeline.backends import Counts, Device
from pipeline.core.content import Channel, Content
from pipeline.core.dtypes import Array, supported
from pipeline.core.geometry import Box
from pipeline.core.holes import Nodata
from pipeline.core.spec import ImageSpec
from pipeline.graph import metadata, results
from pipeline.graph.filter import Filter
from pipeline.graph.holes import with_nan_holes
from pipeline.graph.node import Node, Op
from pipeline.steps.arithmetic import Astype


@dataclass(frozen=True, eq=False)
class Convert(Op):
    rounding: Filter
    ignores_holes: bool  # The input's mask or alpha still marks them, so they need no value.

    @property
    def takes_samples(self) -> bool:
        return not self.rounding.chain.stages[-1].has_labels

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        (source,) = inputs
        spec = metadata.after_rounding(self.rounding.infer(_carried(source, self.ignores_holes)))
        channels = (
            Channel(spec.dtype, each.kind, is_thresholded=each.is_thresholded)
            for each in spec.content.channels
        )
        holes, valid = (source.holes, source.valid) if self.ignores_holes else (None, None)
        if spec.holes and (spec.nodata is not None or spec.holes.alpha):
            holes = Nodata(spec.nodata, alpha=spec.holes.alpha)
        content = Content(spec.dtype, tuple(channels))
        return dataclasses.replace(spec, content=content, holes=holes, valid=valid, unrounded=None)

    def required(self, box: Box) -> tuple[Box, ...]:
        return self.rounding.required(box)

    def underlying(self, box: Box) -> tuple[Box, ...]:
        return (box,)

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        return self.rounding.apply(box, device, *inputs)

    def memory(self, box: Box, device: Device) -> int:
        return self.rounding.memory(box, device)


def _carried(spec: ImageSpec, ignores_holes: bool) -> ImageSpec:
    channels, nodata = spec.content.channels, results.nodata_of(spec)
    inputs = [] if ignores_holes else [spec]
    return results.computed(spec, inputs, channels, spec.passed, None, nodata=nodata)


def build(step: Astype, image: Node, others: Mapping[str, Node]) -> Node:
    holes, dtype = image.spec.holes, supported(step.dtype)
    has_no_value = holes and holes.value is None and not image.spec.content.has_new_holes
    ignores_holes = bool(has_no_value) and dtype.kind != "f"  # A float has NaN for them.
    image = image if ignores_holes else with_nan_holes(image)
    rounding = Filter.of(_carried(image.spec, ignores_holes), (), (), dtype)
    # The user has asked for the clipping, so it is not counted as a loss.
    return Node.of(Convert(dataclasses.replace(rounding, is_last=False), ignores_holes), image)

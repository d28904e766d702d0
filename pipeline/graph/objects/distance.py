"""The op for the distance transform along some axes. It needs whole lines along each of them."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pipeline.backends import Counts, Device
from pipeline.backends.objects import distance
from pipeline.core.dtypes import FLOAT32, Array
from pipeline.core.geometry import Box, Shape, size_of, slices, within
from pipeline.core.spec import ImageSpec
from pipeline.graph.objects.pieces import OnWholeImage


@dataclass(frozen=True, eq=False)
class Distance(OnWholeImage):
    shape: Shape
    sizes: Mapping[int, float]  # of a pixel, by axis, from the last axis to the first
    unit: float | None  # what the distances are multiplied by. With None, they stay squared.

    @property
    def block(self) -> Shape:
        return tuple(n if axis in self.sizes else 1 for axis, n in enumerate(self.shape))

    def on_image_of(self, shape: Shape) -> "Distance":
        return dataclasses.replace(self, shape=shape)

    def in_stages(self, stages: Sequence[Sequence[int]]) -> Iterator["Distance"]:
        """Yield ops that give the same result one after another. Each stage lists its axes."""
        for axes in stages:
            sizes = {axis: self.sizes[axis] for axis in axes}
            yield Distance(self.shape, sizes, self.unit if axes is stages[-1] else None)

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        return ImageSpec.plain(self.shape, FLOAT32, inputs[0].axes)

    def required(self, box: Box) -> tuple[Box, ...]:
        return (tuple(range(self.shape[a]) if a in self.sizes else s for a, s in enumerate(box)),)

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        result = distance.transform(inputs[0], self.sizes, self.unit)
        return result[slices(within(box, self.required(box)[0]))], Counts()

    def memory(self, box: Box, device: Device) -> int:
        return size_of(self.required(box)[0]) * distance.BYTES_PER_PIXEL[device]

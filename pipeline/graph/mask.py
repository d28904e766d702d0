"""The op that joins an image with its mask, so that steps find NaN in the holes."""

import dataclasses
from dataclasses import dataclass

from pipeline.backends import Counts, Device
from pipeline.core.dtypes import Array, DType, namespace, working_float
from pipeline.core.geometry import Box, Shape, size_of
from pipeline.core.spec import ImageSpec
from pipeline.graph.node import Op


@dataclass(frozen=True)
class ApplyMask(Op):
    """Its inputs are the pixels, and a mask that is 0 in the holes."""

    dtype: DType  # of the pixels
    mask_shape: Shape  # a length of 1 stands for a whole axis

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        return dataclasses.replace(inputs[0], unrounded=working_float(self.dtype))

    def required(self, box: Box) -> tuple[Box, ...]:
        spans = zip(box, self.mask_shape, strict=True)
        return box, tuple(span if length > 1 else range(1) for span, length in spans)

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        (pixels, valid), work = inputs, working_float(self.dtype)
        nan = work.type("nan")
        return namespace(pixels).where(valid != 0, pixels.astype(work), nan), Counts()

    def memory(self, box: Box, device: Device) -> int:
        return size_of(box) * (2 * working_float(self.dtype).itemsize + 1)

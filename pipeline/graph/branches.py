"""The op for a `Combine` whose branches have become nodes of their own."""

from dataclasses import dataclass

from pipeline.backends import Counts, Device
from pipeline.backends.evaluate import Backend, Evaluator
from pipeline.backends.passes import Blend
from pipeline.backends.strides import addressable
from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import Box, size_of, whole
from pipeline.core.primitives import Blending
from pipeline.core.spec import ImageSpec
from pipeline.graph.node import Op


@dataclass(frozen=True)
class JoinBranches(Op):
    """Its inputs are an image and the results of the branches. Holes are NaN in all of them."""

    how: Blending
    factors: tuple[float, ...]  # one for each branch
    work: DType
    # The channel axis, and the channels that get the result. The others keep the image's values.
    channels: tuple[int, frozenset[int]] | None = None

    @property
    def is_reproducible(self) -> bool:
        return False

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        return ImageSpec.plain(inputs[0].shape, self.work, inputs[0].axes)

    def underlying(self, box: Box) -> tuple[Box, ...]:
        return (box,)

    def required(self, box: Box) -> tuple[Box, ...]:
        own = list(box)
        if self.channels:
            chosen = self._chosen(box)
            own[self.channels[0]] = range(chosen[0], chosen[-1] + 1) if chosen else range(0)
        image = whole((0,) * len(box)) if self._changes_all(box) else box
        return image, *(tuple(own),) * len(self.factors)

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        image, total, *others = map(addressable, inputs)
        plain, factor = Evaluator(_backend(device), self.work), self.factors[0]
        for values, own in zip(others, self.factors[1:], strict=True) if total.size else ():
            blend, factor = Blend(own, factor, self.how, total), 1.0
            total = plain.values([blend], values, whole(values.shape))
        if self._changes_all(box):
            return total, Counts()
        assert self.channels
        result, chosen, axis = image.astype(self.work), self._chosen(box), self.channels[0]
        for channel in chosen:
            before = (slice(None),) * axis
            result[*before, channel - box[axis].start] = total[*before, channel - chosen[0]]
        return result, Counts()

    def memory(self, box: Box, device: Device) -> int:
        return size_of(box) * self.work.itemsize * (len(self.factors) + bool(self.channels))

    def _chosen(self, box: Box) -> list[int]:
        assert self.channels
        return [channel for channel in box[self.channels[0]] if channel in self.channels[1]]

    def _changes_all(self, box: Box) -> bool:
        return not self.channels or len(self._chosen(box)) == len(box[self.channels[0]])


def _backend(device: Device) -> Backend:
    if device == "cpu":
        from pipeline.backends import cpu

        return cpu
    from pipeline.backends.cuda import launch

    return launch

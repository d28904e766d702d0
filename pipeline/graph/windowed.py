"""The op for ridge filters and local thresholds: a window, and a value from the whole image."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pipeline.backends import Counts, Device
from pipeline.backends.losses import check_exact_as_floats
from pipeline.backends.stacks import Stack, StackFilter, cached_shape, slab_shape
from pipeline.core.axes import CHANNEL
from pipeline.core.chain import with_halo
from pipeline.core.content import Channel
from pipeline.core.dtypes import Array, DType, is_wide, namespace
from pipeline.core.geometry import Box, Shape, shape_of, size_of, slices, within
from pipeline.core.primitives import Mode
from pipeline.core.spec import ImageSpec
from pipeline.errors import InvalidValueError
from pipeline.graph import finding, results
from pipeline.graph.filter import chosen_channels
from pipeline.graph.finding import Finder
from pipeline.graph.metadata import packing
from pipeline.graph.node import Node
from pipeline.graph.placement import Placement
from pipeline.graph.read import origin
from pipeline.steps import Step


@dataclass(frozen=True, eq=False, kw_only=True)
class Windowed(Finder):
    """Runs a `StackFilter`, whose parameter is the `value`. Its input has NaN in the holes."""

    filter: StackFilter
    shape: Shape
    source: DType
    modes: Mapping[int, Mode]  # by the index of each filtered axis, in ascending order
    cval: float
    channel: Channel  # what it makes of the channels that it changes
    chosen: tuple[int, ...] | None  # those channels, if they are not all
    # The filter whose result the statistic is taken of, if it is not taken of the input.
    measured: StackFilter | None = None
    remarks: tuple[str, ...] = ()

    @property
    def is_reproducible(self) -> bool:
        return self.filter.is_reproducible

    @property
    def effort(self) -> float:
        return self.filter.effort

    @property
    def notes(self) -> tuple[str, ...]:
        return self.remarks

    @property
    def halo(self) -> Mapping[str, int]:
        letters = (self.per.result_axes[axis] for axis in self.modes)
        return dict(zip(letters, self.filter.reach, strict=True))

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        (spec,), is_mask = inputs, self.channel.kind == "mask"
        channels = [
            self.channel if self.chosen is None or number in self.chosen else channel
            for number, channel in enumerate(spec.content.channels)
        ]
        passed, effect = self._passed, "threshold" if is_mask else "unknown"
        return results.computed(spec, inputs, channels, passed, effect, changed=self.chosen)

    @property
    def _passed(self) -> DType:
        own = self.filter.dtype
        return np.promote_types(own, self.source) if self.chosen else own

    def reduced(self, *inputs: Node) -> Node:
        if self.measured is None:
            return inputs[0]
        dtype, values = self.measured.dtype, np.ones(self.per.shape)
        op = dataclasses.replace(
            self, filter=self.measured, measured=None, statistic=None, value=values, chosen=None
        )
        return Node(op, inputs, ImageSpec.plain(self.shape, dtype, self.per.result_axes))

    def underlying(self, box: Box) -> tuple[Box, ...]:
        return (box,)

    def required(self, box: Box) -> tuple[Box, ...]:
        spans = list(box)
        for (axis, mode), reach in zip(self.modes.items(), self.filter.reach, strict=True):
            spans[axis] = with_halo(box[axis], reach, self.shape[axis], mode == "wrap")
        return (tuple(spans),)

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        (pixels,), (held,) = inputs, self.required(box)
        if self.chosen is None:
            return self._filtered(pixels, held, box), Counts()
        axis, passed = self.per.result_axes.index(CHANNEL), self._passed
        result = namespace(pixels).empty(shape_of(box), passed)
        for channel in box[axis]:
            part = (*box[:axis], range(channel, channel + 1), *box[axis + 1 :])
            own = pixels[slices(within(part, held))]
            if channel in self.chosen:
                (around,) = self.required(part)
                own = self._filtered(pixels[slices(within(around, held))], around, part)
            elif is_wide(own.dtype) and passed.kind == "f":
                check_exact_as_floats(own)
            result[slices(within(part, box))] = own
        return result, Counts()

    def extreme(self, error: float, box: Box, pixels: Array) -> Array:
        """The highest result if its sums may be off by `error`, or the lowest if that is negative.

        The formulas have steps, so a tolerance cannot simply be added to their result.
        """
        ops = (dataclasses.replace(self, filter=self.filter.shifted(e)) for e in (-error, 0, error))
        found = np.array([op.apply(box, "cpu", pixels)[0] for op in ops])
        return found.max(0) if error > 0 else found.min(0)

    def _filtered(self, pixels: Array, held: Box, box: Box) -> Array:
        """Move the filtered axes to the end, and merge all others into the axis of a stack."""
        others = [axis for axis in range(len(box)) if axis not in self.modes]
        order, counts = [*others, *self.modes], self._stacked(shape_of(held))
        inner = [within(box, held)[axis] for axis in self.modes]
        stack = Stack(
            pixels.transpose(order).reshape(counts),
            (range(counts[0]), *inner),
            (0, *(held[axis].start for axis in self.modes)),
            tuple(self.modes.values()),
            self.cval,
        )
        each = [1 if axis in self.modes else len(span) for axis, span in enumerate(box)]
        values = np.broadcast_to(self.per.arranged(self.values_in(box)), each).ravel()
        result = self.filter.run(stack, values).reshape([len(box[axis]) for axis in order])
        return namespace(result).ascontiguousarray(result.transpose(np.argsort(order).tolist()))

    def _stacked(self, shape: Shape) -> Shape:
        images = math.prod(n for axis, n in enumerate(shape) if axis not in self.modes)
        return images, *(shape[axis] for axis in self.modes)

    def memory(self, box: Box, device: Device) -> int:
        """A copy of the block, two of the result, and the filter's arrays for one slab or piece."""
        (held,), reach = self.required(box), self.filter.reach
        shape = self._stacked(shape_of(box))
        images, *part = cached_shape(shape, reach) if device == "cpu" else slab_shape(shape)
        around = zip(part, reach, self._stacked(shape_of(held))[1:], strict=True)
        scratch = images * math.prod(min(n + 2 * halo, most) for n, halo, most in around)
        arrays = size_of(held) * self.source.itemsize + 2 * size_of(box) * self._passed.itemsize
        return arrays + scratch * self.filter.scratch(device)


def groups_of(step: Step, spec: ImageSpec, filtered: str, *, is_found: bool) -> Placement:
    """Where the values lie. One that `is_found` is the same all along the filtered axes."""
    chosen, per = chosen_channels(step, spec), getattr(step, "per", None)
    if chosen and CHANNEL in filtered:
        raise InvalidValueError("a step cannot both choose channels and filter along c.")
    if not is_found:
        return Placement("", (), spec.axes)
    letters = finding.letters_of(per, spec)
    if per and (both := [letter for letter in letters if letter in filtered]):
        raise InvalidValueError(
            f"per names {both[0]}, which is filtered. Leave it out of the window with along."
        )
    return finding.groups_of("".join(a for a in letters if a not in filtered), spec, chosen)


def check_unambiguous(step: Step, image: Node) -> None:
    """Refuse a packed image if the result depends on whether the stored values are meant."""
    for scale, offset, _ in packing.declared(image.spec):
        is_unsettled = (scale, offset) != (1, 0) and origin(image).options.unpack is None
        if is_unsettled and (name := step.ambiguous(scale, offset)):
            packing.check_unpacked(image.spec, name)

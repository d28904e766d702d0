"""The op for a run of steps. Their primitives are fused into one chain with one halo."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.backends import Counts, Device, filter_part, spectral
from pipeline.core import primitives
from pipeline.core.axes import CHANNEL
from pipeline.core.chain import Chain
from pipeline.core.content import Content
from pipeline.core.dtypes import Array, DType, is_wide, working_float
from pipeline.core.geometry import Box, shape_of, size_of, whole
from pipeline.core.primitives import Clip, Correlation, Function, Rank, Sweeps, Threshold, Window
from pipeline.core.spec import ImageSpec
from pipeline.errors import InvalidValueError
from pipeline.graph import metadata
from pipeline.graph.blank import Blank
from pipeline.graph.node import Node, Op
from pipeline.steps import Iterate, Map, Step, in_pixels, lowered, on_channels, with_letters

_REPRODUCIBLE = Rank, Clip, Threshold


@dataclass(frozen=True, eq=False)
class Filter(Op):
    chain: Chain
    axes: str
    content: Content  # of the result
    steps: tuple[Step, ...] = ()  # as `fitted` gives them, after the one that may unpack the input
    written: tuple[Step, ...] = ()  # as the user gave them
    is_last: bool = True  # whether it rounds to the result's dtype, and counts what that loses
    has_work: bool = True  # False if its input is a new array that is already the result

    @classmethod
    def of(
        cls,
        spec: ImageSpec,
        steps: Sequence[Step],
        written: Sequence[Step] = (),
        dtype: DType | None = None,
    ) -> "Filter":
        """The op that runs `steps`, which `fitted` has prepared, on an image with this spec."""
        source = spec.passed
        given = spec.content if spec.unrounded is None else spec.content._replace(is_carried=True)
        stages, content = lowered(steps, spec.axes, spec.shape, source, dtype, spec.holes, given)
        if takes_mask(spec) and stages[-1].holes:
            source = working_float(source)
        return cls(Chain(stages, spec.shape, source), spec.axes, content, (*steps,), (*written,))

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        (spec,), holes = inputs, self.chain.stages[-1].holes
        result = dataclasses.replace(
            spec,
            dtype=self.chain.dtype,
            content=self.content,
            nodata=holes.mark if holes else spec.nodata,
            unrounded=None if self._is_exact else self.chain.unrounded_dtype,
        )
        return metadata.after_steps(spec, result, self.steps)

    @property
    def _is_exact(self) -> bool:
        """Whether 64-bit integers come through as integers, so that there is nothing to round."""
        source = self.chain.source
        is_stored = is_wide(source) and not self.content.is_carried
        return is_stored and primitives.keeps_integers(self.chain.primitives, source)

    @property
    def takes_samples(self) -> bool:
        """Whether it may be run on made-up pixels. A user's function or a loop may not."""
        return not any(isinstance(each, Function | Sweeps) for each in self.chain.primitives)

    @property
    def is_reproducible(self) -> bool:
        return all(isinstance(each, _REPRODUCIBLE) for each in self.chain.primitives)

    def unrounded(self) -> "Filter":
        """This op where another follows it."""
        chain = self.chain if self._is_exact else self.chain.unrounded()
        return dataclasses.replace(self, chain=chain, is_last=False)

    def required(self, box: Box) -> tuple[Box, ...]:
        return (self.chain.around(box),)

    def underlying(self, box: Box) -> tuple[Box, ...]:
        return (box,)

    @property
    def halo(self) -> Mapping[str, int]:
        return dict(zip(self.axes, self.chain.halo, strict=True))

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        if not self.has_work:
            return inputs[0], Counts()
        held = self.chain.around(box)
        pixels, counts = filter_part(self.chain, inputs[0], held, box, device, count=self.is_last)
        return pixels, counts if self.is_last else Counts()

    def memory(self, box: Box, device: Device) -> int:
        """A copy of the block, one primitive's input and result, and the most scratch of any."""
        if not self.has_work:
            return 0
        chain, sizes = self.chain, [size_of(self.chain.around(box))]
        work, transforms = max(stage.work for stage in chain.stages), 0
        for each in chain.primitives:
            if isinstance(each, Correlation):
                own = each.by_fft and spectral.memory(
                    each, shape_of(chain.around(box)), work, device
                )
                transforms = max(transforms, own)
            elif device == "cpu" and isinstance(each, Window):  # It may be longer than an axis.
                reaches = (each.reach.get(axis, 0) for axis in range(len(box)))
                sizes.append(math.prod(len(s) + 2 * r for s, r in zip(box, reaches, strict=True)))
        arrays = 3 + (len(chain.stages) > 1) + (chain.stages[-1].holes is not None)
        arrays += max((each.scratch for each in chain.primitives), default=0)
        return arrays * work.itemsize * max(sizes) + transforms

    def on_blank(self, blank: Blank, device: Device) -> Blank | None:
        """Filters a constant image that is just large enough to show what happens at the edges."""
        chain, value = self.chain, blank.value
        if not self.has_work:
            return blank
        if value is None or not self.takes_samples:
            return None
        lengths = [min(n, 2 * halo + 1) for n, halo in zip(chain.shape, chain.halo, strict=True)]
        if any(each.channels is not None for each in chain.primitives):
            lengths[self.axes.index(CHANNEL)] = chain.shape[self.axes.index(CHANNEL)]
        small = dataclasses.replace(self, chain=dataclasses.replace(chain, shape=tuple(lengths)))
        image = np.full(lengths, value, chain.source)
        pixels, counts = small.apply(whole(image.shape), device, image)
        # The report counts every pixel that is clipped, so those have to be filtered.
        return None if any(counts) else Blank(pixels, chain.shape, chain.halo)

    def for_workers(self) -> "Filter":
        return dataclasses.replace(self, steps=(), written=())


def rehearsable(root: Node) -> list[Chain]:
    """A graph's chains, if they can all be run on any pixels, just to compile their kernels.

    That excludes the user's functions, Fourier transforms, and whatever looks at the values.
    """
    if not all(node.op.takes_samples for node in root.nodes):
        return []
    chains = [node.op.chain for node in root.nodes if isinstance(node.op, Filter)]
    for stage in (stage for chain in chains for stage in chain.stages):
        if stage.holes or stage.has_labels or stage.keeps_wide:
            return []
        for each in stage.primitives:
            if isinstance(each, Correlation) and each.by_fft:
                return []
    return chains


def iterates(node: Node) -> bool:
    """Whether the node's steps include an `iterate`."""
    return isinstance(node.op, Filter) and any(stage.sweeps for stage in node.op.chain.stages)


def takes_mask(spec: ImageSpec) -> bool:
    """Whether the holes of an image are known only from its mask, and are not yet NaN."""
    return bool(spec.holes and spec.holes.masked) and spec.unrounded is None


def fitted(step: Step, spec: ImageSpec) -> Step:
    """The step with its axes as letters, its lengths in pixels and its channels as indices."""
    if isinstance(step, Iterate):  # its channels are the default of its steps'
        inner = (dataclasses.replace(s, channels=s.channels or step.channels) for s in step.inner)
        with step.prefix_errors():
            sweep = [fitted(each, spec) for each in inner]
        return dataclasses.replace(step, channels=None).with_inner(sweep)
    return _on_channels(in_pixels(with_letters(step, spec.axis_names), spec), spec)


def _on_channels(step: Step, spec: ImageSpec) -> Step:
    if (
        CHANNEL not in spec.axes
        and len(names := spec.metadata.channels) == 1
        and step.channels == names
    ):
        return dataclasses.replace(step, channels=None)
    alpha = None if isinstance(step, Map) and step.out_channels else spec.alpha
    return on_channels(step, spec.length(CHANNEL), spec.channels, alpha)


def named_channels(step: Step, spec: ImageSpec) -> tuple[int, ...]:
    """The indices of the channels that a step changes, in the order in which it names them."""
    chosen: Any = chosen_channels(step, spec) or _on_channels(step, spec).channels
    return tuple(dict.fromkeys(chosen or range(spec.length(CHANNEL))))


def chosen_channels(step: Step, spec: ImageSpec) -> tuple[int, ...] | None:
    """The indices of the channels that a step changes, or None if those are all."""
    chosen: Any = _on_channels(step, spec).channels
    if chosen and (CHANNEL not in spec.axes or max(chosen) >= spec.length(CHANNEL)):
        count = spec.length(CHANNEL) if CHANNEL in spec.axes else "no axis c"
        raise InvalidValueError(f"there is no channel {max(chosen)}. The image has {count}.")
    return tuple(chosen) if chosen and len(set(chosen)) < spec.length(CHANNEL) else None

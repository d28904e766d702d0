"""What an image's values are at each point of a chain: their dtype, and what they stand for."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Literal, NamedTuple

import numpy as np

from pipeline.core.dtypes import DType, working_float
from pipeline.core.primitives import Affine, Function, Primitive, Rank, Threshold, is_exact, nested
from pipeline.errors import InvalidValueError
from pipeline.steps.step import Step

Kind = Literal["intensity", "labels", "mask"]

# With a smaller gain, rounding to the input's integers would lose most of the result.
_LEAST_GAIN = 0.5 - 1e-9


class Channel(NamedTuple):
    dtype: DType
    kind: Kind = "intensity"
    gain: float = 1.0  # the product of the sums of weights and the scales so far
    is_filtered: bool = False  # whether any step has taken this channel
    is_thresholded: bool = False  # if so, it may need both 0 and 1 whatever the nodata value is
    is_exact: bool = True  # whether the steps have only selected or subtracted its values


class Content(NamedTuple):
    """An image with no channel axis counts as one channel."""

    origin: DType  # the input's dtype, which decides the working float
    channels: tuple[Channel, ...]
    has_new_holes: bool = False  # a derivative has made holes of pixels that were valid
    # Whether the values come from steps before a slice: unrounded, with NaN for their holes.
    is_carried: bool = False

    @classmethod
    def of(
        cls, dtype: DType, count: int, *, labels: bool = False, masks: Collection[int] = ()
    ) -> "Content":
        """The content of an input. `masks` are the indices of the channels that are masks."""
        usual, mask = Channel(dtype, "labels" if labels else "intensity"), Channel(dtype, "mask")
        return cls(dtype, tuple(mask if c in masks else usual for c in range(max(count, 1))))

    @property
    def work(self) -> DType:
        return working_float(self.origin)

    @property
    def dtype(self) -> DType:
        """The smallest dtype that holds the result of every channel."""
        dtypes = {channel.dtype for channel in self.channels if abs(channel.gain) >= _LEAST_GAIN}
        if any(not abs(channel.gain) >= _LEAST_GAIN for channel in self.channels):
            dtypes.add(self.work)
        return np.result_type(*dtypes)

    @property
    def is_thresholded(self) -> bool:
        return any(channel.is_thresholded for channel in self.channels)

    def of_kind(self, kind: Kind) -> tuple[int, ...]:
        return tuple(index for index, channel in enumerate(self.channels) if channel.kind == kind)

    def after(self, step: Step, recipe: Sequence[Primitive]) -> "Content":
        """The content once `step` has run. Refuses a step that would merge labels."""
        is_threshold = any(isinstance(primitive, Threshold) for primitive in recipe)

        ranks = (primitive for primitive in nested(recipe) if isinstance(primitive, Rank))
        has_float_edge = any(
            primitive.dtype_after(self.origin, self.work) != self.origin for primitive in ranks
        )

        @functools.cache
        def changed(channel: Channel) -> Channel:
            kind = "mask" if is_threshold else _kind_after(channel.kind, step, recipe)
            return Channel(
                step.result_dtype(channel.dtype, self.work),
                kind,
                step.gain_after(channel.gain),
                is_filtered=True,
                is_thresholded=channel.is_thresholded or is_threshold,
                is_exact=channel.is_exact and is_exact(recipe) and not has_float_edge,
            )

        chosen = set(step.channels) if isinstance(step.channels, tuple) else None
        channels = (
            changed(channel) if chosen is None or index in chosen else channel
            for index, channel in enumerate(self.channels)
        )
        return self._replace(channels=tuple(channels))

    def repeated(
        self, sweep: Callable[["Content"], "Content"], count: int, *, may_stop: bool
    ) -> "Content":
        """The content after `count` sweeps. Only the gain goes on changing after the first.

        If they may stop early, the gain is the least that any number of sweeps gives.
        """
        once = sweep(self)
        channels = []
        for old, first, second in zip(
            self.channels, once.channels, sweep(once).channels, strict=True
        ):
            with np.errstate(all="ignore"):
                factor = np.float64(second.gain / first.gain if first.gain else 1) ** (count - 1)
            gain = first.gain * float(min(abs(factor), 1) if may_stop else factor)
            channels.append(first._replace(gain=gain) if count else old._replace(dtype=first.dtype))
        return once._replace(channels=tuple(channels))

    def part(self, channels: range) -> "Content":
        """The content of a slice with these channels. It has the same dtype as the whole."""
        kept = self.channels[channels.start : channels.stop] or self.channels
        if self._replace(channels=kept).dtype != self.dtype:
            kept = tuple(channel._replace(dtype=self.dtype) for channel in kept)
        return self._replace(channels=kept)


def _kind_after(kind: Kind, step: Step, recipe: Sequence[Primitive]) -> Kind:
    if kind == "mask":
        has_two_values = is_exact(recipe) or all(
            isinstance(primitive, Affine) for primitive in recipe
        )
        return "mask" if has_two_values else "intensity"
    if kind == "labels" and not all(map(_keeps_labels_apart, nested(recipe))):
        raise InvalidValueError(
            f"{step.name} would mix or merge the image's values, which are labels or a palette's "
            "indices. Use median, minimum, maximum, opening, closing, threshold, or linear with "
            "whole numbers. If they are measurements, give --categorical no (categorical=False in "
            "Python)."
        )
    return kind


def _keeps_labels_apart(primitive: Primitive) -> bool:
    if isinstance(primitive, Affine):
        return primitive.a != 0 and math.modf(primitive.a)[0] == math.modf(primitive.b)[0] == 0
    return isinstance(primitive, Rank | Function)

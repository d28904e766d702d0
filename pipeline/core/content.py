"""What an image's values are: their dtype, and whether they are intensities, labels or a mask."""

from collections.abc import Callable, Collection
from typing import Literal, NamedTuple

import numpy as np

from pipeline.core.dtypes import DType, working_float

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
    unpacked: DType | None = None  # the float that the stored values have been unpacked to

    @classmethod
    def of(
        cls, dtype: DType, count: int, *, labels: bool = False, masks: Collection[int] = ()
    ) -> "Content":
        """The content of an input. `masks` are the indices of the channels that are masks."""
        usual, mask = Channel(dtype, "labels" if labels else "intensity"), Channel(dtype, "mask")
        return cls(dtype, tuple(mask if c in masks else usual for c in range(max(count, 1))))

    @property
    def work(self) -> DType:
        return working_float(self.origin if self.unpacked is None else self.unpacked)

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

"""The primitives that filters are written in and that back ends run.

A primitive fixes its arithmetic as well as its meaning: the taps are added one by one in C order,
starting from zero, and the result is rounded to the working float. A back end may fuse and tile as
it likes so long as it keeps to that, which is why no tile shape can change a pixel.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from pipeline.dtypes import FLOAT64, DType

Mode = Literal["reflect", "mirror", "nearest", "constant", "wrap"]
MODES: tuple[Mode, ...] = get_args(Mode)

# Past these, a float32 sum can miss the promised 1e-5, so it is taken in float64. A line gets
# fewer taps than a mask because a separable step adds up the errors of several lines.
_MOST_LINE_TAPS = 129
_MOST_MASK_TAPS = 256
_MOST_CANCELLATION = 256
_MOST_SCALE = 32


@dataclass(frozen=True, eq=False)
class _Primitive:
    # Indices along the channel axis that this applies to. None is all.
    channels: frozenset[int] | None = field(default=None, kw_only=True)
    # Later primitives amplify its rounding too much for float32: the chain must work in float64.
    precise: bool = field(default=False, kw_only=True)


@dataclass(frozen=True, eq=False)
class Correlation(_Primitive):
    """out[i] = sum over k of weights[k] * in[i + k - before], with `mode` outside the image.

    `weights` has as many dimensions as the image. With `skip_zeros`, a zero weight is no part of
    the window, so a NaN under it does no harm.
    """

    weights: NDArray[np.float64]
    before: tuple[int, ...]
    mode: Mode
    cval: float
    skip_zeros: bool

    @cached_property
    def reach(self) -> dict[int, int]:
        """How far the window extends to either side, for each axis along which it does."""
        return {
            axis: max(before, taps - 1 - before)
            for axis, (taps, before) in enumerate(zip(self.weights.shape, self.before, strict=True))
            if taps > 1
        }

    @cached_property
    def window(self) -> NDArray[np.bool_]:
        return self.weights != 0 if self.skip_zeros else np.ones(self.weights.shape, bool)

    @cached_property
    def _needs_float64(self) -> bool:
        taps = np.count_nonzero(self.window)
        sizes = np.abs(self.weights)
        cancellation = float(sizes.sum()) / max(1.0, abs(float(self.weights.sum())))
        return bool(
            taps > (_MOST_MASK_TAPS if len(self.reach) > 1 else _MOST_LINE_TAPS)
            or cancellation * math.sqrt(taps) > _MOST_CANCELLATION
            or not _fits_float32(float(sizes.max()))
            or not _fits_float32(float(sizes.min(where=sizes > 0, initial=1.0)))
            or not _fits_float32(self.cval)
        )

    def sum_dtype(self, work: DType) -> DType:
        """The float in which the taps are multiplied and added."""
        return FLOAT64 if self._needs_float64 else work


@dataclass(frozen=True, eq=False)
class Affine(_Primitive):
    """out = scale * in + offset."""

    scale: float
    offset: float

    @property
    def reach(self) -> dict[int, int]:
        return {}

    def sum_dtype(self, work: DType) -> DType:
        cancels = self.offset != 0 and abs(self.scale) > _MOST_SCALE
        fits = _fits_float32(self.scale) and _fits_float32(self.offset)
        return work if fits and not cancels else FLOAT64


Op = Correlation | Affine


def _fits_float32(value: float) -> bool:
    return value == 0 or not math.isfinite(value) or 1e-37 < abs(value) < 1e38


def wraps(op: Op) -> bool:
    return isinstance(op, Correlation) and op.mode == "wrap"


@dataclass(frozen=True, eq=False)
class Stage:
    """Primitives that share one halo: a block with that halo is all that they need."""

    ops: tuple[Op, ...]
    work: DType
    dtype: DType
    channel_axis: int | None

    def halo(self, axis: int) -> int:
        return sum(op.reach.get(axis, 0) for op in self.ops)

    def periodic(self, axis: int) -> bool:
        """Whether the halo along `axis` comes from the far side of the image at its edges."""
        return any(wraps(op) and axis in op.reach for op in self.ops)


def stages(
    ops: Sequence[Op], *, work: DType, dtype: DType, channel_axis: int | None
) -> tuple[Stage, ...]:
    """Cut a chain into as few stages as can be. Values pass between them in the working float."""
    if any(op.precise for op in ops):
        work = FLOAT64
    runs: list[list[Op]] = [[]]
    for op in ops:
        if any(_clash(op, other, channel_axis) for other in runs[-1]):
            runs.append([])
        runs[-1].append(op)
    return tuple(
        Stage(tuple(run), work, dtype if run is runs[-1] else work, channel_axis) for run in runs
    )


def _clash(a: Op, b: Op, channel_axis: int | None) -> bool:
    # A periodic halo hides the image's edge, which every other mode has to see.
    if wraps(a) != wraps(b) and a.reach.keys() & b.reach.keys():
        return True
    # Channels with different steps are run apart, so nothing beside them may mix channels.
    limited = a.channels is not None or b.channels is not None
    return limited and (channel_axis in a.reach or channel_axis in b.reach)

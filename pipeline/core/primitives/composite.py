"""The primitives that are made of others, or of a Python function."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from pipeline.core.dtypes import FLOAT64, Array, DType, is_wide
from pipeline.core.primitives.morphology import Majority, Rank
from pipeline.core.primitives.simple import Clip, Correlation, Mode, Primitive
from pipeline.errors import DivergedError

Blending = Literal["sum", "length", "root"]
Midpoint = Literal["float", "integer"]


@dataclass(frozen=True, eq=False)
class Combine(Primitive):
    """Runs each branch on the same input, and combines their results from first to last.

    `how` is one of:

    - "sum": the sum of the results, each multiplied by its factor.
    - "length": the Euclidean norm of the results.
    - "root": sqrt(second - first**2) of two branches, which gives a standard deviation.
    """

    branches: tuple[tuple[Primitive, ...], ...]
    how: Blending = "sum"
    factors: tuple[float, ...] = field(default=())

    @cached_property
    def reach(self) -> Mapping[int, int]:
        axes = {
            axis for branch in self.branches for primitive in branch for axis in primitive.reach
        }
        return {
            axis: max(
                sum(primitive.reach.get(axis, 0) for primitive in branch)
                for branch in self.branches
            )
            for axis in axes
        }

    @property
    def inner(self) -> tuple[Primitive, ...]:
        return tuple(primitive for branch in self.branches for primitive in branch)

    @property
    def scratch(self) -> int:
        return 2 + max((primitive.scratch for primitive in self.inner), default=0)


@dataclass(frozen=True, eq=False)
class AroundHoles(Primitive):
    """Primitives that together make one window, evaluated so that holes do not count as data."""

    primitives: tuple[Primitive, ...]
    # Whether any hole in the window makes the result a hole. A derivative needs this, because it
    # cannot be estimated from part of its window.
    spreads: bool = False
    # Set for a median, which is the mean of the two middle values where holes leave an even count.
    # "integer" rounds that mean at once, so that 64-bit integers never pass through floats.
    midpoint: Midpoint | None = None

    @cached_property
    def reach(self) -> Mapping[int, int]:
        return Combine((self.primitives,)).reach

    @property
    def inner(self) -> tuple[Primitive, ...]:
        return self.primitives

    @property
    def scratch(self) -> int:
        return 3 + max(primitive.scratch for primitive in self.primitives)

    def dtype_after(self, dtype: DType, work: DType) -> DType:
        own = self.primitives[0].dtype_after(dtype, work)
        keeps_dtype = self.midpoint is None or (self.midpoint == "integer" and is_wide(own))
        return own if keeps_dtype else np.promote_types(own, work)


@dataclass(frozen=True, eq=False)
class Extended(Primitive):
    """One window whose axes have different edge modes.

    The block is first extended along the axes in `modes`, none of which is "constant". The window
    then reaches an edge only along its other axes, where its own mode applies.
    """

    primitive: Primitive
    modes: Mapping[int, Mode]

    @property
    def reach(self) -> Mapping[int, int]:
        return self.primitive.reach

    @property
    def inner(self) -> tuple[Primitive, ...]:
        return (self.primitive,)

    def wraps_along(self, axis: int) -> bool:
        return self.modes[axis] == "wrap" if axis in self.modes else super().wraps_along(axis)

    @property
    def scratch(self) -> int:
        return 2 + self.primitive.scratch

    def dtype_after(self, dtype: DType, work: DType) -> DType:
        return self.primitive.dtype_after(dtype, work)


@dataclass(frozen=True, eq=False)
class Function(Primitive):
    """Calls a Python function on a block that is extended by `halo`, except at the image's edge."""

    function: Callable[[Array], Array]
    halo: Mapping[int, int]
    dtype: DType | None
    # The channel axis, and the channels that the function sees but may not change.
    spared: tuple[int, tuple[int, ...]] | None = None
    temporaries: int = 3  # the function's own memory, in float32 arrays of a block's size

    @property
    def reach(self) -> Mapping[int, int]:
        return self.halo

    @property
    def scratch(self) -> int:
        return self.temporaries

    def dtype_after(self, dtype: DType, work: DType) -> DType:
        return work if self.dtype is None else np.promote_types(work, self.dtype)


@dataclass(frozen=True, eq=False)
class Sweeps(Primitive):
    """Repeats `primitives` `n` times, or until no pixel changes by more than `tol`."""

    primitives: tuple[Primitive, ...]
    shape: tuple[int, ...]
    n: int
    tol: float | None
    is_fixed: bool  # whether the pixels within a sweep's reach of the edge keep their values
    depth: int | None = None  # this and `checkpoint` override the planner's choices
    checkpoint: int | None = None
    # False for one round of a longer run. Its halo is then `depth` sweeps deep instead of `n`.
    decides: bool = True
    # A block holds all of this axis if any sweep reaches along it, so channel indices stay valid.
    channel_axis: int | None = None

    @cached_property
    def sweep_reach(self) -> Mapping[int, int]:
        return Combine((self.primitives,)).reach

    @cached_property
    def reach(self) -> Mapping[int, int]:
        """The reach of all the sweeps together. A reach of the axis's length means all of it."""
        if self.tol is not None:
            return dict(enumerate(self.shape))
        sweeps, reach = self.n if self.decides else self.depth or 1, {}
        for axis, length in enumerate(self.shape):
            if own := sweeps * self.sweep_reach.get(axis, 0):
                is_far = own * (1 + any(self._wrapping(axis))) > length
                reach[axis] = length if is_far or axis == self.channel_axis else own
        return reach

    def _wrapping(self, axis: int) -> set[bool]:
        return {
            primitive.wraps_along(axis) and not self.is_fixed
            for primitive in self.primitives
            if axis in primitive.reach
        }

    def mixes_modes(self, axis: int) -> bool:
        """Return whether some of the primitives wrap along `axis` while others do not."""
        return len(self._wrapping(axis)) > 1

    def rim(self, axis: int) -> int:
        """Return the width of the fixed border along `axis`. An axis of length one has none."""
        return self.sweep_reach.get(axis, 0) if self.is_fixed and self.shape[axis] > 1 else 0

    def wraps_along(self, axis: int) -> bool:
        return any(self._wrapping(axis)) and 0 < self.reach.get(axis, 0) < self.shape[axis]

    @property
    def inner(self) -> tuple[Primitive, ...]:
        return self.primitives

    @property
    def scratch(self) -> int:
        return 1 + max((primitive.scratch for primitive in self.primitives), default=0)

    def one_round(self, depth: int) -> "Sweeps":
        return replace(self, n=depth, tol=None, depth=depth, decides=False)

    def is_over(self, changes: Sequence[float]) -> bool:
        is_settled = self.tol is not None and len(changes) > 0 and changes[-1] <= self.tol
        return is_settled or len(changes) >= self.n

    def needed(self, changes: Sequence[float], before: int) -> int:
        """Return how many sweeps of a round to keep: up to the first that meets `tol`, or all.

        `changes` holds the largest change in each sweep, and `before` counts the earlier sweeps. A
        change that is not finite raises `DivergedError`.
        """
        for count, change in enumerate(changes, 1):
            if not math.isfinite(change):
                fix = "The steps amplify the image: use smaller weights, or a shorter time step."
                if before + count == 1:
                    fix = "If the input has such values for holes, give nodata."
                kind = "NaN" if math.isnan(change) else "infinite, on their way to NaN,"
                raise DivergedError(
                    f"iterate has diverged: pixels are {kind} after sweep {before + count:,}. {fix}"
                )
            if self.tol is not None and change <= self.tol:
                return count
        return len(changes)


def nested(primitives: Iterable[Primitive]) -> Iterator[Primitive]:
    for primitive in primitives:
        yield primitive
        yield from nested(primitive.inner)


def spreads_holes(primitives: Iterable[Primitive]) -> bool:
    """Return whether the primitives can turn valid pixels into holes."""
    return any(
        isinstance(primitive, AroundHoles) and primitive.spreads for primitive in nested(primitives)
    )


def keeps_integers(primitives: Iterable[Primitive], dtype: DType) -> bool:
    """Return whether the primitives keep the 64-bit integer `dtype` out of floats throughout."""
    return all(
        isinstance(primitive, Combine) or is_wide(primitive.dtype_after(dtype, FLOAT64))
        for primitive in nested(primitives)
    )


def is_exact(primitives: Iterable[Primitive]) -> bool:
    """Return whether the primitives only select or subtract pixels, so nothing is rounded."""
    return all(
        isinstance(primitive, Rank | Majority | Clip | Combine | Extended | AroundHoles | Sweeps)
        for primitive in nested(primitives)
    )


def uses_fft(primitives: Iterable[Primitive]) -> bool:
    """Return whether any of the primitives, or any inside them, is a correlation by FFT."""
    return any(isinstance(each, Correlation) and each.by_fft for each in nested(primitives))

"""The primitives that are made of others, or of a Python function."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from pipeline.core.dtypes import FLOAT64, Array, DType, is_wide
from pipeline.core.primitives.simple import Clip, Primitive, Rank
from pipeline.errors import DivergedError

Blending = Literal["sum", "length", "root"]
Midpoint = Literal["float", "integer"]


@dataclass(frozen=True, eq=False)
class Combine(Primitive):
    """Runs each branch on the same input, and folds their results from first to last.

    sum: each times its factor. length: the root of the sum of their squares. root: of two branches,
    the root of the second less the square of the first.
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
    def wraps(self) -> bool:
        return any(primitive.wraps for primitive in self.inner)

    @property
    def scratch(self) -> int:
        return 2 + max((primitive.scratch for primitive in self.inner), default=0)


@dataclass(frozen=True, eq=False)
class AroundHoles(Primitive):
    """Primitives that together make one window, in which holes do not count as data."""

    primitives: tuple[Primitive, ...]
    # A derivative cannot be estimated from part of its window: the result there is a hole too.
    spreads: bool = False
    # For a median: where holes leave an even count, it is the mean of the middle two values.
    # "integer" rounds that mean at once, which keeps 64-bit integers out of floats.
    midpoint: Midpoint | None = None

    @cached_property
    def reach(self) -> Mapping[int, int]:
        return Combine((self.primitives,)).reach

    @property
    def inner(self) -> tuple[Primitive, ...]:
        return self.primitives

    @property
    def wraps(self) -> bool:
        return any(primitive.wraps for primitive in self.primitives)

    @property
    def scratch(self) -> int:
        return 3 + max(primitive.scratch for primitive in self.primitives)

    def dtype_after(self, dtype: DType, work: DType) -> DType:
        own = self.primitives[0].dtype_after(dtype, work)
        keeps_dtype = self.midpoint is None or (self.midpoint == "integer" and is_wide(own))
        return own if keeps_dtype else np.promote_types(own, work)


@dataclass(frozen=True, eq=False)
class Function(Primitive):
    """The user's function on a block, which has `halo` around it or ends where the image does."""

    function: Callable[[Array], Array]
    halo: Mapping[int, int]
    dtype: DType | None
    # The channel axis, and the channels that the function sees but may not change.
    spared: tuple[int, tuple[int, ...]] | None = None

    @property
    def reach(self) -> Mapping[int, int]:
        return self.halo

    @property
    def scratch(self) -> int:
        return 3  # a guess at what the function itself makes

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
    depth: int | None = None  # the user's wishes
    checkpoint: int | None = None
    # Unless it is one round of a longer run, whose halo is `depth` sweeps deep.
    decides: bool = True
    channel_axis: int | None = (
        None  # along which it takes all or none, so that they keep their numbers
    )

    @cached_property
    def sweep_reach(self) -> Mapping[int, int]:
        return Combine((self.primitives,)).reach

    @cached_property
    def reach(self) -> Mapping[int, int]:
        """An axis's length stands for all of it."""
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
            primitive.wraps and not self.is_fixed
            for primitive in self.primitives
            if axis in primitive.reach
        }

    def mixes_modes(self, axis: int) -> bool:
        """Whether some of its primitives wrap along this axis, and others have to see the edge."""
        return len(self._wrapping(axis)) > 1

    def rim(self, axis: int) -> int:
        """The pixels at each end that keep their values. An axis of length one has no ends."""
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
        """How many of the sweeps with these changes belong to the run, after so many `before`."""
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
    """Whether valid pixels can become holes."""
    return any(
        isinstance(primitive, AroundHoles) and primitive.spreads for primitive in nested(primitives)
    )


def keeps_integers(primitives: Iterable[Primitive], dtype: DType) -> bool:
    """Whether the primitives take the 64-bit integer `dtype` to integers, with no float between."""
    return all(
        isinstance(primitive, Combine) or is_wide(primitive.dtype_after(dtype, FLOAT64))
        for primitive in nested(primitives)
    )


def is_exact(primitives: Iterable[Primitive]) -> bool:
    """Whether the primitives only select or subtract pixels, so that integers need no rounding."""
    return all(
        isinstance(primitive, Rank | Clip | Combine | AroundHoles | Sweeps)
        for primitive in nested(primitives)
    )

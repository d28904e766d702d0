"""The primitives that filters are written in and that back ends run.

A primitive fixes its arithmetic as well as its meaning: its taps are added in an order that depends
on nothing but itself and the back end, and the result is rounded to the working float. A back end
may fuse and tile as it likes so long as it keeps to that, which is why no tile shape can change a
pixel. The one exception is a correlation that goes `by_fft`.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from pipeline.dtypes import FLOAT64, Array, DType, holds
from pipeline.errors import DivergedError

Mode = Literal["reflect", "mirror", "nearest", "constant", "wrap"]
MODES: tuple[Mode, ...] = get_args(Mode)

# Past these, one float32 sum can miss the promised 1e-5. A line gets fewer taps than a mask because
# a separable step adds up the errors of several lines.
MOST_LINE_TAPS = 129
MOST_MASK_TAPS = 256
_MOST_CANCELLATION = 256
_MOST_SCALE = 32
_MOST_BILATERAL_TAPS = 5000  # it sums differences, whose errors do not lean one way
# By the number of axes. Past these, an FFT is faster on an H100 than the taps one by one.
_MOST_DIRECT_TAPS = {1: 1537, 2: 2048, 3: 1024}


@dataclass(frozen=True, eq=False, kw_only=True)
class Op:
    # Indices along the channel axis that this applies to. None is all.
    channels: frozenset[int] | None = None
    # Later primitives amplify its rounding too much for float32: the chain must work in float64.
    precise: bool = False

    @property
    def reach(self) -> Mapping[int, int]:
        """How far it looks to either side, for each axis along which it does."""
        return {}

    @property
    def wraps(self) -> bool:
        return False

    def wraps_along(self, axis: int) -> bool:
        return self.wraps and axis in self.reach

    @property
    def scratch(self) -> int:
        """How many arrays of a block's size it needs, beside its input and its result."""
        return 0

    @property
    def inner(self) -> tuple["Op", ...]:
        """The primitives that it is made of."""
        return ()

    def sum_dtype(self, work: DType) -> DType:
        """The float in which it multiplies and adds."""
        return work

    def dtype_after(self, dtype: DType, work: DType) -> DType:
        """The dtype in which it passes its values on, given that of its input."""
        return work


@dataclass(frozen=True, eq=False)
class Window(Op):
    """out[i] depends on in[i + k - before] for each k in `window`, with `mode` outside the image.

    `window` has as many dimensions as the image.
    """

    window: NDArray[np.bool_]
    before: tuple[int, ...]
    mode: Mode
    cval: float

    @cached_property
    def reach(self) -> Mapping[int, int]:
        return {
            axis: max(before, taps - 1 - before)
            for axis, (taps, before) in enumerate(zip(self.window.shape, self.before, strict=True))
            if taps > 1
        }

    @property
    def wraps(self) -> bool:
        return self.mode == "wrap"

    @cached_property
    def taps(self) -> int:
        return int(np.count_nonzero(self.window))

    @property
    def is_box(self) -> bool:
        return self.taps == self.window.size

    @property
    def holds_centre(self) -> bool:
        inside = all(0 <= b < n for b, n in zip(self.before, self.window.shape, strict=True))
        return inside and bool(self.window[self.before])

    @property
    def is_line(self) -> bool:
        return len(self.reach) == 1 and self.is_box


@dataclass(frozen=True, eq=False)
class Correlation(Window):
    """The sum over the window of `weights` times the pixels."""

    weights: NDArray[np.float64]

    @property
    def is_long(self) -> bool:
        """Whether it has too many taps for one float32 sum."""
        return self.taps > (MOST_MASK_TAPS if len(self.reach) > 1 else MOST_LINE_TAPS)

    @property
    def by_fft(self) -> bool:
        return self.taps > _MOST_DIRECT_TAPS.get(len(self.reach), MOST_MASK_TAPS)

    @cached_property
    def is_delicate(self) -> bool:
        """Whether the weights cancel too nearly for float32, or lie beyond its range."""
        sizes = np.abs(self.weights)
        cancellation = float(sizes.sum()) / max(1.0, abs(float(self.weights.sum())))
        return (
            cancellation * math.sqrt(min(self.taps, MOST_MASK_TAPS)) > _MOST_CANCELLATION
            or not _fits_float32(float(sizes.max()))
            or not _fits_float32(float(sizes.min(where=sizes > 0, initial=1.0)))
            or not _fits_float32(self.cval)
        )

    @property
    def scratch(self) -> int:
        return 8 if self.by_fft else 0

    def sum_dtype(self, work: DType) -> DType:
        return FLOAT64 if self.is_long or self.is_delicate else work


@dataclass(frozen=True, eq=False)
class Bilateral(Window):
    """A mean by `weights`, each times a Gaussian of the pixel's difference from the centre."""

    weights: NDArray[np.float64]
    sigma_range: float
    skips_nan: bool = False

    def sum_dtype(self, work: DType) -> DType:
        fits = _fits_float32(self.sigma_range) and _fits_float32(self.cval)
        return work if fits and self.taps <= _MOST_BILATERAL_TAPS else FLOAT64


@dataclass(frozen=True, eq=False)
class Rank(Window):
    """The value at index `rank` of the sorted window, or NaN if that holds one. -0 becomes 0."""

    rank: int
    percent: float = 50.0  # that `rank` came from, unless it is an extreme

    def rank_among(self, count: int) -> int:
        """The rank where only so many of the window's pixels count."""
        return rank_at(self.percent, count)

    @property
    def extreme(self) -> Literal["min", "max"] | None:
        return "min" if self.rank == 0 else "max" if self.rank == self.taps - 1 else None

    @property
    def scratch(self) -> int:
        return 1

    def dtype_after(self, dtype: DType, work: DType) -> DType:
        """It also compares in this dtype, which is the input's own if that can be."""
        fits = self.mode != "constant" or dtype.kind == "f" or self._saturates(dtype)
        return dtype if fits and dtype != np.float16 else work

    def _saturates(self, dtype: DType) -> bool:
        """Whether the integer that is nearest to `cval` gives the same result."""
        limits = np.iinfo(dtype)
        never_wins = {"min": self.cval >= limits.max, "max": self.cval <= limits.min, None: False}
        if self.holds_centre and never_wins[self.extreme]:
            return True
        return holds(dtype, self.cval) or self.cval == float(limits.max)


def rank_at(percent: float, count: int) -> int:
    return min(int(count * percent / 100), count - 1)


@dataclass(frozen=True, eq=False)
class Pointwise(Op):
    """Looks at one pixel x, and has two constants a and b. `code` names it to the CUDA kernels."""

    code: ClassVar[str]
    a: float = 0.0
    b: float = 0.0


class Affine(Pointwise):
    """a * x + b."""

    code = "a"

    def sum_dtype(self, work: DType) -> DType:
        cancels = self.b != 0 and abs(self.a) > _MOST_SCALE
        return work if _fits_float32(self.a) and _fits_float32(self.b) and not cancels else FLOAT64


class Clip(Pointwise):
    """x, but no less than a and no more than b. NaN stays."""

    code = "c"


class Threshold(Pointwise):
    """1 where x > a, else 0."""

    code = "t"


class Square(Pointwise):
    code = "q"


Blending = Literal["sum", "length", "root"]


@dataclass(frozen=True, eq=False)
class Combine(Op):
    """Runs each branch on the same input, and folds their results from first to last.

    sum: each times its factor. length: the root of the sum of their squares. root: of two branches,
    the root of the second less the square of the first.
    """

    branches: tuple[tuple[Op, ...], ...]
    how: Blending = "sum"
    factors: tuple[float, ...] = field(default=())

    @cached_property
    def reach(self) -> Mapping[int, int]:
        axes = {axis for branch in self.branches for op in branch for axis in op.reach}
        return {
            axis: max(sum(op.reach.get(axis, 0) for op in branch) for branch in self.branches)
            for axis in axes
        }

    @property
    def inner(self) -> tuple[Op, ...]:
        return tuple(op for branch in self.branches for op in branch)

    @property
    def wraps(self) -> bool:
        return any(op.wraps for op in self.inner)

    @property
    def scratch(self) -> int:
        return 2 + max((op.scratch for op in self.inner), default=0)


@dataclass(frozen=True, eq=False)
class AroundHoles(Op):
    """Primitives that together make one window, in which holes do not count as data."""

    ops: tuple[Op, ...]

    @cached_property
    def reach(self) -> Mapping[int, int]:
        return Combine((self.ops,)).reach

    @property
    def inner(self) -> tuple[Op, ...]:
        return self.ops

    @property
    def wraps(self) -> bool:
        return any(op.wraps for op in self.ops)

    @property
    def scratch(self) -> int:
        return 3 + max(op.scratch for op in self.ops)

    def dtype_after(self, dtype: DType, work: DType) -> DType:
        return self.ops[0].dtype_after(dtype, work)


@dataclass(frozen=True, eq=False)
class Function(Op):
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
class Sweeps(Op):
    """`ops` on an image of `shape`, `n` times or until no pixel changes by more than `tol`."""

    ops: tuple[Op, ...]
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
        return Combine((self.ops,)).reach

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
        return {op.wraps and not self.is_fixed for op in self.ops if axis in op.reach}

    def mixes_modes(self, axis: int) -> bool:
        """Whether some of its primitives wrap along this axis, and others have to see the edge."""
        return len(self._wrapping(axis)) > 1

    def rim(self, axis: int) -> int:
        """The pixels at each end that keep their values. An axis of length one has no ends."""
        return self.sweep_reach.get(axis, 0) if self.is_fixed and self.shape[axis] > 1 else 0

    def wraps_along(self, axis: int) -> bool:
        return any(self._wrapping(axis)) and 0 < self.reach.get(axis, 0) < self.shape[axis]

    @property
    def inner(self) -> tuple[Op, ...]:
        return self.ops

    @property
    def scratch(self) -> int:
        return 1 + max((op.scratch for op in self.ops), default=0)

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


def nested(ops: Iterable[Op]) -> Iterator[Op]:
    for op in ops:
        yield op
        yield from nested(op.inner)


def _fits_float32(value: float) -> bool:
    return value == 0 or not math.isfinite(value) or 1e-37 < abs(value) < 1e38

"""The primitives that read a window or a single pixel."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from pipeline.core.dtypes import FLOAT64, DType, holds, is_wide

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
class Primitive:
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
    def inner(self) -> tuple["Primitive", ...]:
        """The primitives that it is made of."""
        return ()

    def sum_dtype(self, work: DType) -> DType:
        """The float in which it multiplies and adds."""
        return work

    def dtype_after(self, dtype: DType, work: DType) -> DType:
        """The dtype in which it passes its values on, given that of its input."""
        return work


@dataclass(frozen=True, eq=False)
class Window(Primitive):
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
    def is_average(self) -> bool:
        return bool(self.weights.min() >= 0 and abs(self.weights.sum() - 1) < 1e-12)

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
class Pointwise(Primitive):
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

    def dtype_after(self, dtype: DType, work: DType) -> DType:
        """64-bit integers keep their dtype if the result is always one of its values."""
        if not is_wide(dtype):
            return work
        limits = np.iinfo(dtype)
        bounds = max(self.a, limits.min), min(self.b, limits.max)
        return dtype if all(holds(dtype, bound) for bound in bounds) else work


class Threshold(Pointwise):
    """1 where x > a, else 0."""

    code = "t"


class Square(Pointwise):
    code = "q"


def _fits_float32(value: float) -> bool:
    return value == 0 or not math.isfinite(value) or 1e-37 < abs(value) < 1e38

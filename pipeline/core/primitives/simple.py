"""The base classes of primitives, and those that do arithmetic on a window or a single pixel."""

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

# With more taps than these, one float32 sum can miss the promised accuracy of 1e-5. The limit is
# lower for a 1-D kernel (a "line") because a separable step adds up the errors of several.
MOST_LINE_TAPS = 129
MOST_MASK_TAPS = 256
_MAX_CANCELLATION = 256
_MAX_SCALE = 32
_MAX_BILATERAL_TAPS = 5000  # higher, because the errors of summed differences are unbiased
# The most taps that are summed directly, by the number of axes. Above it, an FFT is faster on an
# H100.
_MAX_DIRECT_TAPS = {1: 1537, 2: 2048, 3: 1024}


@dataclass(frozen=True, eq=False, kw_only=True)
class Primitive:
    # The indices of the channels that the primitive applies to. None means all.
    channels: frozenset[int] | None = None
    # Whether the chain must work in float64, because later primitives amplify this one's rounding
    # errors too much for float32.
    precise: bool = False

    @property
    def reach(self) -> Mapping[int, int]:
        """The radius of its window in pixels, for each axis along which it has one."""
        return {}

    def wraps_along(self, axis: int) -> bool:
        """Return whether it reads pixels from the far side of the image at that axis's edges."""
        return any(primitive.wraps_along(axis) for primitive in self.inner)

    @property
    def scratch(self) -> int:
        """The number of block-sized temporary arrays that it needs, besides input and result."""
        return 0

    @property
    def inner(self) -> tuple["Primitive", ...]:
        """The primitives that it is made of."""
        return ()

    def sum_dtype(self, work: DType) -> DType:
        """Return the float type in which it multiplies and adds."""
        return work

    def dtype_after(self, dtype: DType, work: DType) -> DType:
        """Return the dtype of the values that it passes on, given the dtype of its input."""
        return work


@dataclass(frozen=True, eq=False)
class Window(Primitive):
    """A primitive that reads a window around each pixel.

    out[i] depends on in[i + k - before] for each true index k of `window`, which has as many
    dimensions as the image. `mode` and `cval` extend the image beyond its edges.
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

    def wraps_along(self, axis: int) -> bool:
        return self.mode == "wrap" and axis in self.reach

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
        return self.taps > _MAX_DIRECT_TAPS.get(len(self.reach), MOST_MASK_TAPS)

    @cached_property
    def is_average(self) -> bool:
        return bool(self.weights.min() >= 0 and abs(self.weights.sum() - 1) < 1e-12)

    @cached_property
    def is_delicate(self) -> bool:
        """Whether float32 is too coarse, because the weights nearly cancel or are out of range."""
        sizes = np.abs(self.weights)
        cancellation = float(sizes.sum()) / max(1.0, abs(float(self.weights.sum())))
        return (
            cancellation * math.sqrt(min(self.taps, MOST_MASK_TAPS)) > _MAX_CANCELLATION
            or not _fits_float32(float(sizes.max()))
            or not _fits_float32(float(sizes.min(where=sizes > 0, initial=1.0)))
            or not _fits_float32(self.cval)
        )

    def sum_dtype(self, work: DType) -> DType:
        return FLOAT64 if self.is_long or self.is_delicate else work


@dataclass(frozen=True, eq=False)
class Bilateral(Window):
    """A mean whose `weights` are scaled by a Gaussian of the difference from the centre."""

    weights: NDArray[np.float64]
    sigma_range: float
    skips_nan: bool = False

    def sum_dtype(self, work: DType) -> DType:
        fits = _fits_float32(self.sigma_range) and _fits_float32(self.cval)
        return work if fits and self.taps <= _MAX_BILATERAL_TAPS else FLOAT64


@dataclass(frozen=True, eq=False)
class Pointwise(Primitive):
    """A function of one pixel x and two constants a and b. `code` identifies it to CUDA kernels."""

    code: ClassVar[str]
    a: float = 0.0
    b: float = 0.0


class Affine(Pointwise):
    """a * x + b."""

    code = "a"

    def sum_dtype(self, work: DType) -> DType:
        cancels = self.b != 0 and abs(self.a) > _MAX_SCALE
        return work if _fits_float32(self.a) and _fits_float32(self.b) and not cancels else FLOAT64


class Unpacking(Affine):
    """a * x + b in float64, as NumPy has it. So 2000 * 1e-4 is what a user means by 0.2."""

    def sum_dtype(self, work: DType) -> DType:
        return FLOAT64


class Clip(Pointwise):
    """x, clamped to the range from a to b. NaN stays NaN."""

    code = "c"

    def dtype_after(self, dtype: DType, work: DType) -> DType:
        """Return the working float, or a 64-bit integer `dtype` if it can hold both bounds."""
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

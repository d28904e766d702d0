"""Richardson-Lucy iterations on one block, on either back end.

Each iteration spreads information by two radii of the PSF. So the first is computed on nearly all
of the block, and each later one on less of it, until the last covers only what is wanted.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pipeline.backends.fourier import Correlator, Finish, workspace_bytes
from pipeline.core.dtypes import FLOAT64, Array, DType, is_cupy, namespace
from pipeline.core.geometry import Box, Shape, slices, whole
from pipeline.core.primitives import Correlation

# In Richardson-Lucy the ratio stays below about 1 / the PSF's centre. It is limited to so many
# times that, so that a divisor which is only the FFT's rounding error cannot spoil other pixels.
_LARGEST_RATIO = 64
# As shares of the peak: the centre below which ratios are too large for float32, as with a
# doughnut, and the least that it is taken to be.
_HOLLOW, _LEAST_CENTRE = 1 / 4, 2.0**-30
_LEAST_FACTOR = 2.0**-16  # of one iteration, if the back projector has negative weights
_SAFE_EXPONENT = 40  # A block whose peak has a larger or smaller one is scaled for the transforms.


@dataclass(frozen=True, eq=False)
class Model:
    """How one channel was formed: by a blur with `psf`, and an added `background`."""

    psf: NDArray[np.float64]
    back: NDArray[np.float64]  # as large as `psf`
    background: float

    @cached_property
    def forward(self) -> Correlation:
        before = tuple((taps - 1) // 2 for taps in self.psf.shape)
        return _correlation(np.flip(self.psf), before)

    @cached_property
    def backward(self) -> Correlation:
        return _correlation(self.back, tuple(taps // 2 for taps in self.back.shape))

    @property
    def reach(self) -> Shape:
        """Of one iteration."""
        return tuple(taps - 1 for taps in self.psf.shape)

    @property
    def centre(self) -> float:
        """The share of a pixel's light that stays in it."""
        own = self.psf[tuple(taps // 2 for taps in self.psf.shape)]
        return float(max(own, _LEAST_CENTRE * self.psf.max()))

    def precision(self, work: DType) -> DType:
        """The float that the iterations need, for a result of `work`."""
        return FLOAT64 if self.centre < _HOLLOW * self.psf.max() else work

    def equals(self, other: "Model") -> bool:
        return self.background == other.background and np.array_equal(self.psf, other.psf)

    def memory(self, shape: Shape, work: DType, device: str) -> int:
        """For a block of this shape: the data, the estimate, their ratio, and a mask of holes."""
        work = self.precision(work)
        arrays = math.prod(shape) * (3 * work.itemsize + 1)
        return arrays + workspace_bytes(shape, self.psf.shape, work, device, kernels=2)


def _correlation(weights: NDArray[np.float64], before: Shape) -> Correlation:
    return Correlation(np.broadcast_to(True, weights.shape), before, "reflect", 0.0, weights)


def deconvolved(
    model: Model, block: Array, start: Array | None, want: Box, iterations: int, dtype: DType
) -> tuple[Array, Array]:
    """Return the estimate in `want`, and the largest change in each iteration.

    The iterations go on from the estimate `start`, or else begin with the data. Pixels that are not
    finite are holes: they keep their values, and the others are computed from those that are left.
    """
    xp, shape, work = namespace(block), block.shape, model.precision(dtype)
    data, holes, peak = _data(block, model.background, work)
    estimate = data.copy() if start is None else start.astype(work, order="C")
    if holes is not None:
        xp.copyto(estimate, 0, where=holes)
    changes, exponent = xp.zeros(iterations, work), math.frexp(peak)[1]
    exponent *= abs(exponent) > _SAFE_EXPONENT
    _scale(-exponent, data, estimate)
    if peak and iterations:
        device = "gpu" if is_cupy(block) else "cpu"
        forward = Correlator(model.forward, shape, work, device)
        backward = Correlator(model.backward, shape, work, device)
        ratio = xp.empty_like(data)
        if holes is not None:  # The blurred estimate lacks the holes' light, so the data must too.
            forward.run(xp.logical_not(holes, out=ratio), whole(shape), data, Finish.multiplying(0))
            xp.copyto(data, np.nan, where=holes)
        noise = math.ldexp(peak, -exponent) * float(np.finfo(work).eps)
        share, least = model.centre / _LARGEST_RATIO, _LEAST_FACTOR * (model.back.min() < 0)
        before = model.backward.before
        after = tuple(reach - own for reach, own in zip(model.reach, before, strict=True))
        for number in range(iterations):
            margin = tuple((iterations - 1 - number) * reach for reach in model.reach)
            updated = _widened(want, margin, margin, shape)
            divided = _widened(updated, before, after, shape)
            place = slices(divided)
            forward.run(estimate, divided, ratio[place], Finish.dividing(data[place], noise, share))
            multiplying, change = Finish.multiplying(least), changes[number:]
            backward.run(ratio, updated, estimate[slices(updated)], multiplying, change=change)
        del ratio
    estimate = estimate[slices(want)]
    _scale(exponent, estimate, changes)
    if exponent > 0:
        for each in (estimate, changes):
            xp.minimum(each, np.finfo(dtype).max, out=each)
    estimate = estimate.astype(dtype, copy=False)
    if holes is not None:
        xp.copyto(estimate, block[slices(want)], where=holes[slices(want)])
    return estimate, changes


def _data(block: Array, background: float, work: DType) -> tuple[Array, Array | None, float]:
    """Return the light in each pixel, which is 0 in the holes, the holes if any, and its peak."""
    xp = namespace(block)
    data, holes = block.astype(work, order="C"), None
    if background:
        data -= work.type(background)
    low, peak = 0.0 if block.dtype.kind == "u" and not background else float(data.min()), data.max()
    if not (math.isfinite(low) and math.isfinite(peak)):
        holes = xp.isfinite(data)
        xp.copyto(data, 0, where=xp.logical_not(holes, out=holes))
        peak = data.max()
    if not low >= 0:
        xp.maximum(data, 0, out=data)
    return data, holes, max(float(peak), 0)


def _scale(exponent: int, *arrays: Array) -> None:
    for each in arrays if exponent else ():
        with np.errstate(over="ignore"):
            namespace(each).ldexp(each, exponent, out=each)


def _widened(box: Box, before: Shape, after: Shape, shape: Shape) -> Box:
    spans = zip(box, before, after, shape, strict=True)
    return tuple(range(max(s.start - a, 0), min(s.stop + b, length)) for s, a, b, length in spans)

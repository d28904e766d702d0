"""The Wiener-Butterworth back projector of Guo et al., Nature Biotechnology 38, 1337 (2020)."""

import numpy as np

from pipeline.steps.kernels import Weights, along_axis

_LEAST_GAIN = 1e-6  # at the cutoff. That of a box is exactly zero.


def wiener_butterworth(psf: Weights, alpha: float, order: int) -> Weights:
    """Return the weights to correlate with in place of `psf`, which sums to 1.

    The paper convolves with the inverse transform of B = conj(H) G, where the gain G is real. That
    is a correlation with the PSF once it has been filtered by G.
    """
    axes = [axis for axis, length in enumerate(psf.shape) if length > 1]
    if not axes:
        return psf
    cutoffs = {axis: 1 / _full_width(psf, axis) for axis in axes}  # in cycles per pixel
    gains = np.array([_gain(psf, axis, min(cutoff, 0.5)) for axis, cutoff in cutoffs.items()])
    epsilon = max(np.mean(gains / (gains**2 + alpha)) / gains.mean() ** 2 - 1, 0)
    radii = sum(
        along_axis((np.fft.fftfreq(psf.shape[axis]) / cutoff) ** 2, axis, psf.ndim)
        for axis, cutoff in cutoffs.items()
    )
    transform = np.fft.fftn(psf)
    with np.errstate(over="ignore"):
        transform /= (np.abs(transform) ** 2 + alpha) * np.sqrt(1 + epsilon * radii**order)
    weights: Weights = np.fft.ifftn(transform).real
    return weights / float(weights.sum())


def _full_width(psf: Weights, axis: int) -> float:
    """The width at half the maximum, in pixels, of the line through the peak."""
    peak = np.unravel_index(psf.argmax(), psf.shape)
    through = (slice(None) if other == axis else int(at) for other, at in enumerate(peak))
    line = np.pad(psf[tuple(through)], 1) / psf.max()
    width = 0.0
    for side in (line[peak[axis] + 1 :], line[peak[axis] + 1 :: -1]):
        below = int(np.argmax(side < 0.5))
        width += below - (0.5 - side[below]) / (side[below - 1] - side[below])
    return width


def _gain(psf: Weights, axis: int, frequency: float) -> float:
    """|H| at a frequency along one axis."""
    line = psf.sum(tuple(other for other in range(psf.ndim) if other != axis))
    wave = np.exp(-2j * np.pi * frequency * np.arange(len(line)))
    return max(float(abs(line @ wave)), _LEAST_GAIN)

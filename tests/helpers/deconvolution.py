"""References for deconvolution, in float64 on the whole image, and images to try it on."""

import numpy as np
from scipy import signal


def _convolved(values, weights, before):
    """Convolve with reflected edges. SciPy's ndimage is too slow for a large PSF."""
    pads = [(own, taps - 1 - own) for own, taps in zip(before, weights.shape, strict=True)]
    return signal.convolve(np.pad(values, pads, "symmetric"), weights, "valid")


def convolve(values, weights):
    return _convolved(values, weights, [(taps - 1) // 2 for taps in weights.shape])


def correlate(values, weights):
    return _convolved(values, np.flip(weights), [taps // 2 for taps in weights.shape])


def richardson_lucy(data, psf, iterations):
    data, psf = np.asarray(data, float), psf / psf.sum()
    estimate = data
    for _ in range(iterations):
        blurred = np.maximum(convolve(estimate, psf), 1e-12 * data.max())
        estimate = estimate * correlate(data / blurred, psf)
    return estimate


def gaussian_psf(shape, sigmas):
    places = np.indices(shape, sparse=True)
    each = zip(places, shape, sigmas, strict=True)
    return np.exp(-0.5 * sum(((place - n // 2) / sigma) ** 2 for place, n, sigma in each))


def phantom(shape, seed=0):
    """Thin shells and small beads on a dim background."""
    rng, places = np.random.default_rng(seed), np.indices(shape, sparse=True)
    image = np.full(shape, 10.0)
    for radius in [*rng.uniform(4, 10, 8), *[0] * 30]:
        centre = rng.uniform(0.15, 0.85, len(shape)) * shape
        distance = np.sqrt(sum((p - c) ** 2 for p, c in zip(places, centre, strict=True)))
        image += rng.uniform(500, 1000) * np.exp(-0.5 * (distance - radius) ** 2)
    return image


def spots(shape, seed=0, dtype="uint16"):
    """Noise with a few bright pixels, so that any seam would show."""
    rng = np.random.default_rng(seed)
    return (rng.uniform(20, 200, shape) + 4000 * (rng.random(shape) < 0.01)).astype(dtype)


def assert_close(found, expected, share=2e-5):
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=0, atol=share * np.nanmax(expected))

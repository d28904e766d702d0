"""Finding and removing what a measurement adds to a point spread function."""

import numpy as np

from pipeline.errors import InvalidValueError
from pipeline.steps.kernels import Weights

_LEAST_FOR_A_BACKGROUND, _LEAST_FOR_A_CENTRE = 7, 5  # pixels along an axis
_FLAT = 1 / 6  # A background varies by less than this share of itself, and a tail by more.
_STANDS_OUT, _NOISE = 8, 3  # in standard deviations of the background: a peak, and no signal
_HARMLESS, _SUSPECT = 0.01, 0.2  # a background's share of all the light
_HARMLESS_NOISE = 0.05  # the same for a noisy one, which fine rings can be taken for
_WHITE = 0.8  # Noise differs between neighbours by at least this share of what chance would give.
_LEAST_NOISE_PIXELS = 64
_COMPACT = 0.15  # the most pixels, as a share, that are above half of the peak
_OFF_CENTRE = 0.75  # pixels
_AS_GIVEN = "To use it as it is, give adjust=false."


def without_background(psf: Weights) -> tuple[Weights, list[str]]:
    """Subtract a flat background, such as a camera's offset. Return the PSF with any notes."""
    long = [length for length in psf.shape if length > 1]
    if not long or max(long) < _LEAST_FOR_A_BACKGROUND:
        return psf, []
    blocks = [psf]
    for axis, length in enumerate(psf.shape):
        count = min(max(length // 3, 3), 5, length)
        blocks = [part for each in blocks for part in np.array_split(each, count, axis)]
    # Out of focus, a PSF's own light can fill the corners, so the darkest block is taken.
    darkest = min(blocks, key=lambda block: float(np.median(block)))
    level = float(np.median(darkest))
    noise = 1.4826 * float(np.median(np.abs(darkest - level)))  # a normal standard deviation
    height, share = psf.max() - level, level * psf.size / psf.sum()
    is_compact = np.mean(psf > level + height / 2) <= max(_COMPACT, 3 / psf.size)
    # Diffraction leaves dark rings, which a background fills.
    has_floor = np.percentile(psf, 1) > level / 2 and height > _STANDS_OUT * noise
    is_raised = is_compact and has_floor and share > _HARMLESS
    is_flat = is_raised and noise <= _FLAT * level
    if is_compact and not is_flat and (found := _level_of_noise(psf, blocks)):
        (level, noise), is_flat = found, True
    if not (is_raised or is_flat):
        return psf, []
    if not is_flat:
        note = (
            f"The PSF falls only to {level:.4g}, from a peak of {psf.max():.4g}. It is cropped too "
            "tightly to tell whether that is a background. If it is, subtract it."
        )
        return psf, [note] * bool(share > _SUSPECT)
    note = f"A flat background of {level:.4g} is subtracted from the PSF, whose peak is"
    signal = np.where(psf > level + _NOISE * noise, psf - level, 0)
    return signal, [f"{note} {psf.max():.4g}. {_AS_GIVEN}"]


def _level_of_noise(psf: Weights, blocks: list[Weights]) -> tuple[float, float] | None:
    """The mean and standard deviation of a background of so few counts that it is not smooth.

    A PSF's own tail varies slowly, while noise differs as much between neighbours as anywhere.
    """
    dark = sorted(blocks, key=np.mean)[: len(blocks) // 2]
    pixels = np.concatenate([block.ravel() for block in dark])
    level, noise = float(pixels.mean()), float(pixels.std())
    is_large = level * psf.size > _HARMLESS_NOISE * psf.sum() and pixels.size >= _LEAST_NOISE_PIXELS
    if not (is_large and psf.max() - level > _STANDS_OUT * noise):
        return None
    for axis in range(psf.ndim):
        steps = np.concatenate([np.diff(block, axis=axis).ravel() for block in dark])
        if steps.size and np.mean(steps**2) / 2 < _WHITE * noise**2:
            return None
    return level, noise


def centred(psf: Weights, axes: str) -> tuple[Weights, list[str]]:
    """Move the peak to the centre by whole pixels, since it would shift the whole result.

    A lopsided PSF stays where it is if either its peak or its centre of mass is in the middle.
    """
    top, padding, moves = psf >= psf.max() * (1 - 1e-6), [], []
    for axis, length in enumerate(psf.shape):
        others = tuple(other for other in range(psf.ndim) if other != axis)
        places = np.arange(length)
        peak, mass = (np.average(places, weights=each.sum(others)) for each in (top, psf))
        # An even length has two middle pixels, and tools differ on which one is the centre.
        before, after = (length - 1) // 2 - _OFF_CENTRE, length // 2 + _OFF_CENTRE
        is_off = max(peak, mass) < before or min(peak, mass) > after
        shift = length // 2 - round(peak) if is_off and length >= _LEAST_FOR_A_CENTRE else 0
        if shift and round(peak) in (0, length - 1):
            raise InvalidValueError(
                f"psf has its peak on its edge along {axes[axis]}, so it is cut off, or stored "
                f"with its centre at index 0. Put the peak in the middle. {_AS_GIVEN}"
            )
        padding.append((max(2 * shift, 0), max(-2 * shift, 0)))
        moves += [f"{shift:+} along {axes[axis]}"] * bool(shift)
    if not moves:
        return psf, []
    note = f"The PSF is off-centre, so it is moved by {', '.join(moves)}, in pixels. {_AS_GIVEN}"
    return np.pad(psf, padding), [note]


def trimmed(psf: Weights) -> Weights:
    """Cut off zeros, as many on each side, since they would only deepen the halo."""
    kept = []
    for places, length in zip(np.nonzero(psf), psf.shape, strict=True):
        margin = min(places.min(), length - 1 - places.max())
        kept.append(slice(margin, length - margin))
    return psf[tuple(kept)]

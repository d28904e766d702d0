"""Whether a user's function leaves seams: a sample filtered whole, against the same in tiles."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.core.axes import CHANNEL, SPACE
from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box, Shape, ceil_div
from pipeline.core.holes import as_floats
from pipeline.errors import InvalidValueError
from pipeline.filtering import Filtering, RunOptions
from pipeline.formats import Source
from pipeline.formats.cropping import Crop
from pipeline.reading import Reading
from pipeline.slicing import cropped
from pipeline.steps import Map

_MARGIN = 24  # pixels beyond the halo, on each side of the seam
_TOLERANCE = 1e-5


def check_halo(image: Filtering, step: Map, client: Any, device: object) -> None:
    """Of `step`, when it follows those of `image`."""
    image, axes = image.first_image(), image.axes
    box = _sample_box(image.shape, axes, step.spread("halo", axes, 0))
    part, work = cropped(image, Crop(box, tuple(range(len(box))))), image.stages()[-1].work
    sample = part.compute(client, work, RunOptions(device))[0]
    sample = as_floats(sample, part.nodata(work)).astype(work)
    for pixels in _trials(sample):
        trial = Filtering(Reading(Source(pixels), axes)).then([image.reading.fitted(step)])
        _compare(trial, client, device)


def _sample_box(shape: Shape, axes: str, halo: Mapping[int, int]) -> Box:
    """The middle of the image, with every channel."""
    box = []
    for axis, (length, letter) in enumerate(zip(shape, axes, strict=True)):
        wanted = 2 * (halo.get(axis, 0) + (_MARGIN if axis in halo or letter in SPACE else 1))
        size = length if letter == CHANNEL else min(wanted, length)
        box.append(range((length - size) // 2, (length + size) // 2))
    return tuple(box)


def _trials(sample: Array) -> tuple[Array, Array]:
    """`sample`, and noise in its range: no halo is too narrow where an image is flat."""
    finite = sample[np.isfinite(sample)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    noise = np.random.default_rng(0).uniform(low, high if high > low else low + 100, sample.shape)
    return sample, noise.astype(sample.dtype)


def _compare(trial: Filtering, client: Any, device: object) -> None:
    def compute(tile: Shape) -> Array:
        return trial.compute(client, "float64", RunOptions(device, tile))[0]

    shape, axes = trial.shape, trial.axes
    whole = compute(tile=shape)
    allowed = _TOLERANCE * np.abs(whole[np.isfinite(whole)]).max(initial=0)
    for axis, letter in enumerate(axes):
        tile = tuple(ceil_div(n, 2) if other == axis else n for other, n in enumerate(shape))
        wrong = ~np.isclose(compute(tile=tile), whole, rtol=0, atol=allowed, equal_nan=True)
        if wrong.any():
            raise InvalidValueError(
                f"map: the halo is too narrow along {letter}. Cutting a sample in two there "
                f"changed {wrong.sum():,} of its {wrong.size:,} pixels."
            )

"""Whether a user's function leaves seams: a sample filtered whole, against the same in tiles."""

from collections.abc import Callable, Mapping

import numpy as np

from pipeline.axes import CHANNEL, SPACE
from pipeline.dtypes import Array
from pipeline.errors import InvalidValueError
from pipeline.geometry import Box, Shape, ceil_div

_MARGIN = 24  # pixels beyond the halo, on each side of the seam
_TOLERANCE = 1e-5


def sample_box(shape: Shape, axes: str, halo: Mapping[int, int]) -> Box:
    """The middle of the image, with every channel."""
    box = []
    for axis, (length, letter) in enumerate(zip(shape, axes, strict=True)):
        wanted = 2 * (halo.get(axis, 0) + (_MARGIN if axis in halo or letter in SPACE else 1))
        size = length if letter == CHANNEL else min(wanted, length)
        box.append(range((length - size) // 2, (length + size) // 2))
    return tuple(box)


def varied(sample: Array) -> Array:
    """`sample`, or noise if it is blank: no halo is too narrow for a flat image."""
    finite = sample[np.isfinite(sample)]
    if finite.size and finite.min() < finite.max():
        return sample
    noise = np.random.default_rng(0).uniform(0, 100, sample.shape)
    return (noise + finite.max(initial=0)).astype(sample.dtype)


def compare(compute: Callable[[Shape], Array], shape: Shape, axes: str) -> None:
    """`compute` filters the sample in tiles of the given shape."""
    whole = compute(shape)
    allowed = _TOLERANCE * np.abs(whole[np.isfinite(whole)]).max(initial=0)
    for axis, letter in enumerate(axes):
        tile = tuple(ceil_div(n, 2) if other == axis else n for other, n in enumerate(shape))
        wrong = ~np.isclose(compute(tile), whole, rtol=0, atol=allowed, equal_nan=True)
        if wrong.any():
            raise InvalidValueError(
                f"map: the halo is too narrow along {letter}. Cutting a sample in two there "
                f"changed {wrong.sum():,} of its {wrong.size:,} pixels."
            )

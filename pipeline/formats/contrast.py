"""Measure a display window from an output's pixels, for a channel that has none."""

import math
from collections.abc import Iterator

import numpy as np

from pipeline.core.axes import CHANNEL
from pipeline.core.geometry import Box, shape_of
from pipeline.storage import Reader

_SIDE, _PATCHES = 256, 9
_MOST_READ_WHOLE = 2**22  # pixels


def measured_range(
    readers: list[Reader], letters: str, channel: int, nodata: float | None
) -> tuple[float, float]:
    """Return the minimum and maximum valid value in a sample of a channel, widened if equal.

    The readers are levels of one image, with axes named by `letters`.
    """
    low, high = math.inf, -math.inf
    for reader in readers:
        for box in _sample(reader, letters, channel):
            reader.read(box, pixels := np.empty(shape_of(box), reader.dtype))
            valid = pixels[np.isfinite(pixels) & (pixels != nodata)]
            if valid.size:
                low, high = min(low, float(valid.min())), max(high, float(valid.max()))
    if low < high:
        return low, high
    return (min(low, 0.0), max(low, 0.0)) if math.isfinite(low) and low else (0.0, 1.0)


def _sample(reader: Reader, letters: str, channel: int) -> Iterator[Box]:
    """Yield the whole of a small channel, or patches along the diagonal of a large one."""
    lengths = zip(letters, reader.shape, strict=True)
    spans = [range(n)[channel : channel + 1] if a == CHANNEL else range(n) for a, n in lengths]
    if (size := math.prod(map(len, spans))) <= _MOST_READ_WHOLE:
        yield from [tuple(spans)] if size else []
        return
    for number in range(1, _PATCHES + 1):
        box = []
        for letter, span in zip(letters, spans, strict=True):
            side = min(len(span), _SIDE if letter in "yx" else 1)
            box.append(span[(len(span) - side) * number // (_PATCHES + 1) :][:side])
        yield tuple(box)

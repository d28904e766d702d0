"""Unsigned keys that sort like the values of any dtype, for exact extremes and medians."""

import functools
from typing import NamedTuple

import numpy as np

from pipeline.backends.strides import unsigned
from pipeline.core.dtypes import Array, DType, namespace


class Keys(NamedTuple):
    """A value's key is `bits ^ flip`, and also `^ magnitude` if `bits > magnitude`."""

    flip: int
    # These are 0 for integers.
    magnitude: int = 0  # every bit but the sign
    infinity: int = 0  # the bits of infinity; only a NaN has a larger magnitude
    nan: int = 0  # the bits of the usual NaN
    nan_key: int = 0  # the key of every NaN: the lowest for a hole, and otherwise the highest

    def values(self, keys: Array, dtype: DType) -> Array:
        """Return the values that have these keys."""
        flip, magnitude = map(unsigned(dtype).type, (self.flip, self.magnitude))
        bits = keys.astype(flip.dtype) ^ flip
        if magnitude:
            bits = namespace(bits).where(bits > magnitude, bits ^ magnitude, bits)
        return bits.view(dtype)


@functools.cache
def keys_of(dtype: DType, *, descending: bool = False, has_holes: bool = False) -> Keys:
    ones = 256**dtype.itemsize - 1
    flip = (0 if dtype.kind == "u" else ones // 2 + 1) ^ (ones * descending)
    if dtype.kind != "f":
        return Keys(flip)
    infinity, nan = np.array([np.inf, np.nan], dtype).view(unsigned(dtype)).tolist()
    return Keys(flip, ones // 2, infinity, nan, 0 if has_holes else ones)

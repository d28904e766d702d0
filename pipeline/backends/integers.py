"""Integer arithmetic that never passes through floats, which would round large 64-bit values."""

import math

import numpy as np

from pipeline.backends.passes import Blend, Pass
from pipeline.core.dtypes import Array, DType, namespace


def convert(values: Array, dtype: DType, tally: Array | None) -> Array:
    source, target = np.iinfo(values.dtype), np.iinfo(dtype)
    low, high = max(source.min, target.min), min(source.max, target.max)
    clipped = values.clip(values.dtype.type(low), values.dtype.type(high))
    if tally is not None:
        tally[0] += (clipped != values).sum(dtype=np.uint64)
    return clipped.astype(dtype, order="C", copy=False)


def clip(values: Array, low: float, high: float) -> Array:
    """Clip exactly. Each bound must be a value of the dtype, or too far out to have any effect."""
    limits, own = np.iinfo(values.dtype), values.dtype.type
    return values.clip(own(int(max(low, limits.min))), own(int(min(high, limits.max))))


def above(values: Array, bound: float) -> Array:
    limits, whole = np.iinfo(values.dtype), math.floor(bound)
    if whole < limits.min:
        return namespace(values).ones(values.shape, bool)
    return values > values.dtype.type(min(whole, limits.max))


def midpoint(low: Array, high: Array) -> Array:
    """Return the mean of two integer arrays, rounded half to even, without overflow."""
    floor = (low >> 1) + (high >> 1) + (low & high & 1)
    return floor + ((low ^ high) & floor & 1)


def is_difference(each: Pass, values: Array) -> bool:
    """Return whether this pass subtracts 64-bit integers, as a top-hat does."""
    primitive = each.primitive
    return (
        isinstance(primitive, Blend)
        and (primitive.how, primitive.a, primitive.b) == ("sum", -1, 1)
        and values.dtype == primitive.other.dtype
        and values.dtype in (np.int64, np.uint64)
    )


def difference(each: Pass, values: Array, dtype: DType, tally: Array | None) -> Array:
    """Subtract `values` from the blend's other array, and clip the result to `dtype`.

    The difference can need 65 bits, so its sign and its magnitude are kept separately.
    """
    assert isinstance(each.primitive, Blend)
    xp, other = namespace(values), each.primitive.other
    negative = other < values
    size = xp.where(negative, values - other, other - values).astype(np.uint64)
    if dtype.kind == "f":
        size = size.astype(dtype)
    else:
        limits = np.iinfo(dtype)
        most = xp.where(negative, np.uint64(-limits.min), np.uint64(limits.max))
        if tally is not None:
            tally[0] += (size > most).sum(dtype=np.uint64)
        size = xp.minimum(size, most)
    return xp.where(negative, -size, size).astype(dtype, order="C")

"""Non-flat morphology and the majority filter on the CPU."""

import numpy as np

from pipeline.backends.padding import padded
from pipeline.backends.passes import Pass
from pipeline.core.dtypes import Array
from pipeline.core.geometry import shape_of
from pipeline.core.primitives import Majority, NonFlat


def non_flat(each: Pass, block: Array) -> Array:
    primitive, shape = each.primitive, shape_of(each.box)
    assert isinstance(primitive, NonFlat)
    part = padded(primitive, block, each.box, block.dtype)
    pick = np.maximum if primitive.is_highest else np.minimum
    result = np.full(shape, -np.inf if primitive.is_highest else np.inf, block.dtype)
    with np.errstate(all="ignore"):
        heights = primitive.heights.astype(block.dtype)
        for tap in np.argwhere(primitive.window):
            moved = part[tuple(slice(a, a + n) for a, n in zip(tap, shape, strict=True))]
            pick(result, moved + heights[tuple(tap)], out=result)
    return result + 0


def majority(each: Pass, block: Array, valid: Array | None) -> Array:
    import dataclasses

    primitive, shape = each.primitive, shape_of(each.box)
    assert isinstance(primitive, Majority)
    part = padded(primitive, block, each.box, block.dtype)
    counted = np.ones(part.shape, np.uint8)
    if valid is not None:
        counted = padded(dataclasses.replace(primitive, cval=1.0), valid, each.box, valid.dtype)
    result, best = np.zeros(shape, block.dtype), np.zeros(shape, np.int64)
    for level in np.unique(part):
        matches = ((part == level) if level == level else (part != part)) & (counted > 0)
        count = np.zeros(shape, np.int64)
        for tap in np.argwhere(primitive.window):
            count += matches[tuple(slice(a, a + n) for a, n in zip(tap, shape, strict=True))]
        result[count > (best if level == level else 0)] = level + 0
        best = np.maximum(best, count)
    return result

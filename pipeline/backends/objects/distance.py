"""The exact Euclidean distance transform, one axis at a time.

After each axis, a pixel holds its squared distance to the background within the axes so far. The
method is that of Felzenszwalb and Huttenlocher, "Distance transforms of sampled functions", Theory
of Computing 8 (2012).
"""

import math
from collections.abc import Mapping

from pipeline.backends.objects.kernels import kernels_for
from pipeline.core.dtypes import FLOAT32, Array, namespace

BYTES_PER_PIXEL = {"cpu": 9, "gpu": 13}


def transform(block: Array, sizes: Mapping[int, float], unit: float | None) -> Array:
    """Go along the axes in `sizes`, which has the size of a pixel along each.

    `block` is a uint8 mask, or the squared distances that other axes have left. If there is a
    `unit`, these axes are the last, and the result is the distance itself times that number.
    """
    xp, kernels, result = namespace(block), kernels_for(block), None
    for number, (axis, size) in enumerate(sizes.items(), 1):
        lines = math.prod(block.shape[:axis]), block.shape[axis], math.prod(block.shape[axis + 1 :])
        how = float(size * size), float(unit if unit and number == len(sizes) else 0)
        if result is None and block.dtype != FLOAT32 and lines[2] == 1:
            result = xp.empty(block.shape, FLOAT32)
            mask = xp.ascontiguousarray(block).reshape(lines[:2])
            kernels.distance_in_rows(mask, result.reshape(lines[:2]), *how)
            continue
        if result is None and block.dtype != FLOAT32:
            far = xp.where(block, FLOAT32.type("inf"), FLOAT32.type(0))
            result = xp.ascontiguousarray(far)
        elif result is None:
            result = block.copy(order="C")
        kernels.lower_envelopes(result.reshape(lines), *how)
    return result

"""Climbing a distance map on the CPU, by the rule in `objects/basins.py`."""

import numpy as np

from pipeline.backends.cpu.compiling import compiled, helper
from pipeline.core.dtypes import Array

_WELL_INSIDE = np.float32(1.001)  # times an offset's length; a higher pixel has it in sight


@helper
def _is_in_sight(volume: Array, z: int, y: int, x: int, dz: int, dy: int, dx: int) -> bool:
    """Walk through the pixels that the line enters, from face to face. Ties go to z, then to y."""
    nz, ny, nx = abs(dz), abs(dy), abs(dx)
    tz = ty = tx = 1  # The line next crosses a face of axis a at the time ta / na.
    for _ in range(nz + ny + nx - 1):
        if tz * ny <= ty * nz and tz * nx <= tx * nz and nz:
            z, tz = z + (1 if dz > 0 else -1), tz + 2
        elif ty * nx <= tx * ny and ny:
            y, ty = y + (1 if dy > 0 else -1), ty + 2
        else:
            x, tx = x + (1 if dx > 0 else -1), tx + 2
        if volume[z, y, x] == 0:
            return False
    return True


@helper
def _is_along(bounds: Array, margin: int, axis: int, at: int) -> bool:
    reach = margin * bounds[axis, 2]
    return bool(bounds[axis, 0] - reach <= at < bounds[axis, 1] + reach)


@helper
def _is_within(bounds: Array, margin: int, z: int, y: int, x: int) -> bool:
    """Whether a pixel is in the inner box, or with a `margin` of 1 within reach of it."""
    return bool(
        _is_along(bounds, margin, 0, z)
        & _is_along(bounds, margin, 1, y)
        & _is_along(bounds, margin, 2, x)
    )


@helper
def _best_offset(volume: Array, z: int, y: int, x: int, offsets: Array, steepness: Array) -> int:
    """The row of `offsets` that a pixel climbs by, or -1 at a summit."""
    depth, height, width = volume.shape
    own, best, steepest, shell, has_seen = volume[z, y, x], -1, np.float32(-1), 1, False
    for row in range(len(offsets)):
        if offsets[row, 3] != shell:
            if best >= 0 or not has_seen:
                break
            shell, has_seen = offsets[row, 3], False
        dz, dy, dx = offsets[row, 0], offsets[row, 1], offsets[row, 2]
        if not (0 <= z + dz < depth and 0 <= y + dy < height and 0 <= x + dx < width):
            continue
        other = volume[z + dz, y + dy, x + dx]
        slope = np.float32(0) if other == own else (other - own) * steepness[row]
        is_earlier = (dz * height + dy) * width + dx < 0
        is_better = (other > own or (other == own and is_earlier)) and slope > steepest
        if other == 0 or (has_seen and not is_better):
            continue
        if own * steepness[row] > _WELL_INSIDE or _is_in_sight(volume, z, y, x, dz, dy, dx):
            has_seen = True
            if is_better:
                best, steepest = row, slope
    return best


@helper
def _steepest_neighbour(pixels: Array, index: int, steps: Array, steepness: Array) -> int:
    """A shortcut, since most pixels have a higher neighbour. It is -1 for the others."""
    own, best, steepest = pixels[index], -1, np.float32(0)
    for row in range(len(steps)):
        slope = (pixels[np.uint64(index + steps[row])] - own) * steepness[row]
        if slope > steepest:
            best, steepest = row, slope
    return best


@compiled
def climb(
    heights: Array, offsets: Array, steepness: Array, bounds: Array, targets: Array, crosses: Array
) -> None:
    """Give each pixel the flat index that it climbs to, and mark the climbs across the inner box.

    The background gets -1. A summit gets its own index, and so does a pixel beyond reach.
    """
    groups, depth, height, width = heights.shape
    targets[:], crosses[:] = -1, False
    near, pixels = offsets[offsets[:, 3] == 1].astype(np.int64), heights.reshape(-1)
    steps = (near[:, 0] * height + near[:, 1]) * width + near[:, 2]
    inside = np.zeros_like(bounds)  # the pixels that have all their neighbours
    inside[:, 0] = np.minimum(bounds[:, 2], 1)
    inside[:, 1] = np.array(heights.shape[1:]) - inside[:, 0]
    for line in range(groups * depth * height):
        group, z, y = line // (depth * height), line // height % depth, line % height
        volume = heights[group]
        for x in range(width):
            if volume[z, y, x] == 0:
                continue
            targets[group, z, y, x] = line * width + x
            if not _is_within(bounds, 1, z, y, x):
                continue
            row = -1
            if _is_within(inside, 0, z, y, x):
                row = _steepest_neighbour(pixels, line * width + x, steps, steepness)
            # The steepest neighbour is the answer if it is in sight.
            if row < 0 or not _is_in_sight(
                volume, z, y, x, near[row, 0], near[row, 1], near[row, 2]
            ):
                row = _best_offset(volume, z, y, x, offsets, steepness)
            if row >= 0:
                dz, dy, dx = offsets[row, 0], offsets[row, 1], offsets[row, 2]
                targets[group, z, y, x] += (dz * height + dy) * width + dx
                ends_inside = _is_within(bounds, 0, z + dz, y + dy, x + dx)
                crosses[group, z, y, x] = _is_within(bounds, 0, z, y, x) != ends_inside


@compiled
def follow(targets: Array) -> None:
    """Replace each target by the end of its path."""
    for start in range(len(targets)):
        end = targets[start]
        if end < 0:
            continue
        while targets[end] != end:
            end = targets[end]
        at = start
        while at != end:
            following = targets[at]
            targets[at], at = end, following

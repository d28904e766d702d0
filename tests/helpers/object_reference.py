"""Masks that are hard to cut into tiles, and the rule of `split` written out pixel by pixel."""

import itertools
from fractions import Fraction

import numpy as np
from scipy import ndimage

# The share of pixels at which noise begins to span an image, by its axes and the connectivity.
PERCOLATION = {
    (1, 1): 0.7,
    (2, 1): 0.593,
    (2, 2): 0.407,
    (3, 1): 0.312,
    (3, 2): 0.137,
    (3, 3): 0.098,
}


def blobs(rng, shape, sigma=2.0, share=0.4):
    field = ndimage.gaussian_filter(rng.random(shape), sigma)
    return field > np.quantile(field, 1 - share)


def spiral(side):
    """One line that winds from the corner to the centre, with one line of background beside it."""
    mask = np.zeros((side, side), bool)
    (y, x), (dy, dx) = (0, 0), (0, 1)
    for length in [side - 1, *np.repeat(np.arange(side - 1, 0, -2), 2)]:
        for _ in range(length):
            mask[y, x], y, x = True, y + dy, x + dx
        dy, dx = dx, -dy
    mask[y, x] = True
    return mask


def random_case(rng):
    """Return a mask, a connectivity and a tile. Some rows are longer than a GPU's 32-bit word."""
    ndim = int(rng.choice([1, 2, 2, 3, 3, 3]))
    shape = (*rng.integers(2, 40 if ndim == 2 else 14, ndim - 1), rng.integers(2, 100))
    connectivity = int(rng.integers(1, ndim + 1))
    share = PERCOLATION[ndim, connectivity]
    mask = [rng.random(shape) < share, rng.random(shape) > share, blobs(rng, shape)][
        rng.integers(3)
    ]
    tile = tuple(int(rng.integers(n // 4 + 1, n + 3)) for n in shape)
    return mask, connectivity, tile


def in_raster_order(labels):
    """The same objects, numbered by their first pixels."""
    values, firsts, inverse = np.unique(labels, return_index=True, return_inverse=True)
    firsts[values == 0] = -1
    return (np.argsort(np.argsort(firsts)) + (0 not in values))[inverse]


def _is_in_sight(mask, start, offset):
    crossings = [
        (Fraction(2 * i + 1, abs(d)), axis) for axis, d in enumerate(offset) for i in range(abs(d))
    ]
    at = list(start)
    for _, axis in sorted(crossings):
        at[axis] += np.sign(offset[axis])
        if not mask[*at]:
            return False
    return True


def split(mask, radius):
    """For square pixels, and a mask that has some background."""
    heights, reach = ndimage.distance_transform_edt(mask).astype("f4"), max(int(radius), 1)
    shells = {}
    for offset in itertools.product(range(-reach, reach + 1), repeat=mask.ndim):
        if (shell := max(map(abs, offset))) == 1 or (shell and np.hypot.reduce(offset) <= radius):
            shells.setdefault(shell, []).append(offset)

    def climb(at):
        for _, offsets in sorted(shells.items()):
            seen = {}
            for offset in sorted(offsets, key=lambda each: np.dot(each, each)):
                to = tuple(np.add(at, offset))
                is_inside = all(0 <= i < n for i, n in zip(to, mask.shape, strict=True))
                if is_inside and _is_in_sight(mask, at, offset):
                    seen[to] = (heights[to] - heights[at]) * np.float32(1 / np.linalg.norm(offset))
            higher = [to for to, slope in seen.items() if slope > 0 or (slope == 0 and to < at)]
            if higher or not seen:
                return max(higher, key=seen.get, default=at)
        return at

    targets = {at: climb(at) for at in map(tuple, np.argwhere(mask))}
    labels = np.zeros(mask.shape, int)
    for start in targets:
        end = start
        while targets[end] != end:
            end = targets[end]
        labels[start] = 1 + np.ravel_multi_index(end, mask.shape)
    return in_raster_order(labels)


def f1_score(found, truth, least_overlap=0.5):
    """Objects match if their intersection is above this share of their union."""
    shared = np.zeros((found.max() + 1, truth.max() + 1))
    np.add.at(shared, (found.ravel(), truth.ravel()), 1)
    union = shared.sum(axis=0) + shared.sum(axis=1)[:, None] - shared
    matches = np.count_nonzero((shared > least_overlap * union)[1:, 1:])
    return 2 * matches / (len(np.unique(found)) + len(np.unique(truth)) - 2)

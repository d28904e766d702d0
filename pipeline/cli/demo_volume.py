"""A seeded volume that looks like a noisy confocal stack of nuclei."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.core.geometry import Shape

SHAPE = (64, 512, 512)
_PHOTONS = 14  # per pixel in the brightest parts; few enough to make the noise visible
_GAIN = 60


def nuclei(shape: Shape = SHAPE, seed: int = 0) -> NDArray[np.uint16]:
    """Return a volume of textured ellipsoids with bright rims, under shot noise and read noise."""
    rng = np.random.default_rng(seed)
    light = np.full(shape, 0.06, np.float32)
    placed: list[tuple[NDArray[Any], float]] = []
    for _ in range(shape[1] * shape[2] // 1500):
        radii = rng.uniform(0.8, 1.2, 3) * (14, 26, 26)
        centre = rng.uniform((0.35, 0, 0), (0.65, 1, 1)) * shape
        if any(np.linalg.norm(centre - other) < radii.max() + size for other, size in placed):
            continue
        placed.append((centre, radii.max()))
        box = tuple(
            slice(max(int(c - 1.3 * r), 0), min(int(c + 1.3 * r) + 1, n))
            for c, r, n in zip(centre, radii, shape, strict=True)
        )
        grid = [(axis - c) / r for axis, c, r in zip(np.ogrid[box], centre, radii, strict=True)]
        distance = np.sqrt(sum(axis**2 for axis in grid))
        cell = 0.35 / (1 + np.exp(25 * (distance - 1))) + 0.5 * np.exp(
            -(((distance - 1) / 0.08) ** 2)
        )
        for spot in rng.uniform(-0.55, 0.55, (7, 3)):
            cell += 0.7 * np.exp(
                -sum((a - s) ** 2 for a, s in zip(grid, spot, strict=True)) / 0.025
            )
        light[box] += rng.uniform(0.7, 1.1) * cell
    counts = _GAIN * rng.poisson(_PHOTONS * light) + rng.normal(200, 25, shape)
    return counts.clip(0, 65535).astype(np.uint16)

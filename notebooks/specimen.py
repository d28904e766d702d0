"""A simulated confocal stack for the notebooks, so that they download nothing."""

from pathlib import Path

import numpy as np
import tifffile

SHAPE, SPACING = (48, 640, 768), (0.8, 0.25, 0.25)  # z, y, x; micrometres


def cells(path: str | Path) -> Path:
    """Write nuclei and their lamina as an OME-TIFF, with shot noise and an uneven background."""
    rng = np.random.default_rng(0)
    sizes = np.multiply(SHAPE, SPACING)
    light = np.zeros((2, *SHAPE), "float32")
    centres: list[np.ndarray] = []
    for centre in rng.uniform((0.42, 0, 0), (0.58, 1, 1), (400, 3)) * sizes:
        if all(np.linalg.norm(centre - other) > 17 for other in centres):
            centres.append(centre)
            radii = rng.uniform(5.5, 8.5, 3)
            box = tuple(
                slice(max(int((c - 11) / step), 0), min(int((c + 11) / step), n))
                for c, step, n in zip(centre, SPACING, SHAPE, strict=True)
            )
            at = (np.moveaxis(np.mgrid[box], 0, -1) * SPACING - centre) / radii
            distance = np.linalg.norm(at, axis=-1)
            spots = (np.linalg.norm(at - spot, axis=-1) for spot in rng.uniform(-0.5, 0.5, (6, 3)))
            light[0][box] += 0.5 * (distance < 0.95) + sum(np.exp(-40 * d**2) for d in spots)
            light[1][box] += np.exp(-150 * (distance - 1) ** 2)
    light += np.linspace(0.05, 0.4, SHAPE[2], dtype="float32")
    counts = (40 * rng.poisson(12 * light) + 100).astype("uint16")
    channels = {"Name": ["DAPI", "Lamin"], "Color": [0x30A0FFFF, 0xFFA020FF - 2**32]}
    stated = {f"PhysicalSize{axis}": step for axis, step in zip("ZYX", SPACING, strict=True)}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(
        path, counts, ome=True, metadata={"axes": "CZYX", "Channel": channels, **stated}
    )
    return Path(path)

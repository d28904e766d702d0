"""Simulated microscope images for the notebooks, so that they download nothing."""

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


def tissue(path: str | Path) -> Path:
    """Write 80 nuclei as an OME-TIFF. Many of them touch, and a quarter have a second stain."""
    rng, shape = np.random.default_rng(0), (32, 440, 540)
    light = np.full((2, *shape), 0.1, "float32")
    places = np.ogrid[tuple(map(slice, shape))]
    for number, (row, column) in enumerate(np.ndindex(8, 10)):
        centre = np.array([12.5, 10 + 12.6 * row, 10 + 12.6 * column]) + rng.uniform(-1.2, 1.2, 3)
        axes = zip(places, SPACING, centre, rng.uniform(5, 6.5, 3), strict=True)
        inside = sum((((at * step - c) / r) ** 2).astype("float32") for at, step, c, r in axes) < 1
        light[:, inside] = [[rng.uniform(0.8, 1.1)], [0.8 if number % 4 == 0 else 0.15]]
    counts = (40 * rng.poisson(12 * light) + 100).astype("uint16")
    stated = {f"PhysicalSize{axis}": step for axis, step in zip("ZYX", SPACING, strict=True)}
    channels = {"Name": ["DAPI", "Ki67"]}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(
        path, counts, ome=True, metadata={"axes": "CZYX", "Channel": channels, **stated}
    )
    return Path(path)


def light_sheet(folder: str | Path) -> Path:
    """Write a stage-scanned stack of hollow spheres as raw.ome.tif, with dark.tif and flat.tif.

    The sheet lies at 31.8 degrees to the coverslip, the stage moves 0.4 µm between planes, and a
    pixel is 0.2 µm wide.
    """
    rng, angle, step, pixel = np.random.default_rng(0), np.radians(31.8), 0.4, 0.2
    plane, row, column = (each.astype("float32") for each in np.ogrid[:160, :256, :192])
    z, y = plane * step * float(np.sin(angle)), row * pixel
    x = column * pixel + plane * step * float(np.cos(angle))
    light = np.full((160, 256, 192), 0.05, "float32")
    for depth, height, across in rng.uniform((6, 6, 11), (28, 45, 27), (12, 3)).tolist():
        along = across + depth / float(np.tan(angle))
        distance = np.sqrt((z - depth) ** 2 + (y - height) ** 2 + (x - along) ** 2)
        light += np.exp(-4 * np.minimum((distance - 4.5) ** 2, 9))
    stripes = 1 + 0.25 * np.sin(row[0] / 2) * np.sin(row[0] / 11)  # shadows in the sheet
    flat = stripes * np.exp(-(((row[0] - 128) / 150) ** 2) - ((column[0] - 96) / 150) ** 2)
    dark = rng.normal(100, 3, flat.shape).round().astype("uint16")
    counts = (4 * rng.poisson(200 * light * flat) + dark).astype("uint16")
    stated = {"PhysicalSizeZ": step, "PhysicalSizeY": pixel, "PhysicalSizeX": pixel}
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(folder / "raw.ome.tif", counts, ome=True, metadata={"axes": "ZYX", **stated})
    tifffile.imwrite(folder / "dark.tif", dark)
    tifffile.imwrite(folder / "flat.tif", flat / flat.mean())
    return folder


def widefield(folder: str | Path) -> Path:
    """Write hollow spheres as a widefield microscope sees them, as raw.ome.tif, with psf.ome.tif.

    The PSF is a bead as it would be measured: on finer pixels, off-centre, and with the camera's
    offset of 100.
    """
    from scipy import signal

    rng, spacing = np.random.default_rng(0), np.array([0.25, 0.1, 0.1])

    def bead(shape: tuple[int, ...], steps: np.ndarray, centre: tuple[int, ...]) -> np.ndarray:
        places = zip(np.indices(shape, sparse=True), centre, steps, strict=True)
        z, y, x = ((place - middle) * step for place, middle, step in places)
        variance = 0.15**2 + (0.2 * z) ** 2
        return np.exp(-(y**2 + x**2) / (2 * variance) - (z / 1.2) ** 2) * 0.15**2 / variance

    places = np.moveaxis(np.indices((48, 256, 256), "float32"), 0, -1) * spacing.astype("float32")
    light = np.full(places.shape[:-1], 5.0)
    for centre in rng.uniform((5, 2, 2), (7, 23.6, 23.6), (24, 3)).astype("float32"):
        distance = np.linalg.norm(places - centre, axis=-1)
        light += 2000 * np.exp(-50 * np.minimum((distance - rng.uniform(0.4, 2)) ** 2, 1))
    psf = bead((25, 31, 31), spacing, (12, 15, 15))
    blurred = signal.fftconvolve(light, psf / psf.sum(), "same")
    measured = 20000 * bead((50, 72, 72), spacing / 2, (25, 33, 38))
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    for name, photons, steps in (("raw", blurred, spacing), ("psf", measured, spacing / 2)):
        counts = rng.poisson(photons) + rng.normal(100, 2, photons.shape).round()
        stated = {f"PhysicalSize{axis}": step for axis, step in zip("ZYX", steps, strict=True)}
        path = folder / f"{name}.ome.tif"
        tifffile.imwrite(
            path, counts.astype("uint16"), ome=True, metadata={"axes": "ZYX", **stated}
        )
    return folder

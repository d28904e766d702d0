"""Time Sauvola's threshold of a CuPy image beside cuCIM, for boxes of several sizes.

    python benchmarks/local_thresholds.py

Each side gives a whole mask on the GPU. Ours also finds Sauvola's r from the image, and every pixel
of it is checked against box filters in float64.
"""

import functools

import cupy
from cucim.skimage import filters
from cupyx.scipy import ndimage
from harness import Array, Table, gpu_milliseconds

import pipeline as pl

PLANE, VOLUME = (8192, 8192), (64, 1024, 1024)
ROWS = [
    (PLANE, "uint16", 31),
    (PLANE, "float32", 31),
    (PLANE, "uint8", 31),
    *((PLANE, "uint16", size) for size in (7, 101, 301, 1001)),
    ((8191, 8191), "uint16", 31),
    (VOLUME, "uint16", 31),
]
LARGEST = {"uint8": 255, "uint16": 4095, "float32": 1}


def page(shape: tuple[int, ...], dtype: str) -> Array:
    """Dark marks on noisy paper, in light that fades from one side to the other."""
    random = cupy.random.default_rng(0).random
    light = cupy.linspace(0.3, 1, shape[-1], dtype="float32")
    paper = light * (0.9 + 0.1 * random(shape, "float32"))
    marks = 1 - 0.4 * random(shape, "float32") ** 8
    return (paper * marks * LARGEST[dtype]).astype(dtype)


def check(image: Array, mask: Array, size: int, r: float) -> None:
    values = image.astype("float64")
    mean, power = (ndimage.uniform_filter(values**n, size, mode="mirror") for n in (1, 2))
    excess = values - mean * (1 + 0.2 * (cupy.sqrt((power - mean**2).clip(0)) / r - 1))
    if wrong := int(((mask != (excess > 0)) & (abs(excess) > 1e-9 * r)).sum()):
        raise SystemExit(f"{wrong} pixels are wrong")


def peer(image: Array, size: int, r: float) -> Array:
    return image > filters.threshold_sauvola(image, size, r=r)


def main() -> None:
    print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode(), "\n")
    with Table("Shape", "Dtype", "Size", "Ours, ms", "cuCIM, ms", "Times faster") as table:
        for shape, dtype, size in ROWS:
            with table.row("x".join(map(str, shape)), dtype, str(size)) as cells:
                image = page(shape, dtype)
                r = (float(image.max()) if dtype == "float32" else LARGEST[dtype]) / 2
                ours = functools.partial(pl.apply, image, f"threshold_local:size={size}")
                check(image, ours(), size, r)
                own = gpu_milliseconds(ours)
                theirs = gpu_milliseconds(functools.partial(peer, image, size, r))
                cells += [f"{own:.2f}", f"{theirs:.1f}", f"{theirs / own:.1f}"]


if __name__ == "__main__":
    main()

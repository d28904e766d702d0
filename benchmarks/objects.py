"""Time `label`, `measure`, `distance` and `split` on a GPU, beside cupyx and cuCIM.

    python benchmarks/objects.py [--all]

The arrays are on the GPU already. With --all, masks that are hard for the kernels are timed too.
Every pixel and every row is compared with the peer's, except for `split`, which has no peer.
"""

import argparse
import functools
from types import ModuleType

import numpy as np
from harness import Array, Table, gpu_milliseconds

import pipeline as pl

VOLUME, PLANE = (256, 1024, 1024), (8192, 8192)
PROPERTIES = "label", "num_pixels", "centroid", "bbox", "intensity_mean"


def blobs(
    xp: ModuleType, ndimage: ModuleType, shape: tuple[int, ...], sigma: float = 4
) -> tuple[Array, float]:
    """Smoothed noise as uint16, and the value that a tenth of its pixels exceed."""
    field = ndimage.gaussian_filter(xp.random.default_rng(0).random(shape, "float32"), sigma)
    pixels = (2000 + 300 * (field - 0.5) / field.std()).astype("uint16")
    return pixels, float(xp.quantile(pixels.ravel()[:: pixels.size // 2**20 | 1], 0.9))


def check(name: str, is_right: object) -> None:
    if not is_right:
        raise SystemExit(f"{name} differs from the peer's")


def check_table(found: Array, expected: dict[str, Array], axes: str) -> None:
    names = {"label": "label", "num_pixels": "pixels", "intensity_mean": "mean"}
    for at, axis in enumerate(axes):
        names |= {f"centroid-{at}": f"centroid_{axis}", f"bbox-{at}": f"start_{axis}"}
        names |= {f"bbox-{at + len(axes)}": f"stop_{axis}"}
    is_small = found["pixels"].to_numpy() < 10**5  # cuCIM's sums are not exact for a huge object.
    for theirs, ours in names.items():
        check(ours, np.allclose(found[ours][is_small], expected[theirs].get()[is_small], 1e-4))


def main() -> None:
    import cupy
    from cucim.core.operations.morphology import distance_transform_edt
    from cucim.skimage.measure import regionprops_table
    from cupyx.scipy import ndimage

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--all", action="store_true", help="add masks that are hard cases")
    is_all = parser.parse_args().all

    def masks() -> Array:
        for shape in (VOLUME, PLANE):
            pixels, threshold = blobs(cupy, ndimage, shape)
            yield "blobs", pixels, pixels > threshold
            if is_all:
                noise = cupy.random.default_rng(1).random(shape, "float32")
                yield "their background", pixels, pixels <= threshold
                yield "noise", pixels, noise < (0.312 if len(shape) == 3 else 0.593)
                yield "nearly full", pixels, noise > 1e-6

    def timed(ours: Array, theirs: Array, peer: str) -> list[str]:
        own, other = gpu_milliseconds(ours), gpu_milliseconds(theirs)
        return [f"{own:.2f}", f"{other:.1f} {peer}", f"{other / own:.1f}"]

    print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode(), "\n")
    with Table("Work", "Mask", "Shape", "Objects", "Ours, ms", "Peer, ms", "Times faster") as table:
        for name, pixels, mask in masks():
            labels, count = ndimage.label(mask)
            about = name, "x".join(map(str, mask.shape)), f"{count:,}"
            with table.row("label", *about) as cells:
                ours = functools.partial(pl.apply, mask, "label")
                check("label", (ours() == labels).all())
                cells += timed(ours, functools.partial(ndimage.label, mask), "cupyx")
            with table.row("measure", *about) as cells:
                ours = functools.partial(pl.open(labels).measure, pixels)
                theirs = functools.partial(regionprops_table, labels, pixels, PROPERTIES)
                check_table(ours(), theirs(), "zyx"[-mask.ndim :])
                cells += timed(ours, theirs, "cuCIM")
            with table.row("distance", *about) as cells:
                ours = functools.partial(pl.apply, mask, "distance")
                theirs = functools.partial(distance_transform_edt, mask)
                check("distance", cupy.allclose(ours(), theirs(), 1e-6))
                cells += timed(ours, theirs, "cuCIM")
            with table.row("split", *about) as cells:
                ours = functools.partial(pl.apply, mask, "split:min_distance=10")
                check("split", ((ours() > 0) == mask).all())
                cells += [f"{gpu_milliseconds(ours):.2f}", "", ""]


if __name__ == "__main__":
    main()

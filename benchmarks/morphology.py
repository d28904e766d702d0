"""Time filters with round footprints beside cupyx, and the rolling ball beside scikit-image.

python benchmarks/morphology.py [--cpu]

Every pixel is checked. On the CPU each side has one thread, and --cpu leaves the GPU out.
"""

import argparse
import time
from functools import partial
from types import ModuleType

import numpy as np
from harness import Array, Table, Workload, check, gpu_milliseconds, noise
from skimage import morphology, restoration

import pipeline as pl
from pipeline.core.dtypes import namespace

PLANE, VOLUME = (8192, 8192), (256, 1024, 1024)
BALLS = ((512, 512), 50), ((32, 64, 64), 10)  # the shapes and radii for the CPU


def round_filter(step: str, radius: int, shape: tuple[int, ...], dtype: str) -> Workload:
    footprint = (morphology.disk if len(shape) == 2 else morphology.ball)(radius, dtype=bool)
    function = step if "tophat" in step else f"{step}_filter"

    def peer(ndimage: ModuleType, image: Array) -> Array:
        return getattr(ndimage, function)(image, footprint=namespace(image).asarray(footprint))

    name = f"{dtype} {step}, radius {radius}, {shape}"
    axes = "zyx"[-len(shape) :]
    return Workload(name, shape, axes, dtype, {step: {"radius": radius}}, peer, exact=True)


ON_GPU = (
    round_filter("white_tophat", 25, PLANE, "uint16"),
    round_filter("maximum", 5, VOLUME, "uint16"),
    round_filter("minimum", 3, PLANE, "uint8"),
    round_filter("minimum", 100, (2048, 2049), "float32"),
    round_filter("median", 10, (2048, 2049), "uint16"),
)


def on_gpu(table: Table) -> None:
    import cupy
    from cupyx.scipy import ndimage

    for workload in ON_GPU:
        with table.row(workload.name, "GPU") as cells:
            image = noise(cupy, workload)
            check(workload, image, workload.ours(image), ndimage)
            own = gpu_milliseconds(partial(workload.ours, image))
            theirs = gpu_milliseconds(partial(workload.peer, ndimage, image), budget=100)
            cells += [f"{own:.2f}", "cupyx", f"{theirs:.1f}", f"{theirs / own:.1f}"]


def on_cpu(table: Table) -> None:
    for shape, radius in BALLS:
        name = f"float32 rolling_ball, radius {radius}, {shape}"
        with table.row(name, "CPU") as cells:
            image = 255 * np.random.default_rng(0).random(shape, "float32")
            steps, axes = {"rolling_ball": {"radius": radius}}, "zyx"[-len(shape) :]
            ours = partial(pl.apply, image, steps, axes=axes, device="cpu")
            ours()  # which compiles its loops
            start, result, middle = time.process_time(), ours(), time.process_time()
            expected = image - restoration.rolling_ball(image, radius=radius, workers=1)
            own, theirs = 1e3 * (middle - start), 1e3 * (time.process_time() - middle)
            np.testing.assert_allclose(result, expected, rtol=0, atol=2 * np.spacing(image.max()))
            cells += [f"{own:.1f}", "scikit-image", f"{theirs:.0f}", f"{theirs / own:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cpu", action="store_true", help="time only the rolling ball on the CPU")
    has_gpu = not parser.parse_args().cpu
    if has_gpu:
        import cupy

        print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode(), "\n")
    with Table("Work", "Device", "Ours, ms", "Peer", "Peer, ms", "Times faster") as table:
        if has_gpu:
            on_gpu(table)
        on_cpu(table)


if __name__ == "__main__":
    main()

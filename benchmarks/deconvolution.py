"""Time Richardson-Lucy and one convolution with a microscope's PSF, and check every pixel.

python benchmarks/deconvolution.py /dev/shm
python benchmarks/deconvolution.py /dev/shm --parts cpu

"device" times a volume that is already on the GPU, beside cuCIM and plain CuPy. "v" times V from
store to store, also within 8 GB of GPU memory and on two workers. "cpu" needs no GPU.
"""

import itertools
import math
import os
import tempfile
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from timeit import repeat
from typing import Any

import numpy as np
import scipy.fft
import volumes
from harness import Array, Table, gpu_milliseconds
from specimen import CHUNKS, shape_of_v
from timing import argument_parser, seconds_of

import pipeline as pl
from pipeline.core.dtypes import namespace

ITERATIONS, TOLERANCE, OVERLAP = 10, 1e-3, 10
_ROWS = 1024  # of a slab that the reference transforms at a time


def hourglass(shape: tuple[int, int, int]) -> Array:
    """A PSF that widens away from its focal plane, so that it is not separable."""
    z, y, x = (place - n // 2 for place, n in zip(np.indices(shape), shape, strict=True))
    variance = 2 + (z / 6) ** 2
    psf = np.exp(-(y**2 + x**2) / (2 * variance) - (z / 14) ** 2) / variance
    return psf / psf.sum()


PSF = hourglass((63, 31, 31))
DECONVOLVE = {"deconvolve": {"psf": PSF, "iterations": ITERATIONS}}


class Plain:
    """Convolution with reflected edges as a user would write it: by padded real FFTs."""

    def __init__(self, image: Array, psf: Array, most_rows: int = _ROWS) -> None:
        self.xp, self.radii = namespace(image), [taps // 2 for taps in psf.shape]
        self.fft: Any = scipy.fft if self.xp is np else self.xp.fft
        self.rows = min(image.shape[-2], most_rows)
        slab = zip((*image.shape[:-2], self.rows, image.shape[-1]), psf.shape, strict=True)
        self.lengths = [scipy.fft.next_fast_len(n + taps - 1, real=True) for n, taps in slab]
        # The PSF is symmetric, so a correlation with it is this convolution too.
        self.axes = tuple(range(psf.ndim))
        self.spectrum = self.forward(self.xp.asarray(psf, image.dtype))

    def forward(self, values: Array) -> Array:
        return self.fft.rfftn(values, self.lengths, self.axes)

    def convolved(self, image: Array) -> Array:
        xp, result, radius = self.xp, self.xp.empty_like(image), self.radii[-2]
        rows = np.pad(np.arange(image.shape[-2]), radius, "symmetric")
        pads = [(r, r) if axis != image.ndim - 2 else (0, 0) for axis, r in enumerate(self.radii)]
        for start in range(0, image.shape[-2], self.rows):
            slab = image.take(xp.asarray(rows[start : start + self.rows + 2 * radius]), -2)
            product = self.forward(xp.pad(slab, pads, "symmetric"))
            del slab
            product *= self.spectrum
            own = result[..., start : start + self.rows, :]
            inside = (slice(2 * r, 2 * r + n) for r, n in zip(self.radii, own.shape, strict=True))
            own[...] = self.fft.irfftn(product, self.lengths, self.axes)[tuple(inside)]
        return result

    def deconvolved(self, data: Array) -> Array:
        estimate = data.copy()
        for _ in range(ITERATIONS):
            ratio = self.convolved(estimate)
            estimate *= self.convolved(self.xp.divide(data, ratio, out=ratio))
        return estimate


def error_of(found: Array, expected: Array, allowed: float) -> str:
    """The largest difference, as a share of the largest value."""
    error = float(abs(found - expected).max() / expected.max())
    if not error <= allowed:
        raise SystemExit(f"pixels are off by {error} of the largest")
    return f"{error:.1e}"


def beads(xp: Any, shape: tuple[int, ...]) -> Array:
    noise = xp.random.default_rng(0).random(shape, dtype="float32")
    return 100 + 50 * noise + 3000 * (noise > 0.999).astype("float32")


def free() -> None:
    xp, _ = volumes.libraries()
    if xp is not np:
        xp.fft.config.get_plan_cache().clear()
    volumes.release()


def on_device(arguments: Namespace) -> float:
    """Return our seconds for a voxel."""
    import cupy
    from cucim.skimage.restoration import richardson_lucy

    image = beads(cupy, (256, 1024 // arguments.shrink, 1024 // arguments.shrink))
    psf, precise = cupy.asarray(PSF, "float32"), Plain(image.astype("float64"), PSF)
    errors = [
        error_of(pl.apply(image, DECONVOLVE), precise.deconvolved(image.astype("f8")), TOLERANCE),
        error_of(
            pl.apply(image, {"convolve": {"weights": PSF}}),
            precise.convolved(image.astype("f8")),
            1e-5,
        ),
    ]
    del precise
    free()
    plain = Plain(image, PSF)
    padded = cupy.zeros(plain.lengths, "float32")
    ours = gpu_milliseconds(lambda: pl.apply(image, DECONVOLVE))
    once = gpu_milliseconds(lambda: pl.apply(image, {"convolve": {"weights": PSF}}))
    peers: list[tuple[int, str, Callable[[], Array]]] = [
        (0, "cuCIM", lambda: richardson_lucy(image, psf, ITERATIONS, clip=False)),
        (0, "plain CuPy", lambda: plain.deconvolved(image)),
        (1, "a padded FFT pair", lambda: cupy.fft.irfftn(cupy.fft.rfftn(padded), plain.lengths)),
    ]
    with Table("Work", "Ours, ms", "Error", "Peer", "Peer, ms", "Times as fast") as table:
        for work, name, peer in peers:
            with table.row(("Richardson-Lucy", "one convolution")[work]) as cells:
                own, theirs = (ours, once)[work], gpu_milliseconds(peer, 200)
                cells += [f"{own:.1f}", errors[work], name, f"{theirs:.1f}", f"{theirs / own:.2f}"]
            free()
    return ours / 1e3 / image.size


def in_overlapping_tiles(data: Array, tile: tuple[int, ...]) -> Array:
    result = namespace(data).empty(data.shape, "float32")
    for corner in itertools.product(*map(range, [0] * 3, data.shape, tile)):
        firsts = [max(start - OVERLAP, 0) for start in corner]
        spans = list(zip(firsts, corner, tile, strict=True))
        own = pl.apply(data[tuple(slice(a, b + n + OVERLAP) for a, b, n in spans)], DECONVOLVE)
        inside = tuple(slice(b - a, b - a + n) for a, b, n in spans)
        result[tuple(slice(b, b + n) for _, b, n in spans)] = own[inside]
    return result


def on_v(folder: Path, arguments: Namespace, per_voxel: float | None) -> None:
    shape, out = shape_of_v(arguments.shrink), folder / "out.zarr"
    source = volumes.generate(folder / "v.zarr", shape, "uint16", tuple(map(min, CHUNKS, shape)))
    data = volumes.on_device(volumes.opened(source).read().result())
    xp, image = namespace(data), pl.open(source).apply(DECONVOLVE)
    floats = data.astype("float32")
    expected = Plain(floats, PSF, _ROWS // 2).deconvolved(floats)
    del floats
    free()
    tile = tuple(n // 2 if n < 1024 else n // 4 for n in shape)
    errors = abs(in_overlapping_tiles(data, tile) - expected) / expected.max()
    print(
        f"Tiles of {tile} with an overlap of {OVERLAP} are off by up to {float(errors.max()):.1%} "
        f"of the largest value, and by over {TOLERANCE:.1%} in "
        f"{int(xp.count_nonzero(errors > TOLERANCE)):,} of {errors.size:,} voxels.\n"
    )
    del data, errors
    free()

    def timed(run: Callable[[], object], repeats: int) -> float:
        return min(seconds_of(run, out) for _ in range(repeats))

    def job(name: str, repeats: int, **options: Any) -> None:
        with table.row(name) as cells:
            seconds = timed(lambda: image.save(out, **options), repeats)
            plan = str(image.plan(**options)).splitlines()
            how = next(line for line in plan if line.startswith(("sweeps", "tiles")))
            found = volumes.on_device(volumes.opened(out).read().result())
            cells += [f"{seconds:.2f}", error_of(found, expected, TOLERANCE), " ".join(how.split())]
        free()

    with Table("Job on V", "Seconds", "Error", "Plan") as table:
        with pl.cluster():
            job("deconvolve", arguments.repeats)
            with table.row("a copy of that result by tensorstore") as cells:
                out.rename(result := folder / "result.zarr")
                cells += [f"{timed(lambda: volumes.copy(result, out), 2):.2f}"]
                volumes.remove(result)
            with table.row("a copy of V by tensorstore") as cells:
                cells += [f"{timed(lambda: volumes.copy(source, out), 2):.2f}"]
            if per_voxel:
                with table.row("as many voxels on the device") as cells:
                    cells += [f"{per_voxel * math.prod(shape):.2f}"]
            job("within 8 GB", 1, gpu_memory="8GB")
        with pl.cluster(workers=2, workers_per_gpu=2):
            job("two workers on one GPU", 1)


def on_cpu() -> None:
    from skimage.restoration import richardson_lucy

    cases = ((64, 256, 256), (31, 15, 15)), ((128, 256, 256), PSF.shape), ((2048, 2048), (31, 31))
    cores = len(os.sched_getaffinity(0))
    header = (
        "Image",
        "PSF",
        f"Ours, {cores} cores, s",
        "Error",
        "scikit-image, s",
        "Times as fast",
    )
    with Table(*header) as table:
        for shape, taps in cases:
            psf = hourglass((1, *taps)[-3:]).reshape(taps)
            image, step = beads(np, shape), {"deconvolve": {"psf": psf}}
            with table.row(*("x".join(map(str, each)) for each in (shape, taps))) as cells:
                with scipy.fft.set_workers(cores):
                    expected = Plain(image.astype("f8"), psf).deconvolved(image.astype("f8"))
                error = error_of(pl.apply(image, step, device="cpu"), expected, TOLERANCE)
                ours = partial(pl.apply, image, step, device="cpu")
                peer = partial(richardson_lucy, image, psf.astype("f4"), ITERATIONS, clip=False)
                own, theirs = (min(repeat(each, number=1, repeat=3)) for each in (ours, peer))
                cells += [f"{own:.2f}", error, f"{theirs:.2f}", f"{theirs / own:.1f}"]


def main() -> None:
    parser = argument_parser(__doc__, repeats=3)
    parts = ["device", "v", "cpu"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    per_voxel = on_device(arguments) if "device" in arguments.parts else None
    if "v" in arguments.parts:
        free()
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            on_v(Path(folder), arguments, per_voxel)
    if "cpu" in arguments.parts:
        on_cpu()


if __name__ == "__main__":
    main()

"""Time arithmetic, statistics and geometry from store to store, and check every pixel.

python benchmarks/whole_jobs.py /dev/shm
python benchmarks/whole_jobs.py /dev/shm --parts growth

"v" times jobs on V beside its Gaussian, and a deskew with a projection beside dask-image. "growth"
times jobs on a volume and on one that is ten times as long, within the same limits on memory.
"""

import math
import tempfile
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import psutil
import volumes
from dask_image import ndinterp
from harness import Array, Table
from specimen import CHUNKS, shape_of_v
from timing import argument_parser, peaks, seconds_of, watch_gpu

import pipeline as pl
from pipeline.outputs import found_values

ANGLE, SPACING = 31.8, ["0.4um", "0.2um", "0.2um"]
SHIFT = round(2 * math.cos(math.radians(ANGLE)), 12)
SHEAR = np.array([[1, 0, 0], [0, 1, 0], [-SHIFT, 0, 1]])
LIMITS = {"memory": "4GB", "gpu_memory": "4GB"}
_ROWS = 128  # of a slab that is checked at a time


def best(image: Callable[[], pl.Image], out: Path, arguments: Namespace, **options: Any) -> float:
    """The best time of opening, planning and saving. The first run compiles, and is not counted."""

    def run() -> None:
        image().save(out, **options)

    times = [seconds_of(run, out) for _ in range(2)][1:]
    while len(times) < arguments.repeats and sum(times) < arguments.budget:
        times.append(seconds_of(run, out))
    return min(times)


def check(
    pixels: Array, out: Path, reference: Callable[[Array, slice], Array], halo: int = 0
) -> None:
    """Compare slabs of rows. `reference` gets the input's in float64, and their range of y."""
    found = volumes.opened(out).read().result()
    for start in range(0, pixels.shape[1], _ROWS):
        rows = slice(max(start - halo, 0), start + _ROWS + halo)
        expected = reference(
            volumes.on_device(np.ascontiguousarray(pixels[:, rows])).astype("f8"), rows
        )
        expected = expected[..., start - rows.start :, :][..., :_ROWS, :]
        own = volumes.on_device(np.ascontiguousarray(found[..., start : start + _ROWS, :]))
        allowed = volumes.tolerance(expected, 0.5 * (found.dtype.kind != "f"))
        volumes.compare(expected, own, allowed, f"{out}, from row {start} on")
    volumes.release()


def deskewed_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return *shape[:2], shape[2] + math.ceil(SHIFT * (shape[0] - 1))


def projection_of(slab: Array, rows: slice) -> Array:
    xp, ndimage = volumes.libraries()
    shape = deskewed_shape(slab.shape)
    return ndimage.affine_transform(slab, xp.asarray(SHEAR), 0, shape, order=1).max(0)


def by_dask_image(source: Path, out: Path, on_gpu: bool) -> None:
    """On a thread for each core."""
    xp, _ = volumes.libraries()
    raw = da.from_zarr(source)
    raw = raw.map_blocks(xp.asarray, meta=xp.empty((0, 0, 0), raw.dtype)) if on_gpu else raw
    shape = deskewed_shape(raw.shape)
    chunks = tuple(map(min, (*CHUNKS[:2], shape[2] if on_gpu else 1024), shape))
    deskewed = ndinterp.affine_transform(raw, SHEAR, 0, shape, order=1, output_chunks=chunks)
    flat = deskewed.max(0)
    flat = flat.map_blocks(xp.asnumpy, meta=np.empty((0, 0), raw.dtype)) if on_gpu else flat
    da.to_zarr(flat, out, compute=False).compute(scheduler="threads")


def on_v(folder: Path, arguments: Namespace) -> None:
    shape, out = shape_of_v(arguments.shrink), folder / "out.zarr"
    source = volumes.generate(folder / "v.zarr", shape, "uint16", tuple(map(min, CHUNKS, shape)))
    pixels, random = volumes.opened(source).read().result(), np.random.default_rng(0)
    dark = random.integers(0, 20, shape[1:]).astype("uint16")
    flat = random.uniform(0.8, 1.2, shape[1:]).astype("float32")
    for name, frame in (("dark", dark), ("flat", flat)):
        pl.open(frame).save(folder / f"{name}.zarr")
    counts = np.cumsum(sum(np.bincount(plane.ravel(), minlength=2**16) for plane in pixels))
    ranks = np.array([1, 99.8]) / 100 * (pixels.size - 1)
    ends = [np.searchsorted(counts, rounded(ranks), "right") for rounded in (np.floor, np.ceil)]
    low, high = ends[0] + (ends[1] - ends[0]) * (ranks % 1)
    blur, halo = volumes.GAUSSIAN.reference, volumes.GAUSSIAN.halo

    def raw() -> pl.Image:
        found_values._recent.cache_clear()  # or it would reuse the last run's statistics
        return pl.open(source, spacing=SPACING)

    def corrected() -> pl.Image:
        frames = (pl.open(folder / f"{name}.zarr") for name in ("dark", "flat"))
        return ((raw() - next(frames)) / next(frames)).gaussian(2)

    def flat_field(slab: Array, rows: slice) -> Array:
        return blur((slab - volumes.on_device(dark[rows])) / volumes.on_device(flat[rows]))

    def gaussian(slab: Array, rows: slice) -> Array:
        return blur(slab)

    jobs = {
        "Gaussian": (lambda: raw().gaussian(2), "uint16", gaussian),
        "flat field and Gaussian": (corrected, "uint16", flat_field),
        "Gaussian, as float32": (lambda: raw().gaussian(2), "float32", gaussian),
        "flat field and Gaussian, as float32": (corrected, "float32", flat_field),
        "normalize": (lambda: raw().normalize(), "float32", lambda s, _: (s - low) / (high - low)),
        "deskew and projection": (
            lambda: raw().deskew(ANGLE).project("max"),
            "uint16",
            projection_of,
        ),
    }
    # The jobs take turns, so that a slow moment of the machine does not fall on one of them.
    runs = {
        name: lambda image=image, dtype=dtype: image().save(out, dtype=dtype)
        for name, (image, dtype, _) in jobs.items()
    }
    rounds = [[seconds_of(run, out) for run in runs.values()] for _ in range(1 + arguments.repeats)]
    seconds = dict(zip(jobs, np.median(rounds[1:], axis=0).tolist(), strict=True))
    with Table("Job on V", "Result", "Seconds", "Times the Gaussian") as table:
        for name, (_, dtype, reference) in jobs.items():
            with table.row(name, dtype) as cells:
                seconds_of(runs[name], out)
                check(pixels, out, reference, halo)
                cells += [f"{seconds[name]:.2f}", f"{seconds[name] / seconds['Gaussian']:.2f}"]
    with Table("Deskew and projection by dask-image", "Seconds", "Times ours") as table:
        for on_gpu in [False, True][: 1 + (volumes.libraries()[0] is not np)]:
            with table.row("CuPy blocks" if on_gpu else "NumPy blocks") as cells:
                tries = range(1 + on_gpu)  # The first run on a GPU compiles.
                own = min(
                    seconds_of(lambda g=on_gpu: by_dask_image(source, out, g), out) for _ in tries
                )
                cells += [f"{own:.1f}", f"{own / seconds['deskew and projection']:.1f}"]
    volumes.remove(source)


def gpu_peak(dask_worker: Any) -> int:
    return max((in_use for in_use, _ in getattr(dask_worker, "gpu_sizes", ())), default=0)


def growth(folder: Path, arguments: Namespace, client: Any) -> None:
    side, out = 1024 // arguments.shrink, folder / "out.zarr"
    xp, _ = volumes.libraries()
    jobs = {
        "deskew and projection": (
            CHUNKS,
            lambda raw: raw.deskew(ANGLE).project("max"),
            projection_of,
        ),
        "median of frames that are chunks": (
            (1, side, side),
            lambda raw: raw.project("median"),
            lambda slab, _: xp.median(slab, 0),
        ),
        "Gaussian and Otsu": (CHUNKS, lambda raw: raw.gaussian(2).threshold("otsu"), None),
    }
    pids = list(client.run(lambda: psutil.Process().pid).values())
    header = (
        "Job",
        "Planes",
        "Seconds",
        "Times as long",
        "Worker's memory, GB",
        "In use on the GPU, GB",
        "Planned on the GPU, GB",
    )
    with Table(*header) as table:
        for name, (chunks, steps, reference) in jobs.items():
            first = None
            for planes in (512, 5120):
                shape, source = (planes, side, side), folder / f"{planes}-{chunks[0]}.zarr"
                if not source.exists():
                    volumes.generate(source, shape, "uint16", tuple(map(min, chunks, shape)))

                def image(source: Path = source, steps: Any = steps) -> pl.Image:
                    found_values._recent.cache_clear()
                    return steps(pl.open(source, spacing=SPACING))

                with table.row(name, f"{planes:,}") as cells:
                    if xp is not np:
                        client.run(watch_gpu)
                    with peaks(pids) as peak:
                        seconds = best(image, out, arguments, **LIMITS)
                    if reference and planes == 512:
                        check(volumes.opened(source).read().result(), out, reference)
                    first, planned = first or seconds, image().plan(**LIMITS).device_memory
                    sizes = max(peak), max(client.run(gpu_peak).values()), planned
                    figures = seconds, seconds / first, *(size / 1e9 for size in sizes)
                    cells += [f"{each:.2f}" for each in figures]


def main() -> None:
    parser = argument_parser(__doc__, repeats=5)
    parser.add_argument("--parts", nargs="+", choices=("v", "growth"), default=["v", "growth"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder, pl.cluster() as client:
        print(pl.open(np.zeros((9, 9))).plan()._resources.description, "\n")
        if "v" in arguments.parts:
            on_v(Path(folder), arguments)
        if "growth" in arguments.parts:
            growth(Path(folder), arguments, client)


if __name__ == "__main__":
    main()

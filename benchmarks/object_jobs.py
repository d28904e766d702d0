"""Time jobs on objects from store to store, beside tilewise-ccl and at a large scale.

    python benchmarks/object_jobs.py FOLDER [--rows peer,scale] [--shrink N]

`peer` thresholds and labels 1024³ uint16, and checks the labels against those of the whole volume.
`scale` labels and measures a lattice of boxes with 2.7 times 2³² voxels, and a tenth of it. The
lattice's table is known, and the peak memory is that of this process.
"""

import argparse
import functools
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import volumes
import zarr
from harness import Array, Table
from objects import blobs, check
from timing import seconds_of

import pipeline as pl

CHUNKS = 64, 256, 256
PEER_TILES = (128, 256, 256), (256, 256, 256)
PERIOD, SIDES = (10, 10, 11), (4, 5, 7)  # of the lattice's boxes, which lie across the chunks
MEMORY = 4 * 10**9


def best_of(run: Callable[[], object], out: Path, repeats: int = 3) -> float:
    return min(seconds_of(run, out) for _ in range(repeats))


def with_tilewise(source: Path, threshold: float, tile: tuple[int, ...], out: Path) -> None:
    import dask.array as da
    from tilewise_ccl import label_array

    cores, mask = len(os.sched_getaffinity(0)), da.from_zarr(source) > threshold
    labels = label_array(mask, tile, connectivity=1, max_threads=cores)
    codec = volumes.CODECS["blosc-lz4"]
    target = zarr.create_array(
        out, shape=mask.shape, dtype=labels.dtype, chunks=CHUNKS, compressors=codec
    )
    da.store(labels, target, lock=False, scheduler="threads", num_workers=cores)


def beside_the_peer(folder: Path, shrink: int) -> None:
    (xp, ndimage), shape = volumes.libraries(), (1024, 1024 // shrink, 1024 // shrink)
    source, out, devices = (
        folder / "blobs.zarr",
        folder / "labels.zarr",
        ["gpu"] * (xp is not np) + ["cpu"],
    )
    pixels, threshold = blobs(xp, ndimage, shape)
    expected, count = ndimage.label(pixels > threshold)
    pixels, expected = (each if xp is np else each.get() for each in (pixels, expected))
    volumes.release()
    volumes.create(source, shape, "uint16", "blosc-lz4", chunks=CHUNKS).write(pixels).result()
    mask = pl.open(source).threshold(threshold)
    print(f"{count:,} objects in {shape}\n")
    with Table("Job", "By", "Seconds", "Times faster than tilewise-ccl") as table:
        times = []
        for tile in PEER_TILES:
            with table.row("threshold, label", f"tilewise-ccl, tiles of {tile}") as cells:
                times.append(
                    best_of(functools.partial(with_tilewise, source, threshold, tile, out), out, 1)
                )
                check("its count", volumes.opened(out).read().result().max() == count)
                cells += [f"{times[-1]:.2f}", ""]
        for device in devices:
            with table.row("threshold, label", device) as cells:
                seconds = best_of(functools.partial(mask.label().save, out, device=device), out)
                check("label", np.array_equal(volumes.opened(out).read().result(), expected))
                cells += [f"{seconds:.2f}", f"{min(times) / seconds:.1f}"]
        first: Array = None
        for device in devices:
            with table.row("threshold, fill_holes, split", device) as cells:
                save = functools.partial(mask.fill_holes().split(10).save, out, device=device)
                cells += [f"{best_of(save, out, 2):.2f}", ""]
                found = volumes.opened(out).read().result()
                check("split", np.array_equal(found, first := found if first is None else first))
            with table.row("measure", device) as cells:
                measure = functools.partial(pl.open(out).measure, pl.open(source), device=device)
                cells += [f"{best_of(measure, folder / 'nothing', 2):.2f}", ""]
                check("measure", measure()["sum"].sum() == pixels.sum(where=found > 0))


def lattice(path: Path, shape: tuple[int, ...]) -> Path:
    target = volumes.create(path, shape, "uint8", "blosc-lz4", chunks=CHUNKS)
    z, y, x = (np.arange(n) % p < side for n, p, side in zip(shape, PERIOD, SIDES, strict=True))
    plane = np.outer(y, x).astype("uint8") * np.uint8(200)

    def write(start: int) -> None:
        planes = slice(start, min(start + CHUNKS[0], shape[0]))
        target[planes].write(z[planes, None, None] * plane).result()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(0, shape[0], CHUNKS[0])))
    return path


def memory(name: str) -> int:
    found = re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else 0


def with_peak(run: Callable[[], Array]) -> tuple[Array, list[str]]:
    """Return the result, its seconds, and the gigabytes by which the process has grown at most."""
    Path("/proc/self/clear_refs").write_text("5")
    before, started = memory("VmRSS"), time.perf_counter()
    result = run()
    return result, [
        f"{time.perf_counter() - started:.2f}",
        f"{(memory('VmHWM') - before) / 1e9:.2f}",
    ]


def at_scale(folder: Path, shrink: int) -> None:
    out, sides = folder / "labels.zarr", (2000 // shrink, 2046 // shrink // 11 * 11)
    header = "Voxels", "Objects", "Label, s", "Peak, GB", "Measure, s", "Peak, GB"
    with Table(*header) as table:
        for depth in (280, 280, 2800):  # The first also compiles the kernels.
            shape = depth, *sides
            counts = [n // period for n, period in zip(shape, PERIOD, strict=True)]
            with table.row(f"{np.prod(shape):,}", f"{np.prod(counts):,}") as cells:
                image = pl.open(lattice(folder / "lattice.zarr", shape))
                volumes.remove(out)
                labels = image.threshold(100).label()
                cells += with_peak(functools.partial(labels.save, out, memory=MEMORY))[1]
                found, figures = with_peak(
                    functools.partial(pl.open(out).measure, image, memory=MEMORY)
                )
                cells += figures
                check("label", np.array_equal(found["label"], np.arange(np.prod(counts)) + 1))
                check(
                    "size",
                    (found["pixels"] == np.prod(SIDES)).all() and (found["mean"] == 200).all(),
                )
                for a, index, period in zip("zyx", np.indices(counts), PERIOD, strict=True):
                    check("box", np.array_equal(found[f"start_{a}"], index.ravel() * period))
                del found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the stores; it should be in memory")
    parser.add_argument("--rows", default="peer,scale")
    parser.add_argument("--shrink", type=int, default=1, help="divide the planes' sides by this")
    arguments, parts = parser.parse_args(), {"peer": beside_the_peer, "scale": at_scale}
    for name in arguments.rows.split(","):
        parts[name](arguments.folder, arguments.shrink)


if __name__ == "__main__":
    main()

"""Convert HDF5 and Imaris to OME-Zarr beside a loop over h5py and zarr-python, and check both.

python benchmarks/hdf5.py /dev/shm
python benchmarks/hdf5.py /dev/shm --shape 128 1024 1024 --rows gzip imaris --cluster

The memory limit is a quarter of the pixels' bytes, which the workers of a cluster share. The loop
writes the same chunks and codecs, in slabs that cut no chunk, and has no limit. It makes no
pyramid, so the ratio is for ours without one. The folder needs three times the pixels' bytes.
"""

import argparse
import contextlib
import math
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin
import numpy as np
import volumes
import zarr
from harness import Table

import pipeline as pl

GZIP = {"compression": "gzip", "compression_opts": 1, "shuffle": True}
CUBES, IMARIS = (64, 128, 128), "DataSet/ResolutionLevel 0/TimePoint 0/Channel 0/Data"
ROWS: dict[str, dict[str, Any]] = {
    "gzip": {"chunks": CUBES, **GZIP},
    "gzip-automatic": {"chunks": True, **GZIP},
    "gzip-planes": {"chunks": (1, 2048, 2048), **GZIP},
    "gzip-tiny": {"chunks": (8, 16, 16), **GZIP},
    "lzf": {"chunks": CUBES, "compression": "lzf", "shuffle": True},
    "lz4": {"chunks": CUBES, "shuffle": True, **hdf5plugin.LZ4()},
    "blosc": {"chunks": CUBES, **hdf5plugin.Blosc()},
    "bitshuffle": {"chunks": CUBES, **hdf5plugin.Bitshuffle()},
    "uncompressed": {"chunks": CUBES},
    "contiguous": {},
    "imaris": {"chunks": (16, 128, 256), "compression": "gzip", "compression_opts": 2},
}


def write(path: Path, name: str, pixels: Any, options: dict[str, Any]) -> None:
    if isinstance(options.get("chunks"), tuple):
        options = options | {"chunks": tuple(map(min, options["chunks"], pixels.shape))}
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset(name, pixels.shape, "uint16", **options)
        for slab in slabs(dataset, 64):
            dataset[slab] = pixels[slab].read().result()
        if name == IMARIS:
            for axis, length in zip("ZYX", pixels.shape, strict=True):
                dataset.parent.attrs[f"ImageSize{axis}"] = np.frombuffer(b"%d" % length, "S1")


def slabs(dataset: Any, depth: int) -> list[slice]:
    step, length = math.lcm(depth, (dataset.chunks or [1])[0]), len(dataset)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def loop(source: Path, name: str, out: Path, like: Any) -> None:
    layout = {"chunks": like.chunks[-3:], "compressors": like.compressors}
    with h5py.File(source) as file:
        dataset = file[name]
        array = zarr.create_array(out, shape=dataset.shape, dtype=dataset.dtype, **layout)
        for slab in slabs(dataset, array.chunks[0]):
            array[slab] = dataset[slab]


def seconds(action: Callable[[Path], object], out: Path, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        shutil.rmtree(out, ignore_errors=True)
        started = time.perf_counter()
        action(out)
        times.append(time.perf_counter() - started)
    return min(times)


def check(out: Path, pixels: Any) -> None:
    found = volumes.opened(out)
    for start in range(0, pixels.shape[0], 64):
        slab = np.s_[..., start : min(start + 64, pixels.shape[0]), :, :]
        if not (found[slab].read().result() == pixels[slab].read().result()).all():
            raise SystemExit(f"{out.name} holds other pixels")


def measure(row: str, folder: Path, pixels: Any, memory: int, repeats: int) -> list[str]:
    name, suffix = (IMARIS, ".ims") if row == "imaris" else ("raw", ".h5")
    source, ours, theirs = folder / f"in{suffix}", folder / "out.ome.zarr", folder / "loop.zarr"
    write(source, name, pixels, ROWS[row])

    def convert(levels: int | None) -> float:
        options = {"levels": levels, "memory": memory, "device": "cpu"}
        taken = seconds(lambda out: pl.open(source).save(out, **options), ours, repeats)
        check(ours / "0", pixels)
        return taken

    with_pyramid, plain = convert(None), convert(1)
    like = zarr.open_array(ours / "0")
    shutil.rmtree(ours)
    peer = seconds(lambda out: loop(source, name, out, like), theirs, repeats)
    check(theirs, pixels)
    return [f"{each:.2f}" for each in (peer, plain, peer / plain, with_pyramid)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--shape", nargs=3, type=int, default=(256, 2048, 2048))
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--repeats", type=int, default=2, help="of which the fastest counts")
    parser.add_argument("--cluster", action="store_true", help="instead of this process's threads")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=arguments.folder)))
        shape = tuple(arguments.shape)
        pixels = volumes.opened(volumes.generate(folder / "v.zarr", shape, "uint16", CUBES))
        memory = 2 * math.prod(shape) // 4
        if arguments.cluster:
            memory //= len(stack.enter_context(pl.cluster(device="cpu")).nthreads())
        print(f"The image is {shape} uint16, and each worker may take {memory / 1e6:.0f} MB.\n")
        header = "Layout", "Loop, s", "Ours, s", "Loop over ours", "Ours with a pyramid, s"
        table = stack.enter_context(Table(*header))
        for row in arguments.rows:
            with table.row(row) as cells, tempfile.TemporaryDirectory(dir=folder) as own:
                cells += measure(row, Path(own), pixels, memory, arguments.repeats)


if __name__ == "__main__":
    main()

"""Slices, pyramids and memory caps, each beside the plain job, with every output checked.

python benchmarks/graphs.py /dev/shm

It needs a GPU, and 50 GB in a folder that should be in memory.
"""

import argparse
import itertools
import math
import os
import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cupy
import volumes
import zarr
from cupyx.scipy import ndimage
from harness import Table, print_table
from specimen import CHUNKS, shape_text
from timing import watch_gpu

import pipeline as pl

SHAPE, LARGE = (512, 2048, 2048), (1088, 4352, 4608)
SLICES = {
    "[1:-1, 1:-1, 1:-1]": (slice(1, -1),) * 3,
    "[:, 100:, 300:]": (slice(None), slice(100, None), slice(300, None)),
    "[64:, 256:]": (slice(64, None), slice(256, None)),
}
_CHECKED, _HALO = (256, 1024, 1024), 8


def boxes(shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    spans = zip(shape, _CHECKED, strict=True)
    return itertools.product(*([slice(a, min(a + s, n)) for a in range(0, n, s)] for n, s in spans))


def check(source: Path, result: Path, index: tuple[slice, ...] = ()) -> None:
    """Compare every pixel with cupyx in float64."""
    before, after = volumes.opened(source), volumes.opened(result)
    pairs = itertools.zip_longest(index, before.shape, fillvalue=slice(None))
    spans = [range(length)[part] for part, length in pairs]
    assert after.shape == tuple(map(len, spans))

    def start(box: tuple[slice, ...]) -> tuple[Any, ...]:
        own = [span[part] for span, part in zip(spans, box, strict=True)]
        ends = zip(own, before.shape, strict=True)
        around = [slice(max(s.start - _HALO, 0), min(s.stop + _HALO, n)) for s, n in ends]
        inner = [
            slice(s.start - a.start, s.stop - a.start) for s, a in zip(own, around, strict=True)
        ]
        return box, inner, before[*around].read(), after[box].read()

    # Each box is checked while the next is read.
    reading = itertools.pairwise(itertools.chain(map(start, boxes(after.shape)), [None]))
    for (box, inner, *reads), _ in reading:
        pixels, found = (cupy.asarray(read.result()) for read in reads)
        error = abs(ndimage.gaussian_filter(pixels.astype(float), 2)[*inner] - found).max()
        if not error <= 0.5 + 1e-5 * pixels.max():
            raise SystemExit(f"{result}: pixels are off by {error} in {box}")
    del pixels, found
    volumes.release()


def check_pyramid(source: Path, result: Path) -> None:
    check(source, result / "0")
    for number in range(1, 4):
        before, after = (volumes.opened(result / str(n)) for n in (number - 1, number))
        for box in boxes(before.shape):
            pixels = cupy.asarray(before[box].read().result())
            bins = pixels.reshape([size for n in pixels.shape for size in (n // 2, 2)])
            found = after[tuple(slice(s.start // 2, s.stop // 2) for s in box)].read().result()
            if not (cupy.rint(bins.mean((1, 3, 5))) == cupy.asarray(found)).all():
                raise SystemExit(f"{result}: level {number} is wrong in {box}")
    volumes.release()


def speeds(volume: Path, rounds: int) -> Iterator[list[str]]:
    """The jobs take turns, so that all meet the same moods of the machine."""
    out, pyramid = volume.with_name("out.zarr"), volume.with_name("out.ome.zarr")
    jobs = {"V": ((), out), "V to OME-Zarr with its pyramid": ((), pyramid)}
    jobs |= {f"V, then {name}": (index, out) for name, index in SLICES.items()}
    times: dict[str, list[float]] = {name: [] for name in jobs}
    reports = {}
    for turn in range(1 + rounds):
        for name, (index, path) in jobs.items():
            started, image = time.perf_counter(), pl.open(volume).gaussian(2)
            reports[name] = (image[index] if index else image).save(path)
            times[name].append(time.perf_counter() - started)
            if turn == 0:  # which is not timed
                check_pyramid(volume, path) if path == pyramid else check(volume, path, index)
            volumes.remove(path)
    for name, report in reports.items():
        seconds, plain = (statistics.median(times[each][1:]) for each in (name, "V"))
        ratio = seconds / plain * math.prod(SHAPE) / math.prod(report.shape)
        remark = f"{report.route}, {report.tiles} tiles, {report.decodes:.2f} decodes"
        yield [name, f"{seconds:.2f}", f"{ratio:.2f}", remark]


def enlarged(volume: Path) -> Path:
    """V, repeated along every axis. The chunks are hard links, to save room."""
    path, counts = volume.with_name("large.zarr"), zarr.open_array(volume).cdata_shape
    volumes.create(path, LARGE, "uint16", "blosc-lz4", chunks=CHUNKS)
    for index in itertools.product(*map(range, zarr.open_array(path).cdata_shape)):
        original = (str(at % count) for at, count in zip(index, counts, strict=True))
        (link := path.joinpath("c", *map(str, index))).parent.mkdir(parents=True, exist_ok=True)
        os.link(volume.joinpath("c", *original), link)
    return path


def host_peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def forget_host_peak() -> int:
    """Return the bytes that this process holds now."""
    Path("/proc/self/clear_refs").write_text("5")
    return host_peak()


def worker_peaks(dask_worker: Any) -> tuple[int, ...]:
    return host_peak(), *map(max, zip(*dask_worker.gpu_sizes, strict=True))


def memory_row(source: Path, cap: str | None) -> list[str]:
    """Each job gets a new cluster, since a worker keeps buffers from one job to the next."""
    image, out = pl.open(source).gaussian(2), source.with_name("out.zarr")
    with pl.cluster() as client:
        pl.open(source)[:64, :64, :64].gaussian(2).compute()  # loads the libraries
        plan = image.plan(memory="4GB", gpu_memory=cap)
        client.run(watch_gpu)
        (idle,), before = client.run(forget_host_peak).values(), forget_host_peak()
        report = image.save(out, memory="4GB", gpu_memory=cap)
        ((host, in_use, pool),), grown = client.run(worker_peaks).values(), host_peak() - before
    check(source, out)
    volumes.remove(out)
    sizes = host - idle, plan.memory, grown, in_use, plan.device_memory, pool
    figures = [f"{n:.2f}" for n in (report.seconds, *(size / 1e9 for size in sizes))]
    short = "yes" if report.out_of_gpu_memory else "no"
    return [shape_text(image.shape), cap or "none", *figures, short, report.codecs]


def memories(volume: Path) -> None:
    large, sizes = enlarged(volume), ["Worker's growth", "Planned", "Client's growth"]
    sizes += ["In use on the GPU", "Planned on the GPU", "CuPy's pool"]
    header = ["Image", "Cap", "Seconds", *(f"{size}, GB" for size in sizes), "Ran out", "Codecs"]
    with Table(*header) as table:
        for source, cap in (volume, None), (volume, "1GB"), (large, None), (large, "7.5GB"):
            with table.row() as cells:
                cells += memory_row(source, cap)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["speed", "memory"], help="one of the two tables")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        volume = volumes.generate(Path(folder, "v.zarr"), SHAPE, "uint16", CHUNKS)
        if arguments.only != "memory":
            with pl.cluster():
                header = ["Job", "Seconds", "Times V's, per pixel", "Remarks"]
                print_table(header, list(speeds(volume, arguments.rounds)))
        if arguments.only != "speed":
            memories(volume)


if __name__ == "__main__":
    main()

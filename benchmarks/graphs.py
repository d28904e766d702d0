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
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cupy
import pynvml
import volumes
import zarr
from cupyx.scipy import ndimage
from harness import print_table
from specimen import CHUNKS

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


def with_gpu_peak(run: Callable[[], object]) -> int:
    """How far the memory in use on the GPU rises, as the driver counts it every 5 ms."""
    card, ended = pynvml.nvmlDeviceGetHandleByIndex(0), threading.Event()
    used = [pynvml.nvmlDeviceGetMemoryInfo(card).used]

    def sample() -> None:
        while not ended.wait(0.005):
            used.append(pynvml.nvmlDeviceGetMemoryInfo(card).used)

    (sampler := threading.Thread(target=sample)).start()
    try:
        run()
    finally:
        ended.set()
        sampler.join()
    return int(max(used) - used[0])


def peaks(on_gpu: bool = False) -> tuple[int, int]:
    """Bytes of this process on the host and in CuPy's pool."""
    status = Path("/proc/self/status").read_text()
    pooled = sys.modules["cupy"].get_default_memory_pool().total_bytes() if on_gpu else 0
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0]), pooled


def forget_peaks(on_gpu: bool = False) -> int:
    if on_gpu:
        sys.modules["cupy"].get_default_memory_pool().free_all_blocks()
    Path("/proc/self/clear_refs").write_text("5")
    return peaks()[0]


def memories(client: Any, volume: Path) -> Iterator[list[str]]:
    large, out = enlarged(volume), volume.with_name("out.zarr")
    cases = [(volume, None), (volume, "1GB"), (large, None), (large, "4GB")]
    pl.open(volume)[:64, :64, :64].gaussian(2).compute()  # loads the libraries
    idle = next(iter(client.run(forget_peaks, True).values()))
    print(f"The idle worker holds {idle / 1e9:.2f} GB.")
    for source, cap in cases:
        image, reports = pl.open(source).gaussian(2), []
        plan = image.plan(memory="4GB", gpu_memory=cap)
        client.run(forget_peaks, True)
        before = forget_peaks()
        rise = with_gpu_peak(
            lambda i=image, c=cap, r=reports: r.append(i.save(out, memory="4GB", gpu_memory=c))
        )
        (host, pool), grown = next(iter(client.run(peaks, True).values())), peaks()[0] - before
        check(source, out)
        volumes.remove(out)
        sizes = host - idle, plan.memory, grown, pool, plan.device_memory, rise
        figures = [reports[0].seconds, *(size / 1e9 for size in sizes)]
        name = "V" if source == volume else "ten times V"
        short = "yes" if reports[0].out_of_gpu_memory else "no"
        row = [name, cap or "none", *(f"{n:.2f}" for n in figures), short, reports[0].codecs]
        yield row
        print(*row, file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["speed", "memory"], help="one of the two tables")
    arguments = parser.parse_args()
    pynvml.nvmlInit()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        volume = volumes.generate(Path(folder, "v.zarr"), SHAPE, "uint16", CHUNKS)
        if arguments.only != "memory":
            with pl.cluster():
                header = ["Job", "Seconds", "Times V's, per pixel", "Remarks"]
                print_table(header, list(speeds(volume, arguments.rounds)))
        if arguments.only != "speed":
            with pl.cluster() as client:
                sizes = ["Worker's growth", "Planned", "Client's growth"]
                sizes += ["CuPy's pool", "Planned on the GPU", "Rise on the GPU"]
                header = ["Image", "Cap", "Seconds", *(f"{s}, GB" for s in sizes)]
                header += ["Ran out", "Codecs"]
                print_table(header, list(memories(client, volume)))


if __name__ == "__main__":
    main()

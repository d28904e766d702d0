"""Show what a very wide `subtract_background` costs, with a coarse grid and with its halo.

python benchmarks/backgrounds.py

The first table only plans a job on a terabyte, for one worker with an 80 GB GPU. The second runs
jobs from store to store on this machine, and checks lines of each result against SciPy's weights.
"""

import contextlib
import ctypes
import math
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import volumes
import zarr
from harness import Array, Table
from scipy import ndimage

import pipeline as pl
from pipeline.graph import wide_blurs
from pipeline.plan import Resources
from pipeline.util.text import shape_text, size_text

CHUNKS, TERABYTE = (64, 256, 256), (4096, 11264, 11264)
WORKER = Resources("gpu", "a card", ("0",), 16, 100 * 10**9, 72 * 10**9, nvcomp=True)
PLANNED = [
    ("50um", "0.1um"),
    ("50um", "0.3um"),
    ("50um", ["1um", "0.2um", "0.2um"]),
    ("50um", ["2um", "0.5um", "0.5um"]),
    ("20um", "0.3um"),
]
HAS_GPU = volumes.libraries()[0] is not np
SHAPE = (512, 2048, 2048) if HAS_GPU else (256, 1024, 1024)
SIGMAS = 70, 167, 500


@contextlib.contextmanager
def with_halos() -> Iterator[None]:
    with mock.patch.object(wide_blurs, "_first_wide", return_value=None):
        yield


def planned(image: pl.Image, out: Path) -> list[str]:
    try:
        with mock.patch("pipeline.clusters.workers.resources", return_value=WORKER):
            plan = image.plan(out)
    except pl.errors.TooLargeError:
        return ["refused"] * 3
    grids = re.findall(r"which take (.*) in ", "".join(plan.notes))
    memory = map(size_text, (plan.memory, plan.device_memory))
    return [*memory, f"{plan.halo_overhead:.0%}", *grids]


def plans(folder: Path) -> None:
    zarr.create_array(folder / "large.zarr", shape=TERABYTE, chunks=CHUNKS, dtype="uint16")
    columns = [f"{kind}: {c}" for kind in ("Halo", "Grid") for c in ("host", "GPU", "overhead")]
    print(f"Plans for {shape_text(TERABYTE)} uint16. The client also holds the grid.\n")
    with Table("Sigma", "Pixel", *columns, "Grid's size") as table:
        for sigma, spacing in PLANNED:
            with table.row(sigma, str(spacing)) as cells:
                image = pl.open(folder / "large.zarr", spacing=spacing).subtract_background(sigma)
                with with_halos():
                    cells += planned(image, folder / "out.zarr")
                cells += planned(image, folder / "out.zarr")


def resident(name: str) -> int:
    (kilobytes,) = re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def measured(job: Callable[[], pl.Report]) -> tuple[float, float, int, pl.Report]:
    """The seconds on the clock and of the CPU, the most memory that it adds, and the report."""
    volumes.release()
    ctypes.CDLL(None).malloc_trim(0)  # Otherwise the reuse of freed memory would not show.
    Path("/proc/self/clear_refs").write_text("5")
    before, started, used = resident("VmRSS"), time.perf_counter(), time.process_time()
    report = job()
    seconds, cpu = time.perf_counter() - started, time.process_time() - used
    return seconds, cpu, resident("VmHWM") - before, report


def blurred_lines(source: Path, picks: list[list[int]]) -> dict[int, Array]:
    """For each sigma, the float64 blur of the whole image along x at the picked z and y."""
    xp, array = volumes.libraries()[0], volumes.opened(source)

    def rows(length: int, sigma: int, at: list[int]) -> Array:
        # With reflected edges, the blur's matrix is symmetric.
        return xp.asarray(ndimage.gaussian_filter1d(np.eye(length)[at], sigma))

    weights = {s: [rows(n, s, at) for n, at in zip(SHAPE, picks, strict=False)] for s in SIGMAS}
    sums = dict.fromkeys(SIGMAS, 0)
    for start in range(0, SHAPE[0], CHUNKS[0]):
        slab = xp.asarray(array[start : start + CHUNKS[0]].read().result())
        for z, plane in enumerate(slab, start):
            plane = plane.astype(float)
            for s, (along_z, along_y) in weights.items():
                sums[s] += along_z[:, z, None, None] * (along_y @ plane)
    on_host = {s: each.get() if HAS_GPU else each for s, each in sums.items()}
    return {s: ndimage.gaussian_filter1d(each, s) for s, each in on_host.items()}


def jobs(folder: Path) -> None:
    source, out = volumes.generate(folder / "in.zarr", SHAPE, "uint16", CHUNKS), folder / "out.zarr"
    picks, image = [[0, n // 3, n - 1] for n in SHAPE[:2]], pl.open(source)
    lines = zarr.open_array(source).oindex[*picks]
    blurred = blurred_lines(source, picks)
    volumes.release()
    image[:64, :512, :512].subtract_background(SIGMAS[-1]).save(out)  # to compile the kernels
    image.save(out, overwrite=True)

    def save(each: pl.Image) -> Callable[[], pl.Report]:
        volumes.remove(out)
        return lambda: each.save(out)

    print(f"\nJobs on {shape_text(SHAPE)} uint16, {size_text(2 * math.prod(SHAPE))}\n")
    header = "Job", "Seconds", "Copies", "CPU seconds", "Planned", "Host's peak", "GPU's peak"
    with Table(*header, "Error, of the largest value") as table:
        copy = 0.0
        for sigma in (None, *SIGMAS):
            with table.row(f"sigma {sigma}" if sigma else "copy") as cells:
                # The offset keeps the result from being clipped, which would hide errors.
                job = image.subtract_background(sigma).linear(offset=1000) if sigma else image
                runs = [measured(save(job)) for _ in range(2)]
                seconds, cpu, peak, report = min(runs, key=lambda run: run[0])
                copy = copy or seconds
                cells += [f"{seconds:.2f}", f"{seconds / copy:.1f}", f"{cpu:.1f}"]
                cells += map(size_text, (job.plan(out).memory, peak))
                cells.append(size_text(max(report.gpu_memory.values(), default=0)))
                if sigma:
                    expected, found = (
                        lines - blurred[sigma] + 1000,
                        zarr.open_array(out).oindex[*picks],
                    )
                    volumes.compare(expected, found, 0.5 + 1e-5 * lines.max(), f"sigma {sigma}")
                    exact = job[picks[0][1], picks[1][1]].compute(dtype="float32")
                    cells.append(f"{abs(exact - expected[1, 1]).max() / lines.max():.1e}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        plans(Path(folder))
        jobs(Path(folder))


if __name__ == "__main__":
    main()

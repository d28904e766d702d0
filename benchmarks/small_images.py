"""Batches and plates of small images on a running cluster, against a short script.

python benchmarks/small_images.py /dev/shm gpu      # against OpenCV on all cores
python benchmarks/small_images.py /dev/shm growth   # ten times as many, with the peak memory
python benchmarks/small_images.py /dev/shm cpu      # against a plain loop over SciPy
"""

import argparse
import contextlib
import functools
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import screens
from harness import Table, print_table
from screens import SIGMA, Lz4Screen, Plate, Screen, TiffScreen, TimeLapse
from timing import peaks

import pipeline as pl
from pipeline.clusters import many_workers
from pipeline.jobs.batches import Batch
from pipeline.jobs.job_files import read_job_file

KINDS = {
    "Zarr, as zarr-python lays it out": Screen,
    "Zarr, blosc-lz4 in 512²": Lz4Screen,
    "TIFF": TiffScreen,
    "plate": Plate,
    "time points of one Zarr array": TimeLapse,
}


def ours(screen: Screen, folder: Path, out: Path, device: str) -> None:
    """What `pipeline batch` or `pipeline run` does once its cluster is up."""
    if screen.one_output:
        pl.open(folder).gaussian(sigma=SIGMA).save(out, device=device, resume=True)
        return
    paths = f"input: {folder}/*{screen.suffix}\noutput: {out}/{{name}}{screen.suffix}"
    job = folder.parent / "job.yaml"
    job.write_text(f"version: 1\n{paths}\ndevice: {device}\nsteps: [gaussian: {{sigma: {SIGMA}}}]")
    batch = Batch(job.name, read_job_file(job, {}), lambda outcome: None)
    assert batch.needs_workers()
    batch.run()
    if errors := [each.error for each in batch.outcomes if each.status != "done"]:
        raise SystemExit(errors[0])


def best_seconds(run: Callable[[], None], out: Path, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        with ThreadPoolExecutor() as pool:
            list(pool.map(shutil.rmtree, filter(Path.is_dir, out.glob("*"))))
        shutil.rmtree(out, ignore_errors=True)
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return min(times)


@contextlib.contextmanager
def made(screen: Screen, within: Path) -> Iterator[tuple[Path, Path]]:
    """Yield the folder of the images, and a place for their outputs."""
    with tempfile.TemporaryDirectory(dir=within) as name:
        screen.make(folder := Path(name, "in"))
        yield folder, Path(name, screen.one_output or "out")


def compared(screen: Screen, given: argparse.Namespace, clients: dict[str, Any]) -> list[str]:
    """The script's seconds, and ours on each cluster. None stands for this process's threads."""
    on_gpu, cells = given.part == "gpu", []
    blur, threads = (screens.opencv, os.cpu_count()) if on_gpu else (screens.with_scipy, 1)
    with made(screen, given.folder) as (folder, out):
        script = best_seconds(lambda: screen.script(folder, out, blur, threads), out, given.repeats)
        screen.check(out, allowed=1)  # OpenCV rounds its weights.
        for client in clients.values():
            with client.as_current() if client else contextlib.nullcontext():
                own = best_seconds(
                    lambda: ours(screen, folder, out, given.part), out, given.repeats
                )
            screen.check(out)
            cells.append(f"{own:.2f} ({own / script:.2f})")
    return [f"{script:.2f}", *cells]


def on_gpu(given: argparse.Namespace) -> None:
    with contextlib.ExitStack() as stack:
        clients = {
            f"Ours with {count} a GPU, s (ratio)": stack.enter_context(
                pl.cluster(device="gpu", workers_per_gpu=count)
            )
            for count in given.workers_per_gpu
        }
        with Table("Images", "Script, s", *clients) as table:
            for name, kind in ((n, kind) for n, kind in KINDS.items() if re.search(given.rows, n)):
                screen = kind(384 if kind is Plate else 200, given.side)
                with table.row(f"{name}, {screen.count}") as cells:
                    cells += compared(screen, given, clients)


def on_cpu(given: argparse.Namespace) -> None:
    sizes = many_workers.for_small_images("cpu", 200)  # as `pipeline batch` chooses them
    for where in ("no cluster", "the command's cluster"):
        with contextlib.ExitStack() as stack:
            client = where != "no cluster" and stack.enter_context(
                pl.cluster(device="cpu", **sizes)
            )
            header = "Side of the images", "Loop, s", f"Ours with {where}, s (ratio)"
            table = stack.enter_context(Table(*header))
            for side, count in ((128, 200), (256, 200), (512, 200), (2048, 32)):
                with table.row(f"{side}, {count} of them") as cells:
                    cells += compared(Screen(count, side), given, {where: client})


def growth(given: argparse.Namespace) -> None:
    header = "Images", "Seconds", "Client's peak, MB", "Worker's peak, MB"
    sizes = many_workers.for_small_images(given.device, 200)  # as `pipeline batch` chooses them
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(pl.cluster(device=given.device, **sizes))
        pids, rows, checks = [os.getpid(), *client.run(os.getpid).values()], [], []
        for count, repeats in ((200, given.repeats), (2000, 1)):
            folder, out = stack.enter_context(
                made(screen := Lz4Screen(count, given.side), given.folder)
            )
            with peaks(pids) as most:
                run = functools.partial(ours, screen, folder, out, given.device)
                seconds = best_seconds(run, out, repeats)
            megabytes = (f"{each / 1e6:.0f}" for each in (most[0], max(most[1:])))
            rows.append([f"{count:,}", f"{seconds:.2f}", *megabytes])
            checks.append(functools.partial(screen.check, out))
        for check in checks:  # only now, or their memory would count as the client's
            check()
    print_table(list(header), rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the images; it should be in memory")
    parser.add_argument("part", choices=["gpu", "growth", "cpu"])
    parser.add_argument("--rows", default="", help="a pattern for the rows of the part gpu")
    parser.add_argument("--side", type=int, default=2048)
    parser.add_argument("--repeats", type=int, default=3, help="the best of so many runs counts")
    parser.add_argument("--workers-per-gpu", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--device", default="auto", help="of the part growth")
    arguments = parser.parse_args()
    {"gpu": on_gpu, "growth": growth, "cpu": on_cpu}[arguments.part](arguments)

"""How true the time left is, for a job with default tiles.

Choose steps that take about a minute on the machine:

python benchmarks/time_left.py /dev/shm out.zarr median:size=5 --device cpu

With --download, the input comes from an HTTP server on loopback that takes so many seconds to send
it. That, or a slow --codec, makes reading or writing set the pace of the job.
"""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path

import slow_server
import volumes
from harness import print_table

import pipeline as pl
from pipeline.diagnostics.progress import Progress
from pipeline.diagnostics.watch import Audience
from pipeline.jobs.job import Job
from pipeline.steps import parse_steps
from pipeline.storage import Disk, locate

_EVERY = 0.25  # seconds between the moments that are judged


def main(folder: Path, given: argparse.Namespace) -> None:
    stored = volumes.generate(folder / "in.zarr", tuple(given.shape), "uint16", tuple(given.chunks))
    told: list[tuple[float, Progress]] = []
    with contextlib.ExitStack() as stack:
        source, options = locate(stored), {"codec": given.codec} if given.codec else {}
        if given.download:
            server = slow_server.serving(folder, volumes.stored_bytes(stored) / given.download)
            source = locate(f"{stack.enter_context(server)}/{stored.name}")
        client = stack.enter_context(pl.cluster(device=given.device))
        job = Job(source, Disk(folder / given.output), parse_steps(given.steps), options).opened()
        started = time.perf_counter()
        report = job.run(client, Audience(lambda now: told.append((time.perf_counter(), now))))
        ended = time.perf_counter()
    whole, errors = ended - started, list[tuple[float, float]]()
    for step in range(round(whole / 5 / _EVERY), int(whole / _EVERY)):
        moment = started + step * _EVERY
        shown = next(now.seconds_left for at, now in reversed(told) if at <= moment)
        errors.append((ended - moment, float("inf") if shown is None else shown - (ended - moment)))
    # With seconds to go, a share of them says little, so the last tenth is given in seconds.
    early = max(abs(error) / left for left, error in errors if left >= whole / 10)
    late = max(abs(error) for left, error in errors if left < whole / 10)
    first = next(at for at, now in told if now.share >= 0.01) - started
    pace = [f"{given.download:.0f} s to download"] if given.download else []
    what = [f"{' '.join(given.steps)} to {given.output}", *pace, *options.values()]
    print_table(
        [
            "Job",
            "Tiles",
            "Seconds",
            "1% after, s",
            "Worst error, 20% to 90%",
            "In the last tenth, s",
        ],
        [
            [
                ", ".join([*what, report.device.upper()]),
                *(str(report.tiles), f"{whole:.0f}", f"{first:.1f}", f"{early:.0%}", f"{late:.1f}"),
            ]
        ],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the stores")
    parser.add_argument("output", help="a name, whose suffix chooses the format")
    parser.add_argument("steps", nargs="+")
    parser.add_argument("--shape", type=int, nargs=3, default=[128, 1024, 1024])
    parser.add_argument("--chunks", type=int, nargs=3, default=[64, 256, 256])
    parser.add_argument("--download", type=float, metavar="SECONDS")
    parser.add_argument("--codec", help="of the output")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        main(Path(name), arguments)

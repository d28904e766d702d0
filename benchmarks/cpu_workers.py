"""How a job scales over real CPU workers of one thread each.

python benchmarks/cpu_workers.py /dev/shm
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import volumes
from harness import print_table
from volumes import GAUSSIAN

import pipeline as pl


def main(where: str) -> None:
    rows, alone = [], 0.0
    counts = [n for n in (1, 2, 4, 8, 16) if n <= len(os.sched_getaffinity(0))]
    with tempfile.TemporaryDirectory(dir=where) as folder:
        source, small, out = (Path(folder, f"{name}.zarr") for name in ("in", "small", "out"))
        volumes.generate(source, (256, 2048, 1024), "uint16", (64, 256, 256))
        volumes.generate(small, (64, 512, 512), "uint16", (64, 64, 64))
        with pl.cluster(device="cpu", workers=counts[-1], threads_per_worker=1) as client:
            GAUSSIAN.apply(pl.open(small)).save(out, tile=64, route="overlap")  # loads the code
            for count in reversed(counts):
                client.cluster.scale(count)
                client.cluster.sync(client.cluster._correct_state)
                shutil.rmtree(out)
                report = GAUSSIAN.apply(pl.open(source)).save(out)
                GAUSSIAN.check(source, out)
                print(report, file=sys.stderr)
                rows.insert(0, report)
                alone = report.seconds
    print_table(
        ["Workers", "Seconds", "Speed-up", "Efficiency", "Route", "Decodes per chunk"],
        [
            [
                str(each.workers),
                f"{each.seconds:.2f}",
                f"{alone / each.seconds:.1f}",
                f"{alone / each.seconds / each.workers:.0%}",
                each.route,
                f"{each.decodes:.2f}",
            ]
            for each in rows
        ],
    )


if __name__ == "__main__":
    main(sys.argv[1])

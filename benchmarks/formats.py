"""What a pyramid and a TIFF cost beside a plain array, with every output checked.

python benchmarks/formats.py /dev/shm [SIDE]
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tifffile
import volumes
from harness import print_table
from volumes import GAUSSIAN

import pipeline as pl


def timed(source: Path, out: Path) -> float:
    """The second of two runs."""
    for _ in range(2):
        shutil.rmtree(out) if out.is_dir() else out.unlink(missing_ok=True)
        started = time.perf_counter()
        GAUSSIAN.apply(pl.open(source)).save(out)
    return time.perf_counter() - started


def main(where: str, side: str = "32768") -> None:
    with tempfile.TemporaryDirectory(dir=where) as name, pl.cluster():
        folder = Path(name)
        source = volumes.generate(folder / "in.zarr", (int(side),) * 2, "uint16", (1024, 1024))
        pl.open(source).save(tiff := folder / "in.tif")
        plain, pyramid, result = (folder / f"out{end}" for end in (".zarr", ".ome.zarr", ".tif"))
        rows = {"Zarr to Zarr": timed(source, plain)}
        GAUSSIAN.check(source, plain)
        rows["Zarr to OME-Zarr, with its pyramid"] = timed(source, pyramid)
        expected = volumes.opened(plain).read().result()
        rows["deflate TIFF to TIFF"] = timed(tiff, result)
        for found in (volumes.opened(pyramid / "0").read().result(), tifffile.imread(result)):
            if not np.array_equal(found, expected):
                raise SystemExit("The formats hold different pixels")
        started = time.perf_counter()
        layout = {"tile": (512, 512), "compression": "zlib", "predictor": True, "bigtiff": True}
        tifffile.imwrite(result, tifffile.imread(tiff, maxworkers=16), maxworkers=16, **layout)
        rows["the same copied by tifffile in memory, on 16 threads"] = time.perf_counter() - started
    print_table(["Job", "Seconds"], [[job, f"{seconds:.2f}"] for job, seconds in rows.items()])


if __name__ == "__main__":
    main(*sys.argv[1:])

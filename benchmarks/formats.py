"""What a pyramid and a TIFF cost beside a plain array, with every output checked.

python benchmarks/formats.py /dev/shm [SIDE]
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import rasterio.shutil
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
        (placed := folder / "map.tif").hardlink_to(tiff)
        placed.with_suffix(".tfw").write_text("10\n0\n0\n-10\n5\n5\n")
        rows["deflate GeoTIFF to COG, with its overviews"] = timed(
            placed, cog := folder / "cog.tif"
        )
        for found in (
            volumes.opened(pyramid / "0").read().result(),
            *map(tifffile.imread, (result, cog)),
        ):
            if not np.array_equal(found, expected):
                raise SystemExit("The formats hold different pixels")
        started = time.perf_counter()
        layout = {"tile": (512, 512), "compression": "zlib", "predictor": True, "bigtiff": True}
        tifffile.imwrite(result, tifffile.imread(tiff, maxworkers=16), maxworkers=16, **layout)
        rows["the same copied by tifffile in memory, on 16 threads"] = time.perf_counter() - started
        started = time.perf_counter()
        options = {"compress": "deflate", "predictor": 2, "overview_resampling": "average"}
        rasterio.shutil.copy(placed, cog, "COG", bigtiff="yes", num_threads=16, **options)
        rows["the same copied by GDAL's COG driver, on 16 threads"] = time.perf_counter() - started
    print_table(["Job", "Seconds"], [[job, f"{seconds:.2f}"] for job, seconds in rows.items()])


if __name__ == "__main__":
    main(*sys.argv[1:])

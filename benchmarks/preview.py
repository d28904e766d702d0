"""A 512 x 512 preview from an array of 1 TB, of which only the chunks around it are stored.

python benchmarks/preview.py FOLDER
"""

import contextlib
import statistics
import sys
import tempfile
import time

import numpy as np
import zarr
from harness import print_table
from scipy import ndimage

import pipeline as pl
from pipeline.cli.demo_volume import nuclei

SHAPE, CHUNKS = (2048, 16384, 16384), (64, 256, 256)
STORED = np.s_[960:1088, 7680:8704, 7680:8704]


def main(where: str) -> None:
    values = np.tile(nuclei(), (2, 2, 2))
    near = values[55:74, 247:777, 247:777]  # the region and its halo
    expected = ndimage.gaussian_filter(ndimage.median_filter(near, 3).astype(float), 2)[
        9, 9:-9, 9:-9
    ]
    rows = []
    with tempfile.TemporaryDirectory(dir=where) as folder:
        layout = {"chunks": CHUNKS, "compressors": zarr.codecs.BloscCodec(cname="lz4")}
        zarr.create_array(folder, shape=SHAPE, dtype="uint16", **layout)[STORED] = values
        for name, cluster in (
            ("in this process", contextlib.nullcontext),
            ("on a cluster", pl.cluster),
        ):
            with cluster():
                image, times = pl.open(folder).median(3).gaussian(2), []
                for _ in range(6):
                    started = time.perf_counter()
                    (preview := image.preview())._repr_png_()
                    times.append(time.perf_counter() - started)
                if not abs(preview.after - expected).max() <= 0.51:
                    raise SystemExit("The preview is wrong")
                rows.append(
                    [
                        name,
                        image.plan().device,
                        f"{times[0]:.2f}",
                        f"{statistics.median(times[1:]):.2f}",
                    ]
                )
    print_table(["Where", "Device", "First, s", "Warm, s"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])

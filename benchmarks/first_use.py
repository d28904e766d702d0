"""How long each step takes the first time, when its kernels have to be compiled.

python benchmarks/first_use.py gpu|cpu
"""

import os
import sys
import tempfile
import time

import numpy as np
from harness import print_table

import pipeline as pl

STEPS = [
    "gaussian:sigma=2",
    "gaussian:sigma=8",
    "gaussian:sigma=50",
    "median:size=3",
    "median:size=5",
    "median:size=11",
    "median:size=31",
    "white_tophat:size=31",
    "sobel",
    "bilateral:sigma=2,sigma_range=100",
]


def main(device: str) -> None:
    image = np.zeros((256, 2048), "uint16")
    rows = []
    with tempfile.TemporaryDirectory() as empty:
        os.environ.update(CUPY_CACHE_DIR=empty, NUMBA_CACHE_DIR=empty, CUDA_CACHE_DISABLE="1")
        pl.apply(image, "linear", device=device)  # imports, and the CUDA context
        for step in STEPS:
            started = time.perf_counter()
            pl.apply(image, step, device=device)
            rows.append([f"`{step}`", f"{time.perf_counter() - started:.2f}"])
    print_table(["Step", "First use, s"], rows)


if __name__ == "__main__":
    main(sys.argv[1])

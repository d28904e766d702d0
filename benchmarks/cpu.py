"""Time `pl.apply` on one CPU core beside SciPy and OpenCV, and check every pixel.

python benchmarks/cpu.py
"""

import statistics
import timeit
from collections.abc import Callable
from functools import partial

import cv2
import numpy as np
import scipy
from harness import check, noise, print_table
from workloads import dense, gaussian, median

PLANE = (4096, 4096)
MASK = dense((*PLANE, 3), "uint8", 5)
WEIGHTS = MASK.step["correlate"]["weights"].astype("float32")
WITH_OPENCV = [
    (MASK, lambda image: cv2.filter2D(image, -1, WEIGHTS, borderType=cv2.BORDER_REFLECT)),
    (
        gaussian(PLANE, "float32", 2),
        lambda image: cv2.GaussianBlur(image, (17, 17), 2, borderType=cv2.BORDER_REFLECT),
    ),
    (median(PLANE, "uint16", 3), lambda image: cv2.medianBlur(image, 3)),
    (gaussian((256, 256, 256), "uint16", 2), None),
]


def milliseconds(function: Callable[[], object], repeat: int) -> float:
    return 1e3 * statistics.median(timeit.repeat(function, number=1, repeat=repeat))


def main() -> None:
    cv2.setNumThreads(1)
    print(f"SciPy {scipy.__version__}, OpenCV {cv2.__version__}\n")
    rows = []
    for workload, opencv in WITH_OPENCV:
        image = noise(np, workload)
        check(workload, image, workload.ours(image, device="cpu"), scipy.ndimage)
        ours = milliseconds(partial(workload.ours, image, device="cpu"), 15)
        scipys = milliseconds(partial(workload.peer, scipy.ndimage, image), 3)
        row = [workload.name, f"{ours:.1f}", f"{scipys:.0f}", f"{scipys / ours:.1f}", "", ""]
        if opencv:
            theirs = milliseconds(partial(opencv, image), 15)
            row[-2:] = f"{theirs:.1f}", f"{ours / theirs:.2f}"
        rows.append(row)
    header = [
        "Workload",
        "Ours, ms",
        "SciPy, ms",
        "Times faster",
        "OpenCV, ms",
        "Times OpenCV's time",
    ]
    print_table(header, rows)


if __name__ == "__main__":
    main()

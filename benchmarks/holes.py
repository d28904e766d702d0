"""Filters on images with holes, beside the same without and a hand-written CuPy version.

python benchmarks/holes.py
"""

from functools import partial

import cupy
from harness import Array, Workload, gpu_milliseconds, gpu_peers, noise, print_table
from workloads import PLANE, gaussian, median

import pipeline as pl

NODATA = 0
_SMALL = 4096, 4096  # for the medians that take the peers seconds
_CHECKED = 512  # rows of a median, whose windows are sorted for that


def patterns(shape: tuple[int, ...]) -> dict[str, Array]:
    y, x = cupy.ogrid[: shape[0], : shape[1]]
    scattered = cupy.random.default_rng(1).random(shape, dtype="float32") < 0.1
    return {"a slanted third": x + y // 2 < shape[1] * 7 // 12, "a tenth, scattered": scattered}


def renormalised(library: object, workload: Workload, image: Array) -> Array:
    valid = image != NODATA
    blur = partial(workload.peer, library)
    return cupy.where(valid, blur(cupy.where(valid, image, 0)) / blur(valid.astype(image.dtype)), 0)


def check_median(image: Array, result: Array, size: int) -> None:
    padded = cupy.pad(image, size // 2, "symmetric").astype("int32")
    padded[padded == NODATA] = 2**30
    for top in range(0, len(image), _CHECKED):
        rows = padded[top : top + _CHECKED + size - 1]
        windows = cupy.lib.stride_tricks.sliding_window_view(rows, (size, size))
        ordered = cupy.sort(windows.reshape(_CHECKED, -1, size * size))
        count = (ordered < 2**30).sum(-1, keepdims=True)
        low, high = (cupy.take_along_axis(ordered, n // 2, -1) for n in (count - 1, count))
        middle = cupy.rint((low + high) / 2)
        own = slice(top, top + _CHECKED)
        if not (cupy.where(image[own] != NODATA, middle[..., 0], NODATA) == result[own]).all():
            raise SystemExit(f"The median of {size} is wrong from row {top} on")


def main() -> None:
    peers, rows = gpu_peers(), []
    blurs = [gaussian(PLANE, "float32", sigma) for sigma in (2, 8)]
    medians = [median(PLANE if size < 7 else _SMALL, "uint16", size) for size in (3, 5, 7, 11, 15)]
    for workload in (*blurs, *medians):
        whole = noise(cupy, workload) + 1
        plain = gpu_milliseconds(partial(workload.ours, whole))
        for name, holes in patterns(whole.shape).items():
            image = cupy.where(holes, whole.dtype.type(NODATA), whole)
            ours = partial(pl.apply, image, workload.step, nodata=NODATA)
            if workload.exact:
                check_median(image, ours(), workload.step["median"]["size"])
                theirs = [partial(workload.peer, peer, image) for peer in peers.values()]
            else:
                expected = renormalised(peers["cupyx"], workload, image.astype("float64"))
                if not float(abs(ours() - expected).max()) <= 2e-5:
                    raise SystemExit(f"{workload.name} is wrong")
                theirs = [partial(renormalised, peer, workload, image) for peer in peers.values()]
            times = gpu_milliseconds(ours), plain, min(map(gpu_milliseconds, theirs))
            rows.append([workload.name, name, *(f"{time:.3g}" for time in times)])
    print(f"Peers: {', '.join(peers)}. Their medians know no holes.")
    print_table(["Filter", "Holes", "Ours, ms", "With no holes", "The faster peer"], rows)


if __name__ == "__main__":
    main()

"""1,000 Jacobi sweeps on a GPU, beside a CuPy loop, plain copies and `map_overlap` for each sweep.

python benchmarks/iterate.py [SIDE]
"""

import sys
import tempfile
import time
from collections.abc import Callable

import cupy
import dask.array as da
from harness import Array, gpu_milliseconds, print_table

import pipeline as pl

SWEEPS, SWEEPS_BY_DASK = 1000, 50
CROSS = {"correlate": {"weights": [[0, 0.25, 0], [0.25, 0, 0.25], [0, 0.25, 0]]}}
JACOBI = {"iterate": {"steps": CROSS, "n": SWEEPS, "border": "fixed"}}


def sweep(old: Array, new: Array) -> Array:
    new[1:-1, 1:-1] = 0.25 * (old[:-2, 1:-1] + old[2:, 1:-1] + old[1:-1, :-2] + old[1:-1, 2:])
    return new


def loop(grid: Array, each: Callable[[Array, Array], Array], count: int = SWEEPS) -> Array:
    old, new = grid.copy(), grid.copy()
    for _ in range(count):
        old, new = each(old, new), old
    return old


def copy(old: Array, new: Array) -> Array:
    new.data.copy_from_device_async(old.data, old.nbytes)
    return new


def by_dask(grid: Array) -> Array:
    """On four blocks that stay on the GPU."""
    lazy = da.from_array(grid, (len(grid) // 4, -1), asarray=False, name=False)
    for _ in range(SWEEPS_BY_DASK):
        lazy = lazy.map_overlap(lambda b: sweep(b, b.copy()), {0: 1}, "none", meta=grid[:0, :0])
    return lazy.compute(scheduler="threads")


def check(name: str, found: Array, expected: Array) -> None:
    if not float(abs(cupy.asarray(found) - expected).max()) <= 1e-12:
        raise SystemExit(f"{name} is wrong")


def saved(grid: Array, expected: Array, **cluster: int) -> float:
    """Milliseconds of the second of two jobs from a store to a store."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, pl.cluster(**cluster):
        pl.open(grid.get()).save(f"{folder}/in.zarr")
        for _ in range(2):
            started = time.perf_counter()
            pl.open(f"{folder}/in.zarr").apply(JACOBI).save(f"{folder}/out.zarr", overwrite=True)
            seconds = time.perf_counter() - started
        check("The saved result", pl.open(f"{folder}/out.zarr").compute(), expected)
    return 1000 * seconds


def main(side: str = "4096") -> None:
    plate = cupy.zeros((int(side),) * 2)
    plate[:, 0] = 1
    noise = cupy.random.default_rng(0).random(plate.shape)  # zeros could flatter a GPU
    for grid in (noise, plate):
        check("iterate", pl.apply(grid, JACOBI), expected := loop(grid, sweep))
    check("map_overlap", by_dask(noise), loop(noise, sweep, SWEEPS_BY_DASK))
    reflected = {"iterate": {"steps": CROSS, "n": SWEEPS}}
    times = {
        "iterate": gpu_milliseconds(lambda: pl.apply(plate, JACOBI)),
        "the same on noise": gpu_milliseconds(lambda: pl.apply(noise, JACOBI)),
        "the same with mode=reflect": gpu_milliseconds(lambda: pl.apply(noise, reflected)),
        "1,000 device copies": gpu_milliseconds(lambda: loop(plate, copy)),
        "a CuPy slicing loop": gpu_milliseconds(lambda: loop(plate, sweep)),
        "map_overlap for each sweep": gpu_milliseconds(lambda: by_dask(plate))
        * SWEEPS
        / SWEEPS_BY_DASK,
        "iterate from Zarr to Zarr, on a cluster": saved(plate, expected),
        "the same on two workers that share the GPU": saved(plate, expected, workers_per_gpu=2),
    }
    rows = [[name, f"{ms:,.1f}", f"{ms / times['iterate']:.1f}"] for name, ms in times.items()]
    print_table(["1,000 sweeps", "ms", "Times iterate"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])

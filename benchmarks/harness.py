"""What the benchmarks share: workloads, timing, and the check of every pixel."""

import contextlib
import math
import statistics
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self

import numpy as np

import pipeline as pl

Array = Any


@dataclass(frozen=True)
class Workload:
    name: str
    shape: tuple[int, ...]
    axes: str
    dtype: str
    step: dict[str, dict[str, Any]]
    # The same filter through a module with the interface of scipy.ndimage.
    peer: Callable[[ModuleType, Array], Array]
    multiply_adds: int = 0  # for each value
    exact: bool = False  # a rank or morphology step

    def ours(self, image: Array, **options: Any) -> Array:
        return pl.apply(image, [self.step], axes=self.axes, **options)


def noise(xp: ModuleType, workload: Workload) -> Array:
    values = xp.random.default_rng(0).random(workload.shape, dtype="float32")
    if np.dtype(workload.dtype).kind != "f":
        values *= np.iinfo(workload.dtype).max
    return values.astype(workload.dtype, copy=False)


def gpu_milliseconds(function: Callable[[], object], budget: float = 300) -> float:
    """The median time of one call on an idle GPU, by CUDA events, so with the host's share too."""
    import cupy

    function()
    times: list[float] = []
    start, stop = cupy.cuda.Event(), cupy.cuda.Event()
    while len(times) < 25 and (sum(times) < budget or (len(times) < 3 and sum(times) < 5 * budget)):
        cupy.cuda.Device().synchronize()
        start.record()
        function()
        stop.record()
        stop.synchronize()
        times.append(cupy.cuda.get_elapsed_time(start, stop))
    return statistics.median(times)


def gpu_peers() -> dict[str, ModuleType]:
    import cupyx.scipy.ndimage

    peers = {"cupyx": cupyx.scipy.ndimage}
    try:
        from cucim.skimage import filters
        from cucim.skimage._vendored import ndimage  # what cuCIM's own filters call

        # Its public median chooses between that module's and a histogram method.
        peers["cuCIM"] = ModuleType("cucim")
        vars(peers["cuCIM"]).update(
            vars(ndimage),
            median_filter=lambda image, size: filters.median(image, size, mode="reflect"),
        )
    except ImportError as error:
        warnings.warn(f"cuCIM is left out: {error}", stacklevel=1)
    return peers


def check(workload: Workload, image: Array, result: Array, library: ModuleType) -> None:
    """Compare every pixel with `library`, in float64 where it would truncate to integers."""
    expected = workload.peer(library, image if workload.exact else image.astype("float64"))
    allowed = 0.0
    if not workload.exact:
        allowed = 1e-5 * max(float(abs(image).max()), float(abs(expected).max()))
        if result.dtype.kind != "f":
            limits = np.iinfo(result.dtype)
            expected, allowed = expected.clip(limits.min, limits.max), allowed + 0.5
    error = float(abs(result.astype("float64") - expected).max())
    if not error <= allowed:
        raise SystemExit(f"{workload.name}: pixels are off by {error}; {allowed} is allowed")


def floor_milliseconds(
    workload: Workload, result: Array, copy_rate: float, fma_rate: float
) -> float:
    """One read and one write at the rate of a copy, or the multiply-adds at the peak rate."""
    size = math.prod(workload.shape)
    moved = size * np.dtype(workload.dtype).itemsize + result.nbytes
    return 1e3 * max(moved / copy_rate, size * workload.multiply_adds / fma_rate)


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print_row(row)


def print_row(cells: list[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


class Table:
    """Prints each row when it is measured. A failed row makes the program fail at the end."""

    def __init__(self, *header: str) -> None:
        self._failures, self._started = 0, time.perf_counter()
        print_table(list(header), [])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        print(f"\nThe rows took {time.perf_counter() - self._started:.0f} s.", flush=True)
        if self._failures and not kind:
            raise SystemExit(f"Failed rows: {self._failures}")

    @contextlib.contextmanager
    def row(self, *names: str) -> Iterator[list[str]]:
        """Yield the cells of a row, for the block to add its figures to."""
        cells = list(names)
        try:
            yield cells
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            self._failures += 1
            cells = [*names, " ".join(f"FAILED: {error}".split())]
        print_row(cells)

"""From pinned host memory through a GPU and back, against the rate of the link itself.

python benchmarks/link.py
"""

import statistics
import timeit
from collections.abc import Callable

import cupy
import cupyx.scipy.ndimage
import numpy as np
from harness import Workload, check, noise, print_table
from workloads import gaussian

import pipeline as pl


def seconds(function: Callable[[], object]) -> float:
    function()
    return statistics.median(timeit.repeat(function, number=1, repeat=5))


def two_way_seconds(source: np.ndarray, target: np.ndarray) -> float:
    """One plain copy up and one down, at the same time."""
    up, down = (cupy.empty(source.shape, source.dtype) for _ in range(2))
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]

    def both() -> None:
        up.data.copy_from_host_async(source.ctypes.data, source.nbytes, streams[0])
        down.data.copy_to_host_async(target.ctypes.data, target.nbytes, streams[1])
        cupy.cuda.Device().synchronize()

    return seconds(both)


def row(workload: Workload, buffers: list[np.ndarray]) -> list[str]:
    source, target = (each.view(workload.dtype).reshape(workload.shape) for each in buffers)
    noise(cupy, workload).get(out=source)
    image = pl.open(source).gaussian(**workload.step["gaussian"])

    def one_stream() -> None:
        resident = cupy.empty(source.shape, source.dtype)
        resident.set(source)
        workload.ours(resident).get(out=target)

    link, serial = two_way_seconds(source, target), seconds(one_stream)
    target.fill(0)
    ours = seconds(lambda: image.compute(out=target))
    check(workload, cupy.asarray(source), cupy.asarray(target), cupyx.scipy.ndimage)
    cupy.get_default_memory_pool().free_all_blocks()
    rates = (f"{source.nbytes / time / 1e9:.1f}" for time in (link, serial, ours))
    return [workload.name, *rates, f"{link / ours:.0%}", f"{serial / ours:.2f}"]


def main() -> None:
    buffers = [cupyx.empty_pinned(2**32, "uint8") for _ in range(2)]
    workloads = gaussian((512, 2048, 2048), "uint16", 2), gaussian((32768, 32768), "float32", 2)
    rates = ("Link both ways", "One stream", "Ours")
    header = ["4.3 GB", *(f"{name}, GB/s" for name in rates), "Of the link", "Times one stream"]
    print_table(header, [row(workload, buffers) for workload in workloads])


if __name__ == "__main__":
    main()

"""Time `pl.apply` on CuPy arrays beside cupyx and cuCIM, and check every pixel.

python benchmarks/gpu.py
python benchmarks/gpu.py --once    # runs each filter once and nothing else, for a profiler
"""

import sys
from functools import partial

import cupy
from harness import (
    Array,
    Workload,
    check,
    floor_milliseconds,
    gpu_milliseconds,
    gpu_peers,
    noise,
    print_table,
)
from workloads import HEADLINE, gaussian

_LOOP = 50  # calls


def ceilings() -> tuple[float, float]:
    """Bytes a second, read plus written, of a measured copy; and peak multiply-adds a second."""
    source = cupy.random.default_rng(0).random(2**28, dtype="float32")
    target = cupy.empty_like(source)
    copy = partial(target.data.copy_from_device_async, source.data, source.nbytes)
    copy_rate = 2e3 * source.nbytes / gpu_milliseconds(copy)
    card = cupy.cuda.Device().attributes
    lanes = 64 if cupy.cuda.Device().compute_capability in ("75", "80") else 128
    return copy_rate, card["MultiProcessorCount"] * lanes * card["ClockRate"] * 1e3


def in_a_loop(workload: Workload, image: Array) -> None:
    """The host prepares each call while the GPU runs the one before."""
    for _ in range(_LOOP):
        workload.ours(image)


def main() -> None:
    peers = gpu_peers()
    copy_rate, fma_rate = ceilings()
    card = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print(f"{card}, CuPy {cupy.__version__}")
    print(f"copy {copy_rate / 1e9:,.0f} GB/s, peak {fma_rate / 1e12:.1f} T multiply-adds/s\n")
    rows = []
    for workload in HEADLINE:
        image = noise(cupy, workload)
        result = workload.ours(image)
        check(workload, image, result, peers["cupyx"])
        floor = floor_milliseconds(workload, result, copy_rate, fma_rate)
        ours = gpu_milliseconds(partial(workload.ours, image))
        theirs = [gpu_milliseconds(partial(workload.peer, peer, image)) for peer in peers.values()]
        times = [f"{time:.3g}" for time in (ours, *theirs)]
        ratios = [f"{min(theirs) / ours:.1f}", f"{floor:.2f}", f"{ours / floor:.2f}"]
        queued = gpu_milliseconds(partial(in_a_loop, workload, image)) / _LOOP
        rows.append([workload.name, *times, *ratios, f"{queued:.3g}", f"{queued / floor:.2f}"])
    names = [f"{name}, ms" for name in ("Ours", *peers)]
    floors = "Floor, ms", "Times the floor", "In a loop, ms", "Times the floor"
    print_table(["Workload", *names, "Times faster", *floors], rows)
    tiny = gaussian((64, 64), "float32", 2)
    image = noise(cupy, tiny)
    calls = [partial(tiny.ours, image), *(partial(tiny.peer, p, image) for p in peers.values())]
    print(f"\nThe cost of a call, on 64x64 pixels ({', '.join(names)}):")
    print(*(f"{gpu_milliseconds(call):.2f}" for call in calls))


def once() -> None:
    for workload in HEADLINE:
        workload.ours(noise(cupy, workload))


if __name__ == "__main__":
    once() if "--once" in sys.argv else main()

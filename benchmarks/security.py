"""What TLS costs a local cluster: at start-up, in `compute` and in `save`.

python benchmarks/security.py gpu|cpu [--planes 128] [--folder /dev/shm]

For the comparison it also starts a cluster without TLS, which any account on the machine could use
for those few seconds.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from harness import Array, Workload, check, noise, print_table

import pipeline as pl

REPEATS = 3


def start(device: str, secure: bool) -> Any:
    client = pl.cluster(device=device, **({} if secure else {"security": False}))
    assert client.scheduler.address.startswith("tls" if secure else "tcp")
    return client


def reference(workload: Workload, image: Array, device: str) -> Array:
    """The result of this process, after its first planes are held to SciPy's interface."""
    if device == "gpu":
        import cupy as xp
        from cupyx.scipy import ndimage
    else:
        from scipy import ndimage

        xp = np
    result = workload.ours(image, device=device)
    check(workload, xp.asarray(image[:2]), xp.asarray(result[:2]), ndimage)
    return result


def main(device: str, planes: int, where: str | None) -> None:
    workload = Workload(
        "Gaussian",
        (planes, 1024, 1024),
        "tyx",
        "uint16",
        {"gaussian": {"sigma": 2}},
        lambda ndimage, image: ndimage.gaussian_filter(image, (0, 2, 2)),
    )
    image = noise(np, workload)
    expected = reference(workload, image, device)
    seconds: defaultdict[str, dict[bool, list[float]]] = defaultdict(lambda: {False: [], True: []})

    def timed(name: str, secure: bool, function: Callable[..., Any], *arguments: Any) -> Any:
        started = time.perf_counter()
        result = function(*arguments)
        seconds[name][secure].append(time.perf_counter() - started)
        return result

    with tempfile.TemporaryDirectory(dir=where) as folder:
        source, out = Path(folder, "in.zarr"), Path(folder, "out.zarr")
        pl.open(image, axes="tyx").save(source, chunks=(16, 512, 512), device="cpu")
        stored, held = (
            pl.open(each, axes="tyx").apply([workload.step]) for each in (source, image)
        )
        jobs = {
            "`compute`, from Zarr": stored.compute,
            "`compute`, from an array in memory": held.compute,
            "`save`, from Zarr to Zarr": lambda: stored.save(out, overwrite=True),
        }
        # Import what the first cluster would otherwise pay for.
        pl.cluster(device="cpu", workers=1, processes=False).close()
        if device == "gpu":
            import dask_cuda  # noqa: F401
        for secure in (False, True):
            timed("start-up", secure, start, device, secure).close()
        for secure in (True, False):
            with timed("start-up", secure, start, device, secure):
                stored.compute()  # the workers load their kernels
                for name, job in list(jobs.items()) * REPEATS:
                    result = timed(name, secure, job)
                    pixels = zarr.open_array(out)[...] if isinstance(result, pl.Report) else result
                    if not np.array_equal(pixels, expected):
                        raise SystemExit(f"{name}: the pixels differ")

    rows = []
    for name, times in seconds.items():
        plain, secured = (statistics.median(times[secure]) for secure in (False, True))
        rows.append([name, f"{plain:.2f}", f"{secured:.2f}", f"{secured - plain:+.2f}"])
    print(f"{image.nbytes / 1e6:.0f} MB on the {device.upper()}; median seconds")
    print_table(["", "Without TLS", "With TLS", "Cost"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["gpu", "cpu"])
    parser.add_argument("--planes", type=int, default=128, help="of 1024x1024 uint16")
    parser.add_argument("--folder", help="for the stores; by default the temporary folder")
    arguments = parser.parse_args()
    main(arguments.device, arguments.planes, arguments.folder)

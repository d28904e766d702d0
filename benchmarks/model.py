"""Run a small convolutional network in PyTorch over a stored volume, and see how busy the GPU is.

python benchmarks/model.py /dev/shm

The result is compared with that of the network on each whole plane. PyTorch must be installed.
"""

import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np
import pynvml
import torch
import volumes
from harness import Array, Table
from timing import argument_parser, seconds_of

import pipeline as pl

LAYERS, FEATURES = 5, 32  # Each layer looks one pixel further.
SHAPE = 128, 2048, 2048


def network(device: str) -> Any:
    from torch.backends import cudnn  # Dask cannot send this module to a worker.

    cudnn.allow_tf32 = False  # so that the result can be checked closely
    torch.manual_seed(0)
    widths = [1, *[FEATURES] * (LAYERS - 1), 2]
    layers = [torch.nn.Conv2d(*widths[n : n + 2], 3, padding=1) for n in range(LAYERS)]
    steps = [each for layer in layers for each in (layer, torch.nn.ReLU())]
    return torch.nn.Sequential(*steps[:-1]).to(device).eval()


def predict(block: Array, model: Any) -> Any:
    with torch.no_grad():  # The planes are the batch, and the result has its channels first.
        return model(torch.from_dlpack(block)[:, None] / 1000).transpose(0, 1)


def utilisation(run: Any) -> tuple[float, float]:
    """The seconds of a call, and the mean share of the time in which a kernel ran, by NVML."""
    pynvml.nvmlInit()
    card, shares, stop = pynvml.nvmlDeviceGetHandleByIndex(0), [], threading.Event()

    def watch() -> None:
        while not stop.wait(0.05):
            shares.append(pynvml.nvmlDeviceGetUtilizationRates(card).gpu / 100)

    time.sleep(1)  # NVML averages over up to a second.
    (thread := threading.Thread(target=watch)).start()
    seconds = run()
    stop.set()
    thread.join()
    return seconds, float(np.mean(shares))


def main() -> None:
    arguments = argument_parser(__doc__, repeats=1).parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder, pl.cluster(device="gpu"):
        source, out = Path(folder, "in.zarr"), Path(folder, "out.zarr")
        volumes.generate(source, SHAPE, "uint16", (64, 256, 256))
        pixels, model = volumes.opened(source).read().result(), network("cuda")
        planes = torch.from_numpy(pixels.astype("float32")).cuda().split(1)
        predict(planes[0], model)
        torch.cuda.synchronize()
        started = time.perf_counter()
        expected = torch.cat([predict(plane, model) for plane in planes], 1)
        torch.cuda.synchronize()
        alone = time.perf_counter() - started
        print(f"{torch.cuda.get_device_name()}: the network alone takes {alone:.2f} s.\n")
        with Table(
            "Blocks", "Seconds", "The network's share", "GPU busy", "Largest error"
        ) as table:
            for block in (None, 1034, 266):
                with table.row(f"{block}x{block}" if block else "of any shape") as cells:
                    options: Any = {
                        "setup": network,
                        "block": block,
                        "out_channels": 2,
                        "along": "yx",
                    }
                    image = pl.open(source).map(predict, LAYERS, **options)
                    image[:2].compute()  # which loads the network
                    seconds, busy = utilisation(
                        lambda i=image: seconds_of(lambda: i.save(out), out)
                    )
                    found = torch.from_numpy(volumes.opened(out).read().result()).cuda()
                    error = float((found - expected).abs().max() / expected.abs().max())
                    if not error <= 1e-5:
                        raise SystemExit(f"The result is off by {error:.1e} of its largest value.")
                    cells += [
                        f"{seconds:.2f}",
                        f"{alone / seconds:.0%}",
                        f"{busy:.0%}",
                        f"{error:.0e}",
                    ]


if __name__ == "__main__":
    main()

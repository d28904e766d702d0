"""Ours against the fastest peer over window sizes, dtypes and layouts, with every pixel checked.

python benchmarks/sweep.py docs/images/sweep.png
"""

import sys
from collections.abc import Iterator
from functools import partial

from harness import Workload, check, gpu_milliseconds, gpu_peers, noise, print_table
from workloads import dense, gaussian, median

# title: (workload, sizes, the largest size that runs on the large image)
FILTERS = {
    "Gaussian: sigma": (gaussian, (0.5, 1, 2, 4, 8, 16, 32, 64), 64),
    "Dense mask: side": (dense, (3, 5, 9, 15, 21, 31, 45, 63), 15),
    "Median: side": (median, (3, 5, 7, 11, 13, 21, 31), 7),
}
LARGE, SMALL = 8192, 2048  # the peers take seconds over a large window
IMAGES = {
    "uint8": lambda side: ((side, side), "uint8"),
    "uint16": lambda side: ((side, side), "uint16"),
    "float32": lambda side: ((side, side), "float32"),
    "float32, odd shape": lambda side: ((side - 1, side - 3), "float32"),
    "uint8 RGB, odd shape": lambda side: ((side // 2 + 1, side - 1, 3), "uint8"),
}

Curves = dict[str, dict[str, dict[float, float]]]  # filter, image, size: times faster


def points() -> Iterator[tuple[str, str, float, Workload]]:
    for title, (make, sizes, largest) in FILTERS.items():
        for kind, image in IMAGES.items():
            for size in sizes:
                yield title, kind, size, make(*image(LARGE if size <= largest else SMALL), size)


def plot(curves: Curves, card: str, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.8), layout="constrained")
    panels = figure.subplots(1, len(curves), sharey=True)
    for panel, (title, lines) in zip(panels, curves.items(), strict=True):
        sizes = FILTERS[title][1]
        for kind, line in lines.items():
            panel.loglog(list(line), list(line.values()), "o-", label=kind, markersize=4)
        panel.set_xticks(sizes, [f"{size:g}" for size in sizes])
        panel.set_xticks([], minor=True)
        panel.yaxis.set_major_formatter("{x:g}")
        panel.axhline(1, color="black", linewidth=1)
        panel.set_xlabel(title)
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("Times faster than the fastest peer")
    panels[0].legend(fontsize="small", loc="upper left")
    figure.suptitle(card)
    figure.savefig(path, dpi=100)


def main(picture: str) -> None:
    import cupy

    peers = gpu_peers()
    curves: Curves = {}
    rows = []
    for title, kind, size, workload in points():
        image = noise(cupy, workload)
        check(workload, image, workload.ours(image), peers["cupyx"])
        ours = gpu_milliseconds(partial(workload.ours, image), budget=20)
        theirs = min(
            gpu_milliseconds(partial(workload.peer, peer, image), budget=20)
            for peer in peers.values()
        )
        curves.setdefault(title, {}).setdefault(kind, {})[size] = theirs / ours
        rows.append(
            [title, f"{size:g}", kind, f"{ours:.3g}", f"{theirs:.4g}", f"{theirs / ours:.1f}"]
        )
        print(*rows[-1], file=sys.stderr)
    print_table(["Filter", "Size", "Image", "Ours, ms", "Fastest peer, ms", "Times faster"], rows)
    plot(curves, cupy.cuda.runtime.getDeviceProperties(0)["name"].decode(), picture)


if __name__ == "__main__":
    main(sys.argv[1])

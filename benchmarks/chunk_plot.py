"""Plot the results of chunk_sweep.py.

python benchmarks/chunk_plot.py chunks.json chunks.png

Several JSON files may come before the picture. A point in a later one replaces an earlier one's.
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

_PANELS = {False: "A file for each chunk", True: "In shards"}


def plot(results: list[Path], picture: Path) -> None:
    curves: dict[str, dict[bool, dict[int, float]]] = {}  # codec, is sharded, side: times the copy
    for path in results:
        for point in json.loads(path.read_text()):
            lines = curves.setdefault(point["codec"], {sharded: {} for sharded in _PANELS})
            ratio = point["seconds"] / point["copy_seconds"]
            lines[bool(point["shards"])][point["chunks"][0]] = ratio
    sides = sorted({side for lines in curves.values() for line in lines.values() for side in line})
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    panels = figure.subplots(1, len(_PANELS), sharex=True, sharey=True)
    for panel, (sharded, title) in zip(panels, _PANELS.items(), strict=True):
        for codec, lines in sorted(curves.items()):
            line = dict(sorted(lines[sharded].items()))
            panel.plot(list(line), list(line.values()), "o-", label=codec, markersize=4)
        panel.axhline(1, color="black", linewidth=1)
        panel.axhline(1.5, color="black", linewidth=1, linestyle="--")
        panel.set(title=title, xlabel="Side of a cubic chunk", xscale="log", yscale="log")
        panel.grid(alpha=0.3)
    panels[0].set_xticks(sides, map(str, sides))
    panels[0].minorticks_off()
    panels[0].yaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    panels[0].yaxis.set_major_formatter("{x:g}")
    panels[0].set_ylabel("Our time over the plain copy's")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(picture, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    plot(arguments.results, arguments.picture)


if __name__ == "__main__":
    main()

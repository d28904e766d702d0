"""Time a Gaussian of V in ten common layouts, each beside a plain copy, and check every pixel.

python benchmarks/layouts.py /dev/shm
python benchmarks/layouts.py /dev/shm --rows lz4 lz4-small --repeats 9 --budget 20

It needs 15 GB in the folder. The rows that share a cluster are run together. The size is that of
our chunks over numcodecs' encoding of the same pixels, for a sample: in total, and at worst.
"""

import contextlib
import math
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np
import volumes
import zarr
from harness import Table
from specimen import SMALL_IN_SHARDS, USUAL, Layout, Specimen, shape_text
from timing import Timer, Timing, argument_parser
from volumes import Shape

_SAMPLE = 32  # chunks
_CRC = 4  # bytes
_SHUFFLES = ["noshuffle", "shuffle", "bitshuffle"]


@dataclass(frozen=True)
class Row:
    layout: Layout
    cores: int | None = None  # None stands for all of them.
    nvcomp: bool = True

    @property
    def cluster(self) -> tuple[int | None, bool]:
        return self.cores, self.nvcomp

    def __str__(self) -> str:
        cores = f", on {self.cores} cores" if self.cores else ""
        return f"{self.layout}{cores}{'' if self.nvcomp else ', without nvCOMP'}"


LIGHT_SHEET = Layout("blosc-zstd 3, shuffle", (128, 128, 128))
ROWS = {
    "lz4": Row(USUAL),
    "lz4-4-cores": Row(USUAL, cores=4),
    "blosc-zstd": Row(LIGHT_SHEET),
    "blosc-zstd-4-cores": Row(LIGHT_SHEET, cores=4),
    "bitshuffle": Row(Layout("blosc-zstd 1, bitshuffle", (128, 128, 128))),
    "lz4-planes": Row(Layout("blosc-lz4", (1, 1024, 1024))),
    "lz4-small": Row(Layout("blosc-lz4", (64, 64, 64))),
    "zstd-shards": Row(SMALL_IN_SHARDS, nvcomp=False),
    "bitshuffle-shards": Row(Layout("blosc-zstd 5, bitshuffle", (1, 1024, 1024), (8, 2048, 2048))),
    "gzip": Row(Layout("gzip 1", (64, 256, 256))),
}


def relative_size(result: Path, codec: str) -> tuple[float, float]:
    """Return our size, with the checksum, over numcodecs': in total, and for the worst chunk."""
    array, pixels, encoder = zarr.open_array(result), volumes.opened(result), _encoder(codec)
    grid = [length // side for length, side in zip(array.shape, array.chunks, strict=True)]

    def both(number: int) -> tuple[int, int]:
        index = tuple(map(int, np.unravel_index(number, grid)))
        box = tuple(slice(i * n, (i + 1) * n) for i, n in zip(index, array.chunks, strict=True))
        encoded = encoder.encode(pixels[box].read().result())
        return _stored_size(result, array, index), len(encoded)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        sample = np.random.default_rng(0).permutation(math.prod(grid))[:_SAMPLE]
        ours, theirs = np.transpose(list(pool.map(both, sample)))
    return float(ours.sum() / theirs.sum()), float((ours / theirs).max())


def _encoder(codec: str) -> Any:
    entry = volumes.CODECS[codec].to_dict()
    config = dict(entry["configuration"], id=entry["name"])
    if entry["name"] == "blosc":
        del config["typesize"]  # numcodecs takes it from the pixels
        config["shuffle"] = _SHUFFLES.index(config["shuffle"])
    return numcodecs.get_codec(config)


def _stored_size(result: Path, array: Any, index: Shape) -> int:
    """Return the size of a chunk's file, or the length that its shard's index gives."""
    counts = np.floor_divide(array.shards or array.chunks, array.chunks)
    outer, inner = np.divmod(index, counts)
    path = result.joinpath("c", *map(str, outer))
    if not array.shards:
        return path.stat().st_size
    values = 2 * int(counts.prod())
    table = np.fromfile(path, "<u8", values, offset=path.stat().st_size - _CRC - 8 * values)
    return int(table.reshape(*counts, 2)[*inner, 1])


def main() -> None:
    parser = argument_parser(__doc__, repeats=5)
    parser.set_defaults(budget=6)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    arguments = parser.parse_args()
    waiting = {name: ROWS[name] for name in arguments.rows}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=arguments.folder)))
        timers = {
            cluster: stack.enter_context(contextlib.closing(Timer(arguments, *cluster)))
            for cluster in dict.fromkeys(row.cluster for row in waiting.values())
        }
        sources = {USUAL: folder / "v.zarr"}
        specimen = Specimen.generated(sources[USUAL], arguments.shrink)
        for timer in timers.values():
            timer.wait()
        print(f"V is {shape_text(specimen.pixels.shape)} uint16.\n")
        table = stack.enter_context(Table("Layout", *Timing.HEADER, "Size", "Worst size"))
        for cluster, timer in timers.items():
            for name in [name for name, row in waiting.items() if row.cluster == cluster]:
                row, out = waiting.pop(name), folder / f"{name}-out.zarr"
                source = sources.setdefault(row.layout, folder / f"{name}.zarr")
                with table.row(str(row)) as cells:
                    if not source.exists():
                        specimen.store(source, row.layout)
                    timing = timer.time(source, out, row.layout.codec)
                    specimen.check(source, out)
                    sizes = relative_size(out, row.layout.codec)
                    cells += [*timing.cells(), *(f"{size:.3f}" for size in sizes)]
                volumes.remove(out)
                if all(other.layout != row.layout for other in waiting.values()):
                    volumes.remove(source)


if __name__ == "__main__":
    main()

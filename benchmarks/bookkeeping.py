"""What the journal of a job with a million tiles costs. A SIMULATION: no pixel is filtered.

The files, the journal are real. Tile results come as from 64 workers that each take a
block of tiles, and a line is written for every 100, as in a job of about 13 hours.

python benchmarks/bookkeeping.py /var/tmp
"""

import itertools
import os
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import zarr
from harness import print_table

import pipeline as pl
from pipeline.backends import Counts
from pipeline.diagnostics.meter import TileResult
from pipeline.outputs.job_input import JobInput
from pipeline.outputs.journal import Journal
from pipeline.storage import Disk, listing
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.workspaces import Workspace

SIDE, BLOCK, WORKERS, TILES_A_LINE = 100, 5, 64, 100


def tiles() -> Iterator[tuple[int, ...]]:
    corners = list(itertools.product(range(0, SIDE, BLOCK), repeat=3))
    for start in range(0, len(corners), WORKERS):
        for offset in itertools.product(range(BLOCK), repeat=3):
            for corner in corners[start : start + WORKERS]:
                yield tuple(map(sum, zip(corner, offset, strict=True)))


def one_byte_files(folder: Path) -> None:
    for z in range(SIDE):
        (first := folder / f"first-{z}").write_bytes(b"1")
        for y in range(SIDE):
            (row := folder / f"c/{z}/{y}").mkdir(parents=True)
            for x in range(SIDE):
                os.link(first, f"{row}/{x}")


def main(folder: Path) -> None:
    layout = {"shape": (SIDE,) * 3, "chunks": (1, 1, 1), "dtype": "uint8", "compressors": None}
    array = zarr.create_array(folder / "in.zarr", **layout)
    image, workspace = pl.open(array).uniform(3), Workspace.of(Disk(folder / "out.zarr"))
    source = JobInput(image._node)
    with workspace.claimed():
        workspace.begin()
        for each in (folder / "in.zarr", Path(str(workspace.array))):
            one_byte_files(each)
        files, before = ChunkFiles.of(array, workspace.array), peak()
        journal, started = Journal(workspace, files, source), time.perf_counter()
        journal._input = source.listing()
        listed, noting = time.perf_counter() - started, 0.0
        for count, index in enumerate(tiles(), 1):
            box = tuple(range(i, i + 1) for i in index)
            written = listing.digest(files.numbers_in(box), [1])
            started = time.perf_counter()
            journal.add(TileResult(box, Counts(), {}, written=written))
            if count % TILES_A_LINE == 0:
                journal._note_pending()
            noting += time.perf_counter() - started
        resumed, started = Journal(workspace, files, source), time.perf_counter()
        resumed.take_up(source.listing())
        resuming, grown = time.perf_counter() - started, peak() - before
        assert resumed.done.size == SIDE**3
        size = sum(map(len, workspace.journal()))
    figures = size / 1e6, grown / 1e6, noting / SIDE**3 * 1e3, listed, resuming
    print_table(
        ["Journal, MB", "Memory, MB", "A tile, ms", "One listing, s", "Starting a resume, s"],
        [[f"{figure:.3g}" for figure in figures]],
    )


def peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as name:
        main(Path(name))

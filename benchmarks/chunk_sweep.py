"""Time a Gaussian beside a plain copy for each chunk size and codec, sharded or not.

python benchmarks/chunk_sweep.py /dev/shm chunks.json
python benchmarks/chunk_sweep.py /dev/shm some.json --sides 16 32 --codecs zstd --sharded yes

It needs 15 GB in the folder. Every pixel is checked. Where a copy of V would be slow, a corner of V
is used, and its shape is recorded. chunk_plot.py draws the results.
"""

import contextlib
import itertools
import json
import math
import tempfile
from pathlib import Path

import volumes
from harness import Table
from specimen import CHUNKS, Layout, Specimen, shape_of_v, shape_text
from timing import Timer, Timing, argument_parser
from volumes import Shape

SIDES = (16, 32, 64, 128, 256, 512)
CODECS = {
    "blosc-lz4": "blosc-lz4",
    "blosc-zstd": "blosc-zstd 3, shuffle",
    "zstd": "zstd 1",
    "gzip": "gzip 1",
}
# V is 16 cubes of side 512. These are its corners, by the number of cubes in each.
_CORNERS = {1: (1, 1), 2: (1, 2), 4: (2, 2), 6: (2, 3), 9: (3, 3), 12: (3, 4), 16: (4, 4)}
# These only size the images. They are the rough seconds of a copy on 16 cores: for V in each
# codec, and in addition for each chunk, sharded or not.
_CODEC_SECONDS = dict(zip(CODECS.values(), (0.7, 2.7, 1.4, 7.5), strict=True))
_CHUNK_SECONDS = {True: 5e-6, False: 15e-6}
_CORES = 16


def layout_for(codec: str, side: int, is_sharded: bool) -> Layout:
    """Shards are cubes of side 256, or hold two chunks where such a cube would not."""
    shards = max(side, 256), max(side, 256), max(2 * side, 256)
    return Layout(CODECS[codec], (side,) * 3, shards if is_sharded else None)


def shape_for(layout: Layout, seconds: float, shrink: int) -> Shape:
    """Return the least corner of V that has a file for each core and takes `seconds` to copy."""
    chunks, files = (512**3 / math.prod(s or layout.chunks) for s in (layout.chunks, layout.shards))
    each = _CODEC_SECONDS[layout.codec] / 16 + chunks * _CHUNK_SECONDS[bool(layout.shards)]
    cubes = next((n for n in _CORNERS if n * each >= seconds and n * files >= _CORES), 16)
    return 512, *(count * 512 // shrink for count in _CORNERS[cubes])


def main() -> None:
    parser = argument_parser(__doc__, repeats=1)
    parser.add_argument("json", type=Path, help="the file for the results")
    parser.add_argument("--sides", type=int, nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--codecs", nargs="+", choices=CODECS, default=list(CODECS))
    parser.add_argument("--sharded", nargs="+", choices=["no", "yes"], default=["no", "yes"])
    parser.add_argument("--seconds", type=float, default=0.6, help="size images for such a copy")
    arguments = parser.parse_args()
    by_shape: dict[Shape, list[Layout]] = {}
    for name, side, sharded in itertools.product(
        arguments.codecs, arguments.sides, arguments.sharded
    ):
        layout = layout_for(name, side, sharded == "yes")
        shape = shape_for(layout, arguments.seconds, arguments.shrink)
        by_shape.setdefault(shape, []).append(layout)

    points: list[dict[str, object]] = []
    with (
        tempfile.TemporaryDirectory(dir=arguments.folder) as folder,
        contextlib.closing(Timer(arguments)) as timer,
        Table("Layout", "Image", *Timing.HEADER) as table,
    ):
        whole, source = Path(folder, "v.zarr"), Path(folder, "in.zarr")
        volumes.generate(whole, shape_of_v(arguments.shrink), "uint16", CHUNKS)
        for shape, layouts in sorted(by_shape.items(), reverse=True):
            specimen = Specimen(volumes.opened(whole)[*map(slice, shape)].read().result())
            for layout in layouts:
                out = Path(tempfile.mkdtemp(dir=folder), "out.zarr")
                with table.row(str(layout), shape_text(shape)) as cells:
                    specimen.store(source, layout)
                    timing = timer.time(source, out, layout.codec)
                    specimen.check(source, out)
                    cells += timing.cells()
                    points.append({**vars(layout), "shape": shape, **vars(timing)})
                    arguments.json.write_text(json.dumps(points, indent=1) + "\n")
                volumes.remove(source)
                volumes.remove(out)
            del specimen


if __name__ == "__main__":
    main()

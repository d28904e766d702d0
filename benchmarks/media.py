"""Time a Gaussian of V on a real disk and in S3, each beside a plain copy, and check every pixel.

python benchmarks/media.py /dev/shm --disk /var/tmp --minio minio

It needs 10 GB in the first folder, and 6 GB on the disk. There the input is not in the page cache,
and the time runs until the output is on the disk. S3 is MinIO (minio-server in conda-forge) on
loopback, with 30 ms added to each request; it needs the s3 extra. The same copy with no delay shows
how fast the server can go.
"""

import contextlib
import tempfile
from pathlib import Path

import s3_server
import volumes
from harness import Table
from specimen import SMALL_IN_SHARDS, USUAL, Specimen, shape_text
from timing import Timer, Timing, argument_parser, seconds_of

DELAY = 0.03  # seconds
S3_LAYOUTS = {"lz4": USUAL, "zstd-shards": SMALL_IN_SHARDS}


def in_s3(table: Table, specimen: Specimen, timer: Timer, name: str) -> None:
    layout, home = S3_LAYOUTS[name], f"{s3_server.BUCKET}/{name}"
    source, out = f"{home}/in.zarr", f"{home}/out.zarr"
    with table.row(f"S3, {1e3 * DELAY:.0f} ms a request", str(layout)) as cells:
        specimen.store(source, layout)
        timing = timer.time(source, out, layout.codec)
        specimen.check(source, out)
        undelayed = seconds_of(lambda: volumes.copy(source, out), out)
        cells += [*timing.cells(), f"{undelayed:.2f}"]
        volumes.remove(home)


def main() -> None:
    parser = argument_parser(__doc__, repeats=1)
    parser.add_argument("--disk", type=Path, help="a folder on a real disk")
    parser.add_argument("--minio", help="MinIO's server program")
    parser.add_argument("--s3-rows", nargs="+", choices=S3_LAYOUTS, default=list(S3_LAYOUTS))
    arguments = parser.parse_args()
    if not (arguments.disk or arguments.minio):
        parser.error("give --disk, --minio or both")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=arguments.folder)))
        env = {}
        if arguments.minio:
            server = s3_server.running(arguments.minio, folder, DELAY)
            env["AWS_ENDPOINT_URL"] = stack.enter_context(server)
        timer = stack.enter_context(contextlib.closing(Timer(arguments, env=env)))
        with tempfile.TemporaryDirectory(dir=arguments.disk or folder) as home:
            source, out = Path(home, "v.zarr"), Path(home, "out.zarr")
            specimen = Specimen.generated(source, arguments.shrink)
            print(f"V is {shape_text(specimen.pixels.shape)} uint16.\n")
            table = stack.enter_context(Table("Store", "Layout", *Timing.HEADER, "Undelayed copy"))
            if arguments.disk:
                with table.row("a disk, uncached and synced", str(USUAL)) as cells:
                    timing = timer.time(source, out, USUAL.codec, on_disk=True)
                    specimen.check(source, out)
                    cells += [*timing.cells(), ""]
        for name in arguments.s3_rows if arguments.minio else ():
            in_s3(table, specimen, timer, name)


if __name__ == "__main__":
    main()

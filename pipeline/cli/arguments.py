"""The commands' arguments. A command's module is imported only once it has been chosen."""

import argparse
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import NamedTuple, NoReturn

from pipeline._version import __version__
from pipeline.errors import InvalidValueError

_INPUT = "the path or URL of an image, such as Zarr, TIFF or HDF5, or a folder or glob of planes"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InvalidValueError(f"{message}. See `{self.prog} --help`.")


class _Command(NamedTuple):
    module: str  # of this package; its function has the command's name
    help: str
    add_arguments: Callable[[argparse.ArgumentParser], None] = lambda parser: None


def execute(arguments: argparse.Namespace) -> int:
    module = import_module(f"{__package__}.{_COMMANDS[arguments.command].module}")
    return int(getattr(module, arguments.command)(arguments))


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser, argv = _parser(argv), _with_negative_values_joined(argv)
    arguments, rest = parser.parse_known_args(argv)
    # argparse collects steps only up to the next option, and leaves any later steps in `rest`.
    if hasattr(arguments, "steps") and not any(word.startswith("-") for word in rest):
        arguments.steps += rest
    elif rest:
        # Show only the names of unknown options, because their values may be secrets.
        flags = [word.partition("=")[0] for word in rest if word.startswith("-")]
        parser.error(f"unknown arguments: {' '.join(flags or rest)}")
    arguments.words = argv
    return arguments


def _with_negative_values_joined(words: Sequence[str]) -> list[str]:
    """Join an option to a value such as -3.4e38 or -inf, which argparse would take for another."""
    joined: list[str] = []
    for word in words:
        takes_number = joined[-1:] in (["--nodata"], ["--threshold"])
        if takes_number and word.startswith("-") and not word.startswith("--"):
            word = f"{joined.pop()}={word}"
        joined.append(word)
    return joined


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="pipeline",
        description="Filter images of any size on every GPU you have.",
        epilog="Exit status: 0 done, 1 failed while running, 2 refused before any work.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"halo-pipeline {__version__}")
    parser.add_argument("--debug", action="store_true", help="show an error's traceback")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (_, text, add_arguments) in _COMMANDS.items():
        sub = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        sub.add_argument("--debug", action="store_true", help="show an error's traceback")
        sub.set_defaults(command=name)
        if name in argv:
            sub.set_defaults(wants_help=not {"-h", "--help"}.isdisjoint(argv))
            add_arguments(sub)
    return parser


def _run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="IN", help=_INPUT)
    parser.add_argument(
        "output", metavar="OUT", help="ends in .zarr, .ome.zarr, .xr.zarr, .tif, .ome.tif or .png"
    )
    _steps(parser)
    _input_options(parser)
    _output_options(parser)
    _work_options(parser)


def _preview(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("input", metavar="IN", help=_INPUT)
    _steps(parser)
    option("-o", "--output", metavar="FILE.png", default="preview.png", help="default: preview.png")
    option(
        "--at",
        metavar="z=118,y=0:512,c=DAPI",
        action="append",
        default=[],
        help="a plane, a centre or a range along each axis; by default the middle",
    )
    option("--size", metavar="N", default=512, help="the region's side; by default 512")
    option("--dtype", help="of the result")
    option("--device", metavar="auto|gpu|cpu", help="of this process; it starts no cluster")
    _input_options(parser)
    _store_options(parser, "input")


def _stats(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("input", metavar="IN", help=_INPUT)
    _steps(parser)
    option("--percentiles", metavar="1,50,99.8", help="exact percentiles to add")
    option("--histogram", metavar="BINS", help="count the values in so many equal bins instead")
    option("--per", metavar="AXES|none", help="a row for each position along these; by default tc")
    option("--format", choices=("table", "csv", "json"), default="table", help="default: table")
    _input_options(parser)
    _store_options(parser, "input")
    _cluster_options(parser, usual="none")
    _memory_options(parser.add_argument)


def _measure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="LABELS", help=_INPUT)
    _steps(parser)
    text = "the image to measure within each object: a path, a name from --with, or the word input"
    parser.add_argument("--intensity", metavar="IMAGE", help=text)
    _table_options(parser)


def _peaks(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("input", metavar="IN", help=_INPUT)
    _steps(parser)
    text = "in pixels or such as 2um, or one for each axis; by default 1"
    option("--min-distance", metavar="D", default="1", help=text)
    text = "a number, or otsu, li, triangle or yen; by default every peak counts"
    option("--threshold", metavar="T", help=text)
    _table_options(parser)


def _table_options(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("-o", "--output", metavar="FILE.csv|FILE.parquet", help="by default CSV is printed")
    option("--overwrite", action="store_true", default=None, help="replace an existing table")
    _input_options(parser)
    _store_options(parser, "input", "output")
    _cluster_options(parser, usual="none")
    _memory_options(option)


def _batch(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", type=Path, help="a YAML job file; options here replace its own")
    _work_options(parser)


def _info(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="IN", help=_INPUT)
    parser.add_argument("--axes", help="one letter for each axis, such as czyx")
    _choice_options(parser.add_argument)
    parser.add_argument("--json", action="store_true", help="print it as JSON")
    _store_options(parser, "input")


def _verify(parser: argparse.ArgumentParser) -> None:
    from pipeline.outputs.verification import SAMPLES

    parser.add_argument("output", metavar="OUT", help="an output of run or batch")
    parser.add_argument("--input", metavar="IN", help="where its input is now, if it has moved")
    _with_option(parser.add_argument, "where a further input is now")
    parser.add_argument("--samples", metavar="N", default=SAMPLES, help="regions to recompute")
    _store_options(parser, "input", "output")


def _filters(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", nargs="?", help="a step, such as gaussian")


def _demo(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, default=Path("demo"), help="default: demo")
    _cluster_options(parser)


def _names(parser: argparse.ArgumentParser, module: str, listed: str) -> str:
    """The names in a module's table, for --help. Otherwise they are not worth the import."""
    if not parser.get_default("wants_help"):
        return ""
    table = getattr(import_module(module), listed)
    return ", ".join(table() if callable(table) else table)


def _steps(parser: argparse.ArgumentParser) -> None:
    names = _names(parser, "pipeline.steps", "catalogue")
    text = f"name:key=value,key=value, such as gaussian:sigma=2. Steps: {names}"
    parser.add_argument("steps", metavar="STEP", nargs="*", help=text)


def _input_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the image").add_argument
    add("--axes", help="one letter for each axis, such as czyx, where the input does not say")
    add("--spacing", metavar="2um,0.5um,0.5um", help="the size of a pixel, for sizes such as 1um")
    add("--nodata", metavar="VALUE|none", help="the value of holes, in place of the input's")
    add("--categorical", metavar="yes|no", help="whether values are labels, not to be averaged")
    add("--unpack", metavar="yes|no", help="whether to apply the input's scale and offset")
    _choice_options(add)
    _with_option(add, "a further image that steps can name, such as flat=flat.tif")


def _with_option(add: Callable[..., object], text: str) -> None:
    add("--with", action="append", metavar="NAME=PATH", help=f"{text}; may be repeated")


def _choice_options(add: Callable[..., object]) -> None:
    """Add the options that decide which pixels are read."""
    add("--variable", metavar="NAME", help="of an xarray store or a NetCDF file that has several")
    text = "let a VRT or an HDF5 file refer to files outside its folder, or to URLs"
    add("--allow-external", action="store_true", default=None, help=text)


def _output_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the output's layout (by default the input's)").add_argument
    add("--dtype", help="such as uint8 or float32; values are rounded and clipped, never rescaled")
    add("--chunks", metavar="N,N,...")
    add("--shards", metavar="N,N,...|none")
    add("--codec", metavar="NAME[:LEVEL]", help=_names(parser, "pipeline.storage.layout", "CODECS"))
    add("--ome-version", metavar="0.4|0.5", help="of an OME-Zarr output")
    add("--levels", metavar="N", help="of an OME-Zarr's or a TIFF's pyramid, the largest included")


def _store_options(parser: argparse.ArgumentParser, *sides: str) -> None:
    for side in sides:
        text = f"for the {side}'s object store, such as anon=true; may be repeated"
        stated = {"dest": f"{side}_options", "metavar": "NAME=VALUE", "help": text}
        parser.add_argument(f"--{side}-option", action="append", **stated)  # type: ignore[arg-type]


def _cluster_options(parser: argparse.ArgumentParser, usual: str | None = None) -> None:
    add = parser.add_argument_group("where it runs").add_argument
    add("--device", metavar="auto|gpu|cpu", help="auto (default) says what it chose and why")
    add(
        "--cluster",
        metavar="local|none|mpi|ADDRESS|FILE.json",
        default=usual,
        help="start a local cluster, stay in this process, use the ranks of mpirun, or join a "
        f"scheduler by its address or its scheduler file; by default {usual or 'local'}",
    )
    add("--workers", metavar="N", help="workers to start (by default one for each GPU) or wait for")
    add("--workers-per-gpu", metavar="N", help="of the local cluster; by default 1")
    add(
        "--cluster-option",
        metavar="NAME=VALUE",
        action="append",
        default=[],
        help="passed on to dask-cuda or dask-mpi, such as rmm_pool_size=40GB; may be repeated",
    )
    add("--tls-ca-file", metavar="PEM", type=Path, help="TLS takes all three of these")
    add("--tls-cert", metavar="PEM", type=Path)
    add("--tls-key", metavar="PEM", type=Path)


def _memory_options(add: Callable[..., object]) -> None:
    add("--memory", metavar="SIZE", help="host memory for a worker's tiles, such as 8GB")
    add("--gpu-memory", metavar="SIZE", help="the most that a job allocates on each GPU")


def _work_options(parser: argparse.ArgumentParser) -> None:
    _cluster_options(parser)
    _store_options(parser, "input", "output")
    add = parser.add_argument_group("how it runs").add_argument
    _memory_options(add)
    add("--tile", metavar="N,N,...", help="a tile shape in place of the planner's")
    add("--route", metavar="auto|overlap|own-halo", help="halos by map_overlap, or from the input")
    add("--overwrite", action="store_true", default=None, help="replace an existing image")
    add("--resume", action="store_true", default=None, help="keep what an earlier run has done")
    add("--dry-run", action="store_true", help="print the plan and write nothing")
    add("--report", metavar="FILE.json", type=Path, help="save the summary's figures")
    add("--performance-report", metavar="FILE.html", type=Path, help="save Dask's report of it")


_COMMANDS = {
    "run": _Command("running", "filter one image", _run),
    "preview": _Command("previewing", "draw one region before and after the steps", _preview),
    "stats": _Command("statistics", "measure a whole image, after any steps", _stats),
    "measure": _Command(
        "tables", "measure each object of a label image, after any steps", _measure
    ),
    "peaks": _Command("tables", "list the local maxima of an image, after any steps", _peaks),
    "batch": _Command("batching", "filter the images that a job file names", _batch),
    "info": _Command("describing", "describe an image", _info),
    "verify": _Command(
        "reports", "read every chunk of an output, and recompute samples of it on the CPU", _verify
    ),
    "filters": _Command(
        "filters", "list the steps and their parameters, or explain one step", _filters
    ),
    "schema": _Command("reports", "print the JSON Schema of job files"),
    "doctor": _Command(
        "doctor", "start a cluster, and show its devices, the versions, and why a GPU is not in use"
    ),
    "demo": _Command(
        "running", "filter a generated volume, and leave a before-and-after picture", _demo
    ),
}

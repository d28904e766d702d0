"""Writes an image's steps as a job file."""

import contextlib
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from pipeline import graph, redaction
from pipeline.core.units import Length
from pipeline.errors import InvalidValueError, ParameterNameError, suggest
from pipeline.formats import Source
from pipeline.formats.planes.stacks import StackReader
from pipeline.graph import Node, Program, Read
from pipeline.graph.program import without_slices
from pipeline.jobs.options import OPTIONS, check_braces, read_options, with_table
from pipeline.outputs import recorded_steps
from pipeline.outputs.table_files import is_table
from pipeline.steps import Map, Step
from pipeline.steps.step import INPUT
from pipeline.storage import Disk, Folder, locate
from pipeline.storage.output import Output
from pipeline.storage.side_files import check_side_file, write_side_file
from pipeline.storage.web import Web
from pipeline.util import values

_MAX_BYTES = 2**20
_MAX_INLINE_WEIGHTS = 1024


def written_steps(image: Node) -> list[dict[str, Any]]:
    """Return the image's steps as mappings, as they would be written for its whole input."""
    return [as_mapping(step, None) for step in without_slices(image)]


def as_mapping(step: Step, files: dict[str, bytes] | None) -> dict[str, Any]:
    """If there are `files`, each large kernel is added to them, and the step names its file."""

    def plain(value: Any) -> Any:
        if isinstance(value, Step):
            return as_mapping(value, files)
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, np.ndarray):
            if files is not None and value.size > _MAX_INLINE_WEIGHTS:
                return recorded_steps.weights_file(value, files)
            return value.astype(np.uint8 if value.dtype == bool else value.dtype).tolist()
        return list(map(plain, value)) if isinstance(value, tuple) else _scalar(value)

    if isinstance(step, Map):
        raise InvalidValueError("map runs a Python function, which cannot be written as a step.")
    given = ((field, getattr(step, field.name)) for field in step.parameters())
    return {step.kind: {f.name: plain(value) for f, value in given if value is not f.default}}


def _scalar(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer() and 0 < abs(value) < 1e15:
        return int(value)
    return str(value) if isinstance(value, Length | np.dtype) else value


def write_job(image: Node, path: Path, given: Any, output: Any, options: Mapping[str, Any]) -> None:
    for name in options.keys() - OPTIONS.keys():
        raise ParameterNameError(f"A job has no option {name!r}. {suggest(name, OPTIONS)}")
    program, base, files = Program.of(image), path.resolve().parent, dict[str, bytes]()
    fix = "Name the job's input: input=..."
    given = _own_input(program.main.source, "The image", fix) if given is None else given
    place = locate(output)
    check_braces(str(place))
    if not is_table(place):
        # The constructor raises an error if the suffix is unknown, or the output is the input.
        Output(place, graph.folders(image), overwrite=False)
    inputs = [
        _path_in_job_file(base, each) for each in (given if values.is_sequence(given) else [given])
    ]
    stated = {name: value for name, value in options.items() if value is not None}
    stated = {name: _option(name, value) for name, value in stated.items()}
    others = {n: _further_input(n, read, base) for n, read in program.others.items()}
    stated = ({"with": others} if others else {}) | _open_options(program.main) | stated
    if "table" in stated:
        stated["table"] = _path_in_job_file(base, stated["table"])
    if stated.get("intensity", INPUT) not in (INPUT, *stated.get("with", ())):
        stated["intensity"] = _path_in_job_file(base, stated["intensity"])
    keys = with_table({"output": str(place), **stated})
    read = read_options({name: value for name, value in keys.items() if name != "output"})
    if redaction.has_credentials([read.get("input_options"), read.get("output_options")]):
        raise InvalidValueError("A job file is no place for credentials. Give them to the batch.")
    job = {"version": 1, "input": inputs if len(inputs) != 1 else inputs[0]}
    job |= {"output": _path_in_job_file(base, output), **stated}
    style: dict[str, Any] = {"sort_keys": False, "allow_unicode": True, "width": 10**6}
    lines = [yaml.safe_dump(job, **style), "steps:"]
    steps = [as_mapping(step, files) for step in program.steps]
    for step in steps:
        lines.append(
            f"\n  - {yaml.safe_dump(step, default_flow_style=True, **style).strip()[1:-1]}"
        )
    check_side_file(path, "job file", (".yaml", ".yml"), graph.folders(image), _is_unedited)
    for name, data in files.items():
        write_side_file(base / name, "weights", data)
    body = f"{''.join(lines)}{'' if steps else ' []'}\n".encode()
    write_side_file(path, "job file", _checksum_line(body) + body)


def _further_input(name: str, read: Read, base: Path) -> Any:
    place = _own_input(read.source, f"The image {name}", "Save it first, and open that file.")
    path, options = _path_in_job_file(base, place), _open_options(read)
    return {"input": path, **options} if options else path


def _own_input(origin: Source, what: str, fix: str) -> Folder:
    place = origin.collection.folder if origin.collection else origin.metadata.group
    if not (place := place or (origin.reader.folder if origin.reader else None)):
        raise InvalidValueError(f"{what} is an array in memory. {fix}")
    if isinstance(origin.reader, StackReader) and not place.exists():
        raise InvalidValueError(
            f"To a job, {place} is many images and not one stack. Put the planes in a folder of "
            "their own, and open that."
        )
    return place


def _option(name: str, value: Any) -> Any:
    if name == "dtype":
        with contextlib.suppress(TypeError):
            return np.dtype(value).name
    if isinstance(value, Mapping):
        return {str(key): _option("", item) for key, item in value.items()}
    if values.is_sequence(value):
        return [_option("", item) for item in value]
    return value.item() if isinstance(value, np.generic) else _scalar(value)


def _open_options(read: Read) -> dict[str, Any]:
    """Return the options that were given to `pl.open`, as keys of a job file."""
    open_options = {
        name: value for name, value in read.options._asdict().items() if value is not None
    }
    if read.source.variable is not None:
        open_options["variable"] = read.source.variable
    if read.source.allows_external:
        open_options["allow_external"] = True
    return {name: _option(name, OPTIONS[name](value, name)) for name, value in open_options.items()}


def _path_in_job_file(base: Path, place: str | os.PathLike[str] | Folder) -> str:
    """Return a path as it is written in a job file in `base`, or a URL without its credentials."""
    folder = locate(place)
    if isinstance(folder, Web) and folder.query:
        raise InvalidValueError(
            f"The URL {folder} has a query, which may hold credentials, and it may name another "
            "image without it. Give another input=..., and put the URL in the job file yourself."
        )
    if folder.is_remote:
        return str(folder)
    given = Path(str(folder))  # This path may continue inside a zip file.
    path = given.absolute()
    if path.is_relative_to(base) or not given.is_absolute():
        path = Path(os.path.relpath(path.parent.resolve() / path.name, base))
    return path.as_posix()


def _checksum_line(body: bytes) -> bytes:
    return (
        b"# For `pipeline batch`. Written by Image.write_job, with the checksum %08x.\n"
        % zlib.crc32(body)
    )


def _is_unedited(file: Disk) -> bool:
    """Whether `write_job` wrote this file and nobody has edited it since."""
    with file.path.open("rb") as opened:
        return opened.readline(_MAX_BYTES) == _checksum_line(opened.read(_MAX_BYTES))

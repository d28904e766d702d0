"""An image's steps as a job file."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from pipeline import provenance, values
from pipeline.errors import InvalidValueError, ParameterNameError, suggest
from pipeline.filtering import Filtering
from pipeline.filters import Map, Step
from pipeline.formats import xarrays
from pipeline.options import OPTIONS, read_options
from pipeline.storage import Disk, Folder, locate
from pipeline.storage.output import kind_of
from pipeline.storage.side_files import check_side_file, write_side_file
from pipeline.units import Length

_FIRST_LINE = "# Run this with: pipeline batch"
_MOST_INLINE_WEIGHTS = 1024


def written_steps(image: Filtering, files: dict[str, bytes] | None = None) -> list[dict[str, Any]]:
    """With `files`, large weights go there and are named."""
    parts = (each for link in image.links() for each in link.as_steps())
    return [_mapping(step, files) for step in parts]


def _mapping(step: Step, files: dict[str, bytes] | None) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, Step):
            return _mapping(value, files)
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, np.ndarray):
            if files is not None and value.size > _MOST_INLINE_WEIGHTS:
                return provenance.weights_file(value, files)
            return value.astype(np.uint8 if value.dtype == bool else value.dtype).tolist()
        return list(map(plain, value)) if isinstance(value, tuple) else _scalar(value)

    if isinstance(step, Map):
        raise InvalidValueError("map runs a Python function, which cannot be written as a step.")
    given = ((field, getattr(step, field.name)) for field in step.parameters())
    return {step.name: {f.name: plain(value) for f, value in given if value is not f.default}}


def _scalar(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer() and 0 < abs(value) < 1e15:
        return int(value)
    return str(value) if isinstance(value, Length | np.dtype) else value


def write_job(
    image: Filtering, path: Path, given: Any, output: Any, options: Mapping[str, Any]
) -> None:
    if image.is_cropped:
        raise InvalidValueError(
            "A job filters whole images, and this one is sliced. Put its steps on the whole one "
            "first: pl.open(...).apply(sliced.steps).write_job(...)."
        )
    for name in options.keys() - OPTIONS.keys():
        raise ParameterNameError(f"A job has no option {name!r}. {suggest(name, OPTIONS)}")
    origin, base, files = image.origin, path.resolve().parent, dict[str, bytes]()
    if given is None:
        given = origin.collection.folder if origin.collection else origin.facts.group
        given = given or (origin.reader and origin.reader.folder)
    if given is None:
        raise InvalidValueError("The image is an array in memory. Name the job's input: input=...")
    kind_of(locate(output))
    inputs = [_from(base, each) for each in (given if values.is_sequence(given) else [given])]
    stated = {name: value for name, value in options.items() if value is not None}
    stated = _of_input(image) | {name: _option(name, value) for name, value in stated.items()}
    read_options(stated)
    job = {"version": 1, "input": inputs if len(inputs) != 1 else inputs[0]}
    job |= {"output": _from(base, output), **stated}
    style: dict[str, Any] = {"sort_keys": False, "allow_unicode": True, "width": 10**6}
    lines = [f"{_FIRST_LINE} FILE\n", yaml.safe_dump(job, **style), "steps:"]
    steps = written_steps(image, files)
    for step in steps:
        lines.append(
            f"\n  - {yaml.safe_dump(step, default_flow_style=True, **style).strip()[1:-1]}"
        )
    check_side_file(path, "job file", (".yaml", ".yml"), origin.folders(), _is_ours)
    for name, data in files.items():
        write_side_file(base / name, "weights", data)
    write_side_file(path, "job file", f"{''.join(lines)}{'' if steps else ' []'}\n".encode())


def _option(name: str, value: Any) -> Any:
    if name == "dtype":
        with contextlib.suppress(TypeError):
            return np.dtype(value).name
    if isinstance(value, Mapping):
        return {str(key): _option("", item) for key, item in value.items()}
    if values.is_sequence(value):
        return [_option("", item) for item in value]
    return value.item() if isinstance(value, np.generic) else _scalar(value)


def _of_input(image: Filtering) -> dict[str, Any]:
    """What `pl.open` was told."""
    reading = image.links()[0].reading
    said = {name: value for name, value in reading.said._asdict().items() if value is not None}
    if dataset := reading.source.facts.extras.get(xarrays.DATASET):
        said["variable"] = dataset.variable
    return {name: _option(name, OPTIONS[name](value, name)) for name, value in said.items()}


def _from(base: Path, place: str | os.PathLike[str] | Folder) -> str:
    """A job file's paths start at the file. A URL loses its credentials."""
    folder = locate(place)
    if not isinstance(folder, Disk):
        return str(folder)
    path = folder.path.absolute()
    is_near = path.is_relative_to(base) or not folder.path.is_absolute()
    return Path(
        os.path.relpath(path.parent.resolve() / path.name, base) if is_near else path
    ).as_posix()


def _is_ours(file: Disk) -> bool:
    """One that a person has written may hold what no image knows."""
    with file.path.open("rb") as opened:
        return opened.read(len(_FIRST_LINE)) == _FIRST_LINE.encode()

"""Jobs: what `pipeline run` is told, and what a job file holds."""

import glob
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pipeline import api, dtypes, values
from pipeline.axes import letters
from pipeline.errors import InvalidValueError, NotFoundError, PipelineError, suggest
from pipeline.filters import Step, parse_steps
from pipeline.image import Image, refuse_unbuilt
from pipeline.plan import ROUTES, Plan
from pipeline.runtime.execute import OnProgress, Report
from pipeline.runtime.workers import is_scheduler_file, read_device
from pipeline.storage import Output, as_local_path, read_codec

_MOST_BYTES = 2**20
_REQUIRED = ("version", "input", "output", "steps")


def _shape(value: Any, name: str) -> Any:
    return value if name == "shards" and str(value).lower() == "none" else values.shape(value, name)


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InvalidValueError(f"{name} must be text, not {values.shown(value)}.")
    return value


def _cluster(value: Any, name: str) -> str:
    """A word that is no address is a slip, and must not be looked up as a host's name."""
    text = _text(value, name)
    if ":" in text or is_scheduler_file(text):
        return text
    if text.lower() == "mpi":
        raise InvalidValueError("The cluster mpi can only be given as --cluster mpi.")
    try:
        return str(values.choice(("local", "none"))(text, name))
    except InvalidValueError as error:
        raise InvalidValueError(
            f"{error} A scheduler is given as tcp://host:8786, or as its .json file."
        ) from None


# The options of `run`, which are also the keys of a job file. Each is checked as far as it can be
# without an image.
OPTIONS: Mapping[str, values.Reader] = {
    "axes": letters,
    "spacing": lambda value, name: refuse_unbuilt(spacing=value),
    "nodata": lambda value, name: refuse_unbuilt(nodata=value),
    "dtype": lambda value, name: dtypes.supported(_text(value, name).lower()),
    "chunks": _shape,
    "shards": _shape,
    "codec": lambda value, name: "{}:{}".format(*read_codec(value)),
    "device": lambda value, name: read_device(value),
    "cluster": _cluster,
    "workers": values.integer(1, api.MOST_WORKERS),
    "workers_per_gpu": values.integer(1, api.MOST_WORKERS),
    "route": values.choice(ROUTES),
    "memory": values.byte_count,
    "tile": _shape,
    "overwrite": values.flag,
    "resume": lambda value, name: refuse_unbuilt(resume=values.flag(value, name)),
}
_PLAN_OPTIONS = ("device", "dtype", "chunks", "shards", "codec", "tile", "route", "memory")


def read_options(given: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: OPTIONS[name](v, name) for name, v in given.items() if v is not None}
    where = options.get("cluster", "local")
    if "workers" in options and where == "none":
        raise InvalidValueError("workers is for a cluster, not for none.")
    if "workers_per_gpu" in options and where != "local":
        raise InvalidValueError(f"workers_per_gpu is for a local cluster, not for {where}.")
    return options


@dataclass(frozen=True)
class Job:
    """One image in, one image out."""

    input: Path
    output: Path
    steps: tuple[Step, ...]
    options: Mapping[str, Any] = field(default_factory=dict)

    def place(self) -> Output:
        return Output(self.output, [self.input], overwrite=self.options.get("overwrite", False))

    def image(self) -> Image:
        """The input with the steps applied. Refuses what it can without a cluster."""
        image = replace(api.open(self.input, axes=self.options.get("axes")), _steps=self.steps)
        image._layout(*map(self.options.get, ("dtype", "chunks", "shards", "codec")))
        if "tile" in self.options:
            values.lengths(self.options["tile"], "tile", len(image.shape))
        return image

    def plan(self) -> Plan:
        return self.image().plan(**self._only(*_PLAN_OPTIONS))

    def run(self, progress: OnProgress | None = None) -> Report:
        options = self._only(*_PLAN_OPTIONS, "overwrite")
        return self.image().save(self.output, progress=progress, **options)

    def _only(self, *names: str) -> dict[str, Any]:
        return {name: self.options[name] for name in names if name in self.options}


def read_job_file(path: Path, overrides: Mapping[str, Any]) -> list[Job]:
    """A job for each input. `overrides` replace the file's options."""
    text = values.read_text(path, "job file", _MOST_BYTES)
    content = values.load_yaml(text, str(path))
    try:
        jobs = _jobs(content, path.parent, overrides)
        _check_outputs(jobs)
    except PipelineError as error:
        raise type(error)(f"{path}: {error}") from None
    return jobs


def _jobs(content: Any, base: Path, overrides: Mapping[str, Any]) -> list[Job]:
    if not isinstance(content, dict):
        raise InvalidValueError(f"A job file is a YAML mapping with {', '.join(_REQUIRED)}.")
    given = {key.lower(): value for key, value in content.items()}
    if given.get("version", "1") not in ("1", "1.0"):
        raise InvalidValueError(f"version is {values.shown(given['version'])}; only 1 is known.")
    known = [*_REQUIRED, *OPTIONS]
    if unknown := [key for key in given if key not in known]:
        raise InvalidValueError(f"There is no key {unknown[0]!r}. {suggest(unknown[0], known)}")
    if missing := [key for key in _REQUIRED if given.get(key, "") == ""]:
        raise InvalidValueError(
            f"{missing[0]} is missing. A job file needs {', '.join(_REQUIRED)}."
        )

    steps = parse_steps(given["steps"], base)
    stated = {key: value for key, value in given.items() if key in OPTIONS}
    stated = {key: value for key, value in stated.items() if value not in ("", "~", "null")}
    overrides = {key: value for key, value in overrides.items() if value is not None}
    if overrides.get("cluster", "local") != "local":
        stated = {key: value for key, value in stated.items() if not key.startswith("workers")}
    if is_scheduler_file(where := stated.get("cluster")):
        stated["cluster"] = str(base / as_local_path(where))
    options = read_options(stated | overrides)
    template = _text(given["output"], "output")
    if {"{", "}"} & set(template.replace("{name}", "")):
        raise InvalidValueError(f"output can hold {{name}} and no other braces: {template}")
    return [
        Job(path, base / as_local_path(template.replace("{name}", _name(path))), steps, options)
        for path in _inputs(given["input"], base)
    ]


def _inputs(given: Any, base: Path) -> list[Path]:
    paths: list[Path] = []
    for pattern in given if isinstance(given, list) and given else [given]:
        literal = as_local_path(_text(pattern, "input"))
        if os.path.lexists(base / literal):
            matches = [str(literal)]
        else:
            matches = sorted(glob.glob(str(literal), root_dir=base, recursive=True))  # noqa: PTH207
        if not matches:
            raise NotFoundError(f"Nothing matches the input {base / literal}.")
        paths += [base / match for match in matches]
    return list(dict.fromkeys(paths))


def _name(path: Path) -> str:
    """The last part of the path, without .zarr or .ome.zarr."""
    name = path.name
    for suffix in (".zarr", ".ome"):
        if name.lower().endswith(suffix):
            name = name[: -len(suffix)]
    return name


def _check_outputs(jobs: Sequence[Job]) -> None:
    """No output may be, hold or lie inside another output or any input."""
    places = [job.place().path for job in jobs]
    owners: dict[Path, Job] = {}
    for job, place in zip(jobs, places, strict=True):
        if (other := owners.setdefault(place, job)) is not job:
            raise InvalidValueError(
                f"{other.input} and {job.input} would both be written to {job.output}. "
                "Put {name} in output, and give the inputs different names."
            )
    inputs = {Path(os.path.realpath(job.input)): job for job in jobs}
    for real, job in inputs.items():
        for folder in (real, *real.parents):
            if folder in owners:
                owners[folder].place().check_apart_from(job.input)
    for job, place in zip(jobs, places, strict=True):
        for folder in place.parents:
            if folder in inputs:
                job.place().check_apart_from(inputs[folder].input)
            if folder in owners:
                raise InvalidValueError(f"{job.output} is inside {owners[folder].output}.")

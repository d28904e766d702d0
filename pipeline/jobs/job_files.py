"""Reads job files, and checks their keys, steps and paths before any work begins."""

import contextlib
import functools
import glob
import os
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline import redaction
from pipeline.clusters.workers import is_scheduler_file
from pipeline.errors import InvalidValueError, NotFoundError, PipelineError, suggest
from pipeline.formats import stored_attributes
from pipeline.formats.catalogue import FORMATS
from pipeline.formats.opening import holding_file
from pipeline.formats.planes.stacks import EXPORTED
from pipeline.formats.zarr.plates import Collection
from pipeline.image import Image
from pipeline.jobs.further_inputs import located, located_intensity
from pipeline.jobs.job import Job
from pipeline.jobs.options import OPTIONS, check_braces, read_options, with_table
from pipeline.outputs import provenance
from pipeline.outputs.table_files import is_table
from pipeline.steps import parse_steps
from pipeline.storage import Disk, Folder, locate
from pipeline.storage.places import query_digest
from pipeline.util import values, yaml_text
from pipeline.util.yaml_text import blaming

MOST_BYTES = 2**20
_SUFFIXES = ".zip", *(suffix for each in FORMATS for suffix in each.suffixes)
REQUIRED = ("version", "input")
_NEEDED = "version, input, and either output and steps or a table"
_YAML_NULLS = ("", "~", "null", "Null", "NULL")


def read_job(path: str | os.PathLike[str], source: Any = None) -> Image:
    """Read a job file, and return its first input as an `Image` with the job's steps added.

    The input is opened with the file's options, such as `axes` and `nodata`, as `pipeline batch`
    would open it. Options for the output and for the run, such as `dtype`, `levels` and `device`,
    are not part of an `Image`. Pass those to `Image.save` yourself.

    Parameters
    ----------
    path : str or path
        The YAML job file.
    source : str, path or array, optional
        An image to use instead of the job's inputs, which then need not exist. It can be anything
        that `open` takes.

    Returns
    -------
    Image
        The input with the job's steps. Nothing has been filtered yet.

    Raises
    ------
    FileNotFoundError
        If the job file or its input does not exist.
    ValueError
        If the job file is not valid. Where it can, the message names the line.

    Examples
    --------
    >>> import pathlib, tempfile, numpy as np, pipeline as pl
    >>> text = "{version: 1, input: a.tif, output: b.tif, steps: [median: {size: 3}]}"
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     job = pathlib.Path(folder, "job.yaml")
    ...     _ = job.write_text(text)
    ...     pl.read_job(job, source=np.zeros((40, 60), "uint8"))
    <Image 40x60 uint8 yx median:size=3>
    """
    (job, *_) = read_job_file(values.expanded(path), {}, has_inputs=source is None)
    return job.image(source)


def read_job_file(
    path: Path, overrides: Mapping[str, Any], *, has_inputs: bool = True
) -> list[Job]:
    """Return a job for each input of a job file. `overrides` replace the file's options.

    If `has_inputs` is false, the file's paths are ignored. The result is then a single job whose
    input and output are placeholders.
    """
    overrides = {key: value for key, value in overrides.items() if value is not None}
    read_options({key: value for key, value in overrides.items() if "workers" not in key})
    data = values.read_bytes(path, "job file", MOST_BYTES)
    # Register secrets before parsing, since a syntax error may quote one. Dropping the zero bytes
    # makes a UTF-16 file readable enough for that too.
    redaction.register_text(data.replace(b"\0", b"").decode(errors="replace"))
    content = yaml_text.load(data, str(path))
    try:
        return _jobs(content, path.parent, overrides, has_inputs)
    except PipelineError as error:
        line = f", line {number}" if (number := yaml_text.line_of(error)) else ""
        raise type(error)(f"{path}{line}: {error}") from None


def _jobs(content: Any, base: Path, overrides: Mapping[str, Any], has_inputs: bool) -> list[Job]:
    given = _keys(content)
    with blaming(given["steps"]):
        steps = parse_steps(given["steps"], base)
    options = _options(given, base, overrides)
    if not has_inputs:
        return [Job(Disk(base), Disk(base), steps, options, located(options, None, base))]
    inputs = _inputs(given["input"], base, options.get("input_options"))
    output = functools.partial(locate, base=base, options=options.get("output_options"))
    with blaming(given.get("table")):
        table = output(options["table"]) if "table" in options else None
    # A glob may match the flat field that lies among the images, or the table of an earlier run.
    further = filter(
        None, [*located(options, None, base).values(), located_intensity(options, None, base)]
    )
    shared = {each.resolved() for each in (table, *(own.place for own in further)) if each}
    kept = {e: is_glob for e, is_glob in inputs.items() if not (is_glob and e.resolved() in shared)}
    inputs = kept or inputs
    with blaming(template := given.get("output", given.get("table"))):
        check_braces(template := values.text(template, "output"))
        jobs = [
            Job(
                each,
                output(template.replace("{name}", name)),
                steps,
                options,
                located(options, each, base, name),
                located_intensity(options, each, base, name),
                table,
                name,
            )
            for each, name in _names(inputs).items()
        ]
        if "output" in given:
            jobs = _without_own_outputs(jobs, inputs)
            _check_outputs(jobs)
    return jobs


def _keys(content: Any) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise InvalidValueError(f"A job file is a YAML mapping with {_NEEDED}.")
    given = {key.lower().replace("-", "_"): value for key, value in content.items()}
    with blaming(version := given.get("version", "1")):
        if version not in ("1", "1.0"):
            raise InvalidValueError(f"version is {values.shown(version)}; only 1 is known.")
    known = [*REQUIRED, "output", "steps", *OPTIONS]
    for key in content:
        with blaming(key):
            if key.lower().replace("-", "_") not in known:
                raise InvalidValueError(f"There is no key {key!r}. {suggest(key, known)}")
    given = {key: value for key, value in given.items() if value not in _YAML_NULLS}
    has_table = "table" in given or is_table(given.get("output"))
    needed = REQUIRED if has_table else (*REQUIRED, "output", "steps")
    if missing := [key for key in needed if key not in given]:
        raise InvalidValueError(f"{missing[0]} is missing. A job file needs {_NEEDED}.")
    return with_table({"steps": [], **given})


def _options(given: Mapping[str, Any], base: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    stated = {k: value for k, value in given.items() if k in OPTIONS}
    for key, value in stated.items():
        with blaming(value):
            OPTIONS[key](value, key)
    if overrides.get("cluster", "local") != "local":
        stated = {key: value for key, value in stated.items() if not key.startswith("workers")}
    if is_scheduler_file(where := stated.get("cluster")):
        stated["cluster"] = str(base / values.expanded(where))
    options = read_options({**stated, **overrides})
    return {"resume": not options.get("overwrite"), **options}


def _inputs(given: Any, base: Path, options: Any) -> dict[Folder, bool]:
    """Expand the inputs, drop duplicates, and map each to whether it was matched by a glob."""
    found: dict[Folder, bool] = {}
    seen: set[Folder] = set()
    for each in given if isinstance(given, list) and given else [given]:
        with blaming(each):
            literal = locate(values.text(each, "input"), base, options)
            is_pattern = isinstance(literal, Disk) and not (
                literal.exists() or holding_file(literal) or Collection.of_labels(literal)
            )
            matches = [literal]
            if is_pattern:
                pattern = str(locate(each))
                matches = list(_matches(pattern, base)) or _matches_within(pattern, base)
            if not matches:
                raise NotFoundError(f"Nothing matches the input {literal}.")
        for match in matches:
            if (same := match.parent.resolved() / match.name) not in seen:
                seen.add(same)
                found[match] = is_pattern
    return found


def _matches(pattern: str, base: Path) -> Iterator[Folder]:
    """Expand a glob, trying both Unicode forms of accented letters.

    On macOS, a file's name may be stored in another form than the one that the user types.
    """
    forms = {pattern, *(unicodedata.normalize(form, pattern) for form in ("NFC", "NFD"))}
    found = {m for form in forms for m in glob.glob(form, root_dir=base, recursive=True)}  # noqa: PTH207
    return (Disk(base / match) for match in sorted(found))


def _matches_within(pattern: str, base: Path) -> list[Folder]:
    """Expand a glob of files that goes on with a path inside them, such as raw/*.h5/data."""
    for outer in filter(glob.has_magic, map(str, Path(pattern).parents)):
        member = str(Path(pattern).relative_to(outer))
        if not glob.has_magic(member) and (
            files := [each for each in _matches(outer, base) if _suffix(each) and each.entry()]
        ):
            return [file / member for file in files]
    return []


def _names(from_glob: Mapping[Folder, bool]) -> dict[Folder, str]:
    """Return the text that replaces {name} for each input.

    An image inside a file or a store, such as a.h5/raw, is named after that if a glob matched the
    file, or if its own name is not unique. If that is not unique either, it gets both names.

    URLs that differ only in their queries are told apart by a digest of the query. The query itself
    is not used, because it may hold a secret.
    """
    counts = Counter(map(str, from_glob))
    digests = {each: counts[str(each)] > 1 and query_digest(each) for each in from_glob}
    own = {each: _name(each) + (f"-{d[:8]}" if d else "") for each, d in digests.items()}
    counts, outer = Counter(own.values()), {}
    for each, name in own.items():
        holder = next(filter(_suffix, each.parent.lineage()), None)
        if holder and (counts[name] > 1 or (from_glob[each] and holder.entry())):
            outer[each] = _name(holder)
    counts = Counter(outer.values())
    return own | {e: name if counts[name] == 1 else f"{name}-{own[e]}" for e, name in outer.items()}


def _suffix(folder: Folder) -> str:
    """Return the suffix that gives a file's or a store's format, in lower case, if it has one."""
    name = folder.name.lower()
    return next((each for s in _SUFFIXES for each in (s, f"{s}.gz") if name.endswith(each)), "")


def _name(folder: Folder) -> str:
    """Return the last part of the path, without the suffixes that give its format.

    Only some suffixes come in chains, as in .ome.zarr.zip. The name of bone.rec.tif is bone.rec.
    """
    name = folder.name
    chain, last = (".zip", ".zarr", *EXPORTED, ".ome"), _suffix(folder)
    for suffix in chain if last in chain else (last, ".ome"):
        if suffix and name.lower().endswith(suffix):
            name = name[: -len(suffix)]
    return name


def _without_own_outputs(jobs: list[Job], from_glob: Mapping[Folder, bool]) -> list[Job]:
    """Drop the inputs that a glob matched but that are this batch's outputs from an earlier run."""
    writers = {job.output.resolved(): job for job in jobs}

    def is_own_output(job: Job) -> bool:
        if not from_glob[job.input]:
            return False
        matched, _ = holding_file(job.input) or (job.input, "")
        if (writer := writers.get(matched.resolved())) not in (None, job):
            with contextlib.suppress(OSError, LookupError, TypeError):
                stated = (stored_attributes(matched) or {})[provenance.ATTRIBUTE]["input"]
                return (
                    writer is not None
                    and writer.input.resolved().name in Path(stated["path"]).parts
                )
        return False

    return [job for job in jobs if not is_own_output(job)]


def _check_outputs(jobs: Sequence[Job]) -> None:
    """Raise an error if an output is, contains or lies inside another output or any input."""
    places = {job: job.place() for job in jobs}
    names: dict[str, Job] = {}
    for job, place in places.items():
        # Some file systems ignore letter case and the Unicode form of accented letters.
        name = unicodedata.normalize("NFC", str(place.folder)).casefold()
        if (other := names.setdefault(name, job)) is not job:
            raise InvalidValueError(
                f"{other.input} and {job.input} would both be written to {job.output}. "
                "Put {name} in output, and give the inputs different names."
            )
    owners = {place.folder: job for job, place in places.items()}
    owners |= {place.workspace.folder: job for job, place in places.items()}
    overwrites = any(job.options.get("overwrite") for job in jobs)
    inputs = {each.resolved(): each for each in {own for job in jobs for own in job.inputs}}
    for real, given in inputs.items():
        for each in (real, *(given.link_targets() if overwrites else ())):
            for folder in owners.keys() & each.lineage():
                places[owners[folder]].check_apart_from(given, each)
    for job, place in places.items():
        for folder in place.folder.parent.lineage():
            if folder in inputs:
                place.check_apart_from(inputs[folder])
            if folder in owners:
                raise InvalidValueError(f"{job.output} is inside {owners[folder].output}.")

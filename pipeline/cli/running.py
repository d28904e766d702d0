"""The commands that filter."""

import contextlib
import dataclasses
import json
import os
import sys
import traceback
from argparse import Namespace
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pipeline import api
from pipeline import demo as sample
from pipeline.cli.deployment import cluster, deployed
from pipeline.cli.terminal import DONE, FAILED, REFUSED, describe, progress, say, status_of
from pipeline.errors import (
    AccessError,
    InvalidValueError,
    OutputExistsError,
    PipelineError,
    StoreError,
    brief,
)
from pipeline.filters import parse_steps
from pipeline.jobs import OPTIONS, Job, read_job_file, read_options
from pipeline.storage import as_local_path
from pipeline.text import plural

_DEMO_STEP = "gaussian:sigma=1.5"


@deployed
def run(arguments: Namespace) -> int:
    """filter one image"""
    steps, options = parse_steps(arguments.steps), read_options(_given(arguments))
    job = Job(as_local_path(arguments.input), as_local_path(arguments.output), steps, options)
    job.image()
    job.place()
    _check_report(arguments.report, [job])
    with cluster(options, arguments):
        figures = _carry_out(job, arguments.dry_run)
    _write_report(arguments, figures)
    return DONE


@deployed
def batch(arguments: Namespace) -> int:
    """filter the images that a job file names"""
    jobs = read_job_file(arguments.job, _given(arguments))
    _check_report(arguments.report, jobs)
    outcomes: dict[Path, dict[str, Any]] = {}
    statuses = []

    @contextlib.contextmanager
    def alone(job: Job) -> Iterator[None]:
        """A fault in one image is reported, and the others go on."""
        try:
            yield
        except PipelineError as error:
            if arguments.debug:
                traceback.print_exc()
            print(f"error: {job.input}: {describe(error)}", file=sys.stderr, flush=True)
            outcomes[job.input] = {"error": str(error)}
            statuses.append(status_of(error))

    for job in jobs:
        with alone(job):
            job.image()
    if ready := [job for job in jobs if job.input not in outcomes]:
        with cluster(ready[0].options, arguments):
            for job in ready:
                say("input", job.input)
                with alone(job):
                    outcomes[job.input] = _carry_out(job, arguments.dry_run)
    if statuses.count(REFUSED) == len(jobs):
        return REFUSED
    if len(jobs) > 1:
        verb = "planned" if arguments.dry_run else "done"
        print(f"{len(jobs) - len(statuses)} of {plural(len(jobs), 'image')} {verb}.")
    _write_report(
        arguments, {"images": [{"input": str(j.input), **outcomes[j.input]} for j in jobs]}
    )
    return FAILED if statuses else DONE


@deployed
def demo(arguments: Namespace) -> int:
    """filter a generated volume, and leave a before-and-after picture"""
    folder = arguments.folder
    options = read_options(_given(arguments)) | {"overwrite": True}
    job = Job(
        folder / "demo-noisy.zarr", folder / "demo-smooth.zarr", parse_steps(_DEMO_STEP), options
    )
    job.place()
    say("input", f"{job.input}, generated")
    api.open(sample.nuclei()).save(job.input, chunks=(32, 128, 128), device="cpu", overwrite=True)
    with cluster(options, arguments):
        _carry_out(job, dry_run=False)
    picture = folder / "before-after.png"
    sample.before_and_after(job.input, job.output, f"after {_DEMO_STEP}", picture)
    print(f"Open {picture} to see the result.")
    return DONE


def _given(arguments: Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name, None) for name in OPTIONS}


def _carry_out(job: Job, dry_run: bool) -> dict[str, Any]:
    plan = job.plan()
    print(plan, flush=True)
    if dry_run:
        return {}
    with progress(plan.dtype.itemsize) as update:
        report = job.run(update)
    print(report, flush=True)
    return dataclasses.asdict(report)


def _check_report(path: Path | None, jobs: list[Job]) -> None:
    if path is None:
        return
    if path.suffix.lower() != ".json":
        raise InvalidValueError(f"The report {path} must end in .json.")
    real = path.resolve()
    for image in (place for job in jobs for place in (job.input, job.output)):
        if real.is_relative_to(image.resolve()):
            raise InvalidValueError(f"The report {path} is inside the image {image}.")
    if real.exists() and not _is_report(real):
        raise OutputExistsError(f"{path} exists and is not a report. Choose another path.")
    if not os.access(real if real.exists() else real.parent, os.W_OK):
        raise AccessError(f"Cannot write the report {path}. Its folder must exist and be writable.")


def _is_report(path: Path) -> bool:
    try:
        figures = json.loads(path.read_bytes())
        first = figures["images"][0] if figures.keys() == {"images"} else figures
        return bool(first.keys() >= {"output", "clipped"} or first.keys() == {"input", "error"})
    except (OSError, ValueError, LookupError, AttributeError, TypeError):
        return False


def _write_report(arguments: Namespace, figures: Mapping[str, Any]) -> None:
    if arguments.report is None or arguments.dry_run:
        return
    try:
        arguments.report.write_text(json.dumps(figures, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise StoreError(f"Cannot write the report {arguments.report}: {brief(error)}") from error

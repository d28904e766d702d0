"""Find what an earlier job has left at an output, and decide whether this job may reuse it."""

import copy
from collections.abc import Callable
from typing import NamedTuple

from pipeline.errors import InvalidValueError, OutputExistsError, warn
from pipeline.formats import OutputFormat, WriteOptions, stored_attributes
from pipeline.formats.cf.xarray_output import XarrayStore
from pipeline.formats.output_format import ZarrArray
from pipeline.outputs import differences, journal, provenance, recorded_steps
from pipeline.outputs.job_input import InputFiles
from pipeline.outputs.provenance import ATTRIBUTE, Recipe, Record
from pipeline.storage import Output, zarr_metadata
from pipeline.storage.layout import CHECKSUM
from pipeline.storage.workspaces import RECORD

# A journal line with one of these keys records finished work.
_WORK = {"boxes", "state", "found", "stored"}
_START_AGAIN = "--overwrite (overwrite=True in Python)"


class Unfinished(NamedTuple):
    record: Record
    inputs: InputFiles


def examine(
    output: Output, recipe: Recipe, resume: bool, is_current: Callable[[], bool] | None = None
) -> Record | None:
    """Return the output's record if the job can be skipped. Raise if it may not write there.

    For an output of several images, `is_current` replaces the check of the input's files.
    """
    with output.wrap_errors():
        if resume and (record := _finished(output, recipe, is_current)):
            return record
        output.check()
    if resume and (why := recipe.why_not_resumable):
        warn(f"This job cannot be resumed or skipped: {why}.")
    return None


def unfinished(
    output: Output, recipe: Recipe, resume: bool, backend: str | None
) -> Unfinished | None:
    """Return an earlier job's reusable work, or None. The caller must have claimed the output."""
    workspace = output.workspace
    if output.overwrite and not resume:
        return None
    if workspace.folder.read(RECORD, zarr_metadata.MOST_BYTES) is None:
        return None
    record = provenance.read(zarr_metadata.document(workspace.folder, RECORD), workspace.folder)
    lines = list(journal.lines(workspace))
    # If a job stopped just after swapping the new output for the old, this array is the old one.
    held = stored_attributes(workspace.array)
    if not any(line.keys() & _WORK for line in lines) or (
        held is not None and job_of(held) != record["job"]
    ):
        return None
    check_may_resume(output, recipe, record, resume, backend)
    if record["output"].get("codecs") != recipe.stated["output"]["codecs"]:
        raise _refusal(output, "its chunks have other codecs")  # see `as_begun`
    inputs = recipe.input.listing()
    # A changed input is refused, unless the last run failed on that input. The change is then taken
    # as a repair, and the journal drops the tiles that it affects.
    latest = next((line for line in lines if not line.keys() & _WORK), {})
    if "input" in latest and latest["input"] not in inputs.stamps():
        raise _refusal(output, differences.changed_input(record, inputs))
    return Unfinished(record, inputs)


def check_may_resume(
    output: Output, recipe: Recipe, record: Record, resume: bool, backend: str | None
) -> None:
    if not resume:
        advice = "Go on with it by --resume (resume=True in Python), or start again"
        raise OutputExistsError(
            f"An unfinished job has left work for {output.shown}. "
            f"{'Start again' if recipe.why_not_resumable else advice} by {_START_AGAIN}."
        )
    if difference := differences.difference(recipe, record):
        raise _refusal(output, difference)
    if backend not in (None, was := record["device"].get("backend")):
        raise _refusal(output, f"its back end is {was}, not {backend}, so it needs --device {was}")


def _refusal(output: Output, difference: str) -> InvalidValueError:
    return InvalidValueError(
        f"Cannot resume the job for {output.shown}: {difference}. "
        f"To start again, leave out --resume and give {_START_AGAIN}."
    )


def in_earlier_format(
    output_format: OutputFormat, output: Output, write_options: WriteOptions
) -> OutputFormat:
    """Keep to a plain array if format 1 began or wrote a slice of an xarray store as one.

    It did so for every slice, even one that selects all the pixels.
    """
    if not isinstance(output_format, XarrayStore):
        return output_format
    with output.wrap_errors():
        record: object = zarr_metadata.document(output.workspace.folder, RECORD)
        if not (record and any(line.keys() & _WORK for line in journal.lines(output.workspace))):
            finished = None if output.overwrite else stored_attributes(output.folder)
            record = (finished or {}).get(ATTRIBUTE)
    match record:
        case {"output": {"format": None}, "steps": list(steps)}:
            if any(isinstance(step, dict) and recorded_steps.CROP in step for step in steps):
                return ZarrArray(output_format.result, write_options)
    return output_format


def as_begun(output_format: OutputFormat, output: Output) -> OutputFormat:
    """Drop the checksum if the unfinished work has none, since all chunks need the same codecs."""
    codecs = output_format.layout.compressors
    if not codecs or codecs[-1].get("name") != CHECKSUM:
        return output_format
    with output.wrap_errors():
        begun = (zarr_metadata.document(output.workspace.folder, RECORD) or {}).get("output")
        if not isinstance(begun, dict) or CHECKSUM in str(begun.get("codecs")):
            return output_format
        if not any(line.keys() & _WORK for line in journal.lines(output.workspace)):
            return output_format
    output_format = copy.copy(output_format)
    output_format.layout = output_format.layout.without_checksum()
    return output_format


def check_unfinished(output: Output, recipe: Recipe, resume: bool) -> None:
    """Run the checks of `unfinished` early, except that of the back end, which needs workers."""
    with output.wrap_errors():
        if output.workspace.folder.exists():
            with output.workspace.claimed():
                unfinished(output, recipe, resume, None)


def tidy(output: Output, record: Record) -> None:
    """Remove the workspace of a job that was killed just after it published `record`."""
    workspace = output.workspace
    with output.wrap_errors():
        if workspace.folder.exists():
            workspace.check()
            with workspace.claimed():
                if _pending_job(output) in (None, record["job"]):
                    workspace.clear()


def _finished(
    output: Output, recipe: Recipe, is_current: Callable[[], bool] | None
) -> Record | None:
    attributes = stored_attributes(output.folder)
    if attributes is None:
        return None
    if output.overwrite and _pending_job(output) not in (None, job_of(attributes)):
        return None  # an unfinished job is replacing this output
    difference: str | None = "it has no record of how it was made"
    if ATTRIBUTE in attributes:
        try:
            record = provenance.read(attributes[ATTRIBUTE], output.shown)
        except InvalidValueError:
            if output.overwrite:
                return None
            raise
        if (difference := differences.difference(recipe, record)) is None and is_current:
            if is_current():
                return record
            difference = "some of its images, or of the input's, have changed"
        elif difference is None:
            inputs = recipe.input.listing()
            if record["input"].get("files") in inputs.stamps():
                return record
            difference = differences.changed_input(record, inputs)
    if output.overwrite:
        return None
    raise OutputExistsError(
        f"The output {output.shown} exists and is left alone: {difference}. "
        f"Choose another path, or replace it by {_START_AGAIN}."
    )


def _pending_job(output: Output) -> object:
    return (zarr_metadata.document(output.workspace.folder, RECORD) or {}).get("job")


def job_of(attributes: dict[str, object]) -> object:
    record = attributes.get(ATTRIBUTE)
    return record.get("job") if isinstance(record, dict) else None

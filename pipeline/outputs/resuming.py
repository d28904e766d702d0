"""What an earlier job has left at an output, and whether this job may build on it."""

import copy
import warnings
from collections.abc import Callable
from typing import NamedTuple

from pipeline.errors import InvalidValueError, OutputExistsError, PipelineWarning
from pipeline.formats import OutputFormat, WriteOptions, stored_attributes
from pipeline.formats.output_format import ZarrArray
from pipeline.formats.xarray_output import XarrayStore
from pipeline.outputs import differences, fingerprints, journal, provenance
from pipeline.outputs.provenance import ATTRIBUTE, Recipe, Record
from pipeline.storage import Output, zarr_metadata
from pipeline.storage.layout import CHECKSUM
from pipeline.storage.listing import Listing, Stamp
from pipeline.storage.workspaces import RECORD

_WORK = {"boxes", "state"}  # a line of the journal with one of these tells of some
_START_AGAIN = "--overwrite (overwrite=True in Python)"


class Unfinished(NamedTuple):
    record: Record
    inputs: Listing | Stamp


def examine(
    output: Output, recipe: Recipe, resume: bool, is_current: Callable[[], bool] | None = None
) -> Record | None:
    """Refuses a job that may not write there. Returns the output's record if it is done already.

    `is_current` tells that, in place of the record, for an output of several images.
    """
    with output.wrap_errors():
        if resume and (record := _finished(output, recipe, is_current)):
            return record
        output.check()
    if resume and (why := recipe.why_not_resumable):
        warnings.warn(
            f"This job cannot be resumed or skipped: {why}.", PipelineWarning, stacklevel=1
        )
    return None


def unfinished(
    output: Output, recipe: Recipe, resume: bool, backend: str | None
) -> Unfinished | None:
    """For the holder of the claim. None if there is no work to keep."""
    workspace = output.workspace
    if output.overwrite and not resume:
        return None
    if workspace.folder.read(RECORD, zarr_metadata.MOST_BYTES) is None:
        return None
    record = provenance.read(zarr_metadata.document(workspace.folder, RECORD), workspace.folder)
    lines = list(journal.lines(workspace))
    # Between the swap of the two and the end of its job, the array here is the old output.
    held = stored_attributes(workspace.array)
    if not any(line.keys() & _WORK for line in lines) or (
        held is not None and job_of(held) != record["job"]
    ):
        return None
    check_may_resume(output, recipe, record, resume, backend)
    if record["output"].get("codecs") != recipe.stated["output"]["codecs"]:
        raise _refusal(output, "its chunks have other codecs")  # see `as_begun`
    inputs = recipe.input.listing()
    # After a fault in the input, a change is its repair. The journal drops what that outdates.
    latest = next((line for line in lines if not line.keys() & _WORK), {})
    if "input" in latest and latest["input"] not in fingerprints.stamps(recipe.source, inputs):
        raise _refusal(output, differences.changed_input(record, inputs, recipe.source))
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
    """Format 1 wrote a crop of an xarray store as a plain array, so such a job goes on as one."""
    if not (isinstance(output_format, XarrayStore) and output_format.is_cropped):
        return output_format
    with output.wrap_errors():
        record: object = zarr_metadata.document(output.workspace.folder, RECORD)
        if not (record and any(line.keys() & _WORK for line in journal.lines(output.workspace))):
            finished = None if output.overwrite else stored_attributes(output.folder)
            record = (finished or {}).get(ATTRIBUTE)
    match record:
        case {"output": {"format": None}}:
            return ZarrArray(output_format.result, write_options)
    return output_format


def as_begun(output_format: OutputFormat, output: Output) -> OutputFormat:
    """Without a checksum if the unfinished work there has none: all chunks must be alike."""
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
    """Refuses as `unfinished` will, as far as can be told before there are workers."""
    with output.wrap_errors():
        if output.workspace.folder.exists():
            with output.workspace.claimed():
                unfinished(output, recipe, resume, None)


def tidy(output: Output, record: Record) -> None:
    """Remove what a job that had just finished `record` did not live to."""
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
        return None  # its replacement is under way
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
            if record["input"].get("files") in fingerprints.stamps(recipe.source, inputs):
                return record
            difference = differences.changed_input(record, inputs, recipe.source)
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

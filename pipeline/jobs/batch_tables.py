"""The one table of a job file, and the hidden folder .NAME.parts beside it.

That folder keeps the rows of each image, under a digest of all that they are computed from. So a
batch that is run again measures only what is new or has changed. It also has a record of the job,
under the digest of the table, by which the job knows its own table from any other file.
"""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pipeline.diagnostics.progress import Tell
from pipeline.errors import (
    AccessError,
    ClusterError,
    DeviceError,
    OutputExistsError,
    ReadError,
    StoreError,
)
from pipeline.image.parts import Part, computed
from pipeline.jobs.further_inputs import open_options
from pipeline.jobs.job import Job
from pipeline.jobs.job_writing import as_mapping
from pipeline.outputs import found_values
from pipeline.outputs.joined_tables import joined
from pipeline.outputs.table_files import TableFile
from pipeline.storage import Folder, streams, zarr_metadata
from pipeline.storage.faults import wrap_errors
from pipeline.util.text import encodable

if TYPE_CHECKING:
    import pandas

_OURS = re.compile(r"[0-9a-f]{64}\.(json|parquet)")


class BatchTable:
    def __init__(self, jobs: Sequence[Job], place: Folder) -> None:
        self.file, self._jobs, self._options = TableFile(place), jobs, jobs[0].options
        self._real = place.resolved()
        self._folder = self._real.parent / f".{self._real.name}.parts"
        self._parts: list[tuple[Part, str]] = []  # each with the name of the file for its rows
        self.rows: int | None = None  # set once the table is written

    def check(self) -> None:
        """Refuse to replace anything but this job's own table, unless overwrite is set."""
        images = {each for job in self._jobs for each in job.inputs}
        images |= {job.output for job in self._jobs if job.saves}
        self.file.check(list(images), overwrite=True)
        with wrap_errors(AccessError, "read", self.file.place):
            if not self._options.get("overwrite") and (why := self._why_not_ours()):
                raise OutputExistsError(
                    f"The table {self.file.place} exists and is left alone: {why}. "
                    "Move it away, choose another path, or use --overwrite."
                )

    def _why_not_ours(self) -> str | None:
        if not self._real.exists():
            return None
        if not self._options["resume"]:
            return "the job does not resume"
        if not (record := zarr_metadata.document(self._folder, _record_name(self._real))):
            return "no job has written it, or it has been changed since"
        if record.get("settings") != self._record["settings"]:
            return "it was made with other steps or options"
        lost = sorted(set(record.get("inputs", ())) - set(self._record["inputs"]))
        return f"it has the rows of {lost[0]}, which is not among the inputs" if lost else None

    @cached_property
    def _record(self) -> dict[str, Any]:
        options = self._options
        others = {name: own["input"] for name, own in options.get("with", {}).items()}
        steps = [as_mapping(step, None) for step in self._jobs[0].steps]
        settings = steps, open_options(options), others, options.get("intensity")
        inputs = [self._relative(job.input) for job in self._jobs]
        return {"settings": _digest(settings), "inputs": inputs}

    def _relative(self, place: Folder) -> str:
        """A path from the table's folder stays the same if both are moved together."""
        if place.is_remote or self._real.is_remote:
            return str(place.resolved())
        return os.path.relpath(str(place.parent.resolved() / place.name), str(self._real.parent))

    def measure(
        self,
        numbers: Sequence[int],
        tell: Tell,
        on_measured: Callable[[int, bool], None],
        on_failed: Callable[[int, Exception], None],
    ) -> None:
        """Measure the jobs with these numbers, and keep their rows. One that fails stops no other.

        `on_measured` is also told whether the job had anything left to measure.
        """
        with wrap_errors(AccessError, "read", self._folder):
            kept = set(self._folder.children() if self._options["resume"] else ())
        waiting: list[tuple[int, Part, str]] = []
        for number in numbers:
            try:
                own = [(part, _rows_name(part)) for part in self._parts_of(self._jobs[number])]
            except Exception as error:
                on_failed(number, error)
                continue
            self._parts += own
            waiting += (new := [(number, *each) for each in own if each[1] not in kept])
            if not new:
                on_measured(number, False)
        last = {number: part for number, part, _ in waiting}
        results = computed([part for _, part, _ in waiting], self._jobs[0].run_options, tell)
        for (number, part, name), result in zip(waiting, results, strict=True):
            try:
                TableFile(self._folder / name).write(result.result())
            except (ClusterError, DeviceError):
                raise
            except Exception as error:
                last.pop(number, None)
                on_failed(number, error)
            if last.get(number) is part:
                on_measured(number, True)

    def _parts_of(self, job: Job) -> list[Part]:
        name = job.name if self._are_names_unique else self._relative(job.input)
        (name,) = encodable([name])  # A file's name need not be UTF-8.

        def names(own: Mapping[str, str]) -> dict[str, str]:
            return {**own, "image": f"{name}/{own['image']}" if own else name}

        return [part._replace(names=names(part.names)) for part in job.object_parts(job.labels())]

    @cached_property
    def _are_names_unique(self) -> bool:
        return len({job.name for job in self._jobs}) == len(self._jobs)

    def write(self) -> None:
        """Write the table, once every job has been measured."""
        parts, files = zip(*self._parts, strict=True)
        names = [part.names for part in parts]
        table = joined(map(self._rows, files), names, self._jobs[0].run_options)
        self.check()
        with self.file.writing(table) as written:
            self._folder.write(record := _record_name(written), json.dumps(self._record).encode())
        self.rows = len(table)
        with wrap_errors(StoreError, "tidy", self._folder):
            ours = set(filter(_OURS.fullmatch, self._folder.children()))
            self._folder.remove(ours - {record, *files})

    def _rows(self, name: str) -> "pandas.DataFrame":
        import pandas

        place = self._folder / name
        with wrap_errors(ReadError, "read", place), streams.streamed(place) as file:
            return pandas.read_parquet(file)


def _rows_name(part: Part) -> str:
    """Rows whose input could change unnoticed get a name that no later run asks for."""
    digests = [found_values.digest_of(each, "", False) or uuid.uuid4().hex for each in part.graphs]
    return f"{_digest(digests)}.parquet"


def _record_name(table: Folder) -> str:
    with streams.streamed(table) as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()}.json"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str, sort_keys=True).encode()).hexdigest()

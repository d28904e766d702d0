"""Save a plate or a series. Its images are saved as a stream, inside the unfinished output."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.diagnostics import dashboard
from pipeline.diagnostics.batch_monitor import BatchMonitor
from pipeline.diagnostics.bottleneck import bottleneck
from pipeline.diagnostics.progress import Progress
from pipeline.diagnostics.report import Report
from pipeline.diagnostics.watch import Audience, reason
from pipeline.errors import RESUMABLE, DivergedError, PipelineError, RunError
from pipeline.execution.planning import resources_for
from pipeline.formats.tiff.ome_xml import Changes
from pipeline.formats.zarr import ome_zarr_members
from pipeline.formats.zarr.plates import Collection, member_source
from pipeline.graph import Node, OpenOptions, Program, Read, opened, origin, program
from pipeline.outputs import finishing, provenance, resuming
from pipeline.outputs.function_digest import Identified
from pipeline.outputs.orders import Order, Result
from pipeline.outputs.provenance import Recipe, Record
from pipeline.outputs.saving import SMALL, SaveOptions, Saving, skipped
from pipeline.outputs.streaming import ManyImages
from pipeline.plan import Plan
from pipeline.steps import Map, Step
from pipeline.storage import Folder, Output, zarr_metadata
from pipeline.storage.faults import retry
from pipeline.storage.workspaces import RECORD
from pipeline.storage.writer import check_permit
from pipeline.util.text import plural

_COUNTS = "clipped", "nans", "moved"


class _Summary(NamedTuple):
    """What the collection's own metadata and report take from one of its images."""

    changes: Changes
    dropped: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class _Member(Order):
    """The order to save one image. Its output is overwritten if its input has changed."""

    collection: Folder
    input: Folder
    output: Folder  # within the folder in which the collection is being written
    scratch: Folder  # which holds the collection's permit to write
    path: str
    open_options: OpenOptions
    steps: tuple[Step, ...]
    others: Mapping[str, Read]  # the further inputs, which all the images share
    options: SaveOptions

    def seen_from(self, directory: Path) -> "_Member":
        folder = self.collection.absolute(directory)
        return dataclasses.replace(self, collection=folder, input=folder / self.path)

    def opened(self) -> Saving:
        source = opened(member_source(self.collection, self.path), self.open_options)
        output = Output(self.output, (), overwrite=True, kind="ome-zarr")
        return Saving.of(program.run(self.steps, source, self.others), output, self.options)

    def check_permit(self) -> None:
        check_permit(self.scratch)

    def summary(self, job: Saving) -> _Summary:
        return _Summary(Changes.of(job.output_format.result), job.output_format.dropped)


@dataclass(frozen=True, eq=False)
class Collecting:
    graph: Node  # of the first image
    collection: Collection
    output: Output
    options: SaveOptions

    @property
    def resume(self) -> bool:
        return self.options.resume

    @property
    def size(self) -> int:
        """The bytes of all the results."""
        return sum(self._sizes)

    @property
    def small_images(self) -> int:
        """How many of its images the threads of a stream can save."""
        return sum(size <= SMALL for size in self._sizes) if self._first.is_small else 0

    @property
    def _sizes(self) -> list[int]:
        itemsize = self._first.output_format.result.dtype.itemsize
        return [count * itemsize for count in self.collection.pixels]

    def plan(self) -> Plan:
        plan, count = self._first.plan(), len(self.collection.images)
        note = f"This is the first of the {self.collection.kind}'s {count:,} images."
        return dataclasses.replace(plan, notes=(*plan.notes, note) if count > 1 else plan.notes)

    def check(self, *, dry_run: bool = False) -> Report | None:
        if not dry_run:
            self.output.finish_swap()
        if record := self._examine():
            return skipped(self.output, record, tidy=not dry_run)
        with self.output.wrap_errors():
            self.output.workspace.find_array()
            self._unfinished(None)
        for path in self.collection.images if dry_run else ():
            self._member(path).opened()
        return None

    def run(self, client: Any, audience: Audience) -> Report:
        self.output.finish_swap()
        if record := self._examine():
            return skipped(self.output, record)
        plan, output, images = self.plan(), self.output, self.collection.images
        names = str(output.shown), str(self.collection.folder), images
        monitor = BatchMonitor(*names, plan._steps, _in_pixels(audience, self.collection))
        for number, size in enumerate(self._sizes):
            monitor.learn(number, size)
        with contextlib.ExitStack() as stack:
            stack.enter_context(dashboard.watching(monitor, client, plan._name))
            with output.wrap_errors():
                stack.enter_context(output.claimed())
                record = self._begin(plan)
            try:
                return self._finish(record, self._save_images(plan, client, monitor), monitor)
            except BaseException as error:
                with contextlib.suppress(Exception):  # the store itself may be the cause
                    output.workspace.check_claim()
                    output.workspace.end()
                is_lost = isinstance(error, DivergedError) or self._recipe.why_not_resumable
                notes = [n for n in getattr(error, "__notes__", ()) if n != RESUMABLE]
                error.__notes__ = notes + [RESUMABLE] * (not is_lost)
                raise

    def _save_images(self, plan: Plan, client: Any, monitor: BatchMonitor) -> list[Result]:
        """Save every image that can be saved, and then raise the error of the first that failed."""
        results, images = list[Result](), self.collection.images
        orders = dict[int, Order](enumerate(map(self._member, images)))
        resources = resources_for(client, self.options.run, every_gpu=True)
        ManyImages(orders, client, monitor, results.append).run(resources, plan._name)
        results.sort(key=lambda each: each.number)
        if failed := [each for each in results if each.error]:
            error, others = failed[0].error, [images[each.number] for each in failed[1:]]
            assert error
            if not isinstance(error, RunError):  # The other images have been worked on.
                cause, error = error, RunError(f"{images[failed[0].number]}: {reason(error)}")
                error.__cause__ = cause
            if others:
                named = ", ".join(others[:8]) + ", ..." * (len(others) > 8)
                error.add_note(f"{plural(len(others), 'more image')} failed: {named}")
            raise error
        return results

    def _finish(self, record: Record, results: list[Result], monitor: BatchMonitor) -> Report:
        version, root = self._first.output_format.layout.zarr_format, self.collection.groups[""]
        changes = Changes.joined([each.summary.changes for each in results])
        members = ome_zarr_members.of_collection(self.collection, version, changes)
        finishing.copy_members(self.output.workspace, members.copies())
        reports = [each.report for each in results if each.report]
        counts: Record = {name: sum(getattr(each, name) for each in reports) for name in _COUNTS}
        others = {**self._recipe.files, **members.documents}
        finishing.publish(
            self.output,
            record | {"finished": provenance.now(), **counts},
            lambda record: others | root.documents(version, record),
            None,
        )
        dropped = [kind for each in results for kind in each.summary.dropped] + members.dropped
        report = self._total(reports, monitor)
        return dataclasses.replace(report, dropped=tuple(dict.fromkeys(dropped)), **counts)

    def _member(self, path: str) -> _Member:
        """The workspace chooses its folder only once it is claimed, so this is never kept."""
        workspace, open_options = self.output.workspace, origin(self.graph).options
        folder = self.collection.folder
        places = folder, folder / path, workspace.array / path, workspace.scratch
        return _Member(*places, path, open_options, self._steps, self._program.others, self.options)

    @cached_property
    def _program(self) -> Program:
        return Program.of(self.graph)

    @cached_property
    def _steps(self) -> tuple[Step, ...]:
        return tuple(_identified(s) if isinstance(s, Map) else s for s in self._program.steps)

    @cached_property
    def _first(self) -> Saving:
        return self._member(self.collection.images[0]).opened()

    @cached_property
    def _recipe(self) -> Recipe:
        """The recipe of the collection, which is derived from that of its first image."""
        return self._first.recipe.of_collection(self.collection)

    def _examine(self) -> Record | None:
        def is_current() -> bool:
            for path in self.collection.images:
                place = Output(self.output.folder / path, (), overwrite=False, kind="ome-zarr")
                recipe = self._member(path).opened().recipe
                try:
                    if not resuming.examine(place, recipe, resume=True):
                        return False
                except PipelineError:
                    return False
            return True

        return resuming.examine(self.output, self._recipe, self.resume, is_current)

    def _unfinished(self, backend: str | None) -> Record | None:
        output, workspace = self.output, self.output.workspace
        stated = zarr_metadata.document(workspace.folder, RECORD)
        if stated is None or (output.overwrite and not self.resume):
            return None
        record, held = (
            provenance.read(stated, workspace.folder),
            zarr_metadata.attributes(workspace.array),
        )
        if held is not None and resuming.job_of(held) != record["job"]:
            return None  # the outputs were already swapped, so this array is the old one
        if record["version"] > 1 and record.get("fingerprint") is None:
            return None  # that job was not resumable, so none of its work can be reused
        resuming.check_may_resume(output, self._recipe, record, self.resume, backend)
        return record

    def _begin(self, plan: Plan) -> Record:
        output, workspace = self.output, self.output.workspace
        record = self._recipe.record(output.folder, plan.device, plan._resources.description)
        if begun := self._unfinished(plan.device):
            workspace.begin()
            workspace.array.remove(zarr_metadata.OPENING)
            return record | {key: begun[key] for key in ("job", "started")}
        workspace.reset()
        workspace.begin()
        retry(workspace.folder.write, RECORD, json.dumps(record).encode())
        return record

    def _total(self, reports: Sequence[Report], monitor: BatchMonitor) -> Report:
        sizes, usage, plan = [math.prod(each.shape) for each in reports], monitor.usage, self.plan()
        ran = next((each for each in reports if each.workers), reports[0])
        longest = max(reports, key=lambda each: each.sweeps)
        kept = sum(each.resumed * size for each, size in zip(reports, sizes, strict=True))
        return dataclasses.replace(
            ran,
            output=str(self.output.shown),
            shape=reports[0].shape,
            workers=max(len({name for each in reports for name in each.worker_seconds}), 1),
            tiles=sum(each.tiles for each in reports),
            seconds=monitor.seconds,
            out_of_gpu_memory=any(each.out_of_gpu_memory for each in reports),
            stage_seconds=usage.stage_seconds,
            bytes_per_second=monitor.progress.bytes_per_second,
            worker_seconds=usage.worker_seconds,
            gpu_memory=usage.gpu_memory,
            codecs=usage.codecs,
            bottleneck=monitor.bottleneck or bottleneck(plan, usage.sums, monitor.seconds),
            resumed=kept / max(sum(sizes), 1),
            images=len(reports),
            found=(),  # Each image has its own, in its record.
            sweeps=longest.sweeps,
            changes=longest.changes,
            converged=longest.converged and all(each.converged is not False for each in reports),
        )


def _identified(step: Map) -> Map:
    if setup := step.setup:
        setup = dataclasses.replace(setup, function=Identified(setup.function, may_load=True))
    return dataclasses.replace(step, function=Identified(step.function), setup=setup)


def _in_pixels(audience: Audience, collection: Collection) -> Audience:
    """Count a collection's progress in the pixels of its images."""
    total, tell, most = sum(collection.pixels), audience.tell, 0

    def scaled(now: Progress) -> None:
        nonlocal most
        assert tell
        most = max(most, now.done * total // now.total)  # A lost worker's images start again.
        tell(now._replace(done=most, total=total))

    return audience._replace(tell=tell and scaled)

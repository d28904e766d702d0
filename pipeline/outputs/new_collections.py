"""Save a plate or a series as a new one. Its images are saved inside the unfinished output."""

import contextlib
import dataclasses
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pipeline.diagnostics.batch_monitor import BatchMonitor
from pipeline.diagnostics.report import Report
from pipeline.diagnostics.watch import Audience
from pipeline.errors import PipelineError
from pipeline.formats.tiff.ome_xml import Changes
from pipeline.formats.zarr import ome_zarr_members
from pipeline.graph import Node
from pipeline.outputs import finishing, provenance, resuming
from pipeline.outputs.collecting import Collecting, Member
from pipeline.outputs.orders import Result
from pipeline.outputs.provenance import Recipe, Record
from pipeline.outputs.saving import skipped
from pipeline.plan import Plan
from pipeline.storage import Folder, Output, zarr_metadata
from pipeline.storage.faults import retry
from pipeline.storage.workspaces import RECORD
from pipeline.storage.writer import check_permit


@dataclass(frozen=True, eq=False)
class _Image(Member):
    """Its output is overwritten if its input has changed."""

    scratch: Folder  # which holds the collection's permit to write

    def _output_for(self, graph: Node) -> Output:
        return Output(self.output, (), overwrite=True, kind="ome-zarr")

    def check_permit(self) -> None:
        check_permit(self.scratch)


@dataclass(frozen=True, eq=False)
class NewCollection(Collecting):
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
        plan, output = self.plan(), self.output
        with contextlib.ExitStack() as stack:
            monitor = stack.enter_context(self._watched(client, audience))
            with output.wrap_errors():
                stack.enter_context(output.claimed())
                record = self._begin(plan)
            stack.enter_context(self._noting_if_resumable())
            try:
                return self._finish(record, self._save_images(client, monitor), monitor)
            except BaseException:
                with contextlib.suppress(Exception):  # the store itself may be the cause
                    output.workspace.check_claim()
                    output.workspace.end()
                raise

    def _finish(self, record: Record, results: list[Result], monitor: BatchMonitor) -> Report:
        version, root = self._first.output_format.layout.zarr_format, self.collection.groups[""]
        changes = Changes.joined([each.summary.changes for each in results])
        members = ome_zarr_members.of_collection(self.collection, version, changes)
        finishing.copy_members(self.output.workspace, members.copies())
        counts = self._counts([each.report for each in results if each.report])
        others = {**self._recipe.files, **members.documents}
        finishing.publish(
            self.output,
            record | {"finished": provenance.now(), **counts},
            lambda record: others | root.documents(version, record),
            None,
        )
        report = self._total(results, monitor)
        dropped = tuple(dict.fromkeys([*report.dropped, *members.dropped]))
        return dataclasses.replace(report, dropped=dropped)

    def _member(self, path: str) -> Member:
        """The workspace chooses its folder only once it is claimed, so this is never kept."""
        workspace = self.output.workspace
        fields = self._member_fields(path, workspace.array / path)
        return _Image(**fields, scratch=workspace.scratch)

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

"""Run a job that saves one image, from claiming the output to publishing the result."""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from pipeline.clusters.workers import current_client
from pipeline.diagnostics import dashboard
from pipeline.diagnostics.meter import STAGES
from pipeline.diagnostics.monitor import Monitor
from pipeline.diagnostics.report import Report
from pipeline.diagnostics.watch import Audience
from pipeline.errors import RESUMABLE, DivergedError, OutputExistsError, StoreError
from pipeline.execution import iteration
from pipeline.execution.planning import RunOptions, plan_for
from pipeline.execution.runner import Runner
from pipeline.formats import OutputFormat, WriteOptions, format_for
from pipeline.formats.output_format import FileFormat, ZarrArray
from pipeline.formats.pyramids import Derivation
from pipeline.graph import Node, finished, inputs
from pipeline.graph.evaluate import largest_size
from pipeline.graph.filter import iterates
from pipeline.outputs import finishing, found_values, levels, provenance, resuming
from pipeline.outputs.checkpoints import Checkpoints
from pipeline.outputs.found_values import FoundValues
from pipeline.outputs.journal import Journal, stated_counts
from pipeline.outputs.provenance import Recipe, Record
from pipeline.outputs.stored_passes import WorkspaceStorage
from pipeline.plan import Level, PassPlan, Plan, Resources, Target
from pipeline.storage import Disk, Output, Writer, zarr_metadata
from pipeline.storage.faults import retry, wrap_errors
from pipeline.storage.held import Held
from pipeline.storage.workspaces import RECORD, Workspace
from pipeline.util import values

SMALL = 2**28  # the most bytes of a result that one thread of a stream saves


def skipped(output: Output, record: Record, *, tidy: bool = True) -> Report:
    """Return the report for a job that is skipped because its output is already complete."""
    if tidy:
        resuming.tidy(output, record)
        output.add_to_list()  # Its job may have been killed just before it did so.
    return Report(
        output=str(output.shown),
        shape=provenance.result_shape(record),
        dtype=record["output"]["dtype"],
        device=record["device"].get("backend", ""),
        workers=0,
        tiles=0,
        seconds=0.0,
        clipped=record.get("clipped", 0),
        nans=record.get("nans", 0),
        moved=record.get("moved", 0),
        route="",
        decodes=0.0,
        out_of_gpu_memory=False,
        stage_seconds=dict.fromkeys(STAGES, 0.0),
        resumed=1.0,
        sweeps=sum(record.get("sweeps", ())),
        converged=record.get("converged"),
        found=tuple(record.get("found", ())),
    )


def plan_save(
    graph: Node,
    output_format: OutputFormat,
    client: Any,
    options: RunOptions,
    resources: Resources | None = None,
) -> Plan:
    """Plan the job that saves a graph made by `finished`. The output's path has no effect."""
    layout, nowhere = output_format.layout, Disk(Path("output"))
    encoder_bytes = layout.encoder_bytes(graph.spec.dtype)
    files = output_format.files(nowhere)
    copies = files.codecs.encoder_copies if files.codecs else 0
    target = Target(layout.chunks, layout.unit, files.compressor, encoder_bytes, copies)

    def as_levels(root: Node) -> tuple[Level, ...]:
        if (first := next(derivations := output_format.derivations(nowhere), None)) is None:
            return ()
        every = itertools.chain([first], derivations)
        return levels.as_levels(root, levels.following(output_format.files(nowhere), every))

    dropped = output_format.dropped
    return plan_for(graph, client, options, target, as_levels, dropped, resources=resources)


class SaveOptions(NamedTuple):
    resume: bool
    dtype: DTypeLike | None
    write: WriteOptions
    run: RunOptions


class Slot(NamedTuple):
    """The place of a small image in a stream, where one thread of a worker saves all of it."""

    resources: Resources
    job: str  # the id for its record
    check: Callable[[], None]  # raises an error once the stream may no longer write


@dataclass(frozen=True, eq=False)
class Saving:
    """The job that saves one image."""

    recipe: Recipe
    output: Output
    resume: bool
    options: RunOptions
    slot: Slot | None = None

    @classmethod
    def of(cls, graph: Node, output: Output, options: SaveOptions) -> "Saving":
        graph = finished(graph, options.dtype)
        output_format = format_for(output.kind, graph.spec, options.write, output.labels)
        if options.resume:
            output_format = resuming.in_earlier_format(output_format, output, options.write)
            output_format = resuming.as_begun(output_format, output)
        if options.run.tile is not None:
            values.lengths(options.run.tile, "tile", len(graph.spec.shape))
        return cls(Recipe.of(graph, output_format), output, options.resume, options.run)

    @property
    def size(self) -> int:
        """The bytes of the result."""
        return math.prod(self.recipe.graph.spec.shape) * self.recipe.graph.spec.dtype.itemsize

    @property
    def holds_tiles(self) -> bool:
        """Whether the tiles of a TIFF or a PNG may wait in memory until the file is assembled."""
        may_hold = self._staged_bytes and not self.output_format.layout.shards
        return bool(may_hold and self.slot and 2 * self._staged_bytes <= self.slot.resources.memory)

    @property
    def _staged_bytes(self) -> int:
        """The bytes that a TIFF or a PNG is assembled from, before compression. 0 for Zarr."""
        if not isinstance(self.output_format, FileFormat):
            return 0
        return self.output_format.staged_pixels * self.recipe.graph.spec.dtype.itemsize

    @property
    def is_small(self) -> bool:
        """Whether a thread of a stream can save it. `iterate` needs all the workers."""
        has_loops = any(map(iterates, self.recipe.graph.nodes))
        itemsize = self.recipe.graph.spec.dtype.itemsize
        return largest_size(self.recipe.graph) * itemsize <= SMALL and not has_loops

    @property
    def small_images(self) -> int:
        """How many it saves, as for a plate."""
        return int(self.is_small)

    @property
    def output_format(self) -> OutputFormat:
        return self.recipe.output_format

    def plan(self) -> Plan:
        return self._plan

    @functools.cached_property
    def _plan(self) -> Plan:
        graph, resources = self.recipe.graph, self.slot and self.slot.resources
        if resources and self.holds_tiles:
            resources = dataclasses.replace(resources, memory=resources.memory - self._staged_bytes)
        return plan_save(graph, self.output_format, current_client(), self.options, resources)

    def check(self, *, dry_run: bool = False) -> Report | None:
        """Run the checks that need no cluster. Return a report if the output is complete."""
        if not dry_run:
            self.output.finish_swap()
        if record := resuming.examine(self.output, self.recipe, self.resume):
            return skipped(self.output, record, tidy=not dry_run)
        if not dry_run:
            resuming.check_unfinished(self.output, self.recipe, self.resume)
        return None

    def run(self, client: Any, audience: Audience) -> Report:
        self.output.finish_swap()
        if record := resuming.examine(self.output, self.recipe, self.resume):
            return skipped(self.output, record)
        return _save(self, self.plan(), client, audience)


def _save(job: Saving, plan: Plan, client: Any, audience: Audience) -> Report:
    recipe, output_format, output, slot = job.recipe, job.output_format, job.output, job.slot
    workspace, nodata = output.workspace, output_format.result.nodata
    monitor = Monitor(plan, str(output.shown), recipe.source.name, audience)
    with contextlib.ExitStack() as stack:
        stack.enter_context(dashboard.watching(monitor, client, plan._name))
        with output.wrap_errors():
            stack.enter_context(output.claimed())
            _check_not_filtered_twice(job)
            left = None
            if not workspace.is_new:
                left = resuming.unfinished(output, recipe, job.resume, plan.device)
            if not (left or workspace.is_new):
                workspace.reset()
        # A streamed image of one tile has nothing that a journal could keep.
        is_whole = slot is not None and left is None and plan.tiles == 1
        is_held = is_whole and job.holds_tiles
        folder = Held(str(output.shown)) if is_held else workspace.array
        files = output_format.files(folder)
        journal = Journal(workspace, files, recipe.input, recipe.why_not_resumable, is_whole)
        journal.has_work = left is not None
        stack.push(lambda _, error, __: _abandon(output, journal, error) if error else None)
        record = recipe.record(output.folder, plan.device, plan._resources.description)
        with output.wrap_errors():
            record = _begin(output, journal, record | ({"job": slot.job} if slot else {}), left)
        writer = Writer(files, workspace.scratch)
        runner = stack.enter_context(Runner(plan, client, monitor, writer))
        with wrap_errors(StoreError, "write", output.shown):
            files.folder.make(workspace.array)
        journal.start()
        derivations = list(output_format.derivations(folder))
        # The journal does not cover the levels, so a job that reuses tiles makes them afterwards.
        made = 0 if journal.done.boxes() else plan._main.setting.levels
        levels.planned(plan, derivations[made:])  # if they do not fit, say so before any work
        monitor.passes.total["levels"] = levels.pixels_read(derivations[made:])
        if isinstance(output_format, FileFormat):
            monitor.passes.total["file"] = output_format.staged_pixels
        runner.earlier.known = known = FoundValues(recipe.graph, journal)
        if any(each.pass_.store for each in plan._earlier.values()):
            runner.earlier.storage = WorkspaceStorage(workspace, journal)
        main, histories = iteration.run_earlier_passes(
            runner, Checkpoints(plan, workspace, journal)
        )
        made = _main_pass(runner, main, writer, journal, workspace, derivations[:made])
        runner.earlier.check()
        if plan._loops:
            record |= {"sweeps": list(map(len, histories))}
            record |= {"converged": _has_converged(plan, histories)}
        if found := found_values.stated(recipe.graph, known.found):
            record |= {"found": found}
        record |= {"files": journal.finish(), "tile": list(plan.tile)}
        record |= stated_counts(journal.counts)
        record |= {
            "finished": provenance.now(),
            "input": record["input"] | {"files": journal.stamp},
        }
        if output_format.format or output.folder.is_remote:  # much is left that can fail
            journal.note_all()
        levels.derive(runner, workspace, derivations[made:])
        if slot:
            slot.check()
        if isinstance(output_format, FileFormat):
            finishing.as_file(output, output_format, files, record, monitor)
        else:
            assert isinstance(output_format, ZarrArray)
            finishing.copy_members(workspace, output_format.copies())
            documents = functools.partial(output_format.documents, workspace.array)
            finishing.publish(
                output,
                record,
                lambda stated: {**recipe.files, **documents(stated)},
                output_format.key,
            )

    return Report(
        output=str(output.shown),
        shape=plan.shape,
        dtype=plan.dtype.name,
        device=plan.device,
        workers=plan._resources.workers,
        tiles=monitor.tiles,
        seconds=monitor.seconds,
        clipped=journal.counts.clipped,
        nans=journal.counts.nans,
        moved=journal.counts.moved,
        route=plan.route,
        decodes=monitor.decodes,
        out_of_gpu_memory=monitor.splits > 0,
        stage_seconds=monitor.usage.stage_seconds,
        resumed=monitor.resumed,
        nodata=nodata if nodata is None or math.isfinite(nodata) else str(nodata),
        dropped=output_format.dropped,
        bytes_per_second=monitor.progress.bytes_per_second,
        worker_seconds=monitor.usage.worker_seconds,
        gpu_memory=monitor.usage.gpu_memory,
        bottleneck=monitor.bottleneck,
        codecs=monitor.usage.codecs,
        sweeps=sum(map(len, histories)),
        changes=tuple(change for history in histories for change in history),
        converged=record.get("converged"),
        found=tuple(record.get("found", ())),
    )


def _main_pass(
    runner: Runner,
    plan: PassPlan,
    writer: Writer,
    journal: Journal,
    workspace: Workspace,
    derivations: list[Derivation],
) -> int:
    """Write the remaining tiles with these pyramid levels, and return how many it did write."""
    setting = dataclasses.replace(plan.setting, levels=min(plan.setting.levels, len(derivations)))
    for box in journal.done.boxes():
        runner.monitor.keep(box)
    writers = [writer, *levels.writers(workspace, derivations[: setting.levels])]
    plan = dataclasses.replace(plan, setting=setting)
    return runner.run_pass(plan, journal.add, writers=writers, done=journal.done).setting.levels


def _check_not_filtered_twice(job: Saving) -> None:
    """Refuse an input that may already hold this job's result.

    A lazy array may read from the output's path. If an earlier run was interrupted while replacing
    that output, this job has just completed the replacement.
    """
    are_arrays = (isinstance(each.pixels, np.ndarray) for each in inputs(job.recipe.graph))
    is_opaque = job.recipe.why_not_resumable and not all(are_arrays)
    if is_opaque and job.output.workspace.has_finished_swap:
        raise OutputExistsError(
            f"An earlier job was stopped while it replaced {job.output.shown}. Its result is now "
            "complete and in place. This job was not started, because an input that reads from "
            "there would be filtered twice. To replace that result, save again."
        )


def _has_converged(plan: Plan, histories: list[list[float]]) -> bool | None:
    tols = zip((loop.sweeps.tol for loop in plan._loops), histories, strict=True)
    met = [bool(history) and history[-1] <= tol for tol, history in tols if tol is not None]
    return all(met) if met else None


def _begin(
    output: Output, journal: Journal, record: Record, left: resuming.Unfinished | None
) -> Record:
    """Store a new job's record, or restore the tiles, id and start time of a resumed job."""
    workspace = output.workspace
    workspace.begin()
    if left is None:
        # In an object store, only the record shows that chunks in the output's place are a job's.
        if output.folder.is_remote or not journal.is_whole:
            retry(workspace.folder.write, RECORD, json.dumps(record).encode())
        return record
    workspace.array.remove(zarr_metadata.OPENING)
    journal.take_up(left.inputs)
    return record | {key: left.record[key] for key in ("job", "started")}


def _abandon(output: Output, journal: Journal, error: BaseException) -> None:
    """Stop a failed job. Keep its work if it can be resumed, and delete partial work if not."""
    workspace = output.workspace
    with contextlib.suppress(Exception):  # the store itself may be the cause of the error
        workspace.check_claim()
        workspace.end()
    journal.abandon(error)
    if journal.has_work and not isinstance(error, DivergedError):
        error.add_note(RESUMABLE)
    elif not workspace.is_complete:
        with contextlib.suppress(Exception):
            workspace.check_claim()
            workspace.clear()

"""Run a job that saves one image, from claiming the output to publishing the result."""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.clusters.workers import current_client
from pipeline.diagnostics import dashboard
from pipeline.diagnostics.meter import STAGES
from pipeline.diagnostics.progress import OnProgress
from pipeline.diagnostics.report import Report
from pipeline.errors import DivergedError, OutputExistsError, StoreError
from pipeline.execution import iteration
from pipeline.execution.planning import RunOptions, plan_for
from pipeline.execution.runner import Runner
from pipeline.formats import OutputFormat, Source
from pipeline.formats.output_format import FileFormat, ZarrArray
from pipeline.formats.pyramids import Derivation
from pipeline.graph import Node
from pipeline.outputs import finishing, levels, provenance, resuming
from pipeline.outputs.checkpoints import Checkpoints
from pipeline.outputs.journal import Journal, stated_counts
from pipeline.outputs.provenance import Recipe, Record
from pipeline.plan import Level, PassPlan, Plan, Target
from pipeline.storage import Disk, Output, Writer, zarr_metadata
from pipeline.storage.faults import retry, wrap_errors
from pipeline.storage.workspaces import RECORD, Workspace

# This note is added to any exception that ends a job whose finished tiles are kept.
RESUMABLE = "The finished tiles are kept. To go on, save again with resume=True."


def skipped(output: Output, record: Record, *, tidy: bool = True) -> Report:
    """Return the report for a job that is skipped because its output is already complete."""
    if tidy:
        resuming.tidy(output, record)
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
    )


def plan_save(graph: Node, output_format: OutputFormat, client: Any, options: RunOptions) -> Plan:
    """Plan the job that saves a graph made by `finished`. The output's path has no effect."""
    layout, nowhere = output_format.layout, Disk(Path("output"))
    encoder_bytes = layout.encoder_bytes(graph.spec.dtype)
    compressor = output_format.files(nowhere).compressor
    target = Target(layout.chunks, layout.unit, compressor, encoder_bytes)

    def as_levels(root: Node) -> tuple[Level, ...]:
        if (first := next(derivations := output_format.derivations(nowhere), None)) is None:
            return ()
        every = itertools.chain([first], derivations)
        return levels.as_levels(root, levels.following(output_format.files(nowhere), every))

    return plan_for(graph, client, options, target, as_levels, output_format.dropped)


@dataclass(frozen=True, eq=False)
class Saving:
    """The job that saves one image."""

    recipe: Recipe
    output: Output
    resume: bool
    options: RunOptions

    @property
    def output_format(self) -> OutputFormat:
        return self.recipe.output_format

    def plan(self) -> Plan:
        return plan_save(self.recipe.graph, self.output_format, current_client(), self.options)

    def check(self, *, dry_run: bool = False) -> Report | None:
        """Run the checks that need no cluster. Return a report if the output is complete."""
        if not dry_run:
            self.output.finish_swap()
        if record := resuming.examine(self.output, self.recipe, self.resume):
            return skipped(self.output, record, tidy=not dry_run)
        if not dry_run:
            resuming.check_unfinished(self.output, self.recipe, self.resume)
        return None

    def run(self, client: Any, on_progress: OnProgress | None) -> Report:
        self.output.finish_swap()
        if record := resuming.examine(self.output, self.recipe, self.resume):
            return skipped(self.output, record)
        return _save(self, self.plan(), client, on_progress)


def _save(job: Saving, plan: Plan, client: Any, on_progress: OnProgress | None) -> Report:
    recipe, output_format, output = job.recipe, job.output_format, job.output
    workspace, nodata = output.workspace, output_format.result.nodata
    with contextlib.ExitStack() as stack:
        monitor = stack.enter_context(dashboard.watching(plan, str(output.shown), client))
        with output.wrap_errors():
            stack.enter_context(output.claimed())
            _check_not_filtered_twice(job, recipe.source)
            left = resuming.unfinished(output, recipe, job.resume, plan.device)
            if left is None:
                workspace.reset()
        files = output_format.files(workspace.array)
        journal = Journal(workspace, files, recipe.input, recipe.why_not_resumable)
        journal.has_work = left is not None
        stack.push(lambda _, error, __: _abandon(output, journal, error) if error else None)
        record = recipe.record(output.folder, plan.device, plan._resources.description)
        with output.wrap_errors():
            record = _begin(output, journal, record, left)
        writer = Writer(files, workspace.scratch)
        runner = stack.enter_context(Runner(plan, client, monitor, on_progress, writer))
        with wrap_errors(StoreError, "write", output.shown):
            files.folder.make(workspace.array)
        journal.start()
        main, histories = iteration.run_earlier_passes(
            runner, Checkpoints(plan, workspace, journal)
        )
        derivations = list(output_format.derivations(workspace.array))
        made = _main_pass(runner, main, writer, journal, workspace, derivations)
        if plan._loops:
            record |= {"sweeps": list(map(len, histories))}
            record |= {"converged": _has_converged(plan, histories)}
        record |= {"files": journal.finish(), "tile": list(plan.tile)}
        record |= stated_counts(journal.counts)
        record |= {
            "finished": provenance.now(),
            "input": record["input"] | {"files": journal.stamp},
        }
        if output_format.format or output.folder.is_remote:  # much is left that can fail
            journal.note_all()
        if isinstance(output_format, FileFormat):
            finishing.as_file(output, output_format, files, record)
        else:
            assert isinstance(output_format, ZarrArray)
            levels.derive(runner, workspace, derivations[made:])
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
        stage_seconds={name: monitor.sums[name] for name in STAGES},
        resumed=monitor.resumed,
        nodata=nodata if nodata is None or math.isfinite(nodata) else str(nodata),
        dropped=output_format.dropped,
        bytes_per_second=monitor.bytes_per_second,
        worker_seconds=monitor.worker_seconds,
        gpu_memory=monitor.gpu_memory,
        bottleneck=monitor.bottleneck,
        codecs=monitor.codecs,
        sweeps=sum(map(len, histories)),
        changes=tuple(change for history in histories for change in history),
        converged=record.get("converged"),
    )


def _main_pass(
    runner: Runner,
    plan: PassPlan,
    writer: Writer,
    journal: Journal,
    workspace: Workspace,
    derivations: list[Derivation],
) -> int:
    """Write the remaining tiles, and return how many pyramid levels were written with them.

    The journal does not cover the levels, so a job that reuses tiles makes them in later passes.
    """
    if kept := journal.done.boxes():
        plan = dataclasses.replace(plan, setting=dataclasses.replace(plan.setting, levels=0))
    for box in kept:
        runner.monitor.keep(box)
    writers = [writer, *levels.writers(workspace, derivations[: plan.setting.levels])]
    return runner.run_pass(plan, journal.add, writers=writers, done=journal.done).setting.levels


def _check_not_filtered_twice(job: Saving, source: Source) -> None:
    """Refuse an input that may already hold this job's result.

    A lazy array may read from the output's path. If an earlier run was interrupted while replacing
    that output, this job has just completed the replacement.
    """
    is_opaque = job.recipe.why_not_resumable and not isinstance(source.pixels, np.ndarray)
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

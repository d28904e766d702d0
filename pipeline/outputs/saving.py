"""A job that writes an output, from its claim to the finished image."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.core.chain import Chain
from pipeline.diagnostics import dashboard
from pipeline.diagnostics.meter import STAGES
from pipeline.diagnostics.progress import OnProgress
from pipeline.diagnostics.report import Report
from pipeline.errors import DivergedError, OutputExistsError, StoreError
from pipeline.execution import execute, iteration
from pipeline.execution.iteration.states import Checkpoints
from pipeline.execution.work import Work
from pipeline.formats import OutputFormat, Source
from pipeline.formats.output_format import FileFormat, ZarrArray
from pipeline.outputs import finishing, provenance, resuming
from pipeline.outputs.journal import Journal, stated_counts
from pipeline.outputs.provenance import Recipe, Record
from pipeline.plan import Plan
from pipeline.storage import Output, Writer, zarr_metadata
from pipeline.storage.faults import retry, wrap_errors
from pipeline.storage.workspaces import RECORD

# A note on whatever ends a job whose work is kept.
RESUMABLE = "The finished tiles are kept. To go on, save again with resume=True."


def skipped(output: Output, record: Record, *, tidy: bool = True) -> Report:
    """For an output that is found finished."""
    if tidy:
        resuming.tidy(output, record)
    return Report(
        output=str(output.shown),
        shape=tuple(record["input"]["shape"]),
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


@dataclass(frozen=True, eq=False)
class Saving:
    recipe: Recipe
    output_format: OutputFormat
    chain: Chain
    output: Output
    resume: bool
    prepare: Callable[[], tuple[Source, Plan]]  # for the current cluster

    def plan(self) -> Plan:
        return self.prepare()[1]

    def check(self, *, dry_run: bool = False) -> Report | None:
        """Refuses what it can without a cluster. Gives a report if there is nothing left to do."""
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
        return _save(self, *self.prepare(), client, on_progress)


def _save(
    job: Saving, source: Source, plan: Plan, client: Any, on_progress: OnProgress | None
) -> Report:
    recipe, output_format, output = job.recipe, job.output_format, job.output
    workspace, resume = output.workspace, job.resume
    with contextlib.ExitStack() as stack:
        watch = stack.enter_context(dashboard.watching(plan, str(output.shown), client))
        with output.wrap_errors():
            stack.enter_context(output.claimed())
            _check_not_filtered_twice(job, source)
            left = resuming.unfinished(output, recipe, resume, plan.device)
            if left is None:
                workspace.reset()
        files, nodata = output_format.files(workspace.array), output_format.result.nodata
        ledger = Journal(workspace, files, job.chain, source, recipe.why_not_resumable)
        ledger.has_work = left is not None
        stack.push(lambda _, error, __: _abandon(output, ledger, error) if error else None)
        record = recipe.record(output.folder, plan.device, plan._problem.resources.description)
        with output.wrap_errors():
            record = _begin(output, ledger, record, left)
        work = Work.of(plan, source.reader, Writer(files, workspace.scratch))
        execute.admit(plan, work, client)
        with wrap_errors(StoreError, "write", output.shown):
            files.folder.make(workspace.array)
        ledger.start()
        histories: list[list[float]] = []
        if plan._legs:
            states = Checkpoints(plan, workspace, ledger)
            source, histories = iteration.run(source, plan, client, states, watch, on_progress)
            work = dataclasses.replace(work, reader=source.reader)
            record |= {"sweeps": list(map(len, histories))}
            record |= {"converged": _has_converged(plan, histories)}
        gave_up_overlap = execute.run(
            source, plan, work, client, ledger.add, watch, on_progress, done=ledger.done
        )
        record |= {
            "files": ledger.finish(),
            "tile": list(plan.tile),
        }
        record |= stated_counts(ledger.counts)
        record |= {"finished": provenance.now(), "input": record["input"] | {"files": ledger.stamp}}
        if output_format.format:
            ledger.note_all()
        if isinstance(output_format, FileFormat):
            finishing.as_file(output, output_format, files, record)
        else:
            assert isinstance(output_format, ZarrArray)
            finishing.add_members(workspace, output_format, plan, client)
            finishing.publish(
                output,
                record,
                lambda record: {**recipe.files, **output_format.documents(workspace.array, record)},
                output_format.key,
            )

    return Report(
        output=str(output.shown),
        shape=plan.shape,
        dtype=plan.dtype.name,
        device=plan.device,
        workers=plan._problem.resources.workers,
        tiles=watch.tiles,
        seconds=watch.seconds,
        clipped=ledger.counts.clipped,
        nans=ledger.counts.nans,
        moved=ledger.counts.moved,
        route=plan.route,
        decodes=watch.decodes,
        out_of_gpu_memory=gave_up_overlap or watch.splits > 0,
        stage_seconds={name: watch.sums[name] for name in STAGES},
        resumed=watch.resumed,
        nodata=nodata if nodata is None or math.isfinite(nodata) else str(nodata),
        dropped=output_format.dropped,
        bytes_per_second=watch.bytes_per_second,
        worker_seconds=watch.worker_seconds,
        gpu_memory=watch.gpu_memory,
        bottleneck=watch.bottleneck,
        sweeps=sum(map(len, histories)),
        changes=tuple(change for history in histories for change in history),
        converged=record.get("converged"),
    )


def _check_not_filtered_twice(job: Saving, source: Source) -> None:
    """A lazy array may read the output, which an interrupted run of this job has just replaced."""
    is_opaque = job.recipe.why_not_resumable and not isinstance(source.pixels, np.ndarray)
    if is_opaque and job.output.workspace.has_finished_swap:
        raise OutputExistsError(
            f"An earlier job was stopped while it replaced {job.output.shown}. Its result is now "
            "complete and in place. This job was not started, because an input that reads from "
            "there would be filtered twice. To replace that result, save again."
        )


def _has_converged(plan: Plan, histories: list[list[float]]) -> bool | None:
    tols = zip((leg.sweeps.tol for leg in plan._legs), histories, strict=True)
    met = [bool(history) and history[-1] <= tol for tol, history in tols if tol is not None]
    return all(met) if met else None


def _begin(
    output: Output, ledger: Journal, record: Record, left: resuming.Unfinished | None
) -> Record:
    workspace = output.workspace
    workspace.begin()
    if left is None:
        retry(workspace.folder.write, RECORD, json.dumps(record).encode())
        return record
    workspace.array.remove(zarr_metadata.OPENING)
    ledger.take_up(left.inputs)
    return record | {key: left.record[key] for key in ("job", "started")}


def _abandon(output: Output, ledger: Journal, error: BaseException) -> None:
    workspace = output.workspace
    with contextlib.suppress(Exception):  # the store may be what failed
        workspace.check_claim()
        workspace.end()
    ledger.abandon(error)
    if ledger.has_work and not isinstance(error, DivergedError):
        error.add_note(RESUMABLE)
    elif not workspace.is_complete:
        with contextlib.suppress(Exception):
            workspace.check_claim()
            workspace.clear()

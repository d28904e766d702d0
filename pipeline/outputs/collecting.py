"""Save a plate or a series. Each image is saved by its own job, inside the unfinished output."""

import contextlib
import dataclasses
import json
import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pipeline.diagnostics.bottleneck import bottleneck
from pipeline.diagnostics.meter import STAGES
from pipeline.diagnostics.progress import OnProgress
from pipeline.diagnostics.report import Report
from pipeline.errors import DivergedError, PipelineError
from pipeline.formats import ome_zarr_members
from pipeline.formats.ome_xml import Changes
from pipeline.formats.plates import Collection
from pipeline.outputs import finishing, provenance, resuming
from pipeline.outputs.provenance import Recipe, Record
from pipeline.outputs.saving import RESUMABLE, Saving, skipped
from pipeline.plan import Plan
from pipeline.storage import Output, zarr_metadata
from pipeline.storage.faults import retry
from pipeline.storage.workspaces import RECORD


@dataclass(frozen=True, eq=False)
class Collecting:
    collection: Collection
    saving: Callable[[str, Output], Saving]  # makes the job for the image at a given path
    output: Output
    resume: bool

    def plan(self) -> Plan:
        plan, count = self._jobs[0].plan(), len(self._jobs)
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
        return None

    def run(self, client: Any, on_progress: OnProgress | None) -> Report:
        self.output.finish_swap()
        if record := self._examine():
            return skipped(self.output, record)
        started, plan, output = time.perf_counter(), self.plan(), self.output
        workspace, first = output.workspace, self._jobs[0].output_format
        results = [job.output_format.result for job in self._jobs]
        changes = Changes.of(results)
        members = ome_zarr_members.of_collection(self.collection, first.layout.zarr_format, changes)
        with contextlib.ExitStack() as stack:
            with output.wrap_errors():
                stack.enter_context(output.claimed())
                record = self._begin(plan)
            try:
                reports = self._run_each(plan, client, on_progress)
                finishing.copy_members(workspace, members.copies())
                report = self._total(plan, reports, time.perf_counter() - started, members.dropped)
                record |= {
                    "finished": provenance.now(),
                    "clipped": report.clipped,
                    "nans": report.nans,
                    "moved": report.moved,
                }
                root, others = (
                    self.collection.groups[""],
                    {**self._recipe.files, **members.documents},
                )
                finishing.publish(
                    output,
                    record,
                    lambda record: others | root.documents(first.layout.zarr_format, record),
                    None,
                )
            except BaseException as error:
                is_lost = isinstance(error, DivergedError) or self._recipe.why_not_resumable
                notes = [n for n in getattr(error, "__notes__", ()) if n != RESUMABLE]
                error.__notes__ = notes + [RESUMABLE] * (not is_lost)
                raise
        return report

    @cached_property
    def _jobs(self) -> list[Saving]:
        return [self.saving(path, self._place(path)) for path in self.collection.images]

    def _place(self, path: str) -> Output:
        """Return the output for one image. It is overwritten if its input has changed."""
        return Output(self.output.workspace.array / path, (), overwrite=True, kind="ome-zarr")

    @cached_property
    def _recipe(self) -> Recipe:
        """The recipe of the collection, which is derived from that of its first image."""
        return self._jobs[0].recipe.of_collection(self.collection)

    def _examine(self) -> Record | None:
        def is_current() -> bool:
            for path, job in zip(self.collection.images, self._jobs, strict=True):
                place = Output(self.output.folder / path, (), overwrite=False, kind="ome-zarr")
                try:
                    if not resuming.examine(place, job.recipe, resume=True):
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

    def _run_each(self, plan: Plan, client: Any, on_progress: OnProgress | None) -> list[Report]:
        """Run each image's job. They may run concurrently if none is larger than the first."""
        sizes = [math.prod(job.output_format.result.shape) for job in self._jobs]
        done, total, progress_lock, stopped = (
            [0] * len(sizes),
            sum(sizes),
            threading.Lock(),
            threading.Event(),
        )
        reported = 0

        def run(number: int) -> Report:
            def progress(part: int, whole: int) -> None:
                nonlocal reported
                pixels = part * sizes[number] // max(whole, 1)
                with progress_lock:
                    if stopped.is_set():
                        raise KeyboardInterrupt
                    reported, done[number] = reported + pixels - done[number], pixels
                    if on_progress:
                        on_progress(reported, total)

            # The workspace chooses its folder only once it is claimed, so look up the path again.
            place = self._place(self.collection.images[number])
            report = dataclasses.replace(self._jobs[number], output=place).run(client, progress)
            if done[number] < sizes[number]:
                progress(sizes[number], sizes[number])
            return report

        width = plan._at_once() if max(sizes) <= sizes[0] else 1
        if width == 1:
            return list(map(run, range(len(sizes))))
        with futures.ThreadPoolExecutor(width, "pipeline-image") as pool:
            started = [pool.submit(run, number) for number in range(len(sizes))]
            try:
                for each in futures.as_completed(started):
                    each.result()
            except BaseException:
                stopped.set()
                pool.shutdown(cancel_futures=True)
                raise
        return [each.result() for each in started]

    def _total(
        self, plan: Plan, reports: list[Report], seconds: float, dropped: list[str]
    ) -> Report:
        sizes = [math.prod(each.shape) for each in reports]
        ran = next((each for each in reports if each.workers), reports[0])
        kinds = [kind for job in self._jobs for kind in job.output_format.dropped] + dropped
        stages = {stage: sum(each.stage_seconds[stage] for each in reports) for stage in STAGES}
        workers: defaultdict[str, dict[str, float]] = defaultdict(lambda: dict.fromkeys(STAGES, 0))
        on_gpus, longest = Counter[str](), max(reports, key=lambda each: each.sweeps)
        for each in reports:
            on_gpus |= Counter(each.gpu_memory)
            for name, own in each.worker_seconds.items():
                workers[name] = {stage: workers[name][stage] + own[stage] for stage in STAGES}
        return dataclasses.replace(
            ran,
            output=str(self.output.shown),
            shape=reports[0].shape,
            workers=max(ran.workers, 1),
            tiles=sum(each.tiles for each in reports),
            seconds=seconds,
            clipped=sum(each.clipped for each in reports),
            nans=sum(each.nans for each in reports),
            moved=sum(each.moved for each in reports),
            out_of_gpu_memory=any(each.out_of_gpu_memory for each in reports),
            stage_seconds=stages,
            bytes_per_second=sum(each.bytes_per_second * each.seconds for each in reports)
            / seconds,
            worker_seconds=dict(workers),
            gpu_memory=dict(on_gpus),
            bottleneck=bottleneck(plan, stages, seconds),
            resumed=sum(r.resumed * n for r, n in zip(reports, sizes, strict=True))
            / max(sum(sizes), 1),
            images=len(reports),
            sweeps=longest.sweeps,
            changes=longest.changes,
            converged=longest.converged and all(each.converged is not False for each in reports),
            dropped=tuple(dict.fromkeys(kinds)),
        )

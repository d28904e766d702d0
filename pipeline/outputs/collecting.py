"""A job on every image of a plate or a series. The images are saved as a stream."""

import abc
import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from pipeline.diagnostics import dashboard
from pipeline.diagnostics.batch_monitor import BatchMonitor
from pipeline.diagnostics.bottleneck import bottleneck
from pipeline.diagnostics.progress import Progress
from pipeline.diagnostics.report import Report
from pipeline.diagnostics.watch import Audience, reason
from pipeline.errors import RESUMABLE, DivergedError, RunError
from pipeline.execution.planning import resources_for
from pipeline.formats.tiff.ome_xml import Changes
from pipeline.formats.zarr.plates import Collection, member_source
from pipeline.graph import Node, OpenOptions, Program, Read, opened, origin, program
from pipeline.outputs.function_digest import Identified
from pipeline.outputs.orders import Order, Result
from pipeline.outputs.provenance import Record
from pipeline.outputs.saving import SMALL, SaveOptions, Saving
from pipeline.outputs.streaming import ManyImages
from pipeline.plan import Plan
from pipeline.steps import Map, Step
from pipeline.storage import Folder, Output
from pipeline.util.text import plural

_COUNTS = "clipped", "nans", "moved"


class _Summary(NamedTuple):
    """What the collection's own metadata and report take from one of its images."""

    changes: Changes
    dropped: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Member(Order):
    """The order to save one image."""

    collection: Folder
    path: str  # of the input within `collection`
    input: Folder
    output: Folder
    open_options: OpenOptions
    steps: tuple[Step, ...]
    others: Mapping[str, Read]  # the further inputs, which all the images share
    options: SaveOptions

    def seen_from(self, directory: Path) -> Self:
        folder = self.collection.absolute(directory)
        return dataclasses.replace(self, collection=folder, input=folder / self.path)

    def opened(self) -> Saving:
        source = opened(member_source(self.collection, self.path), self.open_options)
        graph = program.run(self.steps, source, self.others)
        return Saving.of(graph, self._output_for(graph), self.options)

    @abc.abstractmethod
    def _output_for(self, graph: Node) -> Output: ...

    def summary(self, job: Saving) -> _Summary:
        return _Summary(Changes.of(job.output_format.result), job.output_format.dropped)


@dataclass(frozen=True, eq=False)
class Collecting(abc.ABC):
    """A subclass decides where the results go: into a new collection, or beside the images."""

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

    @abc.abstractmethod
    def check(self, *, dry_run: bool = False) -> Report | None:
        """Run the checks that need no cluster. Return a report if the output is complete."""

    @abc.abstractmethod
    def run(self, client: Any, audience: Audience) -> Report: ...

    @abc.abstractmethod
    def _member(self, path: str) -> Member: ...

    def _member_fields(self, path: str, output: Folder) -> dict[str, Any]:
        return {
            "collection": self.collection.root,
            "path": self.collection.key(path),
            "input": self.collection.place(path),
            "output": output,
            "open_options": origin(self.graph).options,
            "steps": self._steps,
            "others": self._program.others,
            "options": self.options,
        }

    @contextlib.contextmanager
    def _watched(self, client: Any, audience: Audience) -> Iterator[BatchMonitor]:
        plan = self.plan()
        names = str(self.output.shown), str(self.collection.folder), self.collection.images
        monitor = BatchMonitor(*names, plan._steps, _in_pixels(audience, self.collection))
        for number, size in enumerate(self._sizes):
            monitor.learn(number, size)
        with dashboard.watching(monitor, client, plan._name):
            yield monitor

    @contextlib.contextmanager
    def _noting_if_resumable(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            is_lost = isinstance(error, DivergedError) or self._first.recipe.why_not_resumable
            notes = [n for n in getattr(error, "__notes__", ()) if n != RESUMABLE]
            error.__notes__ = notes + [RESUMABLE] * (not is_lost)
            raise

    def _save_images(self, client: Any, monitor: BatchMonitor) -> list[Result]:
        """Save every image that can be saved, and then raise the error of the first that failed."""
        results, images = list[Result](), self.collection.images
        orders = dict[int, Order](enumerate(map(self._member, images)))
        resources = resources_for(client, self.options.run, every_gpu=True)
        ManyImages(orders, client, monitor, results.append).run(resources, self.plan()._name)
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

    @cached_property
    def _program(self) -> Program:
        return Program.of(self.graph)

    @cached_property
    def _steps(self) -> tuple[Step, ...]:
        return tuple(_identified(s) if isinstance(s, Map) else s for s in self._program.steps)

    @cached_property
    def _first(self) -> Saving:
        return self._member(self.collection.images[0]).opened()

    @staticmethod
    def _counts(reports: Sequence[Report]) -> Record:
        return {name: sum(getattr(each, name) for each in reports) for name in _COUNTS}

    def _total(self, results: Sequence[Result], monitor: BatchMonitor) -> Report:
        reports = [each.report for each in results if each.report]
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
            dropped=tuple(dict.fromkeys(kind for each in results for kind in each.summary.dropped)),
            **self._counts(reports),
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

"""From a job's finished array to its output in place: smaller levels, copies and metadata."""

import functools
import itertools
import math
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

from pipeline.core.geometry import Box, cells, grown, whole
from pipeline.errors import PipelineError, ReadError, StoreError, brief
from pipeline.execution import crews, execute, helpers
from pipeline.formats.output_format import Copy, FileFormat
from pipeline.formats.pyramids import Derivation
from pipeline.outputs.provenance import Record
from pipeline.plan import Plan, Resources
from pipeline.storage import Folder, Output, Writer, contents, waiting
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.faults import retry, wrap_errors
from pipeline.storage.workspaces import Workspace

_TASK_BYTES = 2**27
_TASKS_FOR_A_WORKER = 2


class Members(Protocol):
    def derivations(self, folder: Folder) -> Iterable[Derivation]: ...

    def copies(self) -> Iterable[Copy]: ...


def add_members(workspace: Workspace, members: Members, plan: Plan, client: Any) -> None:
    """They are made anew after a resume."""
    with execute.as_run_error():
        for derivation in members.derivations(workspace.array):
            folder = derivation.files.folder
            with wrap_errors(StoreError, "write", folder):
                folder.make(workspace.array)
                folder.remove([entry.key for entry in folder.entries()])
            _derive(derivation, workspace, plan._problem.resources, client)

    def copy(each: Copy) -> str | None:
        with wrap_errors(ReadError, "read", each.folder, each.key):
            data = retry(each.folder.read, each.key, each.most)
        if data is not None:
            with wrap_errors(StoreError, "write", workspace.array, each.target):
                retry(workspace.array.put, each.target, data, workspace.scratch)
        return None if data is None else each.target

    copied = waiting.for_each(copy, members.copies(), remote=workspace.array.is_remote)
    with wrap_errors(StoreError, "write in", workspace.array):
        workspace.array.settle(filter(None, copied))


def _derive(
    derivation: Derivation, workspace: Workspace, resources: Resources, client: Any
) -> None:
    files = derivation.files
    pixels = _TASK_BYTES // files.dtype.itemsize
    pixels = min(pixels, math.prod(files.shape) // resources.workers + 1)
    boxes = cells(whole(files.shape), grown(files.unit, files.shape, pixels))
    threads = max(min(resources.threads, resources.memory // derivation.thread_bytes), 1)
    job, writer = workspace.scratch.name, Writer(files, workspace.scratch)
    task = functools.partial(_make, derivation, writer, threads, job, helpers.depth())
    if client is None:
        for box in boxes:
            task(box)
        return
    where = {"workers": resources.names, "allow_other_workers": True}
    numbers = itertools.count()
    name = f"pyramid-{uuid.uuid4().hex}"
    running: deque[Any] = deque()
    try:
        for box in boxes:
            running.append(crews.submit(client, task, box, key=(name, next(numbers)), **where))
            if len(running) > _TASKS_FOR_A_WORKER * resources.workers:
                crews.result(client, running.popleft())
        while running:
            crews.result(client, running.popleft())
    except BaseException:
        crews.stop_on_workers(client, job)
        raise


def _make(
    derivation: Derivation, writer: Writer, threads: int, job: str, depth: int, box: Box
) -> None:
    def write(cell: Box) -> None:
        for each, chunk in tile.chunks(cell, derivation.pixels(cell)):
            tile.put(each, tile.encode(chunk))

    derivation.source.check()
    with writer.tile() as tile, helpers.Jobs(helpers.pool(None, threads, depth), job) as jobs:
        for cell in cells(box, derivation.files.chunks):
            jobs.start(write, cell)


def publish(
    output: Output,
    record: Record,
    documents: Callable[[Record], Mapping[str, bytes]],
    own: str | None,
) -> None:
    """Write the metadata that `documents` gives for a record, and put the output in its place.

    `own` is the key of the filtered array: empty for a plain array, and None for a plate or a
    series. The record of a group gains the list of its members.
    """
    workspace = output.workspace
    with wrap_errors(StoreError, "write", output.shown):
        files = documents(record)
        nested = {key: data for key, data in files.items() if "/" in key}
        if own != "":
            workspace.add(nested)
            members = contents.inventory(workspace.array, files, own)
            files = documents(record | {contents.MEMBERS: members})
        workspace.complete({key: data for key, data in files.items() if key not in nested})
    try:
        if output.workspace.array != output.folder:
            output.check()  # again: the job may have run for hours
        output.workspace.publish()
    except OSError as error:
        raise StoreError(
            f"The finished result is in {output.workspace.array}, but could not be put in its "
            f"place: {error if isinstance(error, PipelineError) else brief(error)}"
        ) from error


def as_file(output: Output, output_format: FileFormat, files: ChunkFiles, record: Record) -> None:
    temporary = output.workspace.scratch.temporary()
    try:
        with wrap_errors(StoreError, "write", output.shown):
            output_format.assemble(files, record, temporary)
            output.check()  # again: the job may have run for hours
            output.workspace.publish_file(temporary)
    finally:
        Path(temporary).unlink(missing_ok=True)

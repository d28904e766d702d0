"""Finish an output: copy its other members, write its metadata and move it into place."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from pipeline.diagnostics.monitor import Monitor
from pipeline.diagnostics.passes import Role
from pipeline.errors import PipelineError, ReadError, StoreError, brief
from pipeline.formats.output_format import Copy, FileFormat
from pipeline.outputs.provenance import Record
from pipeline.storage import Output, contents, waiting
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.faults import retry, wrap_errors
from pipeline.storage.workspaces import Workspace

_ASSEMBLING = 0.9  # the share of a file's progress that comes before it is synced or uploaded


def copy_members(workspace: Workspace, copies: Iterable[Copy]) -> None:
    """Copy the input files that go into the output unchanged. A resumed job copies them again."""

    def copy(each: Copy) -> str | None:
        with wrap_errors(ReadError, "read", each.folder, each.key):
            data = retry(each.folder.read, each.key, each.most)
        if data is not None:
            with wrap_errors(StoreError, "write", workspace.array, each.target):
                retry(workspace.array.put, each.target, data, workspace.scratch)
        return None if data is None else each.target

    copied = waiting.for_each(copy, copies, remote=workspace.array.is_remote)
    with wrap_errors(StoreError, "write in", workspace.array):
        workspace.array.settle(filter(None, copied))


def publish(
    output: Output,
    record: Record,
    documents: Callable[[Record], Mapping[str, bytes]],
    array_key: str | None,
) -> None:
    """Write the metadata that `documents` gives for a record, and put the output in its place.

    `array_key` is the key of the filtered array: empty for a plain array, and None for a plate or a
    series. For a group, `documents` is called twice. The members are found from the group's
    metadata, and their list is then added to the record, which that metadata contains.
    """
    workspace = output.workspace
    with wrap_errors(StoreError, "write", output.shown):
        files = documents(record)
        nested = {key: data for key, data in files.items() if "/" in key}
        if array_key != "":
            workspace.add(nested)
            members = contents.inventory(workspace.array, files, array_key)
            files = documents(record | {contents.MEMBERS: members})
        workspace.complete({key: data for key, data in files.items() if key not in nested})
    try:
        if output.workspace.array != output.folder:
            output.check(has_begun=True)  # again: the job may have run for hours
        output.workspace.publish()
    except OSError as error:
        raise StoreError(
            f"The finished result is in {output.workspace.array}, but could not be put in its "
            f"place: {error if isinstance(error, PipelineError) else brief(error)}"
        ) from error
    output.add_to_list()


def as_file(
    output: Output, output_format: FileFormat, files: ChunkFiles, record: Record, monitor: Monitor
) -> None:
    """Assemble a TIFF or PNG from the staged chunks, and move it into place."""

    def advance(pixels: int) -> None:
        monitor.advance(pixels * _ASSEMBLING)
        monitor.tell()

    monitor.begin(Role("file"))
    temporary = output.workspace.scratch.temporary()
    try:
        with wrap_errors(StoreError, "write", output.shown):
            output_format.assemble(files, record, temporary, advance)
            output.check(has_begun=True)  # again: the job may have run for hours
            output.workspace.publish_file(temporary)
    finally:
        Path(temporary).unlink(missing_ok=True)
    monitor.finish()

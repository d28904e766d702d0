"""Store the checkpoints of loops, so that an interrupted save can be resumed."""

import json
import uuid
from collections.abc import Sequence

from pipeline.core.spec import ImageSpec
from pipeline.errors import StoreError
from pipeline.execution.iteration.states import Histories, State, StateReader, States
from pipeline.formats import Source
from pipeline.formats.output_format import new_files
from pipeline.outputs.journal import Journal
from pipeline.plan import Plan
from pipeline.plan.rounds import state_chunks
from pipeline.storage import Writer, listing, output_layout
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.faults import retry, wrap_errors
from pipeline.storage.workspaces import STATE, Workspace

_HISTORIES = "changes.json"
_MOST_HISTORY_BYTES = 2**32


class Checkpoints(States):
    """Checkpoints in the workspace, each valid while its files and the input are unchanged."""

    are_stored = True

    def __init__(self, plan: Plan, workspace: Workspace, journal: Journal) -> None:
        self._loops = plan._loops
        self._workspace, self._journal = workspace, journal

    def _files(self, name: str, spec: ImageSpec) -> ChunkFiles:
        shape, axes, dtype = spec.shape, spec.axes, spec.dtype
        layout = output_layout(None, shape, axes, dtype, chunks=state_chunks(shape))
        return new_files(self._workspace.folder / name, shape, dtype, layout)

    def _digest(self, files: ChunkFiles) -> int:
        return retry(lambda: listing.Listing.of(files, stamped=False)).digest

    def latest(self) -> tuple[Source, Histories] | None:
        with wrap_errors(StoreError, "read", self._workspace.folder):
            for line in self._journal.states():
                name = line["state"]
                text = retry((self._workspace.folder / name).read, _HISTORIES, _MOST_HISTORY_BYTES)
                if text and len(text) == line["history"]:
                    histories = json.loads(text)
                    files = self._files(name, self._loops[len(histories) - 1].first.pass_.root.spec)
                    if f"{self._digest(files):x}" == line["wrote"]:
                        self._workspace.drop_states(but=name)
                        return Source(StateReader(files)), histories
            self._workspace.drop_states()
        return None

    def new(self, spec: ImageSpec) -> State:
        files = self._files(f"{STATE}{uuid.uuid4().hex}", spec)
        with wrap_errors(StoreError, "write in", self._workspace.folder):
            files.folder.make(self._workspace.folder)
        return State(writers=(Writer(files, self._workspace.scratch),))

    def keep(self, made: State, histories: Sequence[Sequence[float]]) -> Source:
        files, text = made.writers[0].files, json.dumps(histories).encode()
        # The first checkpoint is made from the input, and so is every one of a deconvolution.
        if len(histories) == 1 and not (histories[0] and self._loops[0].before):
            self._journal.check_read(made.with_gaps)
        with wrap_errors(StoreError, "write in", files.folder):
            if self._digest(files) != made.digest:
                raise ValueError("its files were changed while the job ran")
            retry(files.folder.write, _HISTORIES, text)
            self._workspace.folder.settle([files.folder.name])
            self._journal.note_state(
                {"state": files.folder.name, "wrote": f"{made.digest:x}", "history": len(text)}
            )
            self._workspace.drop_states(but=files.folder.name)
        return made.source()

"""Where an iterated image is between its passes: in this process's memory, or in checkpoints."""

import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field

from pipeline.backends import Counts
from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box, slices
from pipeline.errors import StoreError
from pipeline.execution.execute import empty_result
from pipeline.execution.work import TileResult
from pipeline.formats import Source
from pipeline.formats.output_format import new_files
from pipeline.outputs.journal import Journal
from pipeline.plan import Plan
from pipeline.plan.iteration import state_chunks
from pipeline.storage import Writer, listing, output_layout
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.faults import retry, wrap_errors
from pipeline.storage.reader import Wrapped
from pipeline.storage.workspaces import STATE, Workspace
from pipeline.storage.zarr_reader import ChunkReader

Histories = list[list[float]]  # for each leg so far, the largest change in each of its sweeps

_HISTORIES = "changes.json"
_MOST_HISTORY_BYTES = 2**32


@dataclass
class Made:
    """A state or a result, while its tiles come in. It has an array or a writer."""

    array: Array | None = None
    writer: Writer | None = None
    receipts: list[TileResult] = field(default_factory=list)  # those that tell of gaps in the input
    digest: int = 0
    counts: Counts = field(default_factory=Counts)

    def add(self, receipt: TileResult) -> None:
        self.digest = listing.total((self.digest, receipt.written))
        self.counts = Counts.total((self.counts, receipt.counts._replace(changes=())))
        self.receipts += [receipt] * bool(receipt.gaps)
        if receipt.pixels is not None:
            assert self.array is not None
            self.array[slices(receipt.box)] = receipt.pixels

    def source(self) -> Source:
        return Source(_StateReader(self.writer.files) if self.writer else self.array)


class States:
    """In memory."""

    are_stored = False

    def __init__(self, plan: Plan) -> None:
        self._plan = plan._legs[0].before

    def latest(self) -> tuple[Source, Histories] | None:
        """The one that an earlier run has left."""
        return None

    def new(self) -> Made:
        return Made(array=empty_result(self._plan))

    def keep(self, made: Made, histories: Sequence[Sequence[float]]) -> Source:
        """It is whole, and takes the place of all before it."""
        return made.source()


class Checkpoints(States):
    """In the job's folder. One counts for as long as its files and the input are as they were."""

    are_stored = True

    def __init__(self, plan: Plan, workspace: Workspace, ledger: Journal) -> None:
        super().__init__(plan)
        self._workspace, self._ledger = workspace, ledger

    def _files(self, name: str) -> ChunkFiles:
        shape, axes, dtype = self._plan.shape, self._plan.axes, self._plan.dtype
        layout = output_layout(None, shape, axes, dtype, chunks=state_chunks(shape))
        return new_files(self._workspace.folder / name, shape, dtype, layout)

    def _digest(self, files: ChunkFiles) -> int:
        return retry(lambda: listing.Listing(files, files.folder.entries(), stamped=False)).digest

    def latest(self) -> tuple[Source, Histories] | None:
        with wrap_errors(StoreError, "read", self._workspace.folder):
            for line in self._ledger.states():
                files = self._files(line["state"])
                text = retry(files.folder.read, _HISTORIES, _MOST_HISTORY_BYTES) or b""
                if len(text) == line["history"] and f"{self._digest(files):x}" == line["wrote"]:
                    self._workspace.drop_states(but=line["state"])
                    return Source(_StateReader(files)), json.loads(text)
            self._workspace.drop_states()
        return None

    def new(self) -> Made:
        files = self._files(f"{STATE}{uuid.uuid4().hex}")
        with wrap_errors(StoreError, "write in", self._workspace.folder):
            files.folder.make(self._workspace.folder)
        return Made(writer=Writer(files, self._workspace.scratch))

    def keep(self, made: Made, histories: Sequence[Sequence[float]]) -> Source:
        assert made.writer
        files, text = made.writer.files, json.dumps(histories).encode()
        if len(histories) == 1 and not histories[0]:  # it is the one that was made from the input
            self._ledger.check_read(made.receipts)
        with wrap_errors(StoreError, "write in", files.folder):
            if self._digest(files) != made.digest:
                raise ValueError("its files were changed while the job ran")
            retry(files.folder.write, _HISTORIES, text)
            self._workspace.folder.settle([files.folder.name])
            self._ledger.note_state(
                {"state": files.folder.name, "wrote": f"{made.digest:x}", "history": len(text)}
            )
            self._workspace.drop_states(but=files.folder.name)
        return made.source()


class _StateReader(Wrapped):
    """A chunk of zeros has no file, and that is no gap in the job's input."""

    def __init__(self, files: ChunkFiles) -> None:
        super().__init__(ChunkReader(files))
        self.folder = None

    def read(self, box: Box, out: Array, gaps: list[Box] | None = None) -> int:
        self.inner.read(box, out)
        return 0  # of the input's chunks

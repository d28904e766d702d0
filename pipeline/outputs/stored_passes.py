"""Keep the images between a save's passes in its workspace, so that a resumed job has them."""

from typing import Any

import numpy as np

from pipeline.core.dtypes import DType
from pipeline.core.geometry import Shape
from pipeline.diagnostics.meter import TileResult
from pipeline.errors import StoreError
from pipeline.execution.stored import (
    PassResult,
    StoredReader,
    TemporaryStorage,
    Written,
    results_files,
)
from pipeline.formats import Source
from pipeline.graph.objects.pieces import Results
from pipeline.outputs.journal import Journal, Line
from pipeline.plan.passes import Resources
from pipeline.plan.stand_ins import stored_files
from pipeline.storage import Folder, Writer
from pipeline.storage.faults import wrap_errors
from pipeline.storage.workspaces import Workspace


class WorkspaceStorage(TemporaryStorage):
    """A stored image is valid while its files and the input are unchanged."""

    def __init__(self, workspace: Workspace, journal: Journal) -> None:
        super().__init__()
        self._workspace, self._journal = workspace, journal
        self._lines = journal.stored()
        with wrap_errors(StoreError, "write in", self.folder):
            workspace.drop_stored(lambda name: name not in {e["folder"] for e in self._lines})

    @property
    def folder(self) -> Folder:
        return self._workspace.folder

    @property
    def scratch(self) -> Folder:
        return self._workspace.scratch

    def recall(self, name: str, shape: Shape, dtype: DType) -> PassResult | None:
        for line in (line for line in self._lines if line["stored"] == name):
            image = self._restored(line, shape, dtype)
            if all(each.is_intact for each in image.arrays):
                return image
            self.drop(image)
        return None

    def _restored(self, line: Line, shape: Shape, dtype: DType) -> PassResult:
        files = stored_files(self.folder / line["folder"], shape, dtype, tuple(line["chunks"]))
        every, results = [files], None
        if stated := line.get("results"):
            spans, values = np.array(stated["spans"]), np.empty(0, stated["dtype"])
            every += [results_files(files, int(spans.max()), values.dtype)] if spans.any() else []
            own = StoredReader(every[1]) if spans.any() else values
            results = Results(tuple(stated["cell"]), spans, own)
        digests = (int(each, 16) for each in line["wrote"])
        return PassResult(Source(StoredReader(files)), results, tuple(map(Written, every, digests)))

    def new(self, shape: Shape, dtype: DType, chunks: Shape) -> Writer:
        """Output tiles that were made from a lost image are made again, since this one may differ.

        That can happen after an FFT, whose rounding depends on the tiles.
        """
        self._journal.discard_tiles()
        return super().new(shape, dtype, chunks)

    def check_shared(self, client: Any, resources: Resources, writer: Writer) -> None:
        """The job has checked that for its output."""

    def keep(
        self, name: str, image: Written, results: Results | None, with_gaps: list[TileResult]
    ) -> PassResult:
        self._journal.check_read(with_gaps)
        stored, folder = super().keep(name, image, results, with_gaps), image.files.folder
        with wrap_errors(StoreError, "write in", folder):
            self.folder.settle([folder.name])
        line: Line = {"stored": name, "folder": folder.name, "chunks": image.files.chunks}
        if results:
            spans, dtype = results.spans.tolist(), results.values.dtype.name
            line["results"] = {"cell": results.cell, "spans": spans, "dtype": dtype}
        self._journal.note_state(line | {"wrote": [f"{e.digest:x}" for e in stored.arrays]})
        return stored

    def drop(self, image: PassResult) -> None:
        with wrap_errors(StoreError, "write in", self.folder):
            self._workspace.drop_stored(lambda name: name == image.arrays[0].files.folder.name)

    def close(self) -> None:
        """They go with the workspace, once the output is complete."""

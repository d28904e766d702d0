"""The images that one pass of a job leaves for later ones, and the folder that holds them."""

import atexit
import contextlib
import dataclasses
import functools
import shutil
import tempfile
import uuid
from typing import Any, NamedTuple

from pipeline.clusters.admission import Admission
from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import Box, Shape, pieces, slices, whole
from pipeline.diagnostics.meter import TileResult
from pipeline.errors import AccessError, StoreError
from pipeline.formats import Source
from pipeline.graph.objects.pieces import Results
from pipeline.plan.passes import Resources
from pipeline.plan.stand_ins import stored_files
from pipeline.storage import Disk, Folder, Writer, listing
from pipeline.storage.batches import Allocate, Encoded, new_bytes
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.chunk_reader import ChunkReader
from pipeline.storage.faults import retry, wrap_errors
from pipeline.storage.rows import has_data, to_rows
from pipeline.storage.workspaces import STORED
from pipeline.storage.writer import PERMIT

_RESULTS, _RESULTS_CHUNK, _RESULTS_BATCH = "results", 2**16, 2**22


class StoredReader(ChunkReader):
    """Its absent chunks are zeros, and no gaps in the job's input."""

    def __init__(self, files: ChunkFiles) -> None:
        super().__init__(files)
        self.folder = None

    def fetch(self, box: Box, gaps: list[Box] | None, allocate: Allocate = new_bytes) -> Encoded:
        return super().fetch(box, None, allocate)

    def absent(self, box: Box, gaps: list[Box] | None = None) -> bool:
        return False


class Written(NamedTuple):
    """An array of a stored image, with the digest of the files that it must have."""

    files: ChunkFiles
    digest: int

    @property
    def is_intact(self) -> bool:
        with wrap_errors(StoreError, "read", self.files.folder):
            found = retry(lambda: listing.Listing.of(self.files, stamped=False))
        return found.digest == self.digest


class PassResult(NamedTuple):
    """The image that an earlier pass has made."""

    source: Source
    results: Results | None = None  # what its pieces become
    arrays: tuple[Written, ...] = ()  # unless it is in memory

    def check(self) -> None:
        """A file that has gone would have been read as zeros."""
        for each in self.arrays:
            if not each.is_intact:
                raise StoreError(f"Files in {each.files.folder} were changed while the job ran.")


def results_files(image: ChunkFiles, count: int, dtype: DType) -> ChunkFiles:
    return stored_files(image.folder / _RESULTS, (count,), dtype, (min(count, _RESULTS_CHUNK),))


class TemporaryStorage:
    """Keeps them in a temporary folder, which is made when it is first needed."""

    def __init__(self, *, outlives_job: bool = False) -> None:
        self._outlives_job = outlives_job  # as it must for a Dask array

    @functools.cached_property
    def folder(self) -> Folder:
        with wrap_errors(StoreError, "write in", tempfile.gettempdir()):
            folder = Disk(tempfile.mkdtemp(prefix="halo-pipeline-"))
            (folder.path / "scratch").mkdir()
            folder.write(f"scratch/{PERMIT}", b"")
        if self._outlives_job:
            atexit.register(shutil.rmtree, str(folder), ignore_errors=True)
        return folder

    @property
    def scratch(self) -> Folder:
        return self.folder / "scratch"

    def recall(self, name: str, shape: Shape, dtype: DType) -> PassResult | None:
        """Return the image of this name, if an earlier run has left it."""
        return None

    def new(self, shape: Shape, dtype: DType, chunks: Shape) -> Writer:
        files = stored_files(self.folder / f"{STORED}{uuid.uuid4().hex}", shape, dtype, chunks)
        with wrap_errors(StoreError, "write in", self.folder):
            files.folder.make(self.folder)
        return Writer(files, self.scratch, is_temporary=True)

    def check_shared(self, client: Any, resources: Resources, writer: Writer) -> None:
        """Refuse a cluster whose workers cannot write in the folder."""
        try:
            if client is not None:
                Admission.of((), writer, resources).check(client, resources.names)
        except AccessError as error:
            raise AccessError(
                f"This job keeps an image in {self.folder} between its passes, but not all the "
                "workers can write there. Set TMPDIR to a folder that they share, or save the "
                "result first."
            ) from error

    def keep(
        self, name: str, image: Written, results: Results | None, with_gaps: list[TileResult]
    ) -> PassResult:
        """Take a complete image. `with_gaps` are the tiles that found input files absent."""
        arrays = [image]
        if results and len(values := results.values):
            arrays.append(
                self._write(results_files(image.files, len(values), values.dtype), values)
            )
            results = dataclasses.replace(results, values=StoredReader(arrays[-1].files))
        return PassResult(Source(StoredReader(image.files)), results, tuple(arrays))

    def _write(self, files: ChunkFiles, values: Array) -> Written:
        with wrap_errors(StoreError, "write in", files.folder):
            files.folder.make(self.folder)
        with Writer(files, self.scratch).tile() as writer:
            for box in pieces(whole(files.shape), (_RESULTS_BATCH,)):
                rows = to_rows(files, box, values[slices(box)])
                writer.put(box, writer.encode(rows, has_data(files, rows)))
        return Written(files, writer.digest)

    def drop(self, image: PassResult) -> None:
        shutil.rmtree(str(image.arrays[0].files.folder), ignore_errors=True)

    def close(self) -> None:
        if "folder" in vars(self) and not self._outlives_job:
            with contextlib.suppress(OSError):  # A late task then has nowhere to write.
                shutil.rmtree(str(self.scratch))
            shutil.rmtree(str(self.folder), ignore_errors=True)

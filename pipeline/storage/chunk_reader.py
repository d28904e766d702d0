"""Read an array's chunk files in batches: fetch the bytes, decode them, and place the pixels."""

import copy
import itertools
from collections.abc import Callable

import numpy as np

from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box, cells, folded, slices, within
from pipeline.core.regions import Region
from pipeline.errors import ReadError
from pipeline.storage import cpu_codecs
from pipeline.storage.batches import Allocate, Bytes, Encoded, Mask, new_bytes
from pipeline.storage.chunk_files import NO_CHUNK, ChunkFiles
from pipeline.storage.disk import Disk
from pipeline.storage.faults import wrap_errors
from pipeline.storage.fetching import Fetcher
from pipeline.storage.folders import File
from pipeline.storage.reader import Reader
from pipeline.storage.rows import from_rows, in_place


class ChunkReader(Reader):
    """Reads chunk files with the common codecs directly, without needing metadata files."""

    _fetcher: Fetcher | None = None

    def __init__(self, files: ChunkFiles) -> None:
        self.files, self.folder, self.name = files, files.folder, str(files.folder)
        self.shape, self.dtype, self.chunks = files.shape, files.dtype, files.chunks
        self.fill = 0 if files.fill is None else files.fill

    @property
    def batched_files(self) -> ChunkFiles | None:
        return self.files if self.files and self.files.codecs else None

    def for_task(self) -> "ChunkReader":
        if self._fetcher or not (files := self.batched_files):
            return self
        reader = copy.copy(self)
        reader._fetcher = Fetcher(files)
        return reader

    def read(self, box: Box, out: Array, gaps: list[Box] | None = None) -> int:
        files, reader, decoded = self.files, self.for_task(), 0
        assert files
        for batch in files.batches(box):
            pixels, encoded = out[slices(within(batch, box))], reader.fetch(batch, gaps)
            if (rows := in_place(files, batch, pixels)) is not None:
                self.decode(batch, encoded, rows)
            elif encoded.present.any():
                rows = np.empty((len(encoded.lengths), files.chunk_bytes), np.uint8)
                self.decode(batch, encoded, rows)
                from_rows(files, batch, rows, pixels)
            else:
                pixels[...] = self.fill
            decoded += int(encoded.present.sum())
        return decoded

    def fetch(self, box: Box, gaps: list[Box] | None, allocate: Allocate = new_bytes) -> Encoded:
        """The encoded chunks of a batch, in memory from `allocate`."""
        fetcher = self.for_task()._fetcher
        assert fetcher
        return fetcher.fetch(box, [] if gaps is None else gaps, allocate)

    def decode_by(
        self, decode: Callable[[Encoded, Array], Mask], encoded: Encoded, rows: Array
    ) -> Mask:
        """Let a batch codec decode the chunks that pass their checksum, and return the rest."""
        assert self.files and self.files.codecs
        has_checksum = self.files.codecs.has_checksum
        done = decode(cpu_codecs.without_checksums(encoded) if has_checksum else encoded, rows)
        return encoded.present & ~done

    def decode(self, box: Box, encoded: Encoded, rows: Bytes) -> None:
        """Decode a batch on the CPU. Absent chunks get the fill value."""
        files = self.files
        assert files and files.codecs
        codec = cpu_codecs.for_cpu(files.codecs, files.chunks, files.dtype)
        left = self.decode_by(codec.decode, encoded, rows)
        chunks = rows.view(files.dtype).reshape(-1, *files.chunks)
        chunks[~encoded.present] = self.fill
        if left.any():
            for number, cell in itertools.compress(enumerate(cells(box, files.chunks)), left):
                with wrap_errors(ReadError, "read", files.folder, files.key(cell)):
                    files.codecs.decode(encoded.chunk(number).data, chunks[number])

    def absent(self, box: Box, gaps: list[Box] | None = None) -> bool:
        files = self.files
        if files is None or not isinstance(files.folder, Disk):
            return False  # on a remote store, checking would take as long as reading
        repeats = [folded(repeat, self.shape) for repeat in cells(box, self.shape)]
        present = Region()
        try:
            for cell in (cell for repeat in repeats for cell in files.maybe_stored(repeat)):
                with files.folder.opened(files.key(cell)) as file:
                    if file and _holds(files, file, cell):
                        return False
                    if file:
                        present.add(cell)
        except Exception:  # reading the pixels will report it
            return False
        if gaps is not None:
            gaps += [gap for repeat in repeats for gap in present.missing(repeat)]
        return True


def _holds(files: ChunkFiles, file: File, cell: Box) -> bool:
    """Return whether an existing file has a chunk in `cell`. A shard may have none."""
    if not (files.shards and files.codecs):
        return True
    return bool((files.entries(files.read_index(file), cell) != NO_CHUNK).any())

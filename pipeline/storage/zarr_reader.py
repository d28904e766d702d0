"""Reading regions of a Zarr array."""

import contextlib
import hashlib
import itertools
import json
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pipeline import redaction
from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box, box_text, cells, folded, slices, within
from pipeline.core.regions import Region
from pipeline.errors import ReadError
from pipeline.storage import waiting, zarr_metadata
from pipeline.storage.chunk_files import NO_CHUNK, ChunkFiles
from pipeline.storage.faults import is_transient, retry, wrap_errors
from pipeline.storage.folders import Disk, File, Folder
from pipeline.storage.listing import Listing, Stamp
from pipeline.storage.places import bucket_of, folder_of
from pipeline.storage.probing import ProbedListing
from pipeline.storage.reader import NO_VALIDATORS, Reader, entry_of, head

_SAMPLES = 8  # the number of chunk files that a fingerprint samples


class ChunkReader(Reader):
    """Reads chunk files with the common codecs directly, without needing metadata files."""

    def __init__(self, files: ChunkFiles) -> None:
        self.files, self.folder, self.name = files, files.folder, str(files.folder)
        self.shape, self.dtype, self.chunks = files.shape, files.dtype, files.chunks
        self.fill = 0 if files.fill is None else files.fill

    def read(self, box: Box, out: Array, gaps: list[Box] | None = None) -> int:
        files, spare, gaps = self.files, list[Array](), [] if gaps is None else gaps
        assert files

        def read(cell: Box) -> int:
            with wrap_errors(ReadError, "read", files.folder, files.key(cell)):
                target = out[slices(within(cell, box))]
                return retry(self._read_file, cell, target, [] if remote else spare, gaps)

        remote = files.folder.is_remote
        return sum(waiting.for_each(read, cells(box, files.unit), remote=remote))

    def absent(self, box: Box, gaps: list[Box] | None = None) -> bool:
        files = self.files
        if files is None or not isinstance(files.folder, Disk):
            return False  # on a remote store, checking would take as long as reading
        repeats, present = (
            [folded(repeat, self.shape) for repeat in cells(box, self.shape)],
            Region(),
        )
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

    def _read_file(self, cell: Box, out: Array, spare: list[Array], gaps: list[Box]) -> int:
        files, decoded = self.files, 0
        assert files and files.codecs
        for part, data in files.encoded(cell, gaps):
            target = out[slices(within(part, cell))]
            if data is None:
                target[...] = self.fill
                continue
            decoded += 1
            if target.shape == files.chunks and target.flags.c_contiguous:
                files.codecs.decode(data, target)
                continue
            if not spare:
                spare.append(np.empty(files.chunks, files.dtype))
            files.codecs.decode(data, spare[0])
            target[...] = spare[0][slices(folded(part, files.chunks))]
        return decoded


class ZarrReader(ChunkReader):
    """Common layouts are read file by file; zarr-python reads the rest.

    If the array's folder is known, only that is sent to the workers, which reopen the array.
    """

    def __init__(self, array: Any, folder: Folder | None = None) -> None:
        self.folder = folder = folder or folder_of(array)
        self._home = folder or bucket_of(array)
        self.name = str(folder or redaction.without_url_credentials(str(array.store_path)))
        if filesystem := getattr(array.store, "fs", None):  # the user opened it through fsspec
            redaction.register_url(array.store.path)
            redaction.register_options(filesystem.storage_options)
            redaction.protect_logs()
        self.shape, self.dtype = array.shape, array.dtype.newbyteorder("=")
        self._format, self._given = array.metadata.zarr_format, array
        if folder and array.ndim:
            self._given = None
            with self.wrap_errors():
                current = self._open()  # `array` may be older than its files
                if (current.shape, current.dtype) != (array.shape, array.dtype):
                    raise ValueError("it has changed since it was opened")
                array, self.description = current, self._describe()
                self.files = ChunkFiles.of(array, folder)
        self.chunks = tuple(max(length, 1) for length in array.chunks)
        self.fill = 0 if array.fill_value is None else array.fill_value
        self.makes_copies = not (self.files and self.files.codecs) or self.files.folder.is_remote
        self.is_probed = bool(self.files and not self.files.folder.can_list)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "array"}

    def places(self) -> list[Folder]:
        return [self._home] if self._home else []

    def listing(
        self, stop: threading.Event | None = None, boxes: Sequence[Box] | None = None
    ) -> Listing | Stamp:
        files = self.files
        assert files

        def look() -> Listing:
            entries = files.folder.entries()
            wanted = itertools.takewhile(lambda _: not (stop and stop.is_set()), entries)
            return Listing(files, wanted, stamped=True)

        with self.wrap_errors():
            return ProbedListing(files, stop, boxes) if self.is_probed else retry(look)

    def why_changes_are_hidden(self) -> str | None:
        if not (self.is_probed and self.folder):
            return None
        return None if entry_of(self.folder / self._metadata_file).stamp else NO_VALIDATORS

    @property
    def _metadata_file(self) -> str:
        return ".zarray" if self._format == 2 else "zarr.json"

    def check(self) -> None:
        """Check that the array is unchanged. A deleted one would read as its fill value."""
        with self.wrap_errors():
            if self.files and retry(self._describe) != self.description:
                raise ValueError("it is not the array that was opened; open it again")

    def fingerprint(self) -> str:
        self.check()
        files, digest = self.files, hashlib.sha256()
        for step in range(_SAMPLES) if files and all(self.shape) else ():
            assert files
            corner = ((n - 1) * step // (_SAMPLES - 1) for n in self.shape)
            key = files.key(tuple(range(start, start + 1) for start in corner))
            with contextlib.suppress(Exception):  # reading the pixels will report it
                digest.update(retry(head, files.folder, key))
        return digest.hexdigest()

    def read(self, box: Box, out: Array, gaps: list[Box] | None = None) -> int:
        files = self.files
        if files and files.codecs:
            return super().read(box, out, gaps)
        self._read_by_zarr(box, out)
        if files and gaps is not None and isinstance(folder := files.folder, Disk):
            gaps += [c for c in cells(box, files.unit) if not (folder / files.key(c)).exists()]
        return self.chunks_in(box)

    def _read_by_zarr(self, box: Box, out: Array) -> None:
        with wrap_errors(ReadError, f"read {box_text(box)} of", self.name):
            try:
                out[...] = retry(lambda: self.array[slices(box)])
            except Exception as error:  # zarr-python does not say which file it was
                if self.files and not is_transient(error):
                    for cell in cells(box, self.files.unit):
                        with self.wrap_errors(self.files.key(cell)):
                            self.array[slices(cell)]
                raise

    @cached_property
    def array(self) -> Any:
        """The zarr-python array, with limits on the size that a chunk may decode to."""
        from pipeline.storage.zarr_limits import bounded

        return bounded(self._open(), self.folder) if self._given is None else bounded(self._given)

    def _open(self) -> Any:
        import zarr

        assert self.folder
        with zarr_metadata.quietly():
            return zarr.open_array(self.folder.zarr_store(), mode="r", zarr_format=self._format)

    def _describe(self) -> str:
        """Return a digest of the metadata, without the attributes, which affect no pixel."""
        assert self.folder
        stated = zarr_metadata.document(self.folder, self._metadata_file)
        if stated is None:
            raise ValueError("there is no array")
        stated.pop("attributes", None)
        return hashlib.sha256(json.dumps(stated, sort_keys=True).encode()).hexdigest()


def _holds(files: ChunkFiles, file: File, cell: Box) -> bool:
    """Return whether an existing file has a chunk in `cell`. A shard may have none."""
    if not (files.shards and files.codecs):
        return True
    first, last = (files.place(tuple(span[end:] for span in cell)) for end in (0, -1))
    places = tuple(slice(a, b + 1) for a, b in zip(first, last, strict=True))
    return bool((files.read_index(file)[places] != NO_CHUNK).any())

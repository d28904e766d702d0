"""Reading regions of a Zarr array."""

import contextlib
import hashlib
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from pipeline import redaction
from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box, box_text, cells, slices
from pipeline.errors import ReadError
from pipeline.storage import separators, waiting, zarr_metadata
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.chunk_reader import ChunkReader
from pipeline.storage.disk import Disk
from pipeline.storage.faults import is_transient, retry, wrap_errors
from pipeline.storage.folders import Folder
from pipeline.storage.listing import Listing, Stamp
from pipeline.storage.places import bucket_of, folder_of
from pipeline.storage.probing import ProbedListing
from pipeline.storage.reader import NO_VALIDATORS, entry_of, head

_SAMPLES = 8  # the number of chunk files that a fingerprint samples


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
        self._separators = ""
        if folder and array.ndim:
            self._given = None
            with self.wrap_errors():
                current = self._open()  # `array` may be older than its files
                if (current.shape, current.dtype) != (array.shape, array.dtype):
                    raise ValueError("it has changed since it was opened")
                array, self.description = current, self._describe()
                self._separators = separators.in_use(array, folder)
                self.files = ChunkFiles.of(array, folder, self._separators)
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
        with self.wrap_errors():
            if self.is_probed:
                return ProbedListing(files, stop, boxes)
            return retry(lambda: Listing.of(files, stamped=True, stop=stop))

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
        if not ((files := self.files) and all(self.shape)):
            return hashlib.sha256().hexdigest()

        def key_at(step: int) -> str:
            corner = ((n - 1) * step // (_SAMPLES - 1) for n in self.shape)
            return files.key(tuple(range(start, start + 1) for start in corner))

        def sample(key: str) -> bytes:
            with contextlib.suppress(Exception):  # reading the pixels will report it
                return retry(head, files.folder, key)
            return b""

        distinct = dict.fromkeys(keys := list(map(key_at, range(_SAMPLES))))
        heads = waiting.for_each(sample, distinct, remote=files.folder.is_remote)
        samples = dict(zip(distinct, heads, strict=True))
        return hashlib.sha256(b"".join(samples[key] for key in keys)).hexdigest()

    def read(self, box: Box, out: Array, gaps: list[Box] | None = None) -> int:
        files = self.files
        if self.batched_files:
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

        if self._given is None:
            return bounded(self._open(), self.folder, self._separators)
        return bounded(self._given)

    def _open(self) -> Any:
        assert self.folder
        if (array := zarr_metadata.open_array(self.folder, self._format)) is None:
            raise ValueError("there is no array")
        return array

    def _describe(self) -> str:
        assert self.folder
        return zarr_metadata.array_digest(self.folder, self._metadata_file)

"""Reading regions of a Zarr array into memory that the caller owns."""

import contextlib
import hashlib
import math
import warnings
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.dtypes import Array
from pipeline.errors import StoreError, brief
from pipeline.geometry import (
    Box,
    Shape,
    box_text,
    ceil_div,
    cells,
    folded,
    slices,
    within,
)
from pipeline.storage import zarr_input
from pipeline.storage.chunk_files import NO_CHUNK, ChunkFiles
from pipeline.storage.files import File, opened

_SAMPLES = 8  # files that a fingerprint looks at
_SAMPLE_BYTES = 4096


class Reader:
    """Common layouts on a file system are read file by file; zarr-python reads the rest.

    An array on a file system travels to the workers as its path.
    """

    def __init__(self, array: Any) -> None:
        self.path: Path | None = zarr_input.local_path(array)
        self.shape: Shape = array.shape
        self.dtype = array.dtype.newbyteorder("=")
        self.chunks: Shape = tuple(max(length, 1) for length in array.chunks)
        self.fill = 0 if array.fill_value is None else array.fill_value
        self._format = array.metadata.zarr_format
        self._given, self._files = array, None
        if self.path and array.ndim:
            self._given = None
            with self._naming(""):
                current = self._open()  # `array` may be older than its files
                if (current.shape, current.dtype) != (array.shape, array.dtype):
                    raise ValueError("it has changed since it was opened")
                self._files = ChunkFiles.of(current, self.path)
                self.chunks = self._files.chunks
                self.fill = 0 if current.fill_value is None else current.fill_value

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_array"}

    @property
    def by_zarr(self) -> bool:
        return self._files is None or self._files.codecs is None

    def check(self) -> None:
        """Fail unless this process sees the array. Without this, a lost one reads as its fill."""
        if self._files:
            with self._naming(""):
                self._files.check()

    def fingerprint(self) -> str:
        """Differs, as a rule, where the same path leads to another array of the same layout."""
        self.check()
        digest = hashlib.sha256()
        for step in range(_SAMPLES if self._files and all(self.shape) else 0):
            assert self._files
            corner = ((n - 1) * step // (_SAMPLES - 1) for n in self.shape)
            path = self._files.path(tuple(range(start, start + 1) for start in corner))
            with contextlib.suppress(ValueError), opened(path) as file:
                if file:
                    digest.update(b"%d" % file.size + file.read(0, min(file.size, _SAMPLE_BYTES)))
        return digest.hexdigest()

    def absent(self, box: Box) -> bool:
        """Whether the store is known to hold nothing of `box`, which may wrap around the image."""
        files = self._files
        if files is None:
            return False
        with self._naming(f"{box_text(box)} of "):
            for lap in cells(box, self.shape):
                for cell in files.maybe_stored(folded(lap, self.shape)):
                    with opened(files.path(cell)) as file:
                        if file is None:
                            continue
                        if not (files.shards and files.codecs):
                            return False
                        first, last = (files.place(tuple(s[i:] for s in cell)) for i in (0, -1))
                        places = tuple(slice(a, b + 1) for a, b in zip(first, last, strict=True))
                        if (files.read_index(file)[places] != NO_CHUNK).any():
                            return False
        return True

    def read(self, box: Box, out: Array) -> int:
        """Put the pixels of `box` in `out`. Returns how many chunks were decoded."""
        files = self._files
        with self._naming(f"{box_text(box)} of "):
            if files is None or files.codecs is None:
                out[...] = self._array[slices(box)]
                spans = zip(box, self.chunks, strict=True)
                return math.prod(ceil_div(span.stop, n) - span.start // n for span, n in spans)
            decoded, spare = 0, None
            for cell in cells(box, files.unit):
                with opened(files.path(cell)) as file:
                    for part, data in _stored(files, cell, file):
                        target = out[slices(within(part, box))]
                        if data is None:
                            target[...] = self.fill
                            continue
                        decoded += 1
                        if target.shape == files.chunks and target.flags.c_contiguous:
                            files.codecs.decode(data, target)
                            continue
                        spare = np.empty(files.chunks, files.dtype) if spare is None else spare
                        files.codecs.decode(data, spare)
                        target[...] = spare[slices(folded(part, files.chunks))]
            return decoded

    @cached_property
    def _array(self) -> Any:
        return self._open() if self._given is None else self._given

    def _open(self) -> Any:
        import zarr

        store = zarr.storage.LocalStore(str(self.path), read_only=True)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about codecs and metadata that a reader cannot change
            return zarr.open_array(store, mode="r", zarr_format=self._format)

    @contextlib.contextmanager
    def _naming(self, region: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            where = f"{region}{self.path or 'the input'}"
            raise StoreError(f"Cannot read {where}: {brief(error)}") from error


def _stored(files: ChunkFiles, cell: Box, file: File | None) -> Iterator[tuple[Box, Any]]:
    """The parts of `cell`, which lies in one file, each with its chunk's bytes or None."""
    if file is None or not files.shards:
        yield cell, file and file.read(0, file.size)
        return
    index = files.read_index(file)
    for part in cells(cell, files.chunks):
        offset, length = index[files.place(part)].tolist()
        yield part, None if offset == length == NO_CHUNK else file.read(offset, length)

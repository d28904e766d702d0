"""Reading regions of a Zarr array into memory that the caller owns."""

import contextlib
import hashlib
import json
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from pipeline.dtypes import Array
from pipeline.errors import ReadError, redacted
from pipeline.geometry import Box, Shape, box_text, ceil_div, cells, folded, slices, within
from pipeline.regions import Region
from pipeline.storage import metadata
from pipeline.storage.chunk_files import NO_CHUNK, ChunkFiles
from pipeline.storage.faults import may_pass, naming, patiently
from pipeline.storage.folders import Disk, File, Folder, within_limit
from pipeline.storage.places import bucket_of, folder_of

_SAMPLES = 8  # files that a fingerprint looks at
_SAMPLE_BYTES = 4096


class Reader:
    """Common layouts are read file by file; zarr-python reads the rest.

    An array whose folder is known travels to the workers as that folder.
    """

    def __init__(self, array: Any, folder: Folder | None = None) -> None:
        self.folder = folder = folder or folder_of(array)
        self.home = folder or bucket_of(array)
        self.name = str(folder or redacted(str(array.store_path)))
        self.shape: Shape = array.shape
        self.dtype = array.dtype.newbyteorder("=")
        self._format = array.metadata.zarr_format
        self._given, self.files, self.description = array, None, ""
        if folder and array.ndim:
            self._given = None
            with self._naming():
                current = self._open()  # `array` may be older than its files
                if (current.shape, current.dtype) != (array.shape, array.dtype):
                    raise ValueError("it has changed since it was opened")
                array, self.description = current, self._describe()
                self.files = ChunkFiles.of(array, folder)
        self.chunks: Shape = tuple(max(length, 1) for length in array.chunks)
        self.fill = 0 if array.fill_value is None else array.fill_value

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_array"}

    @property
    def by_zarr(self) -> bool:
        return self.files is None or self.files.codecs is None

    def check(self) -> None:
        """Fail unless this process sees the array. Without this, a lost one reads as its fill."""
        with self._naming():
            if self.files and patiently(self._describe) != self.description:
                raise ValueError("it is not the array that was opened; open it again")

    def fingerprint(self) -> str:
        """Differs, as a rule, where the same path leads to another array of the same layout."""
        self.check()
        files, digest = self.files, hashlib.sha256()
        for step in range(_SAMPLES) if files and all(self.shape) else ():
            assert files
            corner = ((n - 1) * step // (_SAMPLES - 1) for n in self.shape)
            key = files.key(tuple(range(start, start + 1) for start in corner))
            with contextlib.suppress(Exception):  # reading the pixels will report it
                digest.update(patiently(_head, files.folder, key))
        return digest.hexdigest()

    def absent(self, box: Box, gaps: list[Box] | None = None) -> bool:
        """Whether the store is known to hold nothing of `box`, which may wrap around the image.

        If so, `gaps` gets the parts that have no file.
        """
        files = self.files
        if files is None or not isinstance(files.folder, Disk):
            return False  # asking would take as long as reading
        laps, present = [folded(lap, self.shape) for lap in cells(box, self.shape)], Region()
        try:
            for cell in (cell for lap in laps for cell in files.maybe_stored(lap)):
                with files.folder.opened(files.key(cell)) as file:
                    if file and _holds(files, file, cell):
                        return False
                    if file:
                        present.add(cell)
        except Exception:  # reading the pixels will report it
            return False
        if gaps is not None:
            gaps += [gap for lap in laps for gap in present.missing(lap)]
        return True

    def read(self, box: Box, out: Array, gaps: list[Box] | None = None) -> int:
        """Put the pixels of `box` in `out`. Returns how many chunks were decoded.

        `gaps` gets the parts that have no file.
        """
        files, gaps = self.files, [] if gaps is None else gaps
        if files is None or files.codecs is None:
            decoded = self._read_by_zarr(box, out)
            if files and isinstance(folder := files.folder, Disk):
                gaps += [c for c in cells(box, files.unit) if not (folder / files.key(c)).exists()]
            return decoded
        decoded, spare = 0, list[Array]()
        for cell in cells(box, files.unit):
            with naming(ReadError, "read", files.folder, files.key(cell)):
                target = out[slices(within(cell, box))]
                decoded += patiently(self._read_file, cell, target, spare, gaps)
        return decoded

    def _read_file(self, cell: Box, out: Array, spare: list[Array], gaps: list[Box]) -> int:
        files, decoded = self.files, 0
        assert files and files.codecs
        for part, data in _stored(files, cell, gaps):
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

    def _read_by_zarr(self, box: Box, out: Array) -> int:
        with naming(ReadError, f"read {box_text(box)} of", self.name):
            try:
                out[...] = patiently(lambda: self._array[slices(box)])
            except Exception as error:  # zarr-python does not say which file it was
                if self.files and not may_pass(error):
                    for cell in cells(box, self.files.unit):
                        with self._naming(self.files.key(cell)):
                            self._array[slices(cell)]
                raise
        spans = zip(box, self.chunks, strict=True)
        return math.prod(ceil_div(span.stop, n) - span.start // n for span, n in spans)

    @cached_property
    def _array(self) -> Any:
        return self._open() if self._given is None else self._given

    def _open(self) -> Any:
        import zarr

        assert self.folder
        with metadata.quietly():
            return zarr.open_array(self.folder.zarr_store(), mode="r", zarr_format=self._format)

    def _describe(self) -> str:
        """A digest of the metadata, less what has no bearing on pixels."""
        assert self.folder
        stated = metadata.document(self.folder, ".zarray" if self._format == 2 else "zarr.json")
        if stated is None:
            raise ValueError("there is no array")
        stated.pop("attributes", None)
        return hashlib.sha256(json.dumps(stated, sort_keys=True).encode()).hexdigest()

    def _naming(self, *key: str) -> contextlib.AbstractContextManager[None]:
        return naming(ReadError, "read", self.name, *key)


def _head(folder: Folder, key: str) -> bytes:
    with folder.opened(key) as file:
        return b"%d" % file.size + file.read(0, min(file.size, _SAMPLE_BYTES)) if file else b""


def _holds(files: ChunkFiles, file: File, cell: Box) -> bool:
    if not (files.shards and files.codecs):
        return True
    first, last = (files.place(tuple(span[end:] for span in cell)) for end in (0, -1))
    places = tuple(slice(a, b + 1) for a, b in zip(first, last, strict=True))
    return bool((files.read_index(file)[places] != NO_CHUNK).any())


def _stored(files: ChunkFiles, cell: Box, gaps: list[Box]) -> Iterator[tuple[Box, Any]]:
    """The parts of `cell`, which lies in one file, each with its chunk's bytes or None."""
    if not files.shards:
        if (data := files.folder.read(files.key(cell), files.most_bytes)) is None:
            gaps.append(cell)
        yield cell, data
        return
    with files.folder.opened(files.key(cell)) as file:
        if file is None:
            gaps.append(cell)
            yield cell, None
            return
        index = files.read_index(file)
        for part in cells(cell, files.chunks):
            offset, length = index[files.place(part)].tolist()
            if offset == length == NO_CHUNK:
                yield part, None
            elif offset + length > file.size:
                raise ValueError("it is too short for a shard with this index")
            else:
                yield part, file.read(offset, within_limit(length, files.most_bytes))

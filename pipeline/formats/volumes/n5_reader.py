"""Reads the blocks of an N5 dataset.

They are listed and watched for changes as the chunks of a Zarr array are. Each file is a short
header and big-endian pixels, in one of the codecs that Zarr has too.
"""

import hashlib
import json
import math
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pipeline.core import dtypes
from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box, cells, folded, slices, whole, within
from pipeline.storage import Folder, cpu_codecs, waiting, zarr_metadata
from pipeline.storage.batches import Encoded
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.codecs import Codecs
from pipeline.storage.faults import retry
from pipeline.storage.layout import check_limits
from pipeline.storage.zarr_reader import ZarrReader
from pipeline.util.transfers import watched

ATTRIBUTES_FILE = "attributes.json"
STRUCTURE = "dimensions", "blockSize", "dataType", "compression", "compressionType"
_CODECS = {"gzip": "gzip", "bzip2": "bz2", "xz": "lzma", "blosc": "blosc", "zstd": "zstd"}


class _BlockFiles(ChunkFiles):
    def maybe_stored(self, box: Box, known: Box = ()) -> Iterator[Box]:
        """The outer folders are those of the last axis, so none of the first can be skipped."""
        return cells(box, self.unit)


class N5Reader(ZarrReader):
    """The axes are in the reverse of N5's order, so that the pixels are in C order."""

    def __init__(self, folder: Folder, stated: Mapping[str, Any]) -> None:
        self.folder = self._home = folder
        self.name, self.dtype = (
            str(folder),
            dtypes.supported(stated["dataType"], "The image's dtype"),
        )
        self.shape, self.chunks = (tuple(stated[key][::-1]) for key in STRUCTURE[:2])
        are_whole = all(type(n) is int and n >= 0 for n in (*self.shape, *self.chunks))
        if not (are_whole and all(self.chunks) and len(self.shape) == len(self.chunks)):
            raise ValueError(f"its blocks of {self.chunks} do not suit its shape, {self.shape}")
        check_limits(self.chunks, None, self.dtype, "Save the input with smaller {}.")
        compression = stated.get("compression") or {"type": stated.get("compressionType", "raw")}
        self.codec = "zlib" if compression.get("useZlib") else str(compression["type"])
        if self.codec not in ("raw", "zlib", *_CODECS):
            raise ValueError(f"its compression is {self.codec}, which is not supported")
        self._codecs = [{"id": _CODECS.get(self.codec, self.codec)}] * (self.codec != "raw")
        order = tuple(reversed(range(len(self.shape))))
        self.files = _BlockFiles(
            folder, self.shape, self.dtype, self.chunks, None, 0, ("", "/"), None, order
        )
        self.description = self._describe()
        self.makes_copies, self.is_probed = folder.is_remote, not folder.can_list

    @property
    def _metadata_file(self) -> str:
        return ATTRIBUTES_FILE

    def _describe(self) -> str:
        assert self.folder
        stated = zarr_metadata.document(self.folder, ATTRIBUTES_FILE) or {}
        text = json.dumps([stated.get(key) for key in STRUCTURE], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()

    def read(self, box: Box, out: Array, gaps: list[Box] | None = None) -> int:
        files, codecs, absent = self.files, Codecs(self._codecs), [] if gaps is None else gaps
        assert files

        def read(cell: Box) -> bool:
            key, target = files.key(cell), out[slices(within(cell, box))]
            with self.wrap_errors(key):
                data = retry(files.folder.read, key, files.most_bytes)
                if data is None:
                    target[...] = 0
                    absent.append(cell)
                    return False
                part = self._decoded(data, codecs)[slices(folded(cell, self.chunks))]
            if part.shape != target.shape:  # the dataset has grown since the block was written
                target[...] = 0
            target[slices(whole(part.shape))] = part
            return True

        is_remote = files.folder.is_remote
        each = watched(read, self.chunks_in(box)) if is_remote else read
        return sum(waiting.for_each(each, cells(box, self.chunks), remote=is_remote))

    def _decoded(self, data: bytes, codecs: Codecs) -> Array:
        header = struct.Struct(f">2H{len(self.shape)}I")
        if len(data) <= header.size:
            raise ValueError(f"it is cut short: {len(data)} bytes")
        mode, count, *lengths = header.unpack_from(data)
        shape = tuple(lengths[::-1])
        if mode or count != len(shape) or np.greater(shape, self.chunks).any():
            raise ValueError(f"it is not a block of up to {self.chunks} pixels")
        row = np.empty((1, math.prod(shape) * self.dtype.itemsize), np.uint8)
        places = np.array([[header.size], [len(data) - header.size]])
        encoded = Encoded(np.frombuffer(data, np.uint8), *places)
        if not cpu_codecs.for_cpu(codecs, row.shape[1:], row.dtype).decode(encoded, row).all():
            codecs.decode(encoded.chunk(0).data, row)
        return row.view(self.dtype.newbyteorder(">")).reshape(shape)

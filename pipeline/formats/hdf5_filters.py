"""Undoes the usual HDF5 filters on a batch of chunks, without h5py's global lock."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pipeline.core.dtypes import DType
from pipeline.storage import cpu_codecs
from pipeline.storage.batches import Bytes, Encoded
from pipeline.storage.codecs import Codecs

DEFLATE, SHUFFLE, FLETCHER32, LZF, BLOSC, LZ4, ZSTD = 1, 2, 3, 32000, 32001, 32004, 32015
NAMES = {DEFLATE: "gzip", SHUFFLE: "shuffle", FLETCHER32: "fletcher32", 4: "szip", 5: "nbit"}
NAMES |= {6: "scaleoffset", 307: "bzip2", LZF: "lzf", BLOSC: "blosc", LZ4: "lz4", ZSTD: "zstd"}
NAMES |= {32008: "bitshuffle", 32013: "zfp", 32026: "blosc2"}
_NUMCODECS = {DEFLATE: "zlib", BLOSC: "blosc", ZSTD: "zstd"}
_IMAGECODECS = {LZF: "lzf_decode", LZ4: "lz4h5_decode"}
_COMPRESSORS = {*_NUMCODECS, *_IMAGECODECS}
_CHECKSUM_BYTES = 4


def are_usual(filters: Sequence[int]) -> bool:
    """Whether these are a shuffle, a compressor and a checksum, in that order, or some of them."""
    rest = list(filters)
    for kinds in ({SHUFFLE}, _COMPRESSORS, {FLETCHER32}):
        if rest and rest[0] in kinds:
            del rest[0]
    return not rest


def decode(filters: Sequence[int], encoded: Encoded, size: int, dtype: DType) -> Bytes:
    """Return a row of `size` bytes for each chunk. The filters must be the usual ones."""
    if FLETCHER32 in filters:
        encoded = _without_checksums(encoded)
    rows = np.empty((len(encoded.lengths), size), np.uint8)
    compressor = next((each for each in filters if each in _COMPRESSORS), None)
    if compressor in _IMAGECODECS:
        _one_by_one(_IMAGECODECS[compressor], encoded, rows)
    else:
        codecs = Codecs([{"id": _NUMCODECS[compressor]}] if compressor else [])
        done = cpu_codecs.for_cpu(codecs, (size,), rows.dtype).decode(encoded, rows)
        for number in np.flatnonzero(~done):
            codecs.decode(encoded.chunk(number).data, rows[number])
    return _unshuffled(rows, dtype.itemsize) if SHUFFLE in filters else rows


def _one_by_one(name: str, encoded: Encoded, rows: Bytes) -> None:
    import imagecodecs

    function: Callable[..., Any] = getattr(imagecodecs, name)
    for number, row in enumerate(rows):
        if (size := len(function(encoded.chunk(number), out=row))) != len(row):
            raise ValueError(f"it holds {size:,} bytes, where a chunk has {len(row):,}")


def _without_checksums(encoded: Encoded) -> Encoded:
    from imagecodecs import h5checksum_fletcher32

    for number in range(len(encoded.lengths)):
        chunk: Any = encoded.chunk(number)
        found = h5checksum_fletcher32(chunk[:-_CHECKSUM_BYTES]).to_bytes(_CHECKSUM_BYTES, "little")
        # Before version 1.6.3, the library swapped the bytes of each half.
        if chunk[-_CHECKSUM_BYTES:].tobytes() not in (found, found[1::-1] + found[:1:-1]):
            raise ValueError("its Fletcher-32 checksum does not match")
    return encoded._replace(lengths=encoded.lengths - _CHECKSUM_BYTES)


def _unshuffled(rows: Bytes, itemsize: int) -> Bytes:
    if itemsize == 1:
        return rows
    planes = rows.reshape(len(rows), itemsize, -1)
    # Shifting is vectorised, and a strided copy is not.
    if itemsize == 2:
        values = np.left_shift(planes[:, 1], 8, dtype="<u2")
        values |= planes[:, 0]
        return values.astype("<u2", copy=False).view(np.uint8)
    found = np.empty_like(rows)
    for byte in range(itemsize):
        found[:, byte::itemsize] = planes[:, byte]
    return found

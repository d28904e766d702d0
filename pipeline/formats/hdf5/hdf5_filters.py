"""Undoes the usual HDF5 filters on a batch of chunks, without h5py's global lock."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pipeline.core.dtypes import DType
from pipeline.storage import cpu_codecs
from pipeline.storage.batches import Bytes, Encoded
from pipeline.storage.codecs import Codecs

DEFLATE, SHUFFLE, FLETCHER32, LZF, BLOSC, LZ4, ZSTD = 1, 2, 3, 32000, 32001, 32004, 32015
BITSHUFFLE = 32008
NAMES = {DEFLATE: "gzip", SHUFFLE: "shuffle", FLETCHER32: "fletcher32", 4: "szip", 5: "nbit"}
NAMES |= {6: "scaleoffset", 307: "bzip2", LZF: "lzf", BLOSC: "blosc", LZ4: "lz4", ZSTD: "zstd"}
NAMES |= {BITSHUFFLE: "bitshuffle", 32013: "zfp", 32026: "blosc2"}
_NUMCODECS = {DEFLATE: "zlib", BLOSC: "blosc", ZSTD: "zstd"}
_IMAGECODECS = {LZF: "lzf_decode", LZ4: "lz4h5_decode"}
_COMPRESSORS = {*_NUMCODECS, *_IMAGECODECS, BITSHUFFLE}
_BLOCKS_HEADER, _BLOCK_HEADER = struct.Struct(">QI"), struct.Struct(">I")
_CHECKSUM_BYTES = 4


def are_usual(filters: Sequence[int]) -> bool:
    """Whether these are a shuffle, a compressor and a checksum, in that order, or some of them."""
    rest = list(filters)
    for kinds in ({SHUFFLE}, _COMPRESSORS, {FLETCHER32}):
        if rest and rest[0] in kinds:
            del rest[0]
    return not rest


def is_usual_bitshuffle(settings: Sequence[int], count: int, dtype: DType) -> bool:
    """Whether it is with LZ4, and leaves over none of a chunk's `count` values."""
    return tuple(settings[2:5:2]) == (dtype.itemsize, 2) and count % 8 == 0


def decode(filters: Sequence[int], encoded: Encoded, size: int, dtype: DType) -> Bytes:
    """Return a row of `size` bytes for each chunk. The filters must be the usual ones."""
    if FLETCHER32 in filters:
        encoded = _without_checksums(encoded)
    rows = np.empty((len(encoded.lengths), size), np.uint8)
    compressor = next((each for each in filters if each in _COMPRESSORS), None)
    if compressor == BITSHUFFLE:
        for number, row in enumerate(rows):
            _bitshuffle_decode(encoded.chunk(number), row, dtype.itemsize)
    elif compressor in _IMAGECODECS:
        _one_by_one(_IMAGECODECS[compressor], encoded, rows)
    else:
        codecs = Codecs([{"id": _NUMCODECS[compressor]}] if compressor else [])
        done = cpu_codecs.for_cpu(codecs, (size,), rows.dtype).decode(encoded, rows)
        for number in np.flatnonzero(~done).tolist():
            codecs.decode(encoded.chunk(number).data, rows[number])
    return _unshuffled(rows, dtype.itemsize) if SHUFFLE in filters else rows


def _one_by_one(name: str, encoded: Encoded, rows: Bytes) -> None:
    import imagecodecs

    function: Callable[..., Any] = getattr(imagecodecs, name)
    for number, row in enumerate(rows):
        if (size := len(function(encoded.chunk(number), out=row))) != len(row):
            raise ValueError(f"it holds {size:,} bytes, where a chunk has {len(row):,}")


def _bitshuffle_decode(data: Any, row: Any, itemsize: int) -> None:
    """Its blocks are framed like those of the LZ4 filter, whose decoder takes all in one call."""
    import imagecodecs

    blocks, at, shuffled = [], _BLOCKS_HEADER.size, np.empty_like(row)
    try:
        total, step = _BLOCKS_HEADER.unpack_from(data)
        if total != len(row) or not step or step % (8 * itemsize):
            raise ValueError(f"it holds {total:,} bytes in blocks of {step:,}")
        for start in range(0, total, step):
            (length,), at = _BLOCK_HEADER.unpack_from(data, at), at + _BLOCK_HEADER.size
            blocks.append((at, length, start, min(step, total - start)))
            at += length
    except struct.error as error:
        raise ValueError("it is cut short") from error
    if at > len(data):
        raise ValueError("it is cut short")
    # That decoder would take a block that kept its size for one that is not compressed.
    if any(length == size for _, length, _, size in blocks):
        found = sum(
            len(imagecodecs.lz4_decode(data[at:][:length], out=shuffled[start:][:size]))
            for at, length, start, size in blocks
        )
    else:
        found = len(imagecodecs.lz4h5_decode(data, out=shuffled))
    if found != total:
        raise ValueError(f"it holds {found:,} bytes, where a chunk has {total:,}")
    imagecodecs.bitshuffle_decode(
        shuffled.data, itemsize=itemsize, blocksize=step // itemsize, out=row
    )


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

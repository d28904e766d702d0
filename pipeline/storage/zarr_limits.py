"""Limits how much zarr-python decompresses, for the layouts that only it can read.

Its codecs decode whatever a file holds, and check the size afterwards. So an array is opened again
with codecs that know how large a chunk can be. These are ordinary custom codecs: `_decode_single`
is the method that zarr-python documents for them, despite its underscore.

This module is imported late, because importing zarr is slow.
"""

import asyncio
import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numcodecs
import numpy as np
import zarr
from zarr.abc.codec import ArrayArrayCodec, ArrayBytesCodec, BytesBytesCodec
from zarr.codecs import BytesCodec, ShardingCodec, TransposeCodec
from zarr.storage import StorePath

from pipeline.core.dtypes import DType
from pipeline.core.geometry import Shape
from pipeline.errors import InvalidValueError, brief
from pipeline.storage import zarr_metadata
from pipeline.storage.codecs import (
    can_bound,
    decode_within,
    most_encoded,
    most_encoded_by,
    numcodecs_config,
)
from pipeline.storage.folders import Folder
from pipeline.storage.layout import check_limits
from pipeline.storage.separators import possible
from pipeline.storage.zarr_store import FolderStore, Respelled

_MAX_WIDENING = 16  # A filter may store a one-byte pixel in the widest dtype.
_OVERHEAD_BYTES = 256  # This allows for a chunk's entry in a shard's index and its codecs' headers.
# For arrays of variable-length strings: the average size allowed for a string, and a chunk's limit.
_TEXT_BYTES = 2**10
_MAX_TEXT_BYTES = 2**26


def bounded(array: Any, folder: Folder | None = None, separators: str | None = None) -> Any:
    """Reopen an array for reading, so that a chunk that decodes to more than its shape is an error.

    If the array's `folder` is given, a file that is too large to be a chunk is an error as well.
    A v2 chunk is looked for with each of `separators`, which are both by default.
    """
    metadata = array.metadata
    with zarr_metadata.quietly():
        if metadata.zarr_format == 2:
            metadata, limit = _bounded_v2(metadata, array.dtype)
        else:
            codecs, limit = _bounded_v3(metadata.codecs, array.shards or array.chunks, array.dtype)
            metadata = dataclasses.replace(metadata, codecs=codecs)
    path = StorePath(FolderStore(folder, limit)) if folder else array.store_path
    if separators := possible(array) if separators is None else separators:
        path = StorePath(Respelled(path.store, separators, path.path), path.path)
    return zarr.Array(zarr.AsyncArray(metadata, path))


def _chunk_bytes(shape: Shape, dtype: DType) -> int:
    if dtype.kind in "OT":
        return min(math.prod(shape) * _TEXT_BYTES + 2**16, _MAX_TEXT_BYTES)
    return math.prod(shape) * dtype.itemsize


def _bounded_v2(metadata: Any, dtype: DType) -> tuple[Any, int]:
    """Return the metadata with bounded codecs, and the largest size of a chunk's file."""
    limit = _chunk_bytes(metadata.chunks, dtype)
    ceiling, codecs = most_encoded(_MAX_WIDENING * limit), []
    for codec in (*(metadata.filters or ()), *filter(None, [metadata.compressor])):
        codecs.append(_BoundedV2(_checked(codec), limit, dtype))
        limit = min(most_encoded_by(codec, limit), ceiling)
        dtype = getattr(codec, "astype", getattr(codec, "encode_dtype", dtype))
    compressor = codecs.pop() if metadata.compressor else None
    return dataclasses.replace(metadata, filters=codecs, compressor=compressor), limit


def _bounded_v3(codecs: Iterable[Any], shape: Shape, dtype: DType) -> tuple[list[Any], int]:
    """Return bounded codecs, and the largest size to which they can encode a chunk of `shape`."""
    result: list[Any] = []
    limit = _chunk_bytes(shape, dtype)
    ceiling = most_encoded(_MAX_WIDENING * limit)
    for codec in codecs:
        if isinstance(codec, ShardingCodec):
            check_limits(codec.chunk_shape, shape, dtype, "Save the input with smaller {}.")
            inner, each = _bounded_v3(codec.codecs, codec.chunk_shape, dtype)
            count = math.prod(shape) // math.prod(codec.chunk_shape)
            # The size is doubled, since updating a shard in place leaves unused bytes in it.
            limit = 2 * min(count * each, ceiling) + count * _OVERHEAD_BYTES
            result.append(dataclasses.replace(codec, codecs=tuple(inner)))
        elif isinstance(codec, BytesCodec):
            result.append(codec)
        elif isinstance(codec, ArrayArrayCodec):
            if hasattr(codec, "codec_config"):  # It wraps a filter from numcodecs.
                limit = min(most_encoded_by(_checked_filter(_as_numcodecs(codec)), limit), ceiling)
            elif not isinstance(codec, TransposeCodec):
                limit = ceiling
            result.append(codec)
        else:
            if not isinstance(codec, ArrayBytesCodec):
                result.append(_Compressor(_as_numcodecs(codec), limit))
            elif dtype.kind in "OT":
                result += [codec, _SizeCheck(_as_numcodecs(codec), limit)]
            else:
                result.append(_Serializer(_as_numcodecs(codec), limit))
            limit = min(most_encoded(limit), max(limit, ceiling) + _OVERHEAD_BYTES)
    return result, limit


def _as_numcodecs(codec: Any) -> Any:
    """The numcodecs codec that does the work of a Zarr v3 codec."""
    config = numcodecs_config(codec.to_dict())
    try:
        return _checked(numcodecs.get_codec(config))
    except InvalidValueError:
        raise
    except Exception as error:
        raise InvalidValueError(
            f"The input needs the codec {config['id']}, which cannot be loaded: {brief(error)}"
        ) from error


def _checked(codec: Any) -> Any:
    """Refuse a codec whose output cannot be bounded."""
    if not can_bound(codec.codec_id):
        raise InvalidValueError(
            f"The input has the codec {codec.codec_id}, which could unpack to any size. If you "
            "trust the store, open it with dask.array.from_zarr and pass that array instead."
        )
    return codec


def _checked_filter(codec: Any) -> Any:
    """Refuse a v3 filter with very wide values. zarr-python checks only how many there are."""
    for name in ("dtype", "astype", "encode_dtype", "decode_dtype"):
        if np.dtype(getattr(codec, name, None)).itemsize > _MAX_WIDENING:
            raise InvalidValueError(f"The input's filter {codec.codec_id} is not for numbers.")
    return codec


def _decode(codec: Any, data: Any, limit: int, dtype: DType) -> Any:
    if codec.codec_id != "pcodec":
        return decode_within(codec, data, limit)
    from pcodec import standalone  # type: ignore[import-not-found]

    values = np.empty(limit // dtype.itemsize, dtype)
    progress = standalone.simple_decompress_into(bytes(data), values)
    if not progress.finished:
        raise ValueError(f"it holds over {limit:,} bytes, which is more than a chunk")
    return values[: progress.n_processed]


class _BoundedV2(numcodecs.abc.Codec):  # type: ignore[misc]
    """Bounds a filter or the compressor of a Zarr v2 array."""

    codec_id = "limited"

    def __init__(self, codec: Any, limit: int, dtype: DType) -> None:
        self._codec, self._limit, self._dtype = codec, limit, dtype

    def encode(self, buf: Any) -> Any:
        raise NotImplementedError

    def decode(self, buf: Any, out: Any = None) -> Any:
        return _decode(self._codec, buf, self._limit, self._dtype)


@dataclass(frozen=True, eq=False)
class _BoundedV3:
    """The base of the Zarr v3 codecs that decode with a numcodecs codec, up to a limit."""

    codec: Any
    limit: int
    is_fixed_size = False

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        raise NotImplementedError

    async def _decoded(self, data: Any, spec: Any) -> Any:
        given = data.as_numpy_array(), self.limit, spec.dtype.to_native_dtype()
        return await asyncio.to_thread(_decode, self.codec, *given)


class _Compressor(_BoundedV3, BytesBytesCodec):
    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        data = await self._decoded(chunk_data, chunk_spec)
        return chunk_spec.prototype.buffer.from_array_like(np.frombuffer(data, np.uint8))


class _Serializer(_BoundedV3, ArrayBytesCodec):
    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        values = (await self._decoded(chunk_data, chunk_spec)).reshape(chunk_spec.shape)
        return chunk_spec.prototype.nd_buffer.from_ndarray_like(values)


class _SizeCheck(_BoundedV3, BytesBytesCodec):
    """Checks the decoded size and passes the bytes on, since only zarr's codec may decode text."""

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        await self._decoded(chunk_data, chunk_spec)
        return chunk_data

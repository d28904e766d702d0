"""Limits on what zarr-python unpacks, for the layouts that only it reads. Imported late.

Its codecs decode whatever a file holds and check the size afterwards. Here each is replaced by one
that knows how large a chunk can be.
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
from pipeline.storage.zarr_store import FolderStore

_MOST_WIDENING = 16  # a filter may store a one-byte pixel in the widest dtype
_TEXT_BYTES = 2**10  # on average, of a string in an array whose strings have no fixed length
_OVERHEAD_BYTES = 256  # of a chunk: its entry in a shard's index, and its codecs' headers
_MOST_TEXT_BYTES = 2**26  # of a chunk of such an array


def bounded(array: Any, folder: Folder | None = None) -> Any:
    """The same array, to read from. A chunk that unpacks to more than its shape is an error.

    With `folder`, which is where the array is, so is a file that is too large to be such a chunk.
    """
    stated = array.metadata
    with zarr_metadata.quietly():
        if stated.zarr_format == 2:
            stated, most = _bounded_v2(stated, array.dtype)
        else:
            codecs, most = _bounded_v3(stated.codecs, array.shards or array.chunks, array.dtype)
            stated = dataclasses.replace(stated, codecs=codecs)
    path = StorePath(FolderStore(folder, most)) if folder else array.store_path
    return zarr.Array(zarr.AsyncArray(stated, path))


def _chunk_bytes(shape: Shape, dtype: DType) -> int:
    if dtype.kind in "OT":
        return min(math.prod(shape) * _TEXT_BYTES + 2**16, _MOST_TEXT_BYTES)
    return math.prod(shape) * dtype.itemsize


def _bounded_v2(stated: Any, dtype: DType) -> tuple[Any, int]:
    """The metadata with limits, and the most bytes that a chunk's file can have."""
    most = _chunk_bytes(stated.chunks, dtype)
    ceiling, codecs = most_encoded(_MOST_WIDENING * most), []
    for codec in (*(stated.filters or ()), *filter(None, [stated.compressor])):
        codecs.append(_Limited(_checked(codec), most, dtype))
        most = min(most_encoded_by(codec, most), ceiling)
        dtype = getattr(codec, "astype", getattr(codec, "encode_dtype", dtype))
    compressor = codecs.pop() if stated.compressor else None
    return dataclasses.replace(stated, filters=codecs, compressor=compressor), most


def _bounded_v3(codecs: Iterable[Any], shape: Shape, dtype: DType) -> tuple[list[Any], int]:
    """The codecs with limits, and the most bytes that they can make of a chunk of `shape`."""
    result: list[Any] = []
    most = _chunk_bytes(shape, dtype)
    ceiling = most_encoded(_MOST_WIDENING * most)
    for codec in codecs:
        if isinstance(codec, ShardingCodec):
            check_limits(codec.chunk_shape, shape, dtype, "Save the input with smaller {}.")
            inner, each = _bounded_v3(codec.codecs, codec.chunk_shape, dtype)
            count = math.prod(shape) // math.prod(codec.chunk_shape)
            # Twice, since a writer that updates a shard in place leaves unused bytes in it.
            most = 2 * min(count * each, ceiling) + count * _OVERHEAD_BYTES
            result.append(dataclasses.replace(codec, codecs=tuple(inner)))
        elif isinstance(codec, BytesCodec):
            result.append(codec)
        elif isinstance(codec, ArrayArrayCodec):
            if hasattr(codec, "codec_config"):  # one from numcodecs
                most = min(most_encoded_by(_checked_filter(_loaded(codec)), most), ceiling)
            elif not isinstance(codec, TransposeCodec):
                most = ceiling
            result.append(codec)
        else:
            if not isinstance(codec, ArrayBytesCodec):
                result.append(_Compressor(_loaded(codec), most))
            elif dtype.kind in "OT":
                result += [codec, _Trial(_loaded(codec), most)]
            else:
                result.append(_Serializer(_loaded(codec), most))
            most = min(most_encoded(most), max(most, ceiling) + _OVERHEAD_BYTES)
    return result, most


def _loaded(codec: Any) -> Any:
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
    if not can_bound(codec.codec_id):
        raise InvalidValueError(
            f"The input has the codec {codec.codec_id}, which could unpack to any size. If you "
            "trust the store, open it with dask.array.from_zarr and pass that array instead."
        )
    return codec


def _checked_filter(codec: Any) -> Any:
    """zarr-python checks the number of values that a v3 filter is given, but not their width."""
    for name in ("dtype", "astype", "encode_dtype", "decode_dtype"):
        if np.dtype(getattr(codec, name, None)).itemsize > _MOST_WIDENING:
            raise InvalidValueError(f"The input's filter {codec.codec_id} is not for numbers.")
    return codec


def _decode(codec: Any, data: Any, most: int, dtype: DType) -> Any:
    if codec.codec_id != "pcodec":
        return decode_within(codec, data, most)
    from pcodec import standalone  # type: ignore[import-not-found]

    values = np.empty(most // dtype.itemsize, dtype)
    progress = standalone.simple_decompress_into(bytes(data), values)
    if not progress.finished:
        raise ValueError(f"it holds over {most:,} bytes, which is more than a chunk")
    return values[: progress.n_processed]


class _Limited(numcodecs.abc.Codec):  # type: ignore[misc]
    """A filter or the compressor of a Zarr v2 array."""

    codec_id = "limited"

    def __init__(self, codec: Any, most: int, dtype: DType) -> None:
        self._codec, self._most, self._dtype = codec, most, dtype

    def encode(self, buf: Any) -> Any:
        raise NotImplementedError

    def decode(self, buf: Any, out: Any = None) -> Any:
        return _decode(self._codec, buf, self._most, self._dtype)


@dataclass(frozen=True, eq=False)
class _LimitedV3:
    codec: Any
    most: int
    is_fixed_size = False

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        raise NotImplementedError

    async def _decoded(self, data: Any, spec: Any) -> Any:
        given = data.as_numpy_array(), self.most, spec.dtype.to_native_dtype()
        return await asyncio.to_thread(_decode, self.codec, *given)


class _Compressor(_LimitedV3, BytesBytesCodec):
    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        data = await self._decoded(chunk_data, chunk_spec)
        return chunk_spec.prototype.buffer.from_array_like(np.frombuffer(data, np.uint8))


class _Serializer(_LimitedV3, ArrayBytesCodec):
    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        values = (await self._decoded(chunk_data, chunk_spec)).reshape(chunk_spec.shape)
        return chunk_spec.prototype.nd_buffer.from_ndarray_like(values)


class _Trial(_LimitedV3, BytesBytesCodec):
    """Checks the bytes and passes them on, since zarr-python insists on its own codec for text."""

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        await self._decoded(chunk_data, chunk_spec)
        return chunk_data

"""zstd encoding on the GPU, through nvCOMP's C interface.

Decoding stays on the CPU: it is several times cheaper there than encoding, and nvCOMP leaves
undefined what a damaged frame does.
"""

import ctypes
import functools
import math
from ctypes import byref, c_size_t, c_void_p
from typing import Any

import cupy
import numpy as np

from pipeline.backends.cuda.transfer import allocate, bits, kernels, lane
from pipeline.core.dtypes import Array
from pipeline.core.geometry import Shape, ceil_div, round_up, slices, whole
from pipeline.errors import RunError

_ALIGNMENT = 16
_BYTE = np.dtype(np.uint8)


class _Options(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_char * 64),)


@functools.cache
def library() -> Any:
    """Load nvCOMP 6, or return None if it is not installed.

    Other versions have other signatures.
    """
    try:
        from nvidia import libnvcomp

        return libnvcomp.load_library() if libnvcomp.__version__.startswith("6.") else None
    except (ImportError, OSError):
        return None


def encode(pixels: Array, chunk: Shape, fill: Any) -> list[Array | None]:
    """Encode each chunk of `pixels`, and return the zstd frames on the device, in C order.

    A chunk that is all `fill` gives None. Chunks that extend past `pixels` are padded.
    """
    gpu, blank = pixels.device.id, bits(np.array(0 if fill is None else fill, pixels.dtype)).item()
    with kernels(gpu):
        chunks = _by_chunk(bits(pixels), chunk, blank)
        wanted = np.arange(len(chunks))
        if fill is not None:
            wanted = np.flatnonzero(_has_data(chunks, blank).get())
    frames: list[Array | None] = [None] * len(chunks)
    if len(wanted):
        for index, frame in zip(wanted, _encode_rows(chunks, wanted), strict=True):
            frames[index] = frame
    return frames


def _encode_rows(chunks: Array, wanted: Array) -> list[Array]:
    """Encode the `wanted` rows of `chunks` as one batch.

    It runs on a lane's stream, since a batch leaves much of the GPU free for other work.
    """
    gpu, size, options = chunks.device.id, chunks[0].nbytes, _Options()
    count, each, total = c_size_t(len(wanted)), c_size_t(size), c_size_t(len(wanted) * size)
    most, scratch_size = c_size_t(), c_size_t()
    with lane(gpu) as own:
        stream = c_void_p(own.stream.ptr)
        _call("GetMaxOutputChunkSize", each, options, byref(most))
        _call("GetTempSize", count, each, options, byref(scratch_size), total, stream)
        scratch = allocate((scratch_size.value,), _BYTE, gpu)
        room = allocate((len(wanted), round_up(most.value, _ALIGNMENT)), _BYTE, gpu)

        # The table holds each chunk's address and size, its frame's address and size, and a status.
        rows = own.staging((5, len(wanted)), np.dtype(np.int64))
        rows[0], rows[1], rows[3:] = chunks.data.ptr + wanted * size, size, 0
        rows[2] = room.data.ptr + np.arange(len(wanted)) * room.shape[1]
        table = allocate(rows.shape, rows.dtype, gpu)
        own.upload(rows, table)
        sources, sizes, targets, lengths, statuses = (c_void_p(row.data.ptr) for row in table)
        inputs = sources, sizes, each, count, c_void_p(scratch.data.ptr), scratch_size
        _call("Async", *inputs, targets, lengths, options, statuses, stream)
        # Wait here, since a copy that did the waiting could hold up other streams' copies.
        own.settle()
        own.download(table, rows)
        if rows[4].any():
            raise RunError("nvCOMP could not encode a chunk.")
        return [room[slot, :length] for slot, length in enumerate(rows[3].tolist())]


def _by_chunk(pixels: Array, chunk: Shape, blank: int) -> Array:
    """Rearrange `pixels` into one row for each chunk, padded with `blank`."""
    counts = tuple(map(ceil_div, pixels.shape, chunk))
    padded = tuple(count * length for count, length in zip(counts, chunk, strict=True))
    if padded != pixels.shape:
        inner, pixels = pixels, cupy.full(padded, blank, pixels.dtype)
        pixels[slices(whole(inner.shape))] = inner
    split = pixels.reshape([n for pair in zip(counts, chunk, strict=True) for n in pair])
    order = [*range(0, split.ndim, 2), *range(1, split.ndim, 2)]
    return cupy.ascontiguousarray(split.transpose(order)).reshape(math.prod(counts), -1)


def _has_data(chunks: Array, blank: int) -> Array:
    found = cupy.zeros(len(chunks), np.bool_)
    _MARK(chunks, chunks.dtype.type(blank), np.int64(chunks.shape[1]), found)
    return found


# This finds the chunks with data. A reduction over a few long rows would leave the GPU mostly idle.
_MARK = cupy.ElementwiseKernel(
    "T value, T blank, int64 length",
    "raw bool found",
    "if (value != blank && !found[i / length]) found[i / length] = true;",
    "mark_chunks_with_data",
)


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), f"nvcompBatchedZstdCompress{name}")(*arguments):
        raise RunError(f"nvCOMP failed with status {status}.")

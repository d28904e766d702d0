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

from pipeline.backends.cuda.transfer import bits, settle
from pipeline.dtypes import Array
from pipeline.errors import RunError
from pipeline.geometry import Shape, ceil_div, round_up, slices, whole

_ALIGNMENT = 16


class _Options(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_char * 64),)


@functools.cache
def library() -> Any:
    """None if nvCOMP 6 is not installed. Other versions have other signatures."""
    try:
        from nvidia import libnvcomp

        return libnvcomp.load_library() if libnvcomp.__version__.startswith("6.") else None
    except (ImportError, OSError):
        return None


def encode(pixels: Array, chunk: Shape, fill: Any) -> list[Array | None]:
    """A frame on the device for each chunk of `pixels`, in C order; None if it is all `fill`.

    Chunks that stick out of `pixels` are padded.
    """
    blank = bits(np.array(0 if fill is None else fill, pixels.dtype)).item()
    chunks = _by_chunk(bits(pixels), chunk, blank)
    count, size = len(chunks), chunks[0].nbytes
    wanted = np.arange(count)
    if fill is not None:
        wanted = np.flatnonzero(_differing(chunks, blank).get())
    frames: list[Array | None] = [None] * count
    if not len(wanted):
        return frames

    options, stream = _Options(), c_void_p(cupy.cuda.get_current_stream().ptr)
    most, scratch_size = c_size_t(), c_size_t()
    batch = c_size_t(len(wanted)), c_size_t(size)
    _call("GetMaxOutputChunkSize", c_size_t(size), options, byref(most))
    total = c_size_t(len(wanted) * size)
    _call("GetTempSize", *batch, options, byref(scratch_size), total, stream)
    scratch = cupy.empty(scratch_size.value, np.uint8)
    room = cupy.empty((len(wanted), round_up(most.value, _ALIGNMENT)), np.uint8)

    # For each chunk: where it is, its size, where its frame goes, the frame's size, and a status.
    rows = np.zeros((5, len(wanted)), np.int64)
    rows[0], rows[1] = chunks.data.ptr + wanted * size, size
    rows[2] = room.data.ptr + np.arange(len(wanted)) * room.shape[1]
    table = cupy.asarray(rows)
    sources, sizes, targets, lengths, statuses = (c_void_p(row.data.ptr) for row in table)
    workspace = c_void_p(scratch.data.ptr), scratch_size
    _call(
        "Async",
        *(sources, sizes, *batch[::-1], *workspace, targets, lengths, options, statuses, stream),
    )
    settle()
    rows = table.get()
    if rows[4].any():
        raise RunError("nvCOMP could not encode a chunk.")
    for slot, (index, length) in enumerate(zip(wanted, rows[3].tolist(), strict=True)):
        frames[index] = room[slot, :length]
    return frames


def _by_chunk(pixels: Array, chunk: Shape, blank: int) -> Array:
    """A row for each chunk."""
    counts = tuple(map(ceil_div, pixels.shape, chunk))
    padded = tuple(count * length for count, length in zip(counts, chunk, strict=True))
    if padded != pixels.shape:
        inner, pixels = pixels, cupy.full(padded, blank, pixels.dtype)
        pixels[slices(whole(inner.shape))] = inner
    split = pixels.reshape([n for pair in zip(counts, chunk, strict=True) for n in pair])
    order = [*range(0, split.ndim, 2), *range(1, split.ndim, 2)]
    return cupy.ascontiguousarray(split.transpose(order)).reshape(math.prod(counts), -1)


def _differing(chunks: Array, blank: int) -> Array:
    found = cupy.zeros(len(chunks), np.bool_)
    _MARK(chunks, chunks.dtype.type(blank), np.int64(chunks.shape[1]), found)
    return found


# A reduction over a few long rows would leave most of the GPU idle.
_MARK = cupy.ElementwiseKernel(
    "T value, T blank, int64 length",
    "raw bool found",
    "if (value != blank && !found[i / length]) found[i / length] = true;",
    "mark_chunks_with_data",
)


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), f"nvcompBatchedZstdCompress{name}")(*arguments):
        raise RunError(f"nvCOMP failed with status {status}.")

"""zstd encoding on a GPU, through nvCOMP's C interface. It has the same functions as `lz4`."""

import ctypes
import functools
from ctypes import byref, c_size_t, c_void_p
from typing import Any

import numpy as np

from pipeline.backends.cuda.transfer import Lane
from pipeline.core.dtypes import Array
from pipeline.core.geometry import round_up
from pipeline.errors import RunError
from pipeline.util.native import Integers

_SOURCE_ALIGNMENT, _TARGET_ALIGNMENT = 4, 16
_LONGEST_STREAM = 2**24


class _Options(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_char * 64),)


@functools.cache
def library() -> Any:
    """Load nvCOMP 6, or return None without it. Other versions have other signatures."""
    try:
        from nvidia import libnvcomp

        return libnvcomp.load_library() if libnvcomp.__version__.startswith("6.") else None
    except (ImportError, OSError):
        return None


def takes(sizes: Integers) -> bool:
    return bool(
        library() and sizes.max() <= _LONGEST_STREAM and not (sizes % _SOURCE_ALIGNMENT).any()
    )


def encode(lane: Lane, sources: Integers, sizes: Integers) -> tuple[Array, Integers, Integers]:
    """Return a buffer, and the place and length of each stream's frame in it."""
    count, largest, total = map(c_size_t, (len(sizes), int(sizes.max()), int(sizes.sum())))
    options, stream = _Options(), c_void_p(lane.stream.ptr)
    most, work_size = c_size_t(), c_size_t()
    _call("GetMaxOutputChunkSize", largest, options, byref(most))
    _call("GetTempSize", count, largest, options, byref(work_size), total, stream)
    step = round_up(most.value, _TARGET_ALIGNMENT)
    room, places = lane.on_device("streams", len(sizes) * step), np.arange(len(sizes)) * step
    work = lane.on_device("work", work_size.value)

    # The table's rows are the streams' addresses and sizes, those of the frames, and the statuses.
    table = lane.on_host("streams", 5 * 8 * len(sizes)).view(np.int64).reshape(5, -1)
    table[0], table[1], table[2], table[3:] = sources, sizes, room.data.ptr + places, 0
    there = lane.on_device("table", table.nbytes)
    lane.send(table, there)
    rows = [c_void_p(there.data.ptr + number * table[0].nbytes) for number in range(5)]
    inputs = *rows[:2], largest, count, c_void_p(work.data.ptr), work_size
    _call("Async", *inputs, *rows[2:4], options, rows[4], stream)
    lane.settle()  # A copy that did this waiting could hold up other streams' copies.
    lane.receive(there, table)
    if table[4].any():
        raise RunError("nvCOMP could not encode a chunk.")
    return room, places, table[3].copy()


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), f"nvcompBatchedZstdCompress{name}")(*arguments):
        raise RunError(f"nvCOMP failed with status {status}.")

"""zstd encoding on a GPU, through nvCOMP's C interface. It has the same functions as `lz4`."""

import ctypes
import functools
import threading
from ctypes import byref, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.backends.cuda.codecs import NVCOMP_ALIGNMENT, NVCOMP_BATCHES, NVCOMP_LONGEST_STREAM
from pipeline.backends.cuda.transfer import Lane
from pipeline.core.dtypes import Array
from pipeline.core.geometry import round_up
from pipeline.errors import RunError
from pipeline.storage.batches import packed
from pipeline.util.native import Integers

_TARGET_ALIGNMENT = 16
_encoders: "dict[int, _Encoder]" = {}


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
        library() and sizes.max() <= NVCOMP_LONGEST_STREAM and not (sizes % NVCOMP_ALIGNMENT).any()
    )


@dataclass(eq=False)
class _Request:
    """The streams of one batch that have the same size."""

    sources: Integers
    size: int
    targets: Integers
    lengths: Integers | None = None  # of their frames, once they are encoded


class _Encoder:
    """One GPU's nvCOMP, which needs a gigabyte to work in and many streams at once to be fast.

    So the threads share it. The first to find it free encodes for all those that are waiting.
    """

    def __init__(self, gpu: int) -> None:
        self._lane, self._is_busy = Lane(gpu), False
        self._waiting: list[_Request] = []
        self._changed = threading.Condition()

    def encode(self, own: _Request) -> Integers:
        with self._changed:
            self._waiting.append(own)
            self._changed.wait_for(lambda: own.lengths is not None or not self._is_busy)
            if own.lengths is not None:
                return own.lengths
            self._waiting.remove(own)
            # nvCOMP adapts to the largest stream, and a batch's frames must not depend on luck.
            alike = [each for each in self._waiting if each.size == own.size]
            group, self._is_busy = [own, *alike[: NVCOMP_BATCHES - 1]], True
        lengths = []  # If this fails, each of the others tries for itself.
        try:
            lengths = self._run(group)
        finally:
            with self._changed:
                for each, its in zip(group, lengths, strict=False):
                    each.lengths = its
                self._waiting = [each for each in self._waiting if each.lengths is None]
                self._is_busy = False
                self._changed.notify_all()
        return lengths[0]

    def _run(self, group: list[_Request]) -> list[Integers]:
        lane, counts = self._lane, [len(each.sources) for each in group]
        # The rows are the streams' addresses and sizes, those of the frames, and the statuses.
        table = lane.on_host("table", 5 * 8 * sum(counts)).view(np.int64).reshape(5, -1)
        table[0], table[2] = np.concatenate([(each.sources, each.targets) for each in group], 1)
        table[1], table[3:] = (size := group[0].size), 0
        usual = self._work_bytes(NVCOMP_BATCHES * max(counts), size)
        work = lane.on_device("work", self._work_bytes(sum(counts), size), usual)
        lane.send(table, there := lane.on_device("table", table.nbytes))
        rows = [c_void_p(there.data.ptr + number * table[0].nbytes) for number in range(5)]
        inputs = *rows[:2], c_size_t(size), c_size_t(sum(counts))
        outputs = *rows[2:4], _Options(), rows[4], c_void_p(lane.stream.ptr)
        try:
            _call("Async", *inputs, c_void_p(work.data.ptr), c_size_t(work.size), *outputs)
        finally:
            lane.settle()  # A copy that did this waiting could hold up other streams' copies.
        lane.receive(there, table)
        if table[4].any():
            raise RunError("nvCOMP could not encode a chunk.")
        return np.split(table[3].copy(), np.cumsum(counts)[:-1])

    def _work_bytes(self, count: int, largest: int) -> int:
        size, stream = c_size_t(), c_void_p(self._lane.stream.ptr)
        sizes = c_size_t(count), c_size_t(largest), _Options()
        _call("GetTempSize", *sizes, byref(size), c_size_t(count * largest), stream)
        return size.value


def encode(lane: Lane, sources: Integers, sizes: Integers) -> tuple[Array, Integers, Integers]:
    """Return a buffer, and the place and length of each stream's frame in it.

    nvCOMP takes memory for each stream as if it were the largest, so each size has its own call.
    """
    distinct, kinds = np.unique(sizes, return_inverse=True)
    steps = np.array(list(map(_room_for, distinct.tolist())))[kinds]
    room, places, lengths = lane.on_device("streams", int(steps.sum())), packed(steps), 0 * sizes
    lane.settle()  # since the encoder has a stream of its own
    encoder = _encoders.get(lane.gpu) or _encoders.setdefault(lane.gpu, _Encoder(lane.gpu))
    for size in reversed(distinct.tolist()):  # The largest usually needs the most working memory.
        own = sizes == size
        lengths[own] = encoder.encode(_Request(sources[own], size, room.data.ptr + places[own]))
    return room, places, lengths


def _room_for(size: int) -> int:
    _call("GetMaxOutputChunkSize", c_size_t(size), _Options(), byref(most := c_size_t()))
    return round_up(most.value, _TARGET_ALIGNMENT)


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), f"nvcompBatchedZstdCompress{name}")(*arguments):
        raise RunError(f"nvCOMP failed with status {status}.")

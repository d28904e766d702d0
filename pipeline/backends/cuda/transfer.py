"""Copies between the host and a GPU that overlap with kernels and with each other.

Kernels run on the default stream, one after the other, since each fills the GPU. All device memory
is taken there too, so that CuPy keeps one pool of it. Each thread that copies has a lane: a stream
of its own, and a pinned and a device buffer that it reuses.
"""

import contextlib
import math
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np

from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import Shape, round_up

_LARGEST_KEPT = 2**28  # bytes of a lane's buffers, from one use to the next
_GROWTH = 2**20
_SHORTEST_RUN = 2**18
_threads = threading.local()
_lanes: "weakref.WeakSet[Lane]" = weakref.WeakSet()


@contextlib.contextmanager
def kernels(gpu: int) -> Iterator[None]:
    """Work on a GPU's default stream that is done when the block ends, and so is fit for lanes."""
    with cupy.cuda.Device(gpu), cupy.cuda.Stream.null:
        yield
        _wait(_event())


def allocate(shape: Shape, dtype: DType, gpu: int) -> Array:
    """Device memory for lanes. A kernel that is still queued may be using what the pool gives."""
    with kernels(gpu):
        return cupy.empty(shape, dtype)


def _event() -> Any:
    return cupy.cuda.Event(block=True, disable_timing=True)


def _wait(event: Any) -> None:
    """Wait, without spinning, for what has been queued on the current stream."""
    event.record()
    event.synchronize()


def pinned(size: int) -> Array:
    """Page-locked bytes. CuPy's own pool would round their number up to a power of two."""
    memory = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(max(size, 1)), 0)
    return np.frombuffer(memory, np.uint8, size)


def is_pinned(array: Array) -> bool:
    """Whether a GPU can copy `array` where it lies, in runs that are long enough to pay."""
    if not (array.dtype.isnative and array.size):
        return False
    run = next(_runs(array))
    if run.size < array.size and run.nbytes < _SHORTEST_RUN:
        return False
    kind = cupy.cuda.runtime.pointerGetAttributes(array.ctypes.data).type
    return bool(kind == cupy.cuda.runtime.memoryTypeHost)


def _runs(array: Array) -> Iterator[Array]:
    """The contiguous parts, in C order."""
    if array.flags.c_contiguous:
        yield array
    else:
        for index in range(len(array)):
            yield from _runs(array[index, ...])


class Lane:
    """For use inside `lane`, with pinned host arrays. Each method returns when it is done."""

    def __init__(self, gpu: int) -> None:
        self.gpu = gpu
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self._done = _event()
        self._buffers: dict[bool, Array] = {}
        _lanes.add(self)

    def staging(self, shape: Shape, dtype: DType) -> Array:
        """Pinned memory, which is the caller's until it next asks."""
        return self._buffer(shape, dtype, on_device=False)

    def upload(self, host: Array, target: Array) -> None:
        direct = target.flags.c_contiguous
        landing = target if direct else self._buffer(host.shape, host.dtype, on_device=True)
        for number, run in enumerate(_runs(host)):
            place = landing.data + number * run.nbytes
            place.copy_from_host_async(run.ctypes.data, run.nbytes, self.stream)
        if not direct:
            cupy.copyto(bits(target), bits(landing))
        self.settle()

    def download(self, source: Array, host: Array) -> None:
        if not source.flags.c_contiguous:
            packed = self._buffer(source.shape, source.dtype, on_device=True)
            cupy.copyto(bits(packed), bits(source))
            source = packed
        for number, run in enumerate(_runs(host)):
            place = source.data + number * run.nbytes
            place.copy_to_host_async(run.ctypes.data, run.nbytes, self.stream)
        self.settle()

    def settle(self) -> None:
        _wait(self._done)

    def trim(self) -> None:
        buffers = self._buffers.copy().items()  # another thread may be dropping one
        self._buffers = {place: each for place, each in buffers if each.size <= _LARGEST_KEPT}

    def _buffer(self, shape: Shape, dtype: DType, on_device: bool) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if (buffer := self._buffers.pop(on_device, None)) is None or buffer.size < size:
            del buffer
            room = round_up(size, _GROWTH)  # pinning is slow, and frames differ a little in size
            buffer = allocate((room,), np.dtype(np.uint8), self.gpu) if on_device else pinned(room)
        self._buffers[on_device] = buffer
        return buffer[:size].view(dtype).reshape(shape)


@contextlib.contextmanager
def lane(gpu: int) -> Iterator[Lane]:
    """This thread's lane to a GPU, with that GPU and the lane's stream current."""
    with cupy.cuda.Device(gpu):
        lanes = vars(_threads).setdefault("lanes", {})
        if gpu not in lanes:
            lanes[gpu] = Lane(gpu)
        with lanes[gpu].stream:
            try:
                yield lanes[gpu]
            finally:
                lanes[gpu].trim()


def drop_buffers(gpu: int) -> None:
    """Let go of the lanes' device buffers, each of which may pin a far larger block of the pool."""
    for each in list(_lanes):
        if each.gpu == gpu:
            each._buffers.pop(True, None)


def bits(array: Array) -> Array:
    """As unsigned integers, so that one copying kernel serves all dtypes of a size."""
    return array.view(f"u{array.dtype.itemsize}")

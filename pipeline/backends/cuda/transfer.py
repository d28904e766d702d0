"""Copies between the host and a GPU that overlap with kernels and with each other.

Kernels run on the default stream, one after the other, since each fills the GPU. All device memory
is taken there too, so that CuPy keeps one pool of it. Each thread that copies has a lane: a stream
of its own, and pinned and device buffers that it reuses.
"""

import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, cast

import cupy
import numpy as np
from numpy.typing import ArrayLike

from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import Shape, round_up
from pipeline.storage.batches import Bytes
from pipeline.util.heap import unpooled
from pipeline.util.native import Integers

_LARGEST_KEPT = 2**28  # bytes of a lane's buffers, from one use to the next
_GROWTH = 2**16
_SHORTEST_RUN = 2**18
_SMALLEST_REGISTERED, _PAGE = 2**22, 2**12
_threads = threading.local()
_lanes: "weakref.WeakSet[Lane]" = weakref.WeakSet()


@contextlib.contextmanager
def kernels(gpu: int) -> Iterator[None]:
    """Work on a GPU's default stream that is done when the block ends, and so is fit for lanes."""
    with cupy.cuda.Device(gpu), cupy.cuda.Stream.null:
        yield
        (done := _event()).record()
        done.synchronize()


def allocate(shape: Shape, dtype: DType, gpu: int) -> Array:
    """Device memory for lanes. A kernel that is still queued may be using what the pool gives."""
    with kernels(gpu):
        return cupy.empty(shape, dtype)


def _event() -> Any:
    """An event that a thread waits for without spinning."""
    return cupy.cuda.Event(block=True, disable_timing=True)


def pinned(size: int) -> Array:
    """Page-locked bytes. CuPy's own pool would round their number up to a power of two."""
    memory = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(max(size, 1)), 0)
    return np.frombuffer(memory, np.uint8, size)


def _registered(size: int) -> Array:
    """Like `pinned`, but quicker for many bytes, since the driver only has to lock huge pages."""
    if size < _SMALLEST_REGISTERED:
        return pinned(size)
    runtime, memory = cupy.cuda.runtime, unpooled((size,), np.dtype(np.uint8))
    memory[::_PAGE] = 0
    runtime.hostRegister(memory.ctypes.data, size, runtime.hostAllocPortable)
    array = np.frombuffer(memory.data, np.uint8)  # a new owner, which all views keep alive
    weakref.finalize(array, lambda: runtime.hostUnregister(memory.ctypes.data)).atexit = False
    return array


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
    """For use inside `lane`, with pinned host arrays.

    Its buffers have names. Each is the caller's until that name is next asked for, and the caller
    must keep a reference to it until the lane has settled. One that has to grow gets at least its
    `usual` size, so that it seldom grows again.
    """

    def __init__(self, gpu: int) -> None:
        self.gpu = gpu
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self._done = _event()
        self._on_host: dict[str, Array] = {}
        self._on_device: dict[str, Array] = {}
        _lanes.add(self)

    def on_host(self, name: str, size: int) -> Bytes:
        """Pinned bytes that a kernel can use directly."""
        return cast(Bytes, _reused(self._on_host, name, size, 0, pinned))

    def on_device(self, name: str, size: int, usual: int = 0) -> Array:
        outgrows_a_large_one = _LARGEST_KEPT < len(self._on_device.get(name, ())) < size

        def new(size: int) -> Array:
            if outgrows_a_large_one:  # The pool would keep that, and the plan does not count it.
                cupy.get_default_memory_pool().free_all_blocks()
            return allocate((size,), np.dtype(np.uint8), self.gpu)

        return _reused(self._on_device, name, size, usual, new)

    def staging(self, size: int, usual: int = 0) -> Bytes:
        """The one large pinned buffer, through which pixels or encoded chunks cross the bus."""
        return cast(Bytes, _reused(self._on_host, "staging", size, usual, _registered))

    def staging_like(self, array: Array) -> Array:
        return self.staging(array.nbytes).view(array.dtype).reshape(array.shape)

    def table(self, name: str, *columns: ArrayLike) -> Integers:
        """Broadcast columns in pinned memory, where a kernel can read and write them directly."""
        shape = np.broadcast(*columns).shape
        table = self.on_host(name, 8 * len(columns) * math.prod(shape)).view(np.int64)
        for number, values in enumerate(columns):
            table[number :: len(columns)].reshape(shape)[...] = values
        return table.reshape(-1, len(columns))

    def send(self, host: Array, target: Array) -> None:
        """Queue a copy to a contiguous array on the device."""
        for number, run in enumerate(_runs(host)):
            place = target.data + number * run.nbytes
            place.copy_from_host_async(run.ctypes.data, run.nbytes, self.stream)

    def receive(self, source: Array, host: Array) -> None:
        """Copy from a contiguous array on the device, and wait for that."""
        for number, run in enumerate(_runs(host)):
            place = source.data + number * run.nbytes
            place.copy_to_host_async(run.ctypes.data, run.nbytes, self.stream)
        self.settle()

    def upload(self, host: Array, target: Array) -> None:
        landing = target if target.flags.c_contiguous else self._contiguous(target)
        self.send(host, landing)
        if landing is not target:
            cupy.copyto(bits(target), bits(landing))
        self.settle()

    def download(self, source: Array, host: Array) -> None:
        packed = source if source.flags.c_contiguous else self._contiguous(source)
        if packed is not source:
            cupy.copyto(bits(packed), bits(source))
        self.receive(packed, host)

    def settle(self) -> None:
        self._done.record(self.stream)
        self._done.synchronize()

    def trim(self) -> None:
        for buffers in (self._on_host, self._on_device):
            for name, each in buffers.copy().items():  # another thread may be dropping them
                if each.size > _LARGEST_KEPT:
                    buffers.pop(name, None)

    def _contiguous(self, like: Array) -> Array:
        return self.on_device("rows", like.nbytes).view(like.dtype).reshape(like.shape)


def _reused(
    buffers: dict[str, Array], name: str, size: int, usual: int, new: Callable[[int], Array]
) -> Array:
    if (buffer := buffers.pop(name, None)) is None or buffer.size < size:
        del buffer
        buffer = new(round_up(max(size, usual, 1), _GROWTH))
    buffers[name] = buffer
    return buffer[:size]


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
            except BaseException:
                lanes[gpu].settle()  # before the memory of any queued work is freed
                raise
            finally:
                lanes[gpu].trim()


def drop_buffers(gpu: int) -> None:
    """Let go of the lanes' device buffers, each of which may pin a far larger block of the pool."""
    for each in list(_lanes):
        if each.gpu == gpu:
            each._on_device.clear()


def bits(array: Array) -> Array:
    """As unsigned integers, so that one copying kernel serves all dtypes of a size."""
    return array.view(f"u{array.dtype.itemsize}")

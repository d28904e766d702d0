"""Compile and start kernels through CuPy."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import cupy
import numpy as np

from pipeline.backends.cuda import ranks
from pipeline.backends.cuda.kernel import (
    OPTIONS,
    WIDEST_ACCESS,
    Kernel,
    Launch,
    Scratch,
    Table,
    by_value,
)
from pipeline.backends.cuda.schedule import is_one_launch, schedule
from pipeline.backends.passes import Blend, Pass, constants
from pipeline.core.dtypes import Array, DType, is_cupy
from pipeline.core.geometry import Shape, shape_of
from pipeline.core.primitives import Pointwise
from pipeline.errors import DeviceMemoryError

NULL: Any = np.uint64(0)
_is_compiling_only = ContextVar("compiling only", default=False)


@contextlib.contextmanager
def compiling_only() -> Iterator[None]:
    """Within the block, `start` compiles its kernel but leaves the result unset."""
    token = _is_compiling_only.set(True)
    try:
        yield
    finally:
        _is_compiling_only.reset(token)


@contextlib.contextmanager
def on_device(block: Array) -> Iterator[Array]:
    """Yield `block` as a CuPy array, with its GPU current.

    A CuPy array stays on the caller's stream. A NumPy array is copied on this thread's own stream,
    so that a worker's threads do not wait for each other.
    """
    try:
        if is_cupy(block):
            with block.device:
                yield block
        else:
            with cupy.cuda.Stream.ptds:
                resident = cupy.empty(block.shape, block.dtype)
                resident.set(np.ascontiguousarray(block))
                yield resident
    except cupy.cuda.memory.OutOfMemoryError as error:
        raise DeviceMemoryError(
            f"The GPU ran out of memory on a block of shape {block.shape}. Use smaller tiles."
        ) from error


def arithmetic(
    passes: Sequence[Pass], block: Array, work: DType, dtype: DType, tally: Array | None
) -> Array:
    values = cupy.ascontiguousarray(block)
    aligned, count = is_aligned(values), tally is not None
    # A blend holds a device array, which the cache must not keep alive.
    blends = any(isinstance(each.primitive, Blend) for each in passes)
    launches = (schedule if blends else _remembered_schedule)(
        tuple(passes), values.shape, values.dtype, work, dtype, aligned=aligned, count=count
    )
    for each in launches:
        values = start(each.launch, values, each.shape, each.finish, tally)
    return values


def rank(passes: Sequence[Pass], block: Array) -> tuple[Array, int]:
    values = cupy.ascontiguousarray(block)
    room = most_shared_bytes(values)
    launch, taken = _remembered_rank(tuple(passes), values.dtype, is_aligned(values), room)
    return start(launch, values, shape_of(passes[taken - 1].box)), taken


def non_flat(each: Pass, block: Array) -> Array:
    values = cupy.ascontiguousarray(block)
    launch = _remembered_non_flat(each, values.dtype, most_shared_bytes(values))
    return start(launch, values, shape_of(each.box))


def majority(each: Pass, block: Array, valid: Array | None) -> Array:
    values = cupy.ascontiguousarray(block)
    launch = _remembered_majority(each, values.dtype, valid is not None, most_shared_bytes(values))
    mask = NULL if valid is None else cupy.ascontiguousarray(valid)
    return start(launch, values, shape_of(each.box), more=[mask])


# These are cached because choosing a launch can take as long as running it.
_remembered_schedule = functools.lru_cache(maxsize=32)(schedule)
_remembered_rank = functools.lru_cache(maxsize=32)(ranks.plan)
_remembered_non_flat = functools.lru_cache(maxsize=32)(ranks.plan_non_flat)
_remembered_majority = functools.lru_cache(maxsize=32)(ranks.plan_majority)
fuses = functools.lru_cache(maxsize=32)(is_one_launch)


def is_aligned(values: Array) -> bool:
    return bool(values.data.ptr % WIDEST_ACCESS == 0)


def most_shared_bytes(values: Array) -> int:
    """Return the most shared memory that a block can have on the GPU that holds `values`."""
    return int(_attributes(values.device.id)["MaxSharedMemoryPerBlockOptin"])


def start(
    launch: Launch,
    values: Array,
    shape: Shape,
    finish: Sequence[Pointwise] = (),
    tally: Array | None = None,
    more: Sequence[Array] = (),
) -> Array:
    """Launch a kernel on `values`, and return its result. `more` follows the launch's arguments."""
    kernel = launch.kernel
    function, resident = compiled(kernel, values.device.id)
    blocks, arguments = launch.configure(resident)
    result = cupy.empty(shape, kernel.types.result)
    if _is_compiling_only.get():
        return result
    other = NULL
    for primitive in finish:
        if isinstance(primitive, Blend):
            other = cupy.ascontiguousarray(primitive.other)
            other = other if is_aligned(other) else other.copy()
    work = kernel.types.work
    numbers = by_value(
        [*(value for primitive in finish for value in constants(primitive, work)), 0], work
    )
    own = list(map(_on_gpu, arguments))
    arrays = (values, result, other, NULL if tally is None else tally, numbers)
    shared_bytes = kernel.shared_bytes + launch.shared_bytes
    function((blocks,), (kernel.threads,), (*arrays, *own, *more), shared_mem=shared_bytes)
    return result


def _on_gpu(argument: Any) -> Any:
    if isinstance(argument, Scratch):
        return cupy.empty(argument.nbytes, np.uint8)
    return cupy.asarray(argument.values) if isinstance(argument, Table) else argument


@functools.cache
def _attributes(device: int) -> Any:
    return cupy.cuda.Device(device).attributes


@functools.cache
def compiled(kernel: Kernel, device: int) -> tuple[Any, int]:
    """Compile the kernel, and return it with the number of its blocks that the GPU runs at once."""
    function = cupy.RawKernel(kernel.source, kernel.name, options=OPTIONS)
    if kernel.shared_bytes:
        function.max_dynamic_shared_size_bytes = kernel.shared_bytes
    each = cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(
        function.kernel.ptr, kernel.threads, kernel.shared_bytes
    )
    return function, each * _attributes(device)["MultiProcessorCount"]

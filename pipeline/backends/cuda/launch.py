"""Compile and start kernels through CuPy."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import cupy
import numpy as np

from pipeline.backends.cuda.kernel import OPTIONS, WIDEST_ACCESS, Kernel, Table, by_value
from pipeline.backends.cuda.schedule import schedule
from pipeline.backends.passes import Pass
from pipeline.dtypes import Array, DType, is_cupy
from pipeline.errors import DeviceMemoryError


@contextlib.contextmanager
def on_device(block: Array) -> Iterator[Array]:
    """`block` on a GPU, with that GPU current.

    A CuPy array stays on the caller's stream. Others go to this thread's own stream, so that a
    worker's threads do not wait for each other.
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


def run(
    passes: Sequence[Pass], block: Array, work: DType, dtype: DType, tally: Array | None
) -> Array:
    values = cupy.ascontiguousarray(block)
    aligned = values.data.ptr % WIDEST_ACCESS == 0
    count = tally is not None
    for each in schedule(
        passes, values.shape, values.dtype, work, dtype, aligned=aligned, count=count
    ):
        launch = each.launch
        function, resident = _compiled(launch.kernel, launch.threads, values.device.id)
        blocks, arguments = launch.configure(resident)
        result = cupy.empty(each.shape, launch.kernel.types.result)
        affines = by_value([*(v for op in each.affines for v in (op.scale, op.offset)), 0], work)
        own = [cupy.asarray(a.values) if isinstance(a, Table) else a for a in arguments]
        shared = (values, result, tally if count else np.uint64(0), affines)
        function((blocks,), (launch.threads,), (*shared, *own))
        values = result
    return values


@functools.cache
def _compiled(kernel: Kernel, threads: int, device: int) -> tuple[Any, int]:
    """The kernel, and how many of its blocks the current GPU runs at once."""
    function = cupy.RawKernel(kernel.source, kernel.name, options=OPTIONS)
    each = cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(
        function.kernel.ptr, threads, 0
    )
    return function, each * cupy.cuda.Device(device).attributes["MultiProcessorCount"]

"""The GPU kernels of `pipeline.backends.sweeps.SweepBackend`."""

import cupy

from pipeline.backends.cuda import stencil
from pipeline.backends.cuda.kernel import Launch
from pipeline.backends.cuda.launch import compiled, is_aligned
from pipeline.backends.sweeps import NaNs
from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box
from pipeline.core.primitives import Sweeps


def settle(old: Array, new: Array, free: Box, counted: Box, nans: NaNs, change: Array) -> None:
    _start(stencil.change(old.shape, free, counted, old.dtype, nans), old, new, change)


def fused(primitive: Sweeps, block: Array, want: Box, changes: Array) -> Array | None:
    mask = stencil.Stencil.of(primitive, block.dtype)
    if mask is None:
        return None
    done, most, launches = 0, mask.most_sweeps(block.dtype), dict[int, Launch]()
    aligned = is_aligned(block)
    while left := len(changes) - done:
        # The remainder runs in powers of two, so that few kernels are compiled.
        count = most if left >= most else 1 << (left.bit_length() - 1)
        if count not in launches:
            launches[count] = mask.launch(count, block.shape, want, block.dtype, aligned)
        result = cupy.empty_like(block)
        _start(launches[count], block, result, changes[done:])
        block, done = result, done + count
    return block


def _start(launch: Launch, *arrays: Array) -> None:
    function, resident = compiled(launch.kernel, arrays[0].device.id)
    blocks, arguments = launch.configure(resident)
    function((blocks,), (launch.kernel.threads,), (*arrays, *arguments))

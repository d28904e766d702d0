"""The GPU's side of `pipeline.backends.fourier`: cuFFT, and the kernels of fourier.cu.

CuPy keeps each thread's recent cuFFT plans.
"""

import functools
import threading
from collections.abc import Hashable
from typing import Any

import cupy
import cupyx.scipy.fft
import numpy as np

from pipeline.backends.cuda.kernel import Kernel, Types, by_value
from pipeline.backends.cuda.launch import NULL, compiled
from pipeline.backends.fourier.correlator import Finish
from pipeline.backends.fourier.layout import TAP_GROUP, Layout
from pipeline.backends.padding import scalar
from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import ceil_div

_THREADS, _WARP = 256, 32
_RUN = 1152  # the most columns of a row that one warp copies
_MIXED_BYTES = 128  # of the sums that one thread keeps in registers


@functools.cache
def kernel_for(task: str, source: DType, work: DType) -> Kernel:
    planes = _MIXED_BYTES // (2 * work.itemsize)
    defines = (task, 1), ("RUN", _RUN), ("PLANES", planes), ("TAP_GROUP", TAP_GROUP)
    return Kernel("fourier", task.lower(), Types(source, work, work, work, work), _THREADS, defines)


def queue() -> Hashable:
    stream = cupy.cuda.get_current_stream().ptr
    is_own = stream == cupy.cuda.Stream.ptds.ptr  # That handle means another stream in each thread.
    return cupy.cuda.Device().id, stream, threading.get_ident() if is_own else None


def of_kernel(weights: Array, layout: Layout) -> Array:
    planes = cupy.zeros(layout.kernel_shape, np.result_type(weights.dtype, 1j))
    planes.real[tuple(map(slice, weights.shape))] = cupy.asarray(weights)
    return cupyx.scipy.fft.ifftn(planes, axes=layout.transformed, norm="forward", overwrite_x=True)


def forward(
    values: Array,
    tables: tuple[Array, ...],
    cval: float,
    layout: Layout,
    work: DType,
    largest: Array | None,
) -> Array:
    shape = len(tables[0]), layout.rows, layout.columns
    spectra = cupy.empty(shape, np.result_type(work, 1j))
    arrays = values, spectra, NULL if largest is None else largest, *tables
    kernel = kernel_for("GATHER", values.dtype, work)
    _start(kernel, _runs(shape), *arrays, _piece(shape, values, layout), scalar(cval, work))
    return cupyx.scipy.fft.fftn(spectra, axes=layout.transformed, overwrite_x=True)


def mixed(spectra: Array, slots: Array, kernel: Array, count: int) -> Array:
    result, work = cupy.empty((count, *spectra.shape[1:]), spectra.dtype), spectra.real.dtype
    size = spectra.shape[1] * spectra.shape[2]
    groups = ceil_div(count, _MIXED_BYTES // spectra.itemsize)
    numbers = np.int64(size), *map(np.int32, (count, groups, len(kernel)))
    warps = ceil_div(size, _WARP) * groups
    _start(kernel_for("MIX", work, work), warps, spectra, result, kernel, slots, *numbers)
    return result


def inverse(
    spectra: Array, out: Array, finish: Finish, layout: Layout, largest: Array | None
) -> None:
    sums = cupyx.scipy.fft.ifftn(spectra, axes=layout.transformed, norm="forward", overwrite_x=True)
    work, (planes, rows, columns) = out.dtype, out.shape
    arrays = sums, out, finish.dividend, NULL if largest is None else largest
    numbers = _piece(out.shape, out, layout), scalar(finish.least, work), scalar(finish.share, work)
    warps = _runs((planes, min(rows, layout.piece[1] // 2), columns))
    _start(kernel_for(finish.task.name, work, work), warps, *arrays, *numbers)


def _piece(shape: tuple[int, ...], image: Array, layout: Layout) -> Any:
    strides = (stride // image.itemsize for stride in image.strides)
    return by_value([*shape, *strides, layout.rows, layout.columns, layout.piece[1] // 2])


def _runs(shape: tuple[int, ...]) -> int:
    return shape[0] * shape[1] * ceil_div(shape[2], _RUN)


def _start(kernel: Kernel, warps: int, *arguments: Any) -> None:
    function, _ = compiled(kernel, arguments[0].device.id)
    function((ceil_div(warps * _WARP, _THREADS),), (_THREADS,), arguments)

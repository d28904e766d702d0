"""The CPU's side of `pipeline.backends.fourier`. It takes a few planes or rows at a time."""

import threading
from collections.abc import Hashable

import numpy as np
import scipy.fft

from pipeline.backends.cpu import vectors
from pipeline.backends.cpu.compiling import compiled
from pipeline.backends.fourier.correlator import Finish, Task
from pipeline.backends.fourier.layout import Layout
from pipeline.backends.padding import CONSTANT
from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import ceil_div, round_up, slices, whole
from pipeline.util import threads

_CACHED = 2**17  # complex values
# The planes are mixed in strips of so many vectors. The number is odd, so that a strip's rows do
# not compete for the same lines of the cache.
_STRIP = 15
_DIVIDE, _STORE = int(Task.DIVIDE), int(Task.STORE)
_noting = threading.Lock()


def queue() -> Hashable:
    return "cpu"


def of_kernel(weights: Array, layout: Layout) -> Array:
    planes = np.zeros(layout.kernel_shape, np.result_type(weights.dtype, 1j))
    planes[slices(whole(weights.shape))] = weights
    return scipy.fft.ifft2(planes, norm="forward", overwrite_x=True, workers=threads.share())


def forward(
    values: Array,
    tables: tuple[Array, ...],
    cval: float,
    layout: Layout,
    work: DType,
    largest: Array | None,
) -> Array:
    planes, rows, columns = tables
    if values.dtype == np.float16:  # which Numba cannot read
        values = values.astype(work)
    spectra = np.empty((len(planes), layout.rows, layout.columns), np.result_type(work, 1j))

    def some(span: slice) -> None:
        part = spectra[span]
        pairs = part.view(work).reshape(*part.shape, 2)
        _gather(values, planes[span], rows, columns, layout.piece[1] // 2, cval, pairs)
        if largest is not None:
            _note(largest, np.maximum(pairs.max(), -pairs.min()))
        part[...] = scipy.fft.fftn(part, axes=layout.transformed, overwrite_x=True)

    with np.errstate(over="ignore"):
        cval = work.type(cval)
    threads.in_parallel(some, _spans(len(planes), spectra[0].size))
    return spectra


def mixed(spectra: Array, slots: Array, kernel: Array, count: int) -> Array:
    result = np.empty((count, *spectra.shape[1:]), spectra.dtype)
    planes, weights, sums = (
        each.reshape(len(each), -1).view(each.real.dtype) for each in (spectra, kernel, result)
    )
    size, strip = planes.shape[1], _STRIP * vectors.COMPLEX_BYTES // planes.itemsize
    step = round_up(ceil_div(size, 4 * threads.share()), strip)

    def some(start: int) -> None:
        _mix(planes, slots, weights, sums, start, min(start + step, size), strip)

    threads.in_parallel(some, range(0, size, step))
    return result


def inverse(
    spectra: Array, out: Array, finish: Finish, layout: Layout, largest: Array | None
) -> None:
    assert finish.dividend is not None
    task, dividend, real = int(finish.task), finish.dividend, out.dtype.type
    numbers = layout.piece[1] // 2, task, real(finish.least), real(finish.share)

    def some(span: slice) -> None:
        axes = layout.transformed
        sums = scipy.fft.ifftn(spectra[span], axes=axes, norm="forward", overwrite_x=True)
        pairs = sums.view(out.dtype).reshape(*sums.shape, 2)
        change = _finish(pairs, out[span], dividend[span], *numbers)
        if largest is not None:
            _note(largest, change)

    threads.in_parallel(some, _spans(len(spectra), spectra[0].size))


def _spans(count: int, size: int) -> list[slice]:
    step = max(_CACHED // size, 1)
    return [slice(start, start + step) for start in range(0, count, step)]


def _note(largest: Array, value: float) -> None:
    with _noting:
        largest[0] = np.maximum(largest[0], value)


@compiled
def _gather(
    values: Array, planes: Array, rows: Array, columns: Array, half: int, cval: float, out: Array
) -> None:
    for k in range(out.shape[0]):
        for j in range(out.shape[1]):
            for part in range(2):
                z, y = planes[k], rows[j + part * half]
                for i in range(out.shape[2]):
                    x = columns[i]
                    lowest = min(z, y, x)
                    if lowest >= 0:
                        out[k, j, i, part] = values[np.uint32(z), np.uint32(y), np.uint32(x)]
                    else:
                        out[k, j, i, part] = cval if lowest == CONSTANT else 0


@compiled
def _mix(
    planes: Array, slots: Array, weights: Array, out: Array, start: int, stop: int, strip: int
) -> None:
    group, size = vectors.COMPLEX_ROWS, planes.shape[1]
    count = -(-len(out) // group) * group
    values = np.zeros((count + len(weights) - 1, strip), out.dtype)
    factors, sums = np.zeros((len(weights), strip), out.dtype), np.empty((count, strip), out.dtype)
    for first in range(start, stop, strip):
        width = min(strip, stop - first)
        for k in range(len(values)):
            vectors.copy(values, k * strip, planes, slots[k] * size + first, width)
        for k in range(len(factors)):
            vectors.copy(factors, k * strip, weights, k * size + first, width)
        for at in range(0, width, vectors.COMPLEX_BYTES // out.itemsize):
            for row in range(0, count, group):
                vectors.complex_sums(sums, values, factors, row, at)
        for k in range(len(out)):
            vectors.copy(out, k * size + first, sums, k * strip, width)


@compiled
def _finish(
    sums: Array, out: Array, dividend: Array, half: int, task: int, least: float, share: float
) -> float:
    change = least * 0
    for k in range(out.shape[0]):
        for j in range(out.shape[1]):
            own, target, above = sums[k, j % half, :, j // half], out[k, j], dividend[k, j]
            if task == _STORE:
                for i in range(len(target)):
                    target[i] = own[i]
            elif task == _DIVIDE:
                for i in range(len(target)):
                    value = above[i]
                    target[i] = value / max(own[i], least, share * value) if value == value else 1
            else:
                for i in range(len(target)):
                    old = target[i]
                    target[i] = old * max(own[i], least)
                    change = max(change, abs(target[i] - old))
    return change

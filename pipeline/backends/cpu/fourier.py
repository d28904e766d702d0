"""The CPU's side of `pipeline.backends.fourier`. It takes a few planes or rows at a time."""

import threading
from collections.abc import Hashable

import numpy as np
import scipy.fft

from pipeline.backends.cpu.compiling import compiled
from pipeline.backends.fourier.correlator import CONSTANT, Finish, Task
from pipeline.backends.fourier.layout import Layout
from pipeline.core.dtypes import Array, DType
from pipeline.util import threads

_CACHED = 2**16  # complex values
_DIVIDE, _STORE = int(Task.DIVIDE), int(Task.STORE)
_noting = threading.Lock()


def queue() -> Hashable:
    return "cpu"


def of_kernel(weights: Array, layout: Layout) -> Array:
    shape, workers = layout.kernel_shape, threads.share()
    planes = scipy.fft.ifft2(weights, shape[1:], norm="forward", workers=workers)
    return scipy.fft.ifft(planes, shape[0], axis=0, workers=workers)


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
    slots = slots[np.arange(len(kernel)).clip(max=len(slots) - 1)]

    def some(rows: slice) -> None:
        part = scipy.fft.fft(spectra[slots, rows], axis=0, overwrite_x=True)
        with np.errstate(all="ignore"):
            part *= kernel[:, rows]
        result[:, rows] = scipy.fft.ifft(part, axis=0, norm="forward", overwrite_x=True)[:count]

    threads.in_parallel(some, _spans(spectra.shape[1], kernel[:, 0].size))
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

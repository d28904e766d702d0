"""A kernel whose transform is ready, and its correlation with any box of an array."""

import enum
import itertools
import math
import threading
from collections.abc import Hashable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pipeline.backends.fourier.layout import TAP_GROUP, Layout, layout_for
from pipeline.backends.padding import sources_of
from pipeline.core.dtypes import Array, DType, array_module
from pipeline.core.geometry import Box, Shape, pieces, shape_of, slices, whole
from pipeline.core.primitives import Correlation
from pipeline.util.threads import in_parallel

NOTHING = -2  # in a table of indices, a zero
_KEPT, _LARGEST_KEPT = 2, {"cpu": 2**26, "gpu": 2**28}  # transforms of kernels, and their bytes


class Task(enum.IntEnum):
    STORE = 0
    DIVIDE = 1
    MULTIPLY = 2


class Finish(NamedTuple):
    """What is done with each sum as it is written, so that this takes no pass of its own."""

    task: Task = Task.STORE
    least: float = 0.0
    share: float = 0.0
    dividend: Array | None = None

    @classmethod
    def dividing(cls, dividend: Array, least: float, share: float) -> "Finish":
        """Store `dividend / max(sum, least, share * dividend)`, or 1 if the dividend is NaN.

        The dividend has the shape and the strides of the output.
        """
        return cls(Task.DIVIDE, least, share, dividend)

    @classmethod
    def multiplying(cls, least: float) -> "Finish":
        """Multiply the output by `max(sum, least)`."""
        return cls(Task.MULTIPLY, least)


class FourierBackend(Protocol):
    """Each function that takes `largest` raises that one-element array to a magnitude it meets."""

    def queue(self) -> Hashable:
        """Identify the device and the stream that this thread's work goes to."""

    def of_kernel(self, weights: Array, layout: Layout) -> Array:
        """Return the conjugate transform of the weights, which are already scaled."""

    def forward(
        self,
        values: Array,
        tables: tuple[Array, ...],
        cval: float,
        layout: Layout,
        work: DType,
        largest: Array | None,
    ) -> Array:
        """Gather a piece by the indices of its planes, rows and columns, and transform it."""

    def mixed(self, spectra: Array, slots: Array, kernel: Array, count: int) -> Array:
        """Return `count` planes: the i-th is the sum of all `kernel[t] * spectra[slots[i + t]]`."""

    def inverse(
        self, spectra: Array, out: Array, finish: Finish, layout: Layout, largest: Array | None
    ) -> None:
        """Transform planes back, and finish them into `out`."""


def backend_for(device: str) -> FourierBackend:
    if device == "gpu":
        from pipeline.backends.cuda import fourier as on_gpu

        return on_gpu
    from pipeline.backends.cpu import fourier as on_cpu

    return on_cpu


class _Kept(NamedTuple):
    key: Hashable
    weights: NDArray[np.float64]
    transform: Array


_kept: dict[Hashable, list[_Kept]] = {}  # for each queue, from the oldest to the newest
_lock = threading.Lock()


def forget_transforms() -> None:
    with _lock:
        _kept.clear()


class Correlator:
    """Correlates boxes of about `shape`, or smaller ones, with a kernel of up to three axes."""

    def __init__(self, kernel: Correlation, shape: Shape, work: DType, device: str) -> None:
        self._kernel, self._work = kernel, work
        self._layout = layout_for(shape, kernel.weights.shape, device)
        self._backend, self._xp = backend_for(device), array_module(device)
        self._transform = self._transformed(self._arranged(kernel.weights))

    def _arranged(self, array: Array) -> Array:
        return array[(None,) * (3 - array.ndim)].transpose(self._layout.axes)

    def _transformed(self, weights: NDArray[np.float64]) -> Array:
        layout, queue = self._layout, self._backend.queue()
        key = layout.kernel_shape, self._work
        with _lock:
            for each in _kept.get(queue, ()):
                if each.key == key and np.array_equal(each.weights, weights):
                    return each.transform
        scaled = weights.reshape(layout.taps) / math.prod(layout.kernel_shape[1:])
        transform = self._backend.of_kernel(scaled.astype(self._work), layout)
        if transform.nbytes <= _LARGEST_KEPT[layout.device]:
            with _lock:
                _kept[queue] = [*_kept.get(queue, ()), _Kept(key, weights, transform)][-_KEPT:]
        return transform

    def run(
        self,
        values: Array,
        box: Box,
        out: Array,
        finish: Finish = Finish(),  # noqa: B008
        *,
        peak: Array | None = None,
        change: Array | None = None,
    ) -> None:
        """Correlate `box` of `values`, which must be finite, into `out`.

        `peak[0]` is raised to the largest magnitude that is read, and `change[0]` to the largest
        change that a multiplication makes.
        """
        layout, backend, ones = self._layout, self._backend, 3 - values.ndim
        box = tuple((*whole((1,) * ones), *box)[axis] for axis in layout.axes)
        before = [(*(0,) * ones, *self._kernel.before)[axis] for axis in layout.axes]
        values, out = self._arranged(values), self._arranged(out)
        dividend = out if finish.dividend is None else self._arranged(finish.dividend)
        starts = [span.start - own for span, own in zip(box, before, strict=True)]
        axes = zip(starts[-3:], shape_of(box[-3:]), layout.taps, values.shape[-3:], strict=True)
        planes, rows, columns = (self._indices(*each) for each in axes)
        rows = self._xp.asarray(np.append(rows, np.full(2 * layout.rows, NOTHING, np.int32)))
        columns = self._xp.asarray(np.append(columns, np.full(layout.columns, NOTHING, np.int32)))

        def one(job: tuple[Shape, Box, Array, Array]) -> None:
            at, (z, y, x), sources, slots = job
            source = values[tuple(start + index for start, index in zip(starts, at, strict=False))]
            tables = sources, rows[y.start :], columns[x.start :]
            spectra = backend.forward(source, tables, self._kernel.cval, layout, self._work, peak)
            for first in range(0, len(z), layout.slab):
                slab = z[first : first + layout.slab]
                if layout.mixes:
                    mixed = backend.mixed(spectra, slots[first:], self._transform, len(slab))
                else:
                    with np.errstate(all="ignore"):
                        mixed = self._xp.multiply(spectra, self._transform, out=spectra)
                place = *at, *slices((slab, y, x))
                own = finish._replace(dividend=dividend[place])
                backend.inverse(mixed, out[place], own, layout, change)
                del mixed

        in_parallel(one, list(self._jobs(shape_of(box), planes)), layout.pieces_at_once)

    def _jobs(
        self, shape: Shape, planes: NDArray[np.int32]
    ) -> Iterator[tuple[Shape, Box, Array, Array]]:
        """Each piece, with the planes that it reads and the order in which its windows meet them.

        A plane that the mode repeats beyond the edge is transformed only once.
        """
        layout, xp = self._layout, self._xp
        for (z,) in pieces(whole(shape[-3:-2]), layout.piece[:1]):
            sources = slots = planes[z.start : z.stop + layout.taps[0] - 1]
            if layout.mixes:
                sources, places = np.unique(sources, return_inverse=True)
                slots = np.pad(places.astype(np.int32), (0, 4 * TAP_GROUP), "edge")
            tables = xp.asarray(sources), xp.asarray(slots) if layout.mixes else None
            rest = pieces(whole(shape[-2:]), layout.piece[1:])
            for at, (y, x) in itertools.product(np.ndindex(shape[:-3]), rest):
                yield at, (z, y, x), *tables

    def _indices(self, start: int, count: int, taps: int, length: int) -> NDArray[np.int32]:
        """The pixel at each place along an axis that `count` windows cover."""
        return sources_of(start, count + taps - 1, length, self._kernel.mode).astype(np.int32)

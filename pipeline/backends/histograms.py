"""Answer a statistical query about a NumPy or CuPy array, on the device that holds it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pipeline.backends.cuda import histograms as on_gpu
from pipeline.backends.cuda.kernel import MOST_INDEX
from pipeline.backends.queries import (
    DIGITS,
    MOMENTS,
    MOST_BINS,
    MOST_WINDOWS,
    Extent,
    Keys,
    Moments,
    Query,
    Tally,
)
from pipeline.core.dtypes import Array, DType, holds, is_cupy
from pipeline.util.heap import reuse_freed_memory

_CPU_PIECE = 2**17  # pixels; a few copies of this many stay in a CPU's caches
_SPARSE = 16  # bins for each pixel, from which sorting is quicker than a table


def answer(query: Query, block: Array, dtype: DType, nodata: float | None) -> Tally | Moments:
    """Answer `query` about the pixels of `block` that are neither NaN nor `nodata`.

    They are taken as values of `dtype`, which is the block's own or, for floats, an integer type.
    """
    hole = _as_pixel(nodata, block.dtype)
    if is_cupy(block):
        return _answer_on_gpu(query, block, dtype, hole)
    from pipeline.backends.cpu import histograms as on_cpu

    reuse_freed_memory()
    pieces = (on_cpu.valid(piece, dtype, hole) for piece in _pieces(block, _CPU_PIECE))
    if isinstance(query, Extent):
        return Moments.of([on_cpu.moments(values, query.sums) for values in pieces])
    if isinstance(query, Keys) and 0 < block.size <= min(query.bins // _SPARSE, _CPU_PIECE):
        return on_cpu.count_few(query, next(pieces))
    return Tally.of(on_cpu.count(query, pieces))


def memory(pixels: int, dtype: DType) -> int:
    """The most scratch bytes that the statistics of a block of this size and dtype take."""
    bins = {1: DIGITS, 2: DIGITS, 4: MOST_WINDOWS * DIGITS, 8: MOST_BINS}[dtype.itemsize]
    bins = MOST_BINS if dtype.kind != "f" and dtype.itemsize == 4 else bins
    table, tally, copies = 9 * bins, 20 * min(pixels, bins), 40 * min(pixels, _CPU_PIECE)
    return table + tally + copies


def _answer_on_gpu(query: Query, block: Array, dtype: DType, hole: Any) -> Tally | Moments:
    import cupy

    from pipeline.backends.cuda import launch

    def start(piece: Array, table: Array | None) -> Array:
        plan, shape = on_gpu.plan(query, piece.shape, piece.strides, piece.dtype, dtype, hole)
        return launch.start(plan, piece, shape, tally=table)

    with launch.on_device(block):
        pieces = _pieces(block, MOST_INDEX)
        if isinstance(query, Extent):
            parts = [start(piece, None).get().view(MOMENTS) for piece in pieces]
            return Moments.of(np.concatenate(parts) if parts else [])
        table = cupy.zeros(query.bins, np.int64)
        for piece in pieces:
            start(piece, table)
        pinned = np.frombuffer(cupy.cuda.alloc_pinned_memory(table.nbytes), np.int64, table.size)
        table.get(out=pinned)
        return Tally.of(pinned)


def _as_pixel(nodata: float | None, dtype: DType) -> Any:
    """`nodata` as a scalar of `dtype`, or None if no pixel can equal it."""
    if nodata is None or nodata != nodata or (dtype.kind != "f" and not holds(dtype, nodata)):
        return None
    with np.errstate(over="ignore"):
        return dtype.type(nodata)


def _pieces(block: Array, most: int) -> Iterator[Array]:
    """Cut `block` into views of 1 to `most` pixels, with their axes in the order of memory."""
    if not block.flags.c_contiguous:
        block = block.transpose(sorted(range(block.ndim), key=lambda a: -abs(block.strides[a])))
    if block.size <= most:
        yield from [block] if block.size else []
        return
    step = most // (block.size // len(block))
    for start in range(0, len(block), max(step, 1)):
        yield from [block[start : start + step]] if step else _pieces(block[start], most)

"""When the fast correlation kernel applies, and how it is tiled. Tuned on an H100."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.backends.cuda.kernel import (
    MOST_INDEX,
    PLAIN_SHARED_BYTES,
    WIDEST_ACCESS,
    Kernel,
    Launch,
    Types,
    by_value,
)
from pipeline.backends.padding import scalar
from pipeline.backends.passes import UNIT, Dim, as_rows
from pipeline.geometry import ceil_div
from pipeline.ops import Correlation

_MOST_SUM_REGISTERS = 136  # of a thread's 255; the window and the rows in flight need the rest
_MOST_WINDOW_REGISTERS = 96  # a mask holds its whole row of the window at once
_MOST_ROW_HALO = 512  # values
_MOST_WEIGHT_BYTES = 3600  # weights are kernel arguments, of which there can be 4 KB
_MOST_FUSED_TAPS = 33
TRANSPOSE = 1


class Tiling(NamedTuple):
    threads: int
    values: int  # outputs for each thread in a row
    rows: int  # rows fetched at a time


def plan(
    ops: Sequence[Correlation], dims: Sequence[Dim], types: Types, aligned: bool
) -> Launch | None:
    """A launch for one correlation, or for a row's line and then a column's; None if none fits."""
    above, x, pitch = as_rows(dims)
    *outer, y = above or [UNIT]
    planes = math.prod(dim.length for dim in outer)
    fused = len(ops) == 2
    weights = np.concatenate([op.weights.ravel() for op in ops])
    if (
        any(dim.taps > 1 for dim in outer)
        or not 0 <= x.before < x.taps
        or weights.size * types.total.itemsize > _MOST_WEIGHT_BYTES
        or (fused and max(x.taps, y.taps) > _MOST_FUSED_TAPS)
    ):
        return None
    in_width, first_column, out_width = x.length * pitch, x.start * pitch, x.out * pitch
    tiling = _tiling(y.taps, x.taps, pitch, fused, out_width, types)
    if tiling is None:
        return None
    strips = ceil_div(out_width, tiling.threads * tiling.values)
    if max(y.length, planes * strips) > MOST_INDEX:
        return None

    load = min(tiling.values, WIDEST_ACCESS // types.source.itemsize)
    store = min(tiling.values, WIDEST_ACCESS // types.widest_written)
    if not aligned or math.gcd(in_width, first_column, out_width) % load:
        load = 1
    if out_width % store:
        store = 1
    if x.taps == 1:
        load = store = min(load, store)

    taps = "" if fused else (ops[0].window.ravel() + np.uint8(ord("0"))).tobytes().decode()
    defines = (
        ("KY", y.taps),
        ("KX", x.taps),
        ("BEFORE_X", x.before),
        ("PITCH", pitch),
        ("FUSED", int(fused)),
        ("WINDOW_TAPS", f'"{taps}"'),
        ("MODE", ops[0].mode.upper()),
        ("V", tiling.values),
        ("ROWS", tiling.rows),
        ("LOAD", load),
        ("STORE", store),
        ("TRANSPOSE", TRANSPOSE),
    )

    def configure(resident: int) -> tuple[int, Sequence[Any]]:
        band_rows = _band_rows(y.out, y.taps, planes * strips, resident)
        bands = ceil_div(y.out, band_rows)
        rows = (y.length, y.out, y.first)
        frame = (*rows, in_width, out_width, first_column, strips, bands, band_rows)
        cval = scalar(ops[0].cval, types.total)
        arguments = (by_value(frame), by_value(weights, types.total), cval)
        return planes * strips * bands, arguments

    label = f"{y.taps}{'and' if fused else 'x'}{x.taps}"
    return Launch(Kernel("march", label, types, tiling.threads, defines), configure)


def _tiling(ky: int, kx: int, pitch: int, fused: bool, width: int, types: Types) -> Tiling | None:
    words = types.total.itemsize // 4
    halo = (kx - 1) * pitch
    is_mask = not fused and ky > 1 and kx > 1
    if halo > _MOST_ROW_HALO or (is_mask and halo * words > _MOST_WINDOW_REGISTERS):
        return None
    values = next(
        (v for v in (4, 2, 1) if v * words <= 4 and v * ky * words <= _MOST_SUM_REGISTERS), 0
    )
    if not values:
        return None
    work = kx + ky if fused else kx * ky
    rows = 4 if work <= 50 else 2 if work <= 130 else 1
    threads = 128 if width > 256 * values or halo > 64 else 32
    strip = threads * values
    shared_row = (strip + halo + 8) * types.total.itemsize
    while 2 * rows * shared_row + strip * types.result.itemsize > PLAIN_SHARED_BYTES:
        rows //= 2
    return Tiling(threads, values, rows)


@functools.lru_cache(maxsize=256)
def _band_rows(rows: int, taps: int, columns: int, resident: int) -> int:
    """Rows for each block. Long bands repeat less of the window; short ones share work evenly."""

    def cost(bands: int) -> float:
        waves = ceil_div(columns * bands, resident)
        return (waves + 0.5) * (ceil_div(rows, bands) + taps + 8)

    options = {min(rows, max(1, waves * resident // columns)) for waves in range(1, 33)}
    return ceil_div(rows, min(sorted(options), key=cost))

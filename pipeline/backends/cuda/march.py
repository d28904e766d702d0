"""Decide when the fast correlation kernel, march.cu, applies and how to tile it. Tuned on H100."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.backends.cuda.bands import band_length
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
from pipeline.core.geometry import ceil_div
from pipeline.core.primitives import Correlation

_MAX_SUM_REGISTERS = 136  # of 255 per thread; the window and prefetched rows need the rest
_MAX_MASK_REGISTERS = 200  # a mask also holds a whole row of its window at once
_MAX_ROW_HALO = 512  # values
_MAX_WEIGHT_BYTES = 3600  # the weights are kernel arguments, which are limited to 4 KB
_MAX_FUSED_TAPS = 33
_MAX_PLANES = 7


class Tiling(NamedTuple):
    threads: int
    values: int  # outputs for each thread in a row
    rows: int  # rows fetched at a time


def plan(
    primitives: Sequence[Correlation], dims: Sequence[Dim], types: Types, aligned: bool
) -> Launch | None:
    """Plan one correlation, or a fused row pass and column pass. Return None if nothing fits."""
    above, x, pitch = as_rows(dims)
    *outer, y = above or [UNIT]
    deep = [index for index, dim in enumerate(outer) if dim.taps > 1]
    z = outer[deep[0]] if deep else UNIT
    fused = len(primitives) == 2
    weights = np.concatenate([primitive.weights.ravel() for primitive in primitives])
    if (
        (deep and (fused or len(deep) > 1 or z.taps > _MAX_PLANES or 1 in (y.taps, x.taps)))
        or not 0 <= x.before < x.taps
        or weights.size * types.total.itemsize > _MAX_WEIGHT_BYTES
        or (fused and max(x.taps, y.taps) > _MAX_FUSED_TAPS)
    ):
        return None
    in_width, first_column, out_width = x.length * pitch, x.start * pitch, x.out * pitch
    in_step = math.gcd(in_width, first_column, out_width) if aligned else 1
    tiling = _tiling((z.taps, y.taps, x.taps), pitch, fused, out_width, in_step, types)
    if tiling is None:
        return None
    planes = math.prod(dim.out for dim in outer)
    strips = ceil_div(out_width, tiling.threads * tiling.values)
    if max(y.length, planes * strips) > MOST_INDEX:
        return None

    load = min(tiling.values, WIDEST_ACCESS // types.source.itemsize)
    store = min(tiling.values, WIDEST_ACCESS // types.widest_written)
    load, store = 1 if in_step % load else load, 1 if out_width % store else store
    if x.taps == 1:
        load = store = min(load, store)

    taps = "" if fused else (primitives[0].window.ravel() + np.uint8(ord("0"))).tobytes().decode()
    defines = (
        ("KZ", z.taps),
        ("KY", y.taps),
        ("KX", x.taps),
        ("BEFORE_X", x.before),
        ("PITCH", pitch),
        ("FUSED", int(fused)),
        ("WINDOW_TAPS", f'"{taps}"'),
        ("MODE_X", primitives[0].mode.upper()),
        ("MODE", primitives[-1].mode.upper()),
        ("V", tiling.values),
        ("ROWS", tiling.rows),
        ("LOAD", load),
        ("STORE", store),
    )
    between = math.prod(dim.length for dim in outer[deep[0] + 1 :]) if deep else 1

    @functools.cache
    def configure(resident: int) -> tuple[int, Sequence[Any]]:
        band_rows = band_length(y.out, y.taps + 8, planes * strips, resident)
        bands = ceil_div(y.out, band_rows)
        depth, rows = (z.length, z.out, z.first, between), (y.length, y.out, y.first)
        frame = (*depth, *rows, in_width, out_width, first_column, strips, bands, band_rows)
        cval = scalar(primitives[0].cval, types.total)
        return planes * strips * bands, (by_value(frame), by_value(weights, types.total), cval)

    label = ("and" if fused else "x").join(str(dim.taps) for dim in (z, y, x)[not deep :])
    return Launch(Kernel("march", label, types, tiling.threads, defines), configure)


def _tiling(
    window: tuple[int, int, int], pitch: int, fused: bool, width: int, step: int, types: Types
) -> Tiling | None:
    """Choose a tiling, or return None if none fits. Input rows start at multiples of `step`."""
    kz, ky, kx = window
    words = types.total.itemsize // 4
    halo = (kx - 1) * pitch
    values = next((v for v in (4 // words, 2, 1) if v * ky * words <= _MAX_SUM_REGISTERS), 0)
    is_mask = not fused and ky > 1 and kx > 1
    if (
        not values
        or halo > _MAX_ROW_HALO
        or (is_mask and (halo + values * ky) * words > _MAX_MASK_REGISTERS)
    ):
        return None
    work = kx + ky if fused else kx * ky
    threads = 128 if width > 256 * values or halo > 64 else 32
    if is_mask and work <= 25 and words == types.source.itemsize == 1 and step % 8 == 0:
        # 8-bit input is limited by instructions, not by bandwidth.
        threads, values = max(threads // 2, 32), 8
    if kz > 1:
        rows = kz
    elif kx == 1:
        rows = 8 if values < 4 else 4
    else:
        rows = 4 if work <= 81 else 1  # longer loops overflow the instruction cache

    strip = threads * values
    room = PLAIN_SHARED_BYTES - strip * types.result.itemsize
    most_rows = room // (2 * (strip + halo + 8) * types.total.itemsize) if kx > 1 else rows
    return None if kz > most_rows else Tiling(threads, values, min(rows, most_rows))

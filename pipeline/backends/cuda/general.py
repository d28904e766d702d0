"""Launches of the kernels that take any window in any number of dimensions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.backends.cuda.kernel import Defines, Kernel, Launch, Table, Types, by_value
from pipeline.backends.padding import scalar
from pipeline.backends.passes import Dim
from pipeline.geometry import ceil_div
from pipeline.ops import MODES, Bilateral, Correlation, Rank, Window

_THREADS = 256
_PIXELS = 4


def correlation(op: Correlation, dims: Sequence[Dim], types: Types) -> Launch:
    weights = Table(op.weights[op.window][_order(op)].astype(types.total))
    return _launch("general", op, dims, types, _PIXELS, weights, scalar(op.cval, types.total))


def bilateral(op: Bilateral, dims: Sequence[Dim], types: Types) -> Launch:
    log_weights = Table(np.log2(op.weights).ravel().astype(types.total))
    scale = scalar(math.sqrt(0.5 / math.log(2)) / op.sigma_range, types.total)
    own = log_weights, scale, scalar(op.cval, types.total)
    return _launch("bilateral", op, dims, types, 1, *own, HOLES=int(op.skips_nan))


def rank(op: Rank, dims: Sequence[Dim], types: Types) -> Launch:
    own = scalar(op.cval, types.source), np.int32(op.rank)
    return _launch("bisect", op, dims, types, 1, *own, HOLES=0)


def rank_among_valid(op: Rank, dims: Sequence[Dim], types: Types, *arrays: Any) -> Launch:
    """bisect.cu says what `arrays` are."""
    own = scalar(op.cval, types.source), *arrays
    return _launch("bisect", op, dims, types, 1, *own, HOLES=1)


def _order(op: Window) -> Any:
    """The taps in the order in which march.cu adds them: row by row, each through all planes."""
    if not isinstance(op, Correlation) or len(op.reach) < 3:
        return slice(None)
    return np.argsort(np.nonzero(op.window)[sorted(op.reach)[-2]], kind="stable")


def _launch(
    template: str,
    op: Window,
    dims: Sequence[Dim],
    types: Types,
    pixels: int,
    *own: Any,
    **more: int,
) -> Launch:
    positions = np.argwhere(op.window.reshape([dim.taps for dim in dims]))[_order(op)]
    strides = [math.prod(dim.length for dim in dims[axis + 1 :]) for axis in range(len(dims))]
    size = math.prod(dim.out for dim in dims)
    defines: Defines = (("PIXELS", pixels), ("DIMS", len(dims)), *more.items())
    return Launch.of(
        Kernel(template, f"{len(dims)}d", types, _THREADS, defines),
        ceil_div(size, _THREADS * pixels),
        by_value([(dim.length, dim.first, dim.out, dim.taps) for dim in dims]),
        np.int64(size),
        Table(np.ascontiguousarray(positions, np.int32)),
        Table(positions @ np.array(strides, np.int64)),
        np.int32(len(positions)),
        np.int32(MODES.index(op.mode)),
        *own,
    )

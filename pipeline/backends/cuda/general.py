"""Launches of the kernels that take any window in any number of dimensions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.backends.cuda.kernel import Defines, Kernel, Launch, Table, Types, by_value
from pipeline.backends.padding import scalar
from pipeline.backends.passes import Dim
from pipeline.core.geometry import ceil_div
from pipeline.core.primitives import MODES, Bilateral, Correlation, Majority, Rank, Window

_THREADS = 256
_PIXELS = 4


def correlation(primitive: Correlation, dims: Sequence[Dim], types: Types) -> Launch:
    weights = Table(primitive.weights[primitive.window][_order(primitive)].astype(types.total))
    return _launch(
        "general", primitive, dims, types, _PIXELS, weights, scalar(primitive.cval, types.total)
    )


def bilateral(primitive: Bilateral, dims: Sequence[Dim], types: Types) -> Launch:
    log_weights = Table(np.log2(primitive.weights).ravel().astype(types.total))
    scale = scalar(math.sqrt(0.5 / math.log(2)) / primitive.sigma_range, types.total)
    own = log_weights, scale, scalar(primitive.cval, types.total)
    return _launch("bilateral", primitive, dims, types, 1, *own, HOLES=int(primitive.skips_nan))


def rank(primitive: Rank, dims: Sequence[Dim], types: Types) -> Launch:
    own = scalar(primitive.cval, types.source), np.int32(primitive.rank)
    return _launch("bisect", primitive, dims, types, 1, *own, HOLES=0)


def rank_among_valid(primitive: Rank, dims: Sequence[Dim], types: Types, *arrays: Any) -> Launch:
    """Plan a rank filter that skips holes.

    `arrays` are valid, todo, usual, ranks: see bisect.cu.
    """
    own = scalar(primitive.cval, types.source), *arrays
    return _launch("bisect", primitive, dims, types, 1, *own, HOLES=1)


def majority(primitive: Majority, dims: Sequence[Dim], types: Types, *, holes: bool) -> Launch:
    """Plan a small majority filter. The launch lacks its last argument, valid."""
    cval = scalar(primitive.cval, types.source)
    return _launch(
        "majority", primitive, dims, types, 1, cval, TAPS=primitive.taps, HOLES=int(holes)
    )


def _order(primitive: Window) -> Any:
    """Return an index that orders the taps as march.cu adds them: by row, and then by plane."""
    if not isinstance(primitive, Correlation) or len(primitive.reach) < 3:
        return slice(None)
    return np.argsort(np.nonzero(primitive.window)[sorted(primitive.reach)[-2]], kind="stable")


def _launch(
    template: str,
    primitive: Window,
    dims: Sequence[Dim],
    types: Types,
    pixels: int,
    *own: Any,
    **more: int,
) -> Launch:
    positions = np.argwhere(primitive.window.reshape([dim.taps for dim in dims]))[_order(primitive)]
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
        np.int32(MODES.index(primitive.mode)),
        *own,
    )

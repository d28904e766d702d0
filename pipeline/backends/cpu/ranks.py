"""Rank filters on the CPU.

Small windows use a selection network, the minimum or maximum of a long line uses doubling, and the
rest use a sliding histogram.
"""

import functools
import json
from collections.abc import Sequence

import numpy as np

from pipeline.backends.cpu import loops
from pipeline.backends.network import Network, network
from pipeline.backends.padding import padded, scalar
from pipeline.backends.passes import UNIT, Pass, as_rows, dims_of
from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box, piece_shape, pieces, shape_of, slices, whole, within
from pipeline.core.primitives import MODES, Rank

_MAX_NETWORK_TAPS = 81  # a larger network would be faster still, but takes long to compile
_MAX_NETWORK_LINE = 15
_NETWORK_ROWS = 4
_DOUBLING_PIECE = 2**18
_HISTOGRAM_PIECE = 2**14


def rank(passes: Sequence[Pass], block: Array) -> tuple[Array, int]:
    each, primitive = passes[0], passes[0].primitive
    assert isinstance(primitive, Rank)
    values = loops.plain(block, block.dtype)
    result = np.empty(shape_of(each.box), values.dtype)
    if primitive.extreme and primitive.is_line and primitive.taps > _MAX_NETWORK_LINE:
        _by_doubling(primitive, values, each.box, result)
    elif primitive.taps <= _MAX_NETWORK_TAPS:
        _by_network(each, primitive, values, result)
    else:
        _by_histogram(primitive, values, each.box, result)
    if result.dtype.kind == "f":
        result += 0  # turns -0 into 0, since the methods differ in which they pick
    return result, 1


def _by_doubling(primitive: Rank, values: Array, box: Box, result: Array) -> None:
    """Take a 1-D minimum or maximum by doubling: that of 2n pixels comes from two runs of n."""
    (axis,) = primitive.reach
    pick = np.minimum if primitive.extreme == "min" else np.maximum
    least = [8 * primitive.taps if other == axis else 1 for other in range(values.ndim)]
    least[-1] = max(least[-1], 512)
    ahead = (slice(None),) * axis
    for piece in pieces(box, piece_shape(result.shape, least, _DOUBLING_PIECE)):
        runs, span = padded(primitive, values, piece, values.dtype), 1
        while span < primitive.taps:
            step = min(span, primitive.taps - span)
            runs = pick(runs[(*ahead, slice(-step))], runs[(*ahead, slice(step, None))])
            span += step
        result[slices(within(piece, box))] = runs


@functools.lru_cache(maxsize=64)
def _program(net: Network, pitch: int) -> tuple[str, Array]:
    """Return the network as `vectors.select` takes it, and each input row's (plane, row)."""
    rows = sorted({(of[1], of[0]) for kind, of in net.nodes if kind == "tap"})
    nodes = [
        (kind, rows.index((of[1], of[0])), of[2] * pitch) if kind == "tap" else (kind, *of)
        for kind, of in net.nodes
    ]
    return json.dumps([nodes, net.outputs]), np.array(rows, np.int64)


def _by_network(each: Pass, primitive: Rank, values: Array, result: Array) -> None:
    above, x, pitch = as_rows(dims_of(each))
    *outer, y = above or [UNIT]
    pixels = _NETWORK_ROWS if y.taps > 1 else 1
    program, rows = _program(
        network(primitive.window.reshape(-1, y.taps, x.taps), primitive.rank, pixels), pitch
    )
    loops.network_loop(program, pixels)(
        values.ravel(),
        result.ravel(),
        np.array(outer, np.int64).reshape(-1, len(x)),
        np.array(y, np.int64),
        np.array(x, np.int64),
        pitch,
        MODES.index(primitive.mode),
        scalar(primitive.cval, values.dtype),
        rows,
        loops.padded_rows(len(rows) + pixels, x, pitch, values.dtype),
    )


def _by_histogram(primitive: Rank, values: Array, box: Box, result: Array) -> None:
    """Slide a histogram along the window's longest axis.

    Values wider than a byte are first replaced by their ranks, which keeps the histogram small.
    """
    axis = max(primitive.reach, key=lambda axis: (primitive.window.shape[axis], axis))
    window = np.moveaxis(primitive.window, axis, -1)
    edges = np.diff(window.astype(np.int8), axis=-1, prepend=0, append=0)
    least = [2 * taps if taps > 1 else 1 for taps in primitive.window.shape]
    least[axis] = max(2 * least[axis], 128)
    for piece in pieces(box, piece_shape(result.shape, least, _HISTOGRAM_PIECE)):
        part = np.moveaxis(padded(primitive, values, piece, values.dtype), axis, -1)
        if values.itemsize == 1:
            low = np.iinfo(values.dtype).min
            levels, keys = (
                np.arange(low, low + 256, dtype=values.dtype),
                part.astype(np.int16) - low,
            )
        else:
            levels, keys = np.unique(part, return_inverse=True)  # any NaN is the last level
        keys = np.ascontiguousarray(keys.reshape(part.shape), np.uint32)
        strides = np.array(keys.strides) // keys.itemsize
        target = np.moveaxis(result[slices(within(piece, box))], axis, -1)
        starts = np.arange(keys.size).reshape(keys.shape)[slices(whole(target.shape[:-1]))][..., 0]
        found = np.empty(target.shape, np.uint32)
        offsets = [
            (np.argwhere(a) @ strides).astype(np.uint64) for a in (window, edges > 0, edges < 0)
        ]
        loops.slide_histogram(
            keys.ravel(),
            found.reshape(-1, target.shape[-1]),
            starts.astype(np.uint64).ravel(),
            *offsets,
            primitive.rank,
            len(levels),
            bool(levels[-1] != levels[-1]),
        )
        target[...] = levels[found]

"""Rank filters on the CPU.

Small windows use a selection network, larger minima and maxima use the runs of their footprint, and
the rest use a sliding histogram.
"""

import functools
import json
from collections.abc import Sequence

import numpy as np

from pipeline.backends.cpu import loops, morphology, sliding
from pipeline.backends.network import Network, network
from pipeline.backends.padding import scalar
from pipeline.backends.passes import UNIT, Pass, as_rows, dims_of
from pipeline.core.dtypes import Array
from pipeline.core.geometry import shape_of
from pipeline.core.primitives import MODES, Rank

_MAX_NETWORK_TAPS = 81  # a larger network would be faster still, but takes long to compile
_MAX_NETWORK_LINE = 15
_MAX_NETWORK_EXTREMUM = 27
_NETWORK_ROWS = 4


def rank(passes: Sequence[Pass], block: Array) -> tuple[Array, int]:
    each, primitive = passes[0], passes[0].primitive
    assert isinstance(primitive, Rank)
    most_taps = _MAX_NETWORK_LINE if primitive.is_line else _MAX_NETWORK_EXTREMUM
    if primitive.extreme and primitive.taps > most_taps:
        result = morphology.extremum(each, block)
    elif primitive.taps <= _MAX_NETWORK_TAPS:
        result = _by_network(each, primitive, loops.plain(block, block.dtype))
    else:
        (result,) = sliding.ranks(each, block, None, np.array([[primitive.rank]], np.int32))
    if result.dtype.kind == "f":
        result += 0  # turns -0 into 0, since the methods differ in which they pick
    return result, 1


@functools.lru_cache(maxsize=64)
def _program(net: Network, pitch: int) -> tuple[str, Array]:
    """Return the network as `vectors.select` takes it, and each input row's (plane, row)."""
    rows = sorted({(of[1], of[0]) for kind, of in net.nodes if kind == "tap"})
    nodes = [
        (kind, rows.index((of[1], of[0])), of[2] * pitch) if kind == "tap" else (kind, *of)
        for kind, of in net.nodes
    ]
    return json.dumps([nodes, net.outputs]), np.array(rows, np.int64)


def _by_network(each: Pass, primitive: Rank, values: Array) -> Array:
    result = np.empty(shape_of(each.box), values.dtype)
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
    return result

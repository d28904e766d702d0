"""Choose the kernel for a rank filter, and its tiling. Tuned on an H100.

All the kernels are exact, so any that fits may be chosen.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from pipeline.backends.cuda import general, morphology, patches, sliding
from pipeline.backends.cuda.kernel import (
    MOST_INDEX,
    PLAIN_SHARED_BYTES,
    Defines,
    Kernel,
    Launch,
    Types,
    by_value,
)
from pipeline.backends.network import Network, network
from pipeline.backends.padding import scalar
from pipeline.backends.passes import MOST_INTERLEAVED, UNIT, Dim, Pass, as_line, as_rows, dims_of
from pipeline.core.dtypes import FLOAT32, DType
from pipeline.core.geometry import Shape, ceil_div
from pipeline.core.primitives import MODES, Majority, Rank

_MAX_NETWORK_REGISTERS = 125  # for the window's values
_MAX_REGISTERS_WITH_HOLES = 81
_MAX_BOX_WITH_HOLES = 9**3  # pixels around a sparse footprint; more go to local memory
_MAX_NETWORK_LINE = 5
_MAX_NETWORK_SPAN = 25  # a sparse footprint's length along any axis
_MAX_NETWORK_EXTREMUM = 27  # taps
_MAX_DIRECT_MAJORITY = 64  # taps
_NETWORK_THREADS = 128
_NETWORK_BAND = 32  # rows
_EXTREMUM_THREADS = 128
_EXTREMUM_PIECE = 2048  # values of a row
_COLUMN_BYTES = 8
_TILE_THREADS = 128
_TILE_MASK_BYTES = 13 * 1024


def plan(
    passes: Sequence[Pass], dtype: DType, aligned: bool, shared_bytes: int
) -> tuple[Launch, int]:
    """Plan a launch for the first of these rank filters, and count the passes that it covers.

    `shared_bytes` is the most shared memory that this GPU gives a block.
    """
    types = _types(dtype, dtype)
    fused = morphology.plan_ranks(passes, types)
    return fused or (_single(passes[0], types, aligned, shared_bytes), 1)


def plan_among_valid(each: Pass, source: DType, dtype: DType) -> Launch | None:
    """Plan a selection network that skips holes, or return None if the window is too large.

    The launch lacks its last two arguments, valid and ranks: see network.cu.
    """
    assert isinstance(each.primitive, Rank)
    # A NaN beyond the edge would come out with other bits than bisection gives it.
    if each.primitive.window.size > _MAX_BOX_WITH_HOLES or math.isnan(each.primitive.cval):
        return None
    return _network(each.primitive, dims_of(each), _types(source, dtype), holes=True)


def plan_sliding_among_valid(
    each: Pass, source: DType, dtype: DType, shared_bytes: int
) -> Launch | None:
    """Like `plan_among_valid`, for large windows. The holes must hold the highest value."""
    return sliding.rank(each, _types(source, dtype), shared_bytes, holes=True)


def plan_non_flat(each: Pass, dtype: DType, shared_bytes: int) -> Launch:
    return patches.non_flat(each, _types(dtype, dtype), shared_bytes)


def plan_majority(each: Pass, dtype: DType, holes: bool, shared_bytes: int) -> Launch:
    """Plan a majority filter. The launch lacks its last argument, valid."""
    assert isinstance(each.primitive, Majority)
    if each.primitive.taps <= _MAX_DIRECT_MAJORITY:
        return general.majority(each.primitive, dims_of(each), _types(dtype, dtype), holes=holes)
    return sliding.majority(each, _types(dtype, dtype), shared_bytes, holes=holes)


def _types(source: DType, result: DType) -> Types:
    return Types(source, FLOAT32, FLOAT32, result, result)


def _single(each: Pass, types: Types, aligned: bool, shared_bytes: int) -> Launch:
    primitive, dims = each.primitive, dims_of(each)
    assert isinstance(primitive, Rank)
    if primitive.extreme and primitive.is_line and primitive.taps > _MAX_NETWORK_LINE:
        return _extremum(primitive, dims, types, aligned)
    if primitive.extreme:
        is_small = primitive.taps <= _MAX_NETWORK_EXTREMUM
        small = _network(primitive, dims, types) if is_small else None
        return small or patches.extremum(each, types, shared_bytes)
    return (
        _network(primitive, dims, types)
        or _sorted_tile(primitive, dims, types, shared_bytes)
        or sliding.rank(each, types, shared_bytes, holes=False)
        or general.rank(primitive, dims, types)
    )


def _network(
    primitive: Rank, dims: Sequence[Dim], types: Types, *, holes: bool = False
) -> Launch | None:
    above, x, pitch = as_rows(dims)
    *outer, y = [UNIT] * (2 - len(above)) + above
    window = primitive.window.reshape(-1, y.taps, x.taps)
    registers = primitive.taps * ceil_div(types.source.itemsize, 4)
    rows = 8 if registers <= 49 else 4  # more would be faster, but slow to compile
    if holes:  # each pixel then keeps half of its window sorted
        rows = 4 if registers <= 27 else 2
    strips = ceil_div(x.out * pitch, _NETWORK_THREADS * (2 if types.source.itemsize <= 2 else 1))
    bands = ceil_div(y.out, _NETWORK_BAND)
    blocks = math.prod(dim.out for dim in outer) * strips * bands
    if (
        registers > (_MAX_REGISTERS_WITH_HOLES if holes else _MAX_NETWORK_REGISTERS)
        or max(window.shape) > _MAX_NETWORK_SPAN
        or max(x.length * pitch * types.source.itemsize, blocks, *(dim.length for dim in dims))
        > MOST_INDEX
    ):
        return None
    net = network(window, primitive.rank, rows, and_lower=holes)
    defines: Defines = (
        ("NETWORK", _as_macros(net, rows)),
        ("HOLES", int(holes)),
        ("RANKS", len(net.outputs) // rows),
        ("WINDOW_TAPS", f'"{"".join(map(str, window.ravel().astype(int)))}"'),
        *zip(("KZ", "KY", "KX"), window.shape, strict=True),
        ("PITCH", pitch),
        ("OUTER", len(outer)),
        ("MODE", primitive.mode.upper()),
        ("ROWS", rows),
    )
    y_axis, x_axis, *axes = ((d.length, d.first, d.out, d.taps) for d in (y, x, *outer))
    frame = by_value((*y_axis, *x_axis, strips, bands, _NETWORK_BAND, *itertools.chain(*axes)))
    kernel = Kernel(
        "network", f"{primitive.rank}of{primitive.taps}", types, _NETWORK_THREADS, defines
    )
    return Launch.of(kernel, blocks, frame, scalar(primitive.cval, types.source))


@functools.lru_cache(maxsize=64)
def _as_macros(net: Network, rows: int) -> str:
    """Write the network for network.cu, with each row's result as soon as its nodes are known."""
    each = len(net.outputs) // rows
    lines = [
        f"{kind.upper()}({index},{','.join(map(str, of))})"
        for index, (kind, of) in enumerate(net.nodes)
    ]
    for y in range(rows):
        nodes = net.outputs[y * each : (y + 1) * each]
        lines[max(nodes)] += f" RESULT({y},{','.join(f'v{node}' for node in nodes)})"
    return " ".join(lines)


def _extremum(primitive: Rank, dims: Sequence[Dim], types: Types, aligned: bool) -> Launch:
    planes, axis, inner = as_line(dims)
    size = types.source.itemsize
    pair, lane_bytes = (2, 4) if size <= 2 else (1, size)
    room = PLAIN_SHARED_BYTES // (2 * lane_bytes * inner) - (axis.taps - 1)  # pixels
    along_row = inner <= MOST_INTERLEAVED and room >= axis.taps // 2
    values = pack = 1
    if along_row:
        most = min(room, max(_EXTREMUM_PIECE // inner, 2 * axis.taps))
        pieces = ceil_div(axis.out, most)
        piece = ceil_div(axis.out, pieces)
        blocks = ceil_div(planes, pair) * pieces
        shared_bytes = 2 * lane_bytes * inner * (piece + axis.taps - 1)
    else:
        values = _COLUMN_BYTES // max(size, 2)
        if aligned and inner % values == 0:
            pack, across = values, inner // values
        else:
            across = inner // (32 * values) * 32 + min(inner % (32 * values), 32)
        piece, pieces, shared_bytes = axis.taps, ceil_div(axis.out, axis.taps), 0
        blocks = ceil_div(planes * pieces * across, _EXTREMUM_THREADS)
    defines = (
        ("HIGHER", "true" if primitive.extreme == "max" else "false"),
        ("ALONG_ROW", int(along_row)),
        ("V", values),
        ("PACK", pack),
        ("MODE", primitive.mode.upper()),
    )
    return Launch.of(
        Kernel("extremum", "row" if along_row else "column", types, _EXTREMUM_THREADS, defines),
        blocks,
        by_value((planes, axis.length, axis.first, axis.out, inner, axis.taps, pieces, piece)),
        scalar(primitive.cval, types.source),
        shared_bytes=shared_bytes,
    )


def _sorted_tile(
    primitive: Rank, dims: Sequence[Dim], types: Types, shared_bytes: int
) -> Launch | None:
    if not primitive.is_box or len(primitive.reach) > 3 or types.source.itemsize > 4:
        return None
    box: list[Shape] = []
    rest: list[Shape] = []
    for index, dim in enumerate(dims):
        strides = (math.prod(getattr(d, n) for d in dims[index + 1 :]) for n in ("length", "out"))
        (box if dim.taps > 1 else rest).append((dim.length, dim.first, dim.out, *strides))
    unit = (1, 0, 1, 0, 0)
    box, rest = [unit] * (3 - len(box)) + box, rest or [unit]
    taps = tuple([1, 1, 1, *(dim.taps for dim in dims if dim.taps > 1)][-3:])
    entry_bytes = 4 if types.source.itemsize <= 2 else 8
    choice = _tile(taps, min((shared_bytes - _TILE_MASK_BYTES) // entry_bytes, 2**15))
    if choice is None:
        return None
    tile, entries = choice
    blocks = math.prod(ceil_div(axis[2], length) for axis, length in zip(box, tile, strict=True))
    blocks *= math.prod(axis[0] for axis in rest)
    if blocks > MOST_INDEX:
        return None
    defines = (
        *zip(("K0", "K1", "K2", "T0", "T1", "T2"), taps + tile, strict=True),
        ("SORTED", entries),
        ("REST", len(rest)),
    )
    label = "x".join(map(str, taps))
    return Launch.of(
        Kernel("sorted_tile", label, types, _TILE_THREADS, defines, entries * entry_bytes),
        blocks,
        by_value(box + rest),
        np.int32(primitive.rank),
        np.int32(MODES.index(primitive.mode)),
        scalar(primitive.cval, types.source),
    )


@functools.lru_cache(maxsize=64)
def _tile(taps: tuple[int, ...], most_entries: int) -> tuple[tuple[int, ...], int] | None:
    """Return the tile shape with the least work per pixel, and the length of its sorted list."""
    options = []
    for tile in itertools.product(*((1, 2, 4, 8, 16, 32) if n > 1 else (1,) for n in taps)):
        pixels = math.prod(tile)
        held = math.prod(length + n - 1 for length, n in zip(tile, taps, strict=True))
        entries = max(1024, 1 << (held - 1).bit_length())
        if _TILE_THREADS <= pixels <= 8 * _TILE_THREADS and entries <= most_entries:
            # Count instructions. The tile shares the sort and the masks; each pixel walks the list.
            shared = entries * (3 * math.log2(entries) ** 2 + 3 * sum(tile))
            options.append((shared / pixels + held / 5, -tile[2], tile, entries))
    return min(options)[2:] if options else None

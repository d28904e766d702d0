"""Decide when volume.cu can run three lines in one pass, and how to tile it. Tuned on an H200."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.backends.cuda.bands import band_length
from pipeline.backends.cuda.kernel import (
    MOST_INDEX,
    MOST_SHARED_BYTES,
    WIDEST_ACCESS,
    Kernel,
    Launch,
    Types,
    by_value,
    odd_multiple,
)
from pipeline.backends.padding import scalar
from pipeline.backends.passes import Dim, Pass, constants, dims_of, trace
from pipeline.core.dtypes import DType
from pipeline.core.geometry import ceil_div, round_up, whole
from pipeline.core.primitives import Affine, Combine, Correlation, Primitive

_THREADS = 256
_WIDTH = 32  # of a tile
_MAX_TAPS = 33
_MAX_BRANCHES = 3
# Of a thread's 255 registers, the partial sums may take so many, by its number of outputs.
_MAX_SUM_REGISTERS = {8: 168, 4: 204, 2: 126}
# With no more than this many for its sums, loads and window, two blocks fit on a multiprocessor.
_FEW_REGISTERS = 100


class Budget(NamedTuple):
    """The limits within which one pass is faster than the passes that it replaces."""

    operations: int  # for each pixel of each branch, with the rows of the halo
    waste: float  # the pixels that the tiles filter, as a multiple of those that the passes would


_ONE_BRANCH = Budget(63, 1.25)
_SEVERAL_BRANCHES = Budget(90, 1.5)  # their passes also read the total so far, and share no row
_BLEND_OPERATIONS = {"s": 0, "l": 30, "r": 15}
_LAUNCH_PIXELS = 2**21  # these take about as long as the launch that is saved


class Branch(NamedTuple):
    """Three lines, and what a `Combine` does with their result. `Blend` explains `a` and `b`."""

    x: Correlation
    y: Correlation
    z: Correlation
    scaling: Affine = Affine(1.0, -0.0)
    a: float = 1.0
    b: float = 1.0


class Tiling(NamedTuple):
    values: int  # outputs for each thread
    load: int  # elements in one global load
    resident: int  # blocks on a multiprocessor
    shared_bytes: int

    @property
    def height(self) -> int:
        return _THREADS // _WIDTH * self.values


def plan_lines(passes: Sequence[Pass], types: Types, aligned: bool) -> Launch | None:
    """Plan three passes as one launch. Return None unless they are lines that fit the kernel."""
    branch = _branch([each.primitive for each in passes], types.work)
    # The kernel has no registers to fetch another array ahead, so march.cu blends one in faster.
    if branch is None or any(letter in types.finish for letter in _BLEND_OPERATIONS):
        return None
    return _plan([branch], "s", dims_of(*passes), types, aligned)


def plan_combined(each: Pass, types: Types, aligned: bool) -> Launch | None:
    """Plan a `Combine` as one launch. Return None unless its branches differ only in weights."""
    combine = each.primitive
    assert isinstance(combine, Combine)
    factors = combine.factors or (1.0,) * len(combine.branches)
    branches: list[Branch] = []
    for primitives, factor in zip(combine.branches, factors, strict=True):
        branch = _branch(primitives, types.work)
        if branch is None or (branches and _geometry(branch) != _geometry(branches[0])):
            return None
        branches.append(branch._replace(a=factor, b=factors[0] if len(branches) == 1 else 1.0))
    read, passes = trace(branches[0][:3], each.shape, each.box)
    if read != whole(each.shape) or not 1 < len(branches) <= _MAX_BRANCHES:
        return None
    return _plan(branches, combine.how[0], dims_of(*passes), types, aligned)


def _branch(primitives: Sequence[Primitive], work: DType) -> Branch | None:
    """Match a row, a column and a line along the depth, which a scaling may follow."""
    if any(primitive.sum_dtype(work) != work for primitive in primitives):
        return None
    match primitives:
        case [Correlation() as x, Correlation() as y, Correlation() as z]:
            branch = Branch(x, y, z)
        case [Correlation() as x, Correlation() as y, Correlation() as z, Affine() as scaling]:
            branch = Branch(x, y, z, scaling)
        case _:
            return None
    fits = all(
        line.is_line and line.holds_centre and line.taps <= _MAX_TAPS and line.mode == x.mode
        for line in (x, y, z)
    )
    return branch if fits and max(x.reach) > max(y.reach) > max(z.reach) else None


def _geometry(branch: Branch) -> list[object]:
    return [(line.window.shape, line.before, line.mode, repr(line.cval)) for line in branch[:3]]


def _plan(
    branches: Sequence[Branch], blend: str, dims: Sequence[Dim], types: Types, aligned: bool
) -> Launch | None:
    *outer, y, x = dims
    if 1 in (y.taps, x.taps):
        return None
    (deep,) = (index for index, dim in enumerate(outer) if dim.taps > 1)
    z, between = outer[deep], math.prod(dim.length for dim in outer[deep + 1 :])
    stacks = math.prod(dim.length for dim in outer) // z.length
    rows = [branch.x.weights.tobytes() for branch in branches]
    distinct = dict(zip(rows, (branch.x for branch in branches), strict=True))

    mode = branches[0].x.mode
    step = x.length if aligned and mode != "mirror" else 1
    tiling = _tiling((z, y, x), len(branches), len(distinct), step, types)
    if tiling is None or z.taps > z.length:
        return None
    if not _pays((z, y, x), stacks, len(branches), blend, tiling):
        return None
    strips, tiers = ceil_div(x.out, _WIDTH), ceil_div(y.out, tiling.height)
    columns = stacks * strips * tiers
    plane_bytes = (y.length + tiling.height) * x.length * between * types.source.itemsize
    if max(plane_bytes, z.length, columns) > MOST_INDEX:
        return None

    defines = (
        ("KZ", z.taps),
        ("KY", y.taps),
        ("KX", x.taps),
        ("ROW_OF", f'"{"".join(str(list(distinct).index(row)) for row in rows)}"'),
        ("ROW_LINES", len(distinct)),
        ("BLEND", f"'{blend}'"),
        ("MODE", mode.upper()),
        ("TILE_X", _WIDTH),
        ("V", tiling.values),
        ("RAGGED", int(y.out % tiling.values > 0)),
        ("LOAD", tiling.load),
        ("SKIP", x.first % tiling.load),
        ("RESIDENT", tiling.resident),
    )
    weights = _weights(list(distinct.values()), branches, types.total)

    @functools.cache
    def configure(resident: int) -> tuple[int, Sequence[Any]]:
        planes = band_length(z.out, z.taps + 4, columns, resident)
        bands = ceil_div(z.out, planes)
        depth, plane = (z.length, z.out, z.first, between), (y.length, y.out, y.first)
        frame = (*depth, *plane, x.length, x.out, x.first, strips, tiers, bands, planes)
        return columns * bands, (by_value(frame, np.int32), weights)

    label = "and".join(str(dim.taps) for dim in (z, y, x))
    kernel = Kernel("volume", label, types, _THREADS, defines, tiling.shared_bytes)
    return Launch(kernel, configure)


def _weights(rows: Sequence[Correlation], branches: Sequence[Branch], dtype: DType) -> Any:
    """Pack the kernel's `Weights`."""
    parts: list[Any] = [line.weights.ravel() for line in rows]
    for branch in branches:
        parts += branch.y.weights.ravel(), branch.z.weights.ravel()
        parts.append([*constants(branch.scaling, dtype), branch.a, branch.b])
    parts.append([scalar(line.cval, dtype) for line in branches[0][:3]])
    return by_value(np.concatenate(parts), dtype)


def _tiling(
    dims: Sequence[Dim], branches: int, rows: int, step: int, types: Types
) -> Tiling | None:
    """Choose a tiling, or return None if none fits. Input rows start at multiples of `step`."""
    z, y, x = dims
    size = types.total.itemsize
    words, pack = size // 4, WIDEST_ACCESS // size
    load = math.gcd(step, pack, WIDEST_ACCESS // types.source.itemsize)
    width = round_up(x.first % load + _WIDTH + x.taps - 1, load)
    # Lower tiles repeat more rows of the halo, which only several branches can make up for.
    tallest_first = (8, 4, 2) if words == 1 else (4, 2)
    for values in tallest_first if branches > 1 else tallest_first[:1]:
        height = _THREADS // _WIDTH * values + y.taps - 1
        columns = rows * _WIDTH * odd_multiple(height, min(values, pack))
        shared_bytes = 2 * size * (height * odd_multiple(width, pack) + columns)
        sums = values * branches * z.taps * words
        if sums <= _MAX_SUM_REGISTERS[values] and shared_bytes <= MOST_SHARED_BYTES:
            loads = ceil_div(height, _THREADS // (width // load))
            fetching = loads * (2 + ceil_div(load * types.source.itemsize, 4))
            is_light = branches == 1 and sums + fetching + max(x.taps, y.taps) <= _FEW_REGISTERS
            return Tiling(values, load, 2 if is_light else 1, shared_bytes)
    return None


def _pays(dims: Sequence[Dim], stacks: int, branches: int, blend: str, tiling: Tiling) -> bool:
    """Return whether the kernel is faster than separate passes.

    It saves trips through memory. In return it filters the rows of each tile's halo again, and also
    what lies beyond the block: the rest of its last tiles, and the planes past its ends.
    """
    z, y, x = dims
    budget = _ONE_BRANCH if branches == 1 else _SEVERAL_BRANCHES
    repeats = (tiling.height + y.taps - 1) / tiling.height
    operations = repeats * x.taps + y.taps + z.taps + _BLEND_OPERATIONS[blend]
    filtered = (z.out + z.taps + 1) * round_up(y.out, tiling.height) * round_up(x.out, _WIDTH)
    excess = filtered - budget.waste * z.length * y.out * x.out
    return operations <= budget.operations and stacks * excess <= _LAUNCH_PIXELS

"""Decide when morphology.cu can run several minima and maxima in one pass. Tuned on an H200."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.backends.cuda.bands import band_length
from pipeline.backends.cuda.kernel import MOST_INDEX, Kernel, Launch, Types, by_value, odd_multiple
from pipeline.backends.padding import scalar
from pipeline.backends.passes import Dim, Pass, as_rows, dims_of, trace
from pipeline.core.geometry import ceil_div, round_up, whole
from pipeline.core.primitives import Combine, Rank

_THREADS = 256
_ROWS = 16  # in a batch
_MAX_HISTORY = 160  # registers for the rows that a thread keeps, of 255
_MAX_ROW_TAPS = 161
_MAX_HALO_SHARE = 0.55  # of a strip
# A small plane leaves most of a block idle. Below this share of results, single passes are faster.
_MIN_USEFUL_SHARE = 0.08


class Extremum(NamedTuple):
    """The minimum or maximum of a box in the plane of the last two axes."""

    primitive: Rank  # the first of its primitives
    passes: int
    axes: set[int]
    y: Dim
    x: Dim
    pitch: int
    planes: int


def plan_ranks(passes: Sequence[Pass], types: Types) -> tuple[Launch, int] | None:
    """Plan a launch for several of the first `passes`, and count them. Return None if none fits."""
    stages = _stages(passes)
    for some in (stages, stages[:1]):
        count = sum(stage.passes for stage in some)
        if count > 1 and (launch := _plan(some, 0, types)):
            return launch, count
    return None


def plan_tophat(each: Pass, types: Types) -> Launch | None:
    """Plan a `Combine` as one launch. Return None unless it is a top-hat that fits the kernel."""
    combine, source = each.primitive, types.source
    assert isinstance(combine, Combine)
    if (combine.how, combine.factors) != ("sum", (1, -1)) or all(combine.branches):
        return None
    read, passes = trace(combine.inner, each.shape, each.box)
    stages = _stages(passes)
    if (
        len(stages) < 2
        or sum(stage.passes for stage in stages) < len(passes)
        or read != whole(each.shape)
        or any(primitive.dtype_after(source, types.work) != source for primitive in combine.inner)
    ):
        return None
    return _plan(stages, -1 if combine.branches[0] else 1, types)


def _stages(passes: Sequence[Pass]) -> list[Extremum]:
    """Return the extremum that `passes` start with, if any, and its opposite if that follows."""
    first = _extremum(passes)
    if first is None:
        return []
    second = _extremum(passes[first.passes :])
    return [first, second] if second and _are_opposites(first, second) else [first]


def _are_opposites(first: Extremum, second: Extremum) -> bool:
    """Return whether the two make an opening or a closing that the kernel can run."""
    one, other = first.primitive, second.primitive
    if one.extreme == other.extreme or (one.mode, first.axes) != (other.mode, second.axes):
        return False
    return all(
        a.taps == b.taps == a.before + b.before + 1
        and abs(a.before - b.before) <= 1
        # Only `mirror` can fold a centred window onto a pixel that it does not hold anyway.
        and (one.mode != "mirror" or a.before == b.before)
        for a, b in ((first.y, second.y), (first.x, second.x))
    )


def _extremum(passes: Sequence[Pass]) -> Extremum | None:
    """Match the extremum of a box, given as one pass or as a line along each of its axes."""
    match [each.primitive for each in passes[:2]]:
        case [Rank() as first, *_] if len(first.reach) == 2 and first.is_box:
            count = 1
        case [Rank() as first, Rank() as second] if (
            first.is_line
            and second.is_line
            and first.reach.keys() != second.reach.keys()
            and (first.extreme, first.mode) == (second.extreme, second.mode)
            and repr(first.cval) == repr(second.cval)
        ):
            count = 2
        case _:
            return None
    above, x, pitch = as_rows(dims_of(*passes[:count]))
    *outer, y = above
    if not first.extreme or not all(d.taps > 1 and 0 <= d.before < d.taps for d in (y, x)):
        return None
    axes = {axis for each in passes[:count] for axis in each.primitive.reach}
    return Extremum(first, count, axes, y, x, pitch, math.prod(dim.length for dim in outer))


def _plan(stages: Sequence[Extremum], difference: int, types: Types) -> Launch | None:
    """Plan one or two stages. morphology.cu explains `difference`."""
    first, last = stages[0], stages[-1]
    y, x = (
        one._replace(start=one.start + other.start * (len(stages) - 1), out=other.out)
        for one, other in ((first.y, last.y), (first.x, last.x))
    )
    pair = 2 if types.source.itemsize <= 2 else 1
    strip = _strip(y, x, first.pitch, len(stages), _THREADS * pair)
    if strip is None or types.source.itemsize > 4:
        return None
    strips = ceil_div(x.out, strip)
    columns = first.planes * strips
    if max(y.length, columns, _ROWS * x.length * first.pitch) > MOST_INDEX:
        return None

    mode, is_max = first.primitive.mode, first.primitive.extreme == "max"
    defines = (
        ("KY", y.taps),
        ("KX", x.taps),
        ("STAGES", len(stages)),
        ("HIGHER", "true" if is_max else "false"),
        ("BEFORE_Y", y.before),
        ("BEFORE_X", x.before),
        ("DIFFERENCE", difference),
        ("PITCH", first.pitch),
        ("MODE", mode.upper()),
        ("ROWS", _ROWS),
    )
    never_wins = math.inf if is_max else -math.inf  # in the second stage
    beyond = last.primitive.cval if mode == "constant" else never_wins
    edges = scalar(first.primitive.cval, types.source), scalar(beyond, types.source)

    @functools.cache
    def configure(resident: int) -> tuple[int, Sequence[Any]]:
        rows = band_length(y.out, len(stages) * y.taps + _ROWS, columns, resident)
        bands = ceil_div(y.out, rows)
        frame = (y.length, y.out, y.start, x.length, x.out, x.start, strips, bands, rows)
        return columns * bands, (by_value(frame, np.int32), *edges)

    line = _THREADS * pair - _ROWS + round_up(_ROWS + x.taps - 1, 4)
    shared_bytes = 2 * 4 * _ROWS // pair * odd_multiple(line, 4)
    kernel = Kernel("morphology", f"{y.taps}x{x.taps}", types, _THREADS, defines, shared_bytes)
    return Launch(kernel, configure)


def _strip(y: Dim, x: Dim, pitch: int, stages: int, values: int) -> int | None:
    """Return the width of a block's results, given the `values` that it reads from each row.

    Return None if the box is too large for the kernel, or the plane too small.
    """
    above, beside = stages * (y.taps - 1), stages * (x.taps - 1)
    if (
        above > _MAX_HISTORY
        or x.taps > _MAX_ROW_TAPS
        or beside * pitch > _MAX_HALO_SHARE * values
        or y.taps > y.length  # the kernel folds a row index only once
    ):
        return None
    strip = values // pitch - beside
    read = ceil_div(x.out, strip) * values * round_up(y.out + above, _ROWS)
    return strip if y.out * x.out * pitch >= _MIN_USEFUL_SHARE * read else None

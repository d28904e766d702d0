"""Filter one block on either back end: crop it, split it by channel, and copy it to the GPU."""

import itertools
from typing import Literal

import numpy as np

from pipeline.backends import losses, sweeps
from pipeline.backends.evaluate import Backend, Evaluator
from pipeline.backends.holes import HoleBackend, HoleEvaluator
from pipeline.backends.losses import Counts
from pipeline.backends.sweeps import SweepBackend
from pipeline.core.chain import Stage
from pipeline.core.dtypes import Array, is_cupy, namespace
from pipeline.core.geometry import Box, Shape, piece_shape, pieces, shape_of, slices, whole, within
from pipeline.core.primitives import Function, Primitive, Selection, uses_fft
from pipeline.util.heap import reuse_freed_memory

Device = Literal["cpu", "gpu"]

_CACHED_PIECE = 2**19  # values; a few float arrays of this size stay in a CPU's caches
# The least length of a piece, in halos; shorter ones redo too much of the halo.
_HALOS_IN_A_PIECE = 16


def filter_block(
    stage: Stage,
    block: Array,
    device: Device,
    *,
    want: Box | None = None,
    first_channel: int = 0,
    count: bool = False,
) -> tuple[Array, Counts]:
    """Apply `stage` to `block`, and return the region `want` as a new array, with its counts.

    The result is a NumPy or CuPy array, as `block` is. Around `want`, the block must hold the
    stage's halo or end where the image does. With `count`, clipped and NaN results are counted.
    """
    want = whole(block.shape) if want is None else want
    if not block.dtype.isnative:
        block = block.astype(block.dtype.newbyteorder("="))
    if device == "cpu":
        from pipeline.backends import cpu

        reuse_freed_memory()
        if stage.sweeps:
            return _run_sweeps(stage, block, want, first_channel, cpu.sweeps, device)
        evaluator = _evaluator(stage, cpu, cpu.holes)
        return _filter(evaluator, stage, block, want, first_channel, count, in_pieces=True)

    from pipeline.backends.cuda import holes, launch
    from pipeline.backends.cuda import sweeps as on_gpu

    with launch.on_device(block) as resident:
        if stage.sweeps:
            result, counts = _run_sweeps(stage, resident, want, first_channel, on_gpu, device)
        else:
            evaluator = _evaluator(stage, launch, holes)
            result, counts = _filter(evaluator, stage, resident, want, first_channel, count)
        return (result if is_cupy(block) else result.get()), counts


def _run_sweeps(
    stage: Stage, block: Array, want: Box, first_channel: int, backend: SweepBackend, device: Device
) -> tuple[Array, Counts]:
    def once(each: Stage, values: Array) -> Array:
        return filter_block(each, values, device, first_channel=first_channel)[0]

    result, changes = sweeps.run(stage, block, want, backend, once)
    return result, Counts(changes=changes)


def _evaluator(stage: Stage, backend: Backend, holes: HoleBackend) -> Evaluator | HoleEvaluator:
    plain = Evaluator(backend, stage.work)
    return HoleEvaluator(plain, holes, stage.holes) if stage.holes else plain


def _filter(
    evaluator: Evaluator | HoleEvaluator,
    stage: Stage,
    block: Array,
    want: Box,
    first_channel: int,
    count: bool,
    in_pieces: bool = False,
) -> tuple[Array, Counts]:
    xp = namespace(block)
    if block.size == 0:
        return xp.empty(shape_of(want), stage.dtype), Counts()
    count = (count or stage.has_labels) and losses.can_lose_values(stage, block.dtype)
    tally = xp.zeros(losses.TALLY, np.uint64) if count else None
    plain = evaluator.plain if isinstance(evaluator, HoleEvaluator) else evaluator
    parts = [
        (evaluator if primitives is not None else plain, primitives or (), piece)
        for primitives, box in _by_channel(stage, want, first_channel)
        for piece in (pieces(box, cached_piece(stage, shape_of(box))) if in_pieces else [box])
    ]
    for _, primitives, box in parts if stage.keeps_wide else ():
        losses.check_input(stage, primitives, block[slices(box)])
    if len(parts) == 1:
        result = parts[0][0].result(parts[0][1], block, want, stage.dtype, tally)
    else:
        result = xp.empty(shape_of(want), stage.dtype)
        for own, primitives, box in parts:
            result[slices(within(box, want))] = own.result(
                primitives, block, box, stage.dtype, tally
            )
    counts = Counts() if tally is None else Counts(*tally.tolist())
    if stage.has_labels:
        losses.check_labels(stage, result, counts)
    return result, counts


def cached_piece(stage: Stage, shape: Shape) -> Shape:
    """Return the shape of the pieces that a CPU takes through the whole stage, to stay in cache."""
    one_pass = len(stage.primitives) == 1 and isinstance(stage.primitives[0], Selection)
    by_fft = uses_fft(stage.primitives)  # which cuts the block into pieces of its own
    if one_pass or by_fft or any(isinstance(primitive, Function) for primitive in stage.primitives):
        return shape
    least = [
        length if stage.periodic(axis) else _HALOS_IN_A_PIECE * stage.halo(axis)
        for axis, length in enumerate(shape)
    ]
    least[-1] = max(least[-1], 4096)  # short rows vectorise badly
    return piece_shape(shape, least, _CACHED_PIECE)


def _by_channel(
    stage: Stage, want: Box, first: int
) -> list[tuple[tuple[Primitive, ...] | None, Box]]:
    """Split `want` into runs of channels that get the same primitives.

    An alpha channel that no step filters gets None, since it has no holes to handle.
    """
    axis, alpha = stage.channel_axis, stage.holes.alpha if stage.holes else None
    if axis is None or (
        alpha is None and all(primitive.channels is None for primitive in stage.primitives)
    ):
        return [(stage.primitives, want)]

    def primitives_of(channel: int) -> tuple[Primitive, ...] | None:
        primitives = tuple(
            primitive
            for primitive in stage.primitives
            if primitive.channels is None or first + channel in primitive.channels
        )
        return None if first + channel == alpha and not primitives else primitives

    runs = []
    for primitives, group in itertools.groupby(want[axis], primitives_of):
        run = list(group)
        runs.append((primitives, (*want[:axis], range(run[0], run[-1] + 1), *want[axis + 1 :])))
    return runs

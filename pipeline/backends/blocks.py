"""What the back ends have in common: cropping, channels, and the trip to the device and back."""

import itertools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from pipeline.backends.passes import Pass, trace
from pipeline.dtypes import Array, DType, is_cupy
from pipeline.geometry import Box, shape_of, slices, whole
from pipeline.ops import Op, Stage

Device = Literal["cpu", "gpu"]

# A back end: (passes, block, working float, result dtype, tally) -> a new array. The tally is two
# uint64 beside the block, to which it adds the clipped and the NaN results, or None.
Backend = Callable[[Sequence[Pass], Array, DType, DType, Array | None], Array]


class Counts(NamedTuple):
    """Results that an integer dtype could not hold."""

    clipped: int = 0
    nans: int = 0


def filter_block(
    stage: Stage,
    block: Array,
    device: Device,
    *,
    want: Box | None = None,
    first_channel: int = 0,
    count: bool = False,
) -> tuple[Array, Counts]:
    """The part `want` of the filtered block, as a new array of the block's kind.

    Around `want`, the block holds the stage's halo or ends where the image does.
    """
    want = whole(block.shape) if want is None else want
    if not block.dtype.isnative:
        block = block.astype(block.dtype.newbyteorder("="))
    if device == "cpu":
        from pipeline.backends import cpu

        return _filter(cpu.run, stage, block, want, first_channel, count)

    from pipeline.backends.cuda import launch

    with launch.on_device(block) as resident:
        result, counts = _filter(launch.run, stage, resident, want, first_channel, count)
        return (result if is_cupy(block) else result.get()), counts


def _filter(
    backend: Backend, stage: Stage, block: Array, want: Box, first_channel: int, count: bool
) -> tuple[Array, Counts]:
    if block.size == 0:
        return np.empty_like(block, stage.dtype, shape=shape_of(want)), Counts()
    tally = np.zeros_like(block, np.uint64, shape=(2,)) if count else None
    pieces = []
    for ops, box in _by_channel(stage, want, first_channel):
        read, passes = trace(ops, block.shape, box)
        part = block[slices(read)]
        if not ops and part.dtype.kind in "iu" and stage.dtype.kind in "iu":
            pieces.append(_convert_integers(part, stage.dtype, tally))
        else:
            pieces.append(backend(passes, part, stage.work, stage.dtype, tally))
    result = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=stage.channel_axis)
    return result, Counts() if tally is None else Counts(*tally.tolist())


def _by_channel(stage: Stage, want: Box, first: int) -> list[tuple[tuple[Op, ...], Box]]:
    """Split `want` into runs of channels that get the same primitives."""
    axis = stage.channel_axis
    if axis is None or all(op.channels is None for op in stage.ops):
        return [(stage.ops, want)]

    def ops_of(channel: int) -> tuple[Op, ...]:
        return tuple(
            op for op in stage.ops if op.channels is None or first + channel in op.channels
        )

    runs = []
    for ops, group in itertools.groupby(want[axis], ops_of):
        run = list(group)
        runs.append((ops, (*want[:axis], range(run[0], run[-1] + 1), *want[axis + 1 :])))
    return runs


def _convert_integers(values: Array, dtype: DType, tally: Array | None) -> Array:
    """Integer to integer with no float between, which would round large 64-bit values."""
    source, target = np.iinfo(values.dtype), np.iinfo(dtype)
    low, high = max(source.min, target.min), min(source.max, target.max)
    clipped = values.clip(values.dtype.type(low), values.dtype.type(high))
    if tally is not None:
        tally[0] += (clipped != values).sum(dtype=np.uint64)
    return clipped.astype(dtype, order="C", copy=False)

"""From a chain of steps to the stages of primitives that carry it out."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.axes import CHANNEL
from pipeline.dtypes import DType, working_float
from pipeline.errors import InvalidValueError, PipelineError
from pipeline.filters.iteration import Iterate
from pipeline.filters.step import Step
from pipeline.geometry import Shape
from pipeline.holes import Nodata
from pipeline.ops import (
    AroundHoles,
    Combine,
    Correlation,
    Function,
    Op,
    Rank,
    Threshold,
    Window,
    nested,
)
from pipeline.stages import Stage, stages

_MOST_KEPT_WEIGHTS = 2**16


class Carried(NamedTuple):
    """Of values that earlier steps have left unrounded, with NaN for their holes."""

    origin: DType  # the input's
    dtype: DType  # the chain's so far
    is_binary: bool


def lower(
    steps: Sequence[Step],
    axes: str,
    shape: Shape,
    dtype: DType,
    override: DType | None = None,
    nodata: Nodata | None = None,
    carried: Carried | None = None,
) -> tuple[Stage, ...]:
    """The stages that carry out `steps` on such an image.

    They are remembered: on a GPU, making them can take as long as running them.
    """
    keys, others = tuple(map(_key, steps)), (axes, shape, dtype, override, nodata, carried)
    if None in keys:
        return _lower(steps, *others)
    return _remembered(_Keyed(keys, tuple(steps)), *others)


@dataclasses.dataclass(frozen=True)
class _Keyed:
    keys: tuple[Hashable, ...]
    steps: tuple[Step, ...] = dataclasses.field(compare=False)


def _key(step: Step) -> Hashable:
    """Equal for equal steps. None for one that holds a function or a large array."""
    parts: list[Hashable] = [type(step)]
    if isinstance(step, Iterate):
        parts += map(_key, step.inner)
    for value in vars(step).values():
        if callable(value) or (isinstance(value, np.ndarray) and value.size > _MOST_KEPT_WEIGHTS):
            return None
        parts.append(
            (value.shape, value.tobytes()) if isinstance(value, np.ndarray) else repr(value)
        )
    return None if None in parts else tuple(parts)


@functools.lru_cache(maxsize=16)
def _remembered(keyed: _Keyed, *others: Any) -> tuple[Stage, ...]:
    return _lower(keyed.steps, *others)


def _lower(
    steps: Sequence[Step],
    axes: str,
    shape: Shape,
    source: DType,
    override: DType | None,
    nodata: Nodata | None,
    carried: Carried | None,
) -> tuple[Stage, ...]:
    dtype = carried.dtype if carried else source
    work = working_float(carried.origin if carried else source)
    channel_axis = axes.index(CHANNEL) if CHANNEL in axes else None

    def ops_of(step: Step) -> list[Op]:
        try:
            if isinstance(step, Iterate):
                sweeps = step.sweeps([op for each in step.inner for op in ops_of(each)], shape)
                for axis, length in enumerate(shape):
                    if 0 < length <= 2 * sweeps.rim(axis):
                        raise InvalidValueError(
                            f"a fixed border would hold all {length} pixels along {axes[axis]}. "
                            "Leave that axis out, with its steps' along."
                        )
                return [dataclasses.replace(sweeps, channel_axis=channel_axis)]
            recipe = step.recipe(axes)
            recipe = _around_holes(recipe) if nodata else recipe
            return _on_channels(step, recipe, shape, channel_axis)
        except PipelineError as error:
            raise type(error)(f"{step.name}: {error}") from None

    ops: list[Op] = []
    for step in steps:
        ops += ops_of(step)
        dtype = step.result_dtype(dtype, work)
    result, holes = dtype if override is None else override, None
    is_changed = steps or carried or result != source
    if nodata and (is_changed or (nodata.masked and nodata.value is not None)):
        is_binary = any(isinstance(op, Threshold) for op in nested(ops))
        holes = nodata.holes(result, binary=is_binary or bool(carried and carried.is_binary))
        holes = holes._replace(given=math.nan) if carried else holes
        source = work if nodata.masked and not carried else source
    return stages(ops, source=source, result=result, channel_axis=channel_axis, holes=holes)


def _around_holes(recipe: Sequence[Op]) -> list[Op]:
    """A step's lines of one kind, when they follow each other, are a single window."""
    ops: list[Op] = []
    for kind, group in itertools.groupby(recipe, _window_kind):
        if kind:
            run = tuple(group)
            # An FFT's error is not in proportion to the few weights that holes may leave.
            by_fft = any(isinstance(op, Correlation) and op.by_fft for op in nested(run))
            ops.append(AroundHoles(run, precise=by_fft))
            continue
        for op in group:
            if isinstance(op, Combine):
                branches = tuple(tuple(_around_holes(branch)) for branch in op.branches)
                op = dataclasses.replace(op, branches=branches)
            ops.append(op)
    return ops


def _window_kind(op: Op) -> str | None:
    if isinstance(op, Combine) and op.how == "sum" and not op.factors:  # the terms of one kernel
        return "sum" if all(isinstance(each, Correlation) for each in op.inner) else None
    if isinstance(op, Rank):
        return op.extreme or "rank"
    return type(op).__name__ if isinstance(op, Window) else None


def _on_channels(step: Step, ops: list[Op], shape: Shape, axis: int | None) -> list[Op]:
    if not isinstance(step.channels, tuple):
        return [_with_all_channels(op, shape, axis, None) for op in ops]
    chosen = tuple(map(int, step.channels))
    if axis is None:
        raise InvalidValueError("channels is given, but the image has no axis c. Set axes.")
    if max(chosen) >= shape[axis]:
        raise InvalidValueError(
            f"there is no channel {max(chosen)}. They run from 0 to {shape[axis] - 1}."
        )
    if isinstance(ops[0] if ops else None, Function):
        return [_with_all_channels(op, shape, axis, chosen) for op in ops]
    if any(axis in op.reach for op in ops):
        raise InvalidValueError("a step cannot both choose channels and filter along c.")
    return [dataclasses.replace(op, channels=frozenset(chosen)) for op in ops]


def _with_all_channels(op: Op, shape: Shape, axis: int | None, chosen: Sequence[int] | None) -> Op:
    """A user's function may mix channels, so no tile may part them."""
    if axis is None or not isinstance(op, Function):
        return op
    others = () if chosen is None else tuple(c for c in range(shape[axis]) if c not in chosen)
    spared = (axis, others) if others else None
    return dataclasses.replace(op, halo={**op.halo, axis: shape[axis]}, spared=spared)

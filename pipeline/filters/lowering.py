"""From a chain of steps to the stages of primitives that carry it out."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence

import numpy as np

from pipeline.axes import CHANNEL
from pipeline.dtypes import DType, working_float
from pipeline.errors import InvalidValueError, PipelineError
from pipeline.filters.step import Step
from pipeline.geometry import Shape
from pipeline.ops import Function, Op
from pipeline.stages import Stage, stages

_MOST_KEPT_WEIGHTS = 2**16


def lower(
    steps: Sequence[Step], axes: str, shape: Shape, dtype: DType, override: DType | None = None
) -> tuple[Stage, ...]:
    """The stages that carry out `steps` on such an image.

    They are remembered: on a GPU, making them can take as long as running them.
    """
    keys = tuple(map(_key, steps))
    if None in keys:
        return _lower(steps, axes, shape, dtype, override)
    return _remembered(_Keyed(keys, tuple(steps)), axes, shape, dtype, override)


@dataclasses.dataclass(frozen=True)
class _Keyed:
    keys: tuple[Hashable, ...]
    steps: tuple[Step, ...] = dataclasses.field(compare=False)


def _key(step: Step) -> Hashable:
    """Equal for equal steps. None for one that holds a function or a large array."""
    parts: list[Hashable] = [type(step)]
    for value in vars(step).values():
        if callable(value) or (isinstance(value, np.ndarray) and value.size > _MOST_KEPT_WEIGHTS):
            return None
        parts.append(
            (value.shape, value.tobytes()) if isinstance(value, np.ndarray) else repr(value)
        )
    return tuple(parts)


@functools.lru_cache(maxsize=16)
def _remembered(
    keyed: _Keyed, axes: str, shape: Shape, dtype: DType, override: DType | None
) -> tuple[Stage, ...]:
    return _lower(keyed.steps, axes, shape, dtype, override)


def _lower(
    steps: Sequence[Step], axes: str, shape: Shape, dtype: DType, override: DType | None
) -> tuple[Stage, ...]:
    source, work = dtype, working_float(dtype)
    channel_axis = axes.index(CHANNEL) if CHANNEL in axes else None
    ops: list[Op] = []
    for step in steps:
        try:
            ops += _on_channels(step, step.recipe(axes), shape, channel_axis)
        except PipelineError as error:
            raise type(error)(f"{step.name}: {error}") from None
        dtype = step.result_dtype(dtype, work)
    result = dtype if override is None else override
    return stages(ops, source=source, result=result, channel_axis=channel_axis)


def _on_channels(step: Step, ops: list[Op], shape: Shape, axis: int | None) -> list[Op]:
    if not isinstance(step.channels, tuple):
        return [_with_all_channels(op, shape, axis, None) for op in ops]
    if axis is None:
        raise InvalidValueError("channels is given, but the image has no axis c. Set axes.")
    if max(step.channels) >= shape[axis]:
        raise InvalidValueError(
            f"there is no channel {max(step.channels)}. They run from 0 to {shape[axis] - 1}."
        )
    if isinstance(ops[0] if ops else None, Function):
        return [_with_all_channels(op, shape, axis, step.channels) for op in ops]
    if any(axis in op.reach for op in ops):
        raise InvalidValueError("a step cannot both choose channels and filter along c.")
    return [dataclasses.replace(op, channels=frozenset(step.channels)) for op in ops]


def _with_all_channels(op: Op, shape: Shape, axis: int | None, chosen: Sequence[int] | None) -> Op:
    """A user's function may mix channels, so no tile may part them."""
    if axis is None or not isinstance(op, Function):
        return op
    others = () if chosen is None else tuple(c for c in range(shape[axis]) if c not in chosen)
    spared = (axis, others) if others else None
    return dataclasses.replace(op, halo={**op.halo, axis: shape[axis]}, spared=spared)

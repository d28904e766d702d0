"""Translate a chain of steps into the stages of primitives that carry it out."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.axes import CHANNEL
from pipeline.core.chain import Stage, stages
from pipeline.core.content import Content
from pipeline.core.dtypes import DType, is_wide, working_float
from pipeline.core.geometry import Shape
from pipeline.core.holes import Holes, Nodata, held, spare_value
from pipeline.core.primitives import (
    Affine,
    AroundHoles,
    Clip,
    Extended,
    Function,
    Midpoint,
    Primitive,
    Rank,
    Threshold,
    is_exact,
)
from pipeline.errors import InvalidValueError
from pipeline.steps.alpha import Alpha
from pipeline.steps.around_holes import around_holes, is_median
from pipeline.steps.content import content_after
from pipeline.steps.iteration import Iterate
from pipeline.steps.step import Step

_MOST_KEPT_WEIGHTS = 2**16


class Lowered(NamedTuple):
    stages: tuple[Stage, ...]
    content: Content  # what the result's channels hold


def lower(
    steps: Sequence[Step],
    axes: str,
    shape: Shape,
    dtype: DType,
    override: DType | None = None,
    nodata: Nodata | None = None,
    content: Content | None = None,
) -> tuple[Stage, ...]:
    """Return the stages that apply `steps`. Without `content`, pixels are taken as intensities."""
    content = content or Content.of(dtype, shape[axes.index(CHANNEL)] if CHANNEL in axes else 1)
    return lowered(steps, axes, shape, dtype, override, nodata, content).stages


def lowered(
    steps: Sequence[Step],
    axes: str,
    shape: Shape,
    dtype: DType,
    override: DType | None,
    nodata: Nodata | None,
    content: Content,
) -> Lowered:
    """Return the stages and the result's content.

    They are cached, since building the stages can take as long as running them on a GPU.
    """
    keys, others = tuple(map(_key, steps)), (axes, shape, dtype, override, nodata, content)
    if None in keys:
        return _Lowering(*others).run(steps)
    return _lower_cached(_Keyed(keys, tuple(steps)), *others)


@dataclasses.dataclass(frozen=True)
class _Keyed:
    keys: tuple[Hashable, ...]
    steps: tuple[Step, ...] = dataclasses.field(compare=False)


def _key(step: Step) -> Hashable:
    """Return a cache key for a step, or None if it holds a function or a large array."""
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
def _lower_cached(keyed: _Keyed, *others: Any) -> Lowered:
    return _Lowering(*others).run(keyed.steps)


@dataclasses.dataclass
class _Lowering:
    axes: str
    shape: Shape
    source: DType
    override: DType | None
    nodata: Nodata | None
    given: Content

    def __post_init__(self) -> None:
        self.channel_axis = self.axes.index(CHANNEL) if CHANNEL in self.axes else None
        self.recipe = functools.cache(self._recipe)
        self.midpoint: Midpoint = "float"

    def run(self, steps: Sequence[Step]) -> Lowered:
        keeps_integers = (
            is_wide(self.source)
            and (self.source if self.override is None else self.override).kind != "f"
        )
        if keeps_integers and all(is_exact(self.recipe(step)) for step in steps):
            self.midpoint = "integer"
        primitives, content = self._chain(steps, self.given)
        result = content.dtype if self.override is None else self.override
        nodata = self.nodata
        is_changed = steps or content.is_carried or result != self.source
        if nodata and (is_changed or (nodata.masked and nodata.value is not None)):
            cut = self._stages_with_holes(primitives, content, result, nodata)
        else:
            cut = stages(
                primitives, source=self.source, result=result, channel_axis=self.channel_axis
            )
        return Lowered(self._guarded(cut, content), content)

    def _recipe(self, step: Step) -> list[Primitive]:
        with step.prefix_errors():
            return step.recipe_for(self.axes, self.shape)

    def _chain(self, steps: Sequence[Step], content: Content) -> tuple[list[Primitive], Content]:
        primitives: list[Primitive] = []
        for step in steps:
            if isinstance(step, Iterate):
                own, content = self._iterate(step, content)
            else:
                own, content = self._step(step, content)
            primitives += own
        return primitives, content

    def _iterate(self, step: Iterate, content: Content) -> tuple[list[Primitive], Content]:
        with step.prefix_errors():
            sweeps = step.sweeps(self._chain(step.inner, content)[0], self.shape)
            for axis, length in enumerate(self.shape):
                if 0 < length <= 2 * sweeps.rim(axis):
                    raise InvalidValueError(
                        f"a fixed border would hold all {length} pixels along {self.axes[axis]}. "
                        "Leave that axis out, with its steps' along."
                    )
        after = content.repeated(
            lambda each: self._chain(step.inner, each)[1],
            step.most_sweeps,
            may_stop=step.tol is not None,
        )
        return [dataclasses.replace(sweeps, channel_axis=self.channel_axis)], after

    def _step(self, step: Step, content: Content) -> tuple[list[Primitive], Content]:
        primitives = self.recipe(step)
        after = content_after(content, step, primitives)
        if self.midpoint == "integer":
            primitives = [*map(_with_whole_constants, primitives)]
        if content.unpacked is not None:
            primitives = [_with_rounded_threshold(each, content.unpacked) for each in primitives]
        if after.of_kind("labels"):  # float32 is exact only for labels of up to 24 bits
            primitives = [
                dataclasses.replace(
                    primitive, precise=primitive.precise or isinstance(primitive, Affine)
                )
                for primitive in primitives
            ]
        spreads = bool(self.nodata) and step.is_derivative(self.axes)
        if self.nodata:
            primitives = around_holes(primitives, spreads=spreads)
        with step.prefix_errors():
            primitives = _on_channels(step, primitives, self.shape, self.channel_axis)
        if self.nodata and is_median(self.recipe(step)):
            primitives = self._with_midpoint(primitives[0], content)
        return primitives, after._replace(has_new_holes=after.has_new_holes or spreads)

    def _with_midpoint(self, median: Primitive, content: Content) -> list[Primitive]:
        """Make a median average its two middle values, but only in intensity channels.

        The mean of two labels would be a different label.
        """
        chosen = median.channels or frozenset(range(len(content.channels)))
        averaged = chosen.intersection(content.of_kind("intensity"))
        if averaged == chosen:
            return [_averaging(median, self.midpoint)]
        if not averaged or self.channel_axis in median.reach:
            return [median]
        return [
            dataclasses.replace(_averaging(median, self.midpoint), channels=averaged),
            dataclasses.replace(median, channels=chosen - averaged),
        ]

    def _stages_with_holes(
        self, primitives: Sequence[Primitive], content: Content, result: DType, nodata: Nodata
    ) -> tuple[Stage, ...]:
        axis, work = self.channel_axis, working_float(self.source)
        alpha = self._alpha(content, nodata)
        given = math.nan if content.is_carried or nodata.value is None else nodata.value
        if content.unpacked is not None and nodata.value is not None:
            nodata = nodata._replace(value=math.nan)  # the stored one may be a valid physical value
        clears_alpha = alpha is not None and not nodata.masked
        needs_mark = (nodata.value in (0, 1) and content.is_thresholded) or (
            nodata.value is None and content.has_new_holes and not clears_alpha
        )
        if needs_mark and self.override is None:
            result = _with_a_spare_value(result, content, nodata.alpha)
        holes = nodata.holes(result, binary=content.is_thresholded)._replace(given=given)
        first = (alpha.to_holes(work),) if alpha else ()
        is_float = alpha or (nodata.masked and not content.is_carried)
        cut = functools.partial(stages, source=work if is_float else self.source, channel_axis=axis)
        if holes.mark is None and content.has_new_holes:
            if alpha and clears_alpha:
                filtered = cut(primitives, result=work, holes=holes._replace(mark=math.nan))
                rounding = Stage((), work, result, axis, Holes(math.nan, None, holes.alpha))
                return *first, *filtered, alpha.from_holes(work), rounding
            holes = holes._replace(mark=spare_value(result))
        return *first, *cut(primitives, result=result, holes=holes)

    def _alpha(self, content: Content, nodata: Nodata) -> Alpha | None:
        channels = enumerate(content.channels)
        colours = tuple(c for c, channel in channels if channel.is_filtered and c != nodata.alpha)
        if nodata.alpha is None or self.channel_axis is None or not colours:
            return None
        return Alpha(self.channel_axis, len(content.channels), nodata.alpha, colours)

    def _guarded(self, cut: tuple[Stage, ...], content: Content) -> tuple[Stage, ...]:
        """Mark the stages that must fail rather than merge labels or round 64-bit integers."""
        has_labels = bool(content.of_kind("labels"))
        wants_floats = self.override is not None and self.override.kind == "f"
        stays_exact = any(channel.is_exact for channel in content.channels) and not wants_floats
        keeps_wide = is_wide(self.source) and (has_labels or stays_exact)
        return tuple(
            dataclasses.replace(stage, has_labels=has_labels, keeps_wide=keeps_wide and not number)
            for number, stage in enumerate(cut)
        )


def _averaging(median: Primitive, midpoint: Midpoint) -> Primitive:
    if isinstance(median, Extended):
        return dataclasses.replace(median, primitive=_averaging(median.primitive, midpoint))
    assert isinstance(median, AroundHoles)
    return dataclasses.replace(median, midpoint=midpoint)


def _with_whole_constants(primitive: Primitive) -> Primitive:
    """Round the constants of a rank filter or `clip`, which changes no integer result."""

    def rounded(value: float) -> float:
        return round(value) if math.isfinite(value) else value

    if isinstance(primitive, Extended):
        return dataclasses.replace(primitive, primitive=_with_whole_constants(primitive.primitive))
    if isinstance(primitive, Clip):
        return dataclasses.replace(primitive, a=rounded(primitive.a), b=rounded(primitive.b))
    return (
        dataclasses.replace(primitive, cval=rounded(primitive.cval))
        if isinstance(primitive, Rank)
        else primitive
    )


def _with_rounded_threshold(primitive: Primitive, dtype: DType) -> Primitive:
    """Round a threshold like the unpacked values, so that 2000 * 1e-4 is not above 0.2."""
    if not isinstance(primitive, Threshold) or (value := held(primitive.a, dtype)) is None:
        return primitive
    return dataclasses.replace(primitive, a=value)


def _with_a_spare_value(dtype: DType, content: Content, alpha: int | None) -> DType:
    """Widen an integer dtype to make room for a nodata value.

    Masks leave values unused, but other channels may use the whole range.
    """
    only_masks = all(c.is_thresholded or index == alpha for index, c in enumerate(content.channels))
    if only_masks or dtype.kind == "f" or is_wide(dtype):
        return dtype
    return np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")


def _on_channels(
    step: Step, primitives: list[Primitive], shape: Shape, axis: int | None
) -> list[Primitive]:
    if not isinstance(step.channels, tuple):
        return [_with_all_channels(primitive, shape, axis, None) for primitive in primitives]
    chosen = tuple(map(int, step.channels))
    if axis is None:
        raise InvalidValueError("channels is given, but the image has no axis c. Set axes.")
    if max(chosen) >= shape[axis]:
        raise InvalidValueError(
            f"there is no channel {max(chosen)}. They run from 0 to {shape[axis] - 1}."
        )
    if isinstance(primitives[0] if primitives else None, Function):
        return [_with_all_channels(primitive, shape, axis, chosen) for primitive in primitives]
    if any(axis in primitive.reach for primitive in primitives):
        raise InvalidValueError("a step cannot both choose channels and filter along c.")
    every = frozenset(chosen)
    return [dataclasses.replace(each, channels=each.channels or every) for each in primitives]


def _with_all_channels(
    primitive: Primitive, shape: Shape, axis: int | None, chosen: Sequence[int] | None
) -> Primitive:
    """Extend a user's function's halo over all channels, since it may mix them."""
    if axis is None or not isinstance(primitive, Function):
        return primitive
    others = () if chosen is None else tuple(c for c in range(shape[axis]) if c not in chosen)
    spared = (axis, others) if others else None
    return dataclasses.replace(primitive, halo={**primitive.halo, axis: shape[axis]}, spared=spared)

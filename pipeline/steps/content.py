"""What a step does to an image's dtype, and to the meaning of its values."""

import functools
import math
from collections.abc import Sequence

from pipeline.core.content import Channel, Content, Kind
from pipeline.core.dtypes import supported
from pipeline.core.primitives import (
    Affine,
    Extended,
    Function,
    Majority,
    Primitive,
    Rank,
    Threshold,
    is_exact,
    nested,
)
from pipeline.errors import InvalidValueError
from pipeline.steps.step import Step
from pipeline.steps.unpacking import Unpack


def content_after(content: Content, step: Step, recipe: Sequence[Primitive]) -> Content:
    """The content once `step` has run. Refuses a step that would merge labels."""
    if isinstance(step, Unpack):
        content = content._replace(unpacked=supported(step.dtype))
    is_threshold = any(isinstance(primitive, Threshold) for primitive in recipe)

    ranks = (primitive for primitive in nested(recipe) if isinstance(primitive, Rank | Majority))
    has_float_edge = any(
        primitive.dtype_after(content.origin, content.work) != content.origin for primitive in ranks
    )

    @functools.cache
    def changed(channel: Channel) -> Channel:
        kind = "mask" if is_threshold else _kind_after(channel.kind, step, recipe)
        return Channel(
            step.result_dtype(channel.dtype, content.work),
            kind,
            step.gain_after(channel.gain),
            is_filtered=True,
            is_thresholded=channel.is_thresholded or is_threshold,
            is_exact=channel.is_exact and is_exact(recipe) and not has_float_edge,
        )

    chosen = set(step.channels) if isinstance(step.channels, tuple) else None
    channels = (
        changed(channel) if chosen is None or index in chosen else channel
        for index, channel in enumerate(content.channels)
    )
    return content._replace(channels=tuple(channels))


def _kind_after(kind: Kind, step: Step, recipe: Sequence[Primitive]) -> Kind:
    if kind == "mask":
        has_two_values = is_exact(recipe) or all(
            isinstance(primitive, Affine) for primitive in recipe
        )
        return "mask" if has_two_values else "intensity"
    if kind == "labels" and not all(map(_keeps_labels_apart, nested(recipe))):
        raise InvalidValueError(
            f"{step.kind} would mix or merge the image's values, which are labels or a palette's "
            "indices. Use majority, median, minimum, maximum, opening, closing, threshold, or "
            "linear with whole numbers. If they are measurements, give --categorical no "
            "(categorical=False in Python)."
        )
    return kind


def _keeps_labels_apart(primitive: Primitive) -> bool:
    if isinstance(primitive, Affine):
        return primitive.a != 0 and math.modf(primitive.a)[0] == math.modf(primitive.b)[0] == 0
    return isinstance(primitive, Rank | Majority | Extended | Function)

"""What each kind of op does to an image's metadata. Nothing else decides that.

Every rule takes a spec and returns a spec. It renews what it can, and drops the rest and lists it
in `Metadata.untrue`. The formats only read metadata into a spec, and write what the last one says.
"""

import dataclasses
from collections.abc import Collection, Sequence

from pipeline.core.geometry import Shape
from pipeline.core.spec import ImageSpec
from pipeline.graph.metadata import calibration, categories, effects, packing, ranges, windows
from pipeline.graph.metadata.alignment import check_aligned, is_placed, what_is_stated
from pipeline.graph.metadata.editing import describes_values
from pipeline.graph.metadata.reshaping import (
    after_crop,
    after_deskew,
    after_projection,
    after_regrid,
)
from pipeline.graph.metadata.stacks import (
    after_broadcast,
    after_mixing,
    after_stack,
    placed_like,
    with_new_channels,
)
from pipeline.steps import Step, Unpack

__all__ = [
    "after_broadcast",
    "after_crop",
    "after_deskew",
    "after_downsampling",
    "after_mixing",
    "after_new_nodata",
    "after_projection",
    "after_regrid",
    "after_rounding",
    "after_stack",
    "after_steps",
    "after_values",
    "check_aligned",
    "is_placed",
    "placed_like",
    "what_is_stated",
    "with_new_channels",
]


def after_steps(source: ImageSpec, result: ImageSpec, steps: Sequence[Step]) -> ImageSpec:
    """`result`, with the metadata that holds once `steps` have run on `source`.

    The values are taken as unrounded, since further steps may follow a crop.
    """
    if not describes_values(source):
        return result
    if steps and isinstance(steps[0], Unpack):
        changes, steps = effects.of_steps(steps[:1], source), steps[1:]
        for topic in (categories, ranges, windows):
            result = topic.after_steps(result, changes)
        result = packing.after_unpacking(result)
    return _changed(result, effects.of_steps(steps, source))


def after_values(
    spec: ImageSpec,
    effect: str,
    channels: Collection[int] | None = None,
    *,
    count: int | None = None,
) -> ImageSpec:
    """`spec`, which has its new content, with the metadata that holds after an op that is no step.

    `effect` is what the op does to `channels`, or to all: "selection", "mean", "overshoot", "sum",
    "threshold" or "unknown". `count` is the number of values in every sum, if that is known.
    """
    if not spec.is_categorical and spec.content.of_kind("labels"):
        spec = dataclasses.replace(spec, is_categorical=True, was_categorical=False)
    if not describes_values(spec):
        return spec
    return _changed(spec, effects.of_name(effect, spec, channels, count))


def _changed(result: ImageSpec, changes: Sequence[effects.Change]) -> ImageSpec:
    result = categories.after_steps(result, changes)
    if any(changes):
        for topic in (ranges, calibration, windows):  # a range is read by the input's calibration
            result = topic.after_steps(result, changes)
    return result


def after_rounding(spec: ImageSpec) -> ImageSpec:
    """`spec`, with the metadata that holds once the values are rounded and clipped to its dtype."""
    content = spec.content
    if describes_values(spec) and (
        spec.dtype != content.origin or any(channel.is_filtered for channel in content.channels)
    ):
        for topic in (categories, ranges, windows):
            spec = topic.after_rounding(spec)
    return spec


def after_new_nodata(spec: ImageSpec) -> ImageSpec:
    """`spec`, once the user has chosen which pixels are holes. Statistics left out others."""
    return ranges.without_statistics(spec) if describes_values(spec) else spec


def after_downsampling(result: ImageSpec, factors: Shape) -> ImageSpec:
    """`result`, with pixels that are larger by `factors`."""
    scale = dict(zip(result.axes, factors, strict=True))
    spacing = {
        a: dataclasses.replace(size, value=size.value * scale[a])
        for a, size in result.spacing.items()
    }
    return dataclasses.replace(result, spacing=spacing)

"""What each kind of op does to an image's metadata. Nothing else decides that.

Every rule takes a spec and returns a spec. It renews what it can, and drops the rest and lists it
in `Metadata.untrue`. The formats only read metadata into a spec, and write what the last one says.
"""

import dataclasses
from collections.abc import Sequence

from pipeline.core.geometry import Selection, Shape, whole
from pipeline.core.spec import ImageSpec
from pipeline.graph.metadata import (
    axes,
    calibration,
    categories,
    channels,
    coordinates,
    effects,
    packing,
    position,
    ranges,
    windows,
)
from pipeline.graph.metadata.crops import Cut
from pipeline.graph.metadata.editing import describes_values
from pipeline.steps import Step, Unpack
from pipeline.storage.layout import cropped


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
    changes = effects.of_steps(steps, source)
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


def after_crop(source: ImageSpec, selection: Selection) -> ImageSpec:
    """`source`, with the metadata and the layout of the selected part.

    The shape and the axes are still those of `source`. The op replaces them.
    """
    cut, spec = Cut(source, selection), source
    if selection.box != whole(source.shape) or selection.shape != source.shape:
        spec = ranges.without_statistics(spec) if cut.shortens(source.axes) else spec
        for topic in (coordinates, position, channels, axes):
            spec = topic.after_crop(spec, cut)
    return dataclasses.replace(spec, layout=spec.layout and cropped(spec.layout, selection))


def after_downsampling(result: ImageSpec, factors: Shape) -> ImageSpec:
    """`result`, with pixels that are larger by `factors`."""
    scale = dict(zip(result.axes, factors, strict=True))
    spacing = {
        a: dataclasses.replace(size, value=size.value * scale[a])
        for a, size in result.spacing.items()
    }
    return dataclasses.replace(result, spacing=spacing)

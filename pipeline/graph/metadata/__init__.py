"""What each kind of op does to an image's metadata. Nothing else decides that."""

import dataclasses
from collections.abc import Sequence

from pipeline.core.geometry import Selection, Shape
from pipeline.core.spec import ImageSpec
from pipeline.graph.metadata import cropping, values
from pipeline.steps import Step


def after_steps(source: ImageSpec, result: ImageSpec, steps: Sequence[Step]) -> ImageSpec:
    """`result`, with the metadata that still holds once `steps` have run on `source`."""
    if not (source.layout or source.metadata.extras):
        return result
    recipes = (primitive for step in steps for primitive in step.recipe(source.axes))
    return values.rescaled(result, values.outdated(recipes))


def after_crop(source: ImageSpec, selection: Selection) -> ImageSpec:
    """`source`, with the metadata and the layout of the selected part."""
    return cropping.cropped(source, selection)


def after_downsampling(result: ImageSpec, factors: Shape) -> ImageSpec:
    """`result`, with pixels that are larger by `factors`."""
    scale = dict(zip(result.axes, factors, strict=True))
    spacing = {
        a: dataclasses.replace(size, value=size.value * scale[a])
        for a, size in result.spacing.items()
    }
    return dataclasses.replace(result, spacing=spacing)

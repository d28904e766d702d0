"""What a crop does to the metadata that has an entry for each axis."""

import re

from pipeline.core.spec import ImageSpec
from pipeline.graph.metadata import editing
from pipeline.graph.metadata.crops import Cut
from pipeline.graph.metadata.editing import Attributes

_PER_AXIS = re.compile(
    r"_array_dimensions|dimension_names|axes|axis_names|units|resolution|spacing"
    r"|(voxel|pixel|element)_?size(_um)?",
    re.IGNORECASE,
)


def after_crop(spec: ImageSpec, cut: Cut) -> ImageSpec:
    metadata, selection, ndim = spec.metadata, cut.selection, len(spec.axes)

    def rule(given: Attributes) -> Attributes:
        keys = (key for key in given if _PER_AXIS.fullmatch(str(key)))
        listed = (key for key in keys if editing.is_list(given[key]) and len(given[key]) == ndim)
        return given | {key: list(selection.of_axes(given[key])) for key in listed}

    return editing.with_metadata(
        editing.with_attributes(spec, rule) if cut.removes(spec.axes) else spec,
        names=selection.of_axes(names) if len(names := metadata.names or ()) == ndim else None,
        spacing=selection.of_axes(metadata.spacing) if metadata.spacing else None,
        levels=(),
        record=None,
    )

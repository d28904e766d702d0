"""What a crop does to the metadata that has an entry for each axis."""

import re

from pipeline.core.axes import SPACE
from pipeline.core.spec import ImageSpec
from pipeline.graph.metadata import editing
from pipeline.graph.metadata.crops import Cut
from pipeline.graph.metadata.editing import Attributes

_NAMES = re.compile(r"_array_dimensions|dimension_names|axes|axis_names|units", re.IGNORECASE)
_GEOMETRY = re.compile(
    r"resolution|spacing|scale|offset|origin|translation|shape|(voxel|pixel|element)_?size(_um)?",
    re.IGNORECASE,
)


def after_crop(spec: ImageSpec, cut: Cut) -> ImageSpec:
    metadata, selection, ndim = spec.metadata, cut.selection, len(spec.axes)
    space = sum(letter in SPACE for letter in spec.axes)

    def rule(given: Attributes) -> Attributes:
        kept = dict(given)
        for key, value in given.items():
            is_geometry = _GEOMETRY.fullmatch(str(key))
            if not (editing.is_list(value) and (is_geometry or _NAMES.fullmatch(str(key)))):
                continue
            if len(value) == ndim:
                kept[key] = list(selection.of_axes(value))
            elif is_geometry and len(value) == space and cut.removes(SPACE):
                del kept[key]  # a list for the space axes alone may start with x or end with it
        return kept

    return editing.with_metadata(
        editing.with_attributes(spec, rule) if cut.removes(spec.axes) else spec,
        names=selection.of_axes(names) if len(names := metadata.names or ()) == ndim else None,
        spacing=selection.of_axes(metadata.spacing) if metadata.spacing else None,
        levels=(),
        record=None,
    )

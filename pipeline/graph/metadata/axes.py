"""What a crop does to the metadata that has, or may have, an entry for each axis."""

import re

from pipeline.core.axes import CHANNEL, SPACE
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
    span, per_channel = cut.span(CHANNEL), set(metadata.per_channel)

    def rule(given: Attributes) -> Attributes:
        kept = dict(given)
        for key, value in given.items():
            is_geometry = _GEOMETRY.fullmatch(str(key))
            if not (editing.is_list(value) and (is_geometry or _NAMES.fullmatch(str(key)))):
                continue
            if editing.may_calibrate(key, value, spec):
                kept[key] = value[span.start : span.stop] if len(value) > 1 else value
                per_channel.add(str(key))
            elif len(value) == ndim:
                kept[key] = list(selection.of_axes(value))
            elif is_geometry and len(value) == space and cut.removes(SPACE):
                del kept[key]  # a list for the space axes alone may start with x or end with it
        return kept

    is_affected = cut.removes(spec.axes) or cut.shortens(CHANNEL)
    return editing.with_metadata(
        editing.with_attributes(spec, rule) if is_affected else spec,
        names=selection.of_axes(names) if len(names := metadata.names or ()) == ndim else None,
        spacing=selection.of_axes(metadata.spacing) if metadata.spacing else None,
        per_channel=frozenset(per_channel),
        levels=(),
        record=None,
    )

"""The metadata that has, or may have, an entry for each axis, when an axis goes or comes."""

import dataclasses
import re
from typing import Any

from pipeline.core.axes import CHANNEL, SPACE, Dimension, letter_of, space_of
from pipeline.core.metadata import Coordinate
from pipeline.core.spec import ImageSpec
from pipeline.formats.cf import frames
from pipeline.formats.volumes import nifti
from pipeline.graph.metadata import editing, pyramids, variables
from pipeline.graph.metadata.crops import Cut
from pipeline.graph.metadata.editing import Attributes
from pipeline.storage.layout import AXES_ATTRIBUTE, DIMENSIONS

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

    is_affected = cut.removes(spec.axes) or cut.alters(CHANNEL)
    return editing.with_metadata(
        editing.with_attributes(spec, rule) if is_affected else spec,
        names=selection.of_axes(names) if len(names := metadata.names or ()) == ndim else None,
        spacing=selection.of_axes(metadata.spacing) if metadata.spacing else None,
        per_channel=frozenset(per_channel),
        levels=(),
        record=None,
    )


def inserted(spec: ImageSpec, letter: str, axis: int, name: str | None = None) -> ImageSpec:
    """Add an axis of length 1 with no spacing. By default, a scalar that stands for it names it."""
    name, metadata, ndim = name or variables.name_for(spec, letter), spec.metadata, len(spec.axes)
    has_own = frames.has_own_coordinates(spec)
    still_lists_space = letter not in SPACE and spec.axes == space_of(spec.axes)

    def added(each: Any, entry: Any) -> Any:
        return each and (*each[:axis], entry, *each[axis:])

    def rule(given: Attributes) -> Attributes:
        kept = {key: v for key, v in given.items() if key != nifti.AFFINE or letter not in SPACE}
        for key, value in given.items():
            if not (editing.is_list(value) and len(value) == ndim):
                continue
            if key in (DIMENSIONS, AXES_ATTRIBUTE):
                kept[key] = list(added(list(value), name))
                continue
            is_geometry = _GEOMETRY.fullmatch(str(key)) and not editing.may_calibrate(
                key, value, spec
            )
            if _NAMES.fullmatch(str(key)) or (is_geometry and not still_lists_space):
                del kept[key]
        return kept

    result, coordinates = editing.with_attributes(spec, rule), None
    if not has_own:
        given = frames.from_calibration(spec)
        own = added([(n, given[n]) for n in frames.dimensions(spec)], (name, Coordinate(range(1))))
        coordinates = dict(own) | {n: each for n, each in given.items() if n not in dict(own)}
    layout = result.layout and dataclasses.replace(
        result.layout,
        chunks=added(result.layout.chunks, 1),
        shards=added(result.layout.shards, 1),
        dimension_names=added(result.layout.dimension_names, name),
    )
    axes, shape = "".join(added(spec.axes, letter)), added(spec.shape, 1)
    dim = name if letter in (name, letter_of(name)) else Dimension.of(name, letter)
    result = editing.with_metadata(
        dataclasses.replace(result, shape=shape, axes=axes, layout=layout),
        names=added(metadata.names, dim),
        spacing=added(metadata.spacing, None),
        position=added(metadata.position, 0.0),
        interval=None if letter == "t" else metadata.interval,
        coordinates=coordinates,
    )
    if has_own:
        result = variables.replaced(
            result, {n: v for n, v in variables.of(spec).items() if n != name}
        )
    return pyramids.inserted(result, axis)

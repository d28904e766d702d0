"""An image's coordinates, and what a crop does to them.

A DataArray and an xarray store bring their own. Any other image gets them from its calibration.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from pipeline.core.axes import CHANNEL, means
from pipeline.core.metadata import Coordinate
from pipeline.core.spec import ImageSpec
from pipeline.formats import geotiff, xarrays
from pipeline.graph.metadata import editing, position, ranges
from pipeline.graph.metadata.crops import Cut
from pipeline.graph.metadata.editing import Attributes


def dimensions(spec: ImageSpec) -> tuple[str, ...]:
    """The input's names for the axes if they still mean the same, and otherwise their letters."""
    if spec.metadata.coordinates is not None:
        return tuple(name for name, each in spec.metadata.coordinates.items() if each.is_axis)
    names = spec.metadata.names
    are_distinct = names and len(set(names) - {None}) == len(names)
    has_names = names and are_distinct and means(names, spec.shape, spec.axes)
    return tuple(map(str, (has_names and names) or spec.axes))


def from_calibration(spec: ImageSpec) -> Mapping[str, Coordinate]:
    """The coordinate of each axis in order, and of those that an index has taken away."""
    if spec.metadata.coordinates is not None:
        return spec.metadata.coordinates
    return {n: _along(spec, a) for n, a in zip(dimensions(spec), spec.axes, strict=True)}


def _along(spec: ImageSpec, letter: str) -> Coordinate:
    indices, start = range(spec.length(letter)), spec.position.get(letter, 0.0)
    if letter == CHANNEL and spec.channels:
        return Coordinate(indices, names=spec.channels)
    if placing := spec.metadata.extras.get(geotiff.GEO):
        return Coordinate(indices, geotiff.centres(placing).get(letter))
    if size := spec.spacing.get(letter):
        return Coordinate(indices, (start * size.value, size.value), size.unit)
    if letter == "t" and (interval := spec.metadata.interval):
        return Coordinate(indices, (start * interval, interval), "s")
    return Coordinate(indices)


def after_crop(spec: ImageSpec, cut: Cut) -> ImageSpec:
    index = cut.selection.index
    if spec.metadata.frame is not None:
        return _of_frame(spec, cut)
    coordinates = dict(from_calibration(spec))
    for name, item in zip(dimensions(spec), index, strict=True):
        coordinates[name] = coordinates[name].selected(item)
    spec = editing.with_metadata(spec, coordinates=coordinates)
    return _of_dataset(spec, cut) if spec.metadata.extras.get(xarrays.DATASET) else spec


def _attributes(given: Attributes, cut: Cut, *, is_shorter: bool) -> Attributes:
    """Those of a coordinate. The grid mapping is one, and holds the transform."""
    return position.of_attributes(ranges.other_than_statistics(given) if is_shorter else given, cut)


def _of_frame(spec: ImageSpec, cut: Cut) -> ImageSpec:
    given, lost = spec.metadata.frame, list[str]()
    frame = given[cut.selection.index].copy(deep=False)
    for name, coordinate in frame.coords.variables.items():
        old = dict(coordinate.attrs)
        coordinate.attrs = _attributes(old, cut, is_shorter=coordinate.size < given[name].size)
        lost += [f"{key} of {name}" for key in old if key not in coordinate.attrs]
    return editing.naming(editing.with_metadata(spec, frame=frame), lost)


def _of_dataset(spec: ImageSpec, cut: Cut) -> ImageSpec:
    dataset: xarrays.Dataset = spec.metadata.extras[xarrays.DATASET]
    letters = dict(zip(map(str, spec.metadata.names or ()), spec.axes, strict=True))
    spans: dict[str, Any] = dict(dataset.spans)
    for (name, letter), item in zip(letters.items(), cut.selection.index, strict=True):
        if cut.shortens(letter) or cut.removes(letter):
            spans[name] = spans.get(name, range(spec.length(letter)))[item]
    renewed, lost = {}, list[str]()
    for name, array in dataset.coordinates.items():
        own = "".join(letters.get(each, "") for each in xarrays.dimensions_of(array))
        old = dataset.attributes_of(name)
        renewed[name] = _attributes(old, cut, is_shorter=cut.shortens(own))
        lost += [f"{key} of {name}" for key in old if key not in renewed[name]]
    dataset = dataclasses.replace(dataset, spans=spans, renewed=renewed)
    spec = editing.naming(editing.with_extra(spec, xarrays.DATASET, dataset), lost)
    # An axis that has gone leaves a scalar, which is a coordinate only if the variable lists it.
    scalars = [n for n, a in letters.items() if cut.removes(a) and n in dataset.coordinates]
    if not (scalars and spec.layout):
        return spec
    listed = [*str(spec.layout.attributes.get("coordinates", "")).split(), *scalars]
    attributes = {**spec.layout.attributes, "coordinates": " ".join(dict.fromkeys(listed))}
    return dataclasses.replace(spec, layout=dataclasses.replace(spec.layout, attributes=attributes))

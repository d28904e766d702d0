"""What a crop does to an image's coordinates."""

import dataclasses
from typing import Any

from pipeline.core.spec import ImageSpec
from pipeline.formats.cf import cf_grids, frames
from pipeline.formats.cf.datasets import DATASET, Dataset
from pipeline.graph.metadata import editing, position, ranges
from pipeline.graph.metadata.crops import Cut
from pipeline.graph.metadata.editing import Attributes
from pipeline.graph.metadata.regrids import Move


def after_crop(spec: ImageSpec, cut: Cut) -> ImageSpec:
    if spec.metadata.frame is not None:
        return _of_frame(_first_pixel(spec, cut), cut)
    if spec.metadata.extras.get(DATASET):
        return _of_dataset(_first_pixel(spec, cut), cut)
    coordinates = dict(frames.from_calibration(spec))
    for name, item in zip(frames.dimensions(spec), cut.selection.index, strict=True):
        coordinates[name] = coordinates[name].selected(item)
    return editing.with_metadata(spec, coordinates=coordinates)


def _first_pixel(spec: ImageSpec, cut: Cut) -> ImageSpec:
    """Move `Metadata.position`, which only the coordinates of an image that is no map give."""
    if (starts := spec.metadata.position) is None:
        return spec
    placed = {*spec.spacing, *"t" * bool(spec.metadata.interval)}
    pairs = zip(spec.axes, starts, strict=True)
    moved = [start + cut.span(letter).start * (letter in placed) for letter, start in pairs]
    return editing.with_metadata(spec, position=cut.selection.of_axes(moved))


def of_attributes(given: Attributes, move: Move, *, is_altered: bool) -> Attributes:
    """Those of a coordinate. The grid mapping is one, and holds the transform."""
    given = cf_grids.regridded(given, move.plane())
    return position.of_attributes(
        ranges.other_than_statistics(given) if is_altered else given, move
    )


def _of_frame(spec: ImageSpec, cut: Cut) -> ImageSpec:
    given, lost = spec.metadata.frame, list[str]()
    frame = given[cut.selection.index].copy(deep=False)
    for name, coordinate in frame.coords.variables.items():
        old = dict(coordinate.attrs)
        coordinate.attrs = of_attributes(old, cut, is_altered=coordinate.size < given[name].size)
        lost += [f"{key} of {name}" for key in old if key not in coordinate.attrs]
    return editing.naming(editing.with_metadata(spec, frame=frame), lost)


def _of_dataset(spec: ImageSpec, cut: Cut) -> ImageSpec:
    dataset: Dataset = spec.metadata.extras[DATASET]
    letters = dict(zip(map(str, spec.metadata.names or ()), spec.axes, strict=True))
    spans: dict[str, Any] = dict(dataset.spans)
    for (name, letter), item in zip(letters.items(), cut.selection.index, strict=True):
        if cut.alters(letter) or cut.removes(letter):
            spans[name] = spans.get(name, range(spec.length(letter)))[item]
    renewed, lost = {}, list[str]()
    for name, old in dataset.coordinates.items():
        own = "".join(letters.get(each, "") for each in old.dims)
        kept = of_attributes(dict(old.attributes), cut, is_altered=cut.alters(own))
        renewed[name] = dataclasses.replace(old, attributes=kept)
        lost += [f"{key} of {name}" for key in old.attributes if key not in kept]
    dataset = dataclasses.replace(dataset, spans=spans, coordinates=renewed)
    spec = editing.naming(editing.with_extra(spec, DATASET, dataset), lost)
    # An axis that has gone leaves a scalar, which is a coordinate only if the variable lists it.
    scalars = [n for n, a in letters.items() if cut.removes(a) and n in dataset.coordinates]
    if not (scalars and spec.layout):
        return spec
    listed = [*str(spec.layout.attributes.get("coordinates", "")).split(), *scalars]
    attributes = {**spec.layout.attributes, "coordinates": " ".join(dict.fromkeys(listed))}
    return dataclasses.replace(spec, layout=dataclasses.replace(spec.layout, attributes=attributes))

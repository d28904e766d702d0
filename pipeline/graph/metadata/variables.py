"""An image's coordinates as `Variable`s, from a DataArray, a file or a calibration."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.core.axes import letter_of
from pipeline.core.geometry import Selection
from pipeline.core.spec import ImageSpec
from pipeline.formats.cf import cf_axes, frames
from pipeline.formats.cf.datasets import DATASET
from pipeline.formats.cf.variables import REFERENCES, Held, Variable, names_in
from pipeline.graph.metadata import editing
from pipeline.graph.metadata.editing import Attributes
from pipeline.storage import Layout, Reader
from pipeline.storage.layout import cropped
from pipeline.storage.reader import selected


@dataclass(frozen=True)
class _Cropped(Variable):
    """The part of a stored variable that crops have selected. It is read only when needed."""

    whole: Variable
    part: Selection

    def values(self, part: Selection | None = None) -> Any:
        return self.whole.values(self.part.then(part) if part else self.part)

    def stored(self) -> tuple[Reader, Layout] | None:
        found = self.whole.stored()
        return found and (selected(found[0], self.part), cropped(found[1], self.part))


def of(spec: ImageSpec) -> dict[str, Variable]:
    if (frame := spec.metadata.frame) is not None:
        return {str(k): Held.of(c.dims, c, c.attrs) for k, c in frame.coords.variables.items()}
    if not (dataset := spec.metadata.extras.get(DATASET)):
        return {
            name: Held.of((name,) * each.is_axis, np.asarray(values), {"units": each.unit})
            for name, each in frames.from_calibration(spec).items()
            if (values := each.values()) is not None
        }
    found = dict(dataset.coordinates)
    for name, each in found.items():
        if part := dataset.selection(name):
            dims = part.of_axes(each.dims)
            found[name] = _Cropped(dims, part.shape, each.dtype, each.cf_attributes(), each, part)
    return found


def attributes(spec: ImageSpec) -> Mapping[str, Any]:
    """The image's own attributes. xarray moves those that name other variables to its encoding."""
    if (frame := spec.metadata.frame) is not None:
        return {key: frame.encoding[key] for key in REFERENCES if key in frame.encoding} | {
            **frame.attrs
        }
    return spec.layout.attributes if spec.layout else {}


def dimensions(spec: ImageSpec) -> dict[str, str]:
    """The name of each axis, by its letter."""
    names = spec.metadata.names if frames.has_own_coordinates(spec) else frames.dimensions(spec)
    return dict(zip(spec.axes, map(str, names or spec.axes), strict=True))


def name_for(spec: ImageSpec, letter: str) -> str:
    """The name of an axis. If an index has taken it away, that of the scalar that it has left."""
    if letter in spec.axes:
        return dimensions(spec)[letter]
    scalars = {name: each for name, each in of(spec).items() if not each.dims}
    named = [name for name in scalars if (letter_of(name) or name) == letter]
    named += [name for name, each in scalars.items() if cf_axes.stated_letter(each) == letter]
    return next(iter(named), letter + "_" * (letter in dimensions(spec).values()))


def replaced(spec: ImageSpec, variables: Mapping[str, Variable]) -> ImageSpec:
    """Give an image with coordinates of its own these instead, for its present shape and names."""
    dims, old = tuple(dimensions(spec).values()), of(spec)
    gone = old.keys() - variables.keys()
    variables = {
        name: dataclasses.replace(each, attributes=_unlinked(each.attributes, gone))
        for name, each in variables.items()
    }
    if (frame := spec.metadata.frame) is not None:
        coordinates = {name: _for_xarray(each) for name, each in variables.items()}
        blank = np.broadcast_to(np.zeros((), spec.dtype), spec.shape)
        new = type(frame)(blank, coordinates, dims, frame.name)
        new.attrs, new.encoding = _unlinked(frame.attrs, gone), _unlinked(frame.encoding, gone)
        return editing.with_metadata(spec, frame=new)
    dataset = spec.metadata.extras[DATASET]
    shared = _unlinked(dataset.attributes, gone)
    dataset = dataclasses.replace(
        dataset, dims=dims, coordinates=variables, attributes=shared, spans={}
    )
    assert spec.layout
    own = _unlinked(spec.layout.attributes, gone)
    listed = [*str(own.pop("coordinates", "")).split(), *(n for n in variables if n not in old)]
    if listed := [name for name in listed if name not in dims]:
        own["coordinates"] = " ".join(listed)
    spec = dataclasses.replace(spec, layout=dataclasses.replace(spec.layout, attributes=own))
    return editing.with_extra(spec, DATASET, dataset)


def naming(spec: ImageSpec, names: Collection[str]) -> ImageSpec:
    return editing.naming(spec, (f"the coordinate {name}" for name in names))


def _for_xarray(variable: Variable) -> Any:
    """One that came from xarray stays lazy, and keeps its encoding."""
    import xarray

    if not (isinstance(variable, Held) and isinstance(variable.data, xarray.Variable)):
        return xarray.Variable(variable.dims, variable.values(), variable.attributes)
    own = variable.data.copy(deep=False)
    own.attrs = dict(variable.attributes)
    return own


def _unlinked(given: Mapping[str, Any], gone: set[str]) -> Attributes:
    """Leave out the references to variables that have gone."""
    kept = dict(given)
    for key in (key for key in REFERENCES if names_in({key: kept.get(key)}) & gone):
        words = kept.pop(key).split()
        if key == "grid_mapping":  # its long form lists coordinates after the mapping's name
            kept[key] = words[0].rstrip(":")
        elif key == "coordinates" and (left := [word for word in words if word not in gone]):
            kept[key] = " ".join(left)
    return kept

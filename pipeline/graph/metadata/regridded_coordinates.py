"""The coordinates of a new grid.

An axis's own coordinate is interpolated. Others, such as text or the latitudes of a curvilinear
grid, follow a slice and are otherwise dropped. So are the bounds and areas of the input's cells.
"""

import dataclasses
import math

import numpy as np

from pipeline.core.metadata import Coordinate
from pipeline.core.spec import ImageSpec
from pipeline.formats.cf import cf_axes, cf_grids, frames
from pipeline.formats.cf.variables import MOST_BYTES, Held, Variable, names_in
from pipeline.formats.maps.georeference import GEO, Georeference
from pipeline.graph.metadata import coordinates, editing, spacing, variables
from pipeline.graph.metadata.regrids import Regrid

_OF_CELLS = "bounds", "climatology", "cell_measures"
OF_STORAGE = "scale_factor", "add_offset", "_Unsigned", "_FillValue", "missing_value"
_OF_OLD_GRID = "valid_range", "valid_min", "valid_max", cf_axes.STEP, "step", "spacing", "delta"


def after_regrid(spec: ImageSpec, grid: Regrid) -> ImageSpec:
    """`spec` has the new shape, spacing and position already."""
    if not frames.has_own_coordinates(spec):
        return editing.with_metadata(spec, coordinates=_of_calibration(spec, grid))
    given, dims = variables.of(spec), variables.dimensions(spec)
    altered = {name: letter for letter, name in dims.items() if grid.alters(letter)}
    stated = [variables.attributes(spec), *(each.attributes for each in given.values())]
    of_cells = {n for each in stated for key in _OF_CELLS for n in names_in({key: each.get(key)})}
    kept, lost = {}, list[str]()
    for name, old in given.items():
        own = {dim: altered[dim] for dim in old.dims if dim in altered}
        new = old if not own else None if name in of_cells else _picked(old, own, grid)
        if own and not new and len(old.dims) == 1 and cf_axes.along(old.dims[0], given) is old:
            new = _interpolated(old, own[old.dims[0]], grid)
        if new:
            before = _with_step(new, old, *own.values(), grid=grid) if len(own) == 1 else new
            after = coordinates.of_attributes(dict(before.attributes), grid, is_altered=bool(own))
            after = after if old.dims else spacing.of_attributes(after, grid)
            lost += [f"{key} of {name}" for key in before.attributes if key not in after]
            kept[name] = dataclasses.replace(new, attributes=after)
    if (geo := spec.metadata.extras.get(GEO)) and grid.alters("yx"):
        kept = on_the_map(kept, geo, spec)
    said_again = kept.keys() | ({dims["y"], dims["x"], "xc", "yc"} if geo else set())
    spec = editing.naming(variables.replaced(spec, kept), lost)
    return variables.naming(spec, [name for name in given if name not in said_again])


def _of_calibration(spec: ImageSpec, grid: Regrid) -> dict[str, Coordinate]:
    """These can state a flip, and keep their values if the position has been dropped."""
    given = dict(frames.from_calibration(grid.source))
    fresh = frames.from_calibration(editing.with_metadata(spec, coordinates=None)).values()
    for letter, name, new in zip(spec.axes, frames.dimensions(grid.source), fresh, strict=True):
        if not grid.alters(letter):
            continue
        old, line = given[name], grid.line(letter)
        is_of_map = letter in "yx" and GEO in grid.source.metadata.extras
        if old.line and line and not (is_of_map or letter in grid.skewed):
            assert isinstance(old.indices, range)
            start, step = old.line
            moved = start + step * (old.indices.start + line[0]), step * line[1]
            new = Coordinate(new.indices, moved, old.unit)
        given[name] = new
    return given


def _picked(old: Variable, letters: dict[str, str], grid: Regrid) -> Variable | None:
    index = tuple(grid.picks(letters[dim]) if dim in letters else slice(None) for dim in old.dims)
    is_held = isinstance(old, Held)
    if None in index or not (is_held or math.prod(old.shape) * old.dtype.itemsize <= MOST_BYTES):
        return None
    values = old.data if isinstance(old, Held) else old.values()
    return Held.of(old.dims, values[index], old.cf_attributes())


def _interpolated(old: Variable, letter: str, grid: Regrid) -> Variable | None:
    """Beyond its ends, a coordinate goes on with its first and its last step."""
    values, even = old.values(), cf_axes.line_of(old)
    is_date = values.dtype.kind in "Mm" or hasattr(values.flat[0], "calendar")
    if not ((line := grid.line(letter)) and (is_date or values.dtype.kind in "iuf")):
        return None
    if letter in grid.skewed and not (even and even.size):
        return None
    places = line[0] + line[1] * np.arange(grid.length(letter))
    if not is_date and even and even.step and even.drift <= even.error:
        found = even.start + even.step * places  # free of the rounding in a float32's values
    elif len(values) > 1:
        if values.dtype.kind in "Mm":
            values = values.astype(np.promote_types(values.dtype, f"{values.dtype.kind}8[us]"))
        elif not is_date:
            values = cf_axes.unpacked(old, values)
            values = np.unwrap(values, period=360) if cf_axes.in_degrees(old) == "x" else values
        below = np.clip(np.floor(places), 0, len(values) - 2).astype(int)
        found = values[below] + np.diff(values)[below] * (places - below)
    else:
        return None
    stated = {key: value for key, value in old.cf_attributes().items() if key not in OF_STORAGE}
    return Held.of(old.dims, found, stated)


def _with_step(new: Variable, old: Variable, letter: str, *, grid: Regrid) -> Variable:
    """Leave out what describes the old values. A single value needs its step to be stated."""
    stated = {
        key: value for key, value in new.attributes.items() if key not in _OF_OLD_GRID + _OF_CELLS
    }
    if new.shape == (1,) and old.dtype.kind in "iuf":
        even, line = cf_axes.line_of(old), grid.line(letter)
        stated |= {cf_axes.STEP: even.step * line[1]} if even and even.step and line else {}
    return dataclasses.replace(new, attributes=stated)


def on_the_map(
    given: dict[str, Variable], geo: Georeference, spec: ImageSpec
) -> dict[str, Variable]:
    """State the new georeference, as a rotated map has nothing else, and xarray leaves it stale."""
    dims, kept = variables.dimensions(spec), dict(given)
    plane = {dims[letter]: spec.length(letter) for letter in "yx"}
    image = Held.of((), np.zeros(()), variables.attributes(spec))
    name = cf_grids.mapping_name(image, tuple(plane))
    if name in kept:
        attributes = {**kept[name].attributes, **cf_grids.placing(geo)}
        kept[name] = dataclasses.replace(kept[name], attributes=attributes)
    elif not geo.centres():
        kept[name] = Held.of((), np.array(0), cf_grids.grid_mapping(geo))
    if not geo.transform:
        kept |= {n: Held.of((n,), each, {}) for n, each in cf_grids.pixel_centres(plane).items()}
    for letter, (start, step) in geo.centres().items():
        if not cf_axes.along(name := dims[letter], kept):
            values = start + step * np.arange(plane[name])
            kept[name] = Held.of((name,), values, cf_grids.axis_attributes(geo).get(letter, {}))
    return kept

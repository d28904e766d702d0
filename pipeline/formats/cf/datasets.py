"""A variable with its coordinates, from a DataArray, an xarray store or a NetCDF file."""

import dataclasses
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pipeline.core.axes import CHANNEL, SPACE, letter_of, resolve
from pipeline.core.geometry import Selection
from pipeline.core.metadata import Metadata
from pipeline.errors import InvalidValueError, suggest
from pipeline.formats.cf import cf_axes, cf_grids
from pipeline.formats.cf.cf_axes import Line
from pipeline.formats.cf.variables import Variable, names_in
from pipeline.formats.maps.georeference import GEO
from pipeline.formats.source import Source, refuse_several

DATASET = "xarray's coordinates"  # the key of a `Dataset` in `Metadata.extras`
_TIE_POINTS = "coordinate_interpolation"


@dataclass(frozen=True)
class Dataset:
    """What a store or a file holds beside the variable that was opened."""

    variable: str
    dims: tuple[str, ...]  # of that variable, before any crop
    coordinates: Mapping[str, Variable]  # these include bounds and grid mappings
    attributes: Mapping[str, Any]
    # The range or index that crops have selected on each dimension.
    spans: Mapping[str, range | int] = field(default_factory=dict)

    def selection(self, name: str) -> Selection | None:
        """Return the part of a coordinate that matches the crop, or None if it is not cropped."""
        own = self.coordinates[name]
        if not self.spans.keys() & set(own.dims):
            return None
        items = [
            self.spans.get(n, range(size)) for n, size in zip(own.dims, own.shape, strict=True)
        ]
        box = tuple(item if isinstance(item, range) else range(item, item + 1) for item in items)
        return Selection(box, tuple(a for a, item in enumerate(items) if isinstance(item, range)))


def images_in(variables: Mapping[str, Variable], attributes: Mapping[str, Any]) -> list[str]:
    """Return the paths of the variables that hold data, and are not there to describe another."""
    holders = attributes, *(each.attributes for each in variables.values())
    referred = {posixpath.basename(name) for each in holders for name in names_in(each)}
    referred |= {name for each in variables.values() for name in each.dims}
    return sorted(
        path
        for path, each in variables.items()
        if each.dims and each.is_numeric and posixpath.basename(path) not in referred
    )


def chosen(
    place: object, what: str, variables: Mapping[str, Variable], images: list[str], name: str | None
) -> str | None:
    """Return the variable that the user has named, or the only image. None if there is none."""
    for path, each in variables.items():
        if "aggregated_dimensions" in each.attributes and (name == path or not images):
            raise InvalidValueError(
                f"{path} in {place} is an aggregation, whose values are in other files. "
                "Open those instead."
            )
    if name is None and len(images) > 1:
        hint = f"--variable {images[0]} (variable= in Python)"
        refuse_several(place, f"{what} of several variables", images, hint)
    if name is not None and not (name in variables and variables[name].dims):
        raise InvalidValueError(f"{place} has no variable {name!r}. {suggest(name, images)}")
    return name or next(iter(images), None)


def with_dataset(
    source: Source,
    name: str,
    variables: Mapping[str, Variable],
    images: list[str],
    attributes: Mapping[str, Any],
) -> Source:
    """Add to the source of the variable `name` what the others in its store or file say about it.

    Of those, the `images` are left out of an output, and the rest go with it.
    """
    image, others = variables[name], {k: each for k, each in variables.items() if k != name}
    lengths = dict(zip(image.dims, image.shape, strict=True))
    kept = {key: each for key, each in others.items() if key not in images}
    for key, each in kept.items():
        for dim, length in zip(each.dims, each.shape, strict=True):
            if lengths.get(dim, length) != length:
                raise InvalidValueError(
                    f"The input's {name} has {lengths[dim]} values along {dim}, but its {key} has "
                    f"{length}. It may have been left half written."
                )
    extras = {**source.metadata.extras, DATASET: Dataset(name, image.dims, kept, attributes)}
    if left := [each for each in images if each != name]:
        extras[f"the other variables ({', '.join(left)})"] = None
    assert source.layout
    if _TIE_POINTS in (own := dict(source.layout.attributes)):
        del own[_TIE_POINTS]
        extras["the coordinates that are given by tie points"] = None
    metadata = dataclasses.replace(source.metadata, extras=extras)
    metadata = described(metadata, image, kept, others, attributes)
    layout = dataclasses.replace(source.layout, attributes=own)
    return dataclasses.replace(source, layout=layout, metadata=metadata, variable=name)


def described(
    metadata: Metadata,
    image: Variable,
    coordinates: Mapping[str, Variable],
    others: Mapping[str, Variable],
    attributes: Mapping[str, Any],
) -> Metadata:
    """Add the axes, the calibration and the place on the Earth that the coordinates give.

    `others` holds every other variable of the file, and `attributes` are the file's own.
    """
    names = cf_axes.dimensions(image, coordinates)
    is_named = any(map(letter_of, names)) or len(names) <= len(SPACE)
    axes = resolve(image.shape, None, names)[0] if is_named else "?" * len(names)
    if why := cf_axes.why_not_a_grid(image, axes, others, attributes):
        raise InvalidValueError(
            f"The variable {why}, so its neighbours in the array may lie far apart. "
            "Put it on a grid first."
        )
    own = {name: each for name in image.dims if (each := cf_axes.along(name, coordinates))}
    by_letter = dict(zip(axes, image.dims, strict=True))
    channel = by_letter.get(CHANNEL)
    lines = {name: cf_axes.line_of(each) for name, each in own.items() if name != channel}
    in_order = [lines.get(name) for name in image.dims]
    time = lines.get(by_letter.get("t", ""))
    metadata = dataclasses.replace(
        metadata,
        names=names,
        spacing=tuple(line and line.size for line in in_order),
        interval=time.interval if time else None,
        channels=cf_axes.channel_names(image, channel, own.get(channel)) if channel else (),
        colours=cf_axes.channel_colours(coordinates.get(cf_axes.COLOUR), channel),
    )
    level = by_letter.get("z")
    is_known = not level or letter_of(level) or (level in own and cf_axes.stated_letter(own[level]))
    if not is_known and any(map(letter_of, names)):  # with no known name, `resolve` has a note
        metadata = metadata.noting(f"Dimension {level!r} is taken as z; set axes if it is not.")
    uneven = [n for a in SPACE if (n := by_letter.get(a, "")) in lines and not lines[n]]
    if uneven := [name for name in uneven if own[name].is_numeric]:
        why = f"Its coordinates along {' and '.join(uneven)} are not evenly spaced."
        metadata = metadata.noting(why, why_no_spacing=why)
    if by_letter.keys() >= set("yx"):
        plane = by_letter["y"], by_letter["x"]
        metadata = cf_grids.described(metadata, image, coordinates, plane, lines)
    if GEO in metadata.extras:
        return metadata
    return dataclasses.replace(metadata, position=_position(in_order))


def _position(lines: list[Line | None]) -> tuple[float, ...] | None:
    """Return how many pixels from the origin the first lies. None if an axis runs backwards."""
    starts = []
    for line in lines:
        is_placed = line and (line.size or (line.interval and " since " not in line.unit))
        if line and line.step and is_placed and line.step < 0:
            return None
        starts.append(round(line.start / line.step, 9) if line and line.step and is_placed else 0.0)
    return tuple(starts)

"""Opening xarray's DataArrays and Zarr stores."""

import contextlib
import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from pipeline.core.geometry import Selection
from pipeline.core.metadata import Metadata
from pipeline.errors import PipelineError
from pipeline.formats.cf import cf_values, datasets
from pipeline.formats.cf.datasets import DATASET as DATASET
from pipeline.formats.cf.variables import Held, Variable
from pipeline.formats.source import Source
from pipeline.formats.zarr import ome_zarr, zarr_input
from pipeline.storage import Folder, Layout, Reader, zarr_metadata
from pipeline.storage.layout import DIMENSIONS, MARKS, marks_of
from pipeline.storage.output import RECORD_ATTRIBUTE
from pipeline.storage.places import inside

# Keys of `Metadata.extras`, by which an output names these as dropped.
OWN_COORDINATES, OWN_ATTRIBUTES = "the DataArray's coordinates", "the DataArray's attributes"


@dataclass(frozen=True)
class InZarr(Variable):
    array: Any
    folder: Folder

    def values(self, part: Selection | None = None) -> Any:
        return zarr_input.coordinate_values(self.array, self.folder, part)

    def stored(self) -> tuple[Reader, Layout]:
        source = zarr_input.plain_source(self.array, self.folder)
        assert source.layout
        return source.pixels, source.layout

    def cf_attributes(self) -> dict[str, Any]:
        stated = {key: value for key, value in self.attributes.items() if key != DIMENSIONS}
        is_v2 = self.array.metadata.zarr_format == 2
        fill = self.array.fill_value if is_v2 else stated.get("_FillValue")
        marks = marks_of({}, fill)
        return stated | ({"_FillValue": marks[0]} if marks else {})


def of_data_array(array: Any, inner: Source) -> Source:
    """Add a DataArray's metadata to `inner`, the source of the array within it."""
    array = _with_own_bands(array)
    present = {OWN_COORDINATES: array.coords, OWN_ATTRIBUTES: array.attrs.keys() - set(MARKS)}
    metadata = Metadata(frame=array, extras={kind: None for kind, has in present.items() if has})
    source = cf_values.of_frame(dataclasses.replace(inner, metadata=metadata))
    # xarray moves this attribute when it makes the grid mapping a coordinate.
    moved = {key: value for key, value in array.encoding.items() if key == "grid_mapping"}
    image = Held.of(array.dims, inner.pixels, array.attrs | moved)
    coordinates = {str(name): _of_coordinate(each) for name, each in array.coords.variables.items()}
    metadata = datasets.described(source.metadata, image, coordinates, coordinates, array.attrs)
    return dataclasses.replace(source, metadata=metadata)


def _with_own_bands(array: Any) -> Any:
    """Cut rioxarray's lists down to the bands that are left, which selecting some does not do."""
    band = array.coords.get("band")
    if band is None or band.dtype.kind not in "iu" or not band.size:
        return array
    numbers, array = band.values.ravel().tolist(), array.copy(deep=False)
    for key in array.attrs.keys() & {"long_name", "units", "scales", "offsets"}:
        listed = array.attrs[key]
        is_longer = isinstance(listed, tuple | list) and len(listed) > len(numbers)
        if is_longer and 0 < min(numbers) <= max(numbers) <= len(listed):
            own = tuple(listed[number - 1] for number in numbers)
            array.attrs[key] = own[0] if len(own) == 1 and isinstance(own[0], str) else own
    return array


def _of_coordinate(coordinate: Any) -> Held:
    """The xarray variable itself holds the values, so that a lazy one is not read yet."""
    return Held.of(coordinate.dims, coordinate, coordinate.attrs)


def open_dataset(group: Any, folder: Folder, variable: str | None) -> Source | None:
    """Open a variable of an xarray store. Return None unless every array names its dimensions."""
    try:
        variables, groups = _members(group, folder)
    except Exception:
        return None
    attributes = zarr_metadata.attributes(folder) or {}
    images = datasets.images_in(variables, attributes)
    name = variables and datasets.chosen(folder, "an xarray store", variables, images, variable)
    if not isinstance(name, str):
        return None
    source = zarr_input.plain_source(variables[name].array, variables[name].folder)
    record, extras = None, dict(source.metadata.extras)
    with contextlib.suppress(TypeError, ValueError):
        record = json.loads(attributes.get(RECORD_ATTRIBUTE, ""))
    if groups:
        extras[f"the groups within it ({', '.join(groups)})"] = None
    kind = f"xarray, in {source.metadata.format}"
    source = source.with_metadata(format=kind, record=record, group=folder, extras=extras)
    source = cf_values.of_stored(source)
    return datasets.with_dataset(source, name, variables, images, attributes)


def _members(group: Any, folder: Folder) -> tuple[dict[str, InZarr], list[str]]:
    """Return a store's variables, and the names of its groups.

    Consolidated metadata is stale once a store has been appended to without renewing it. So it
    gives nothing but the names, and those only on a server that cannot list them.
    """
    with zarr_metadata.quietly():
        names = folder.children() if folder.can_list else [name for name, _ in group.members()]
    variables, groups = {}, []
    for name in sorted(set(names) - {*zarr_metadata.OPENING, ".zattrs"}):
        place = inside(folder, name)
        if folder.can_list and place.is_file():
            continue
        if (array := zarr_input.open_array(place)) is not None:
            is_v2, stated = array.metadata.zarr_format == 2, array.attrs.asdict()
            dims = stated[DIMENSIONS] if is_v2 else array.metadata.dimension_names or ()
            if len(dims) != array.ndim:
                raise ValueError(f"{name} does not name its dimensions")
            variables[name] = InZarr(tuple(dims), array.shape, array.dtype, stated, array, place)
        elif zarr_metadata.attributes(place) is not None:
            groups.append(name)
    return variables, groups


def noting_its_store(source: Source) -> Source:
    """Note that the coordinates are dropped when an xarray variable is opened by its own path.

    Such a variable is read as a plain Zarr array, and its output is one too.
    """
    layout, folder = source.layout, source.pixels.folder
    names = (
        source.metadata.names if layout and ome_zarr.PYRAMID not in source.metadata.extras else None
    )
    with contextlib.suppress(OSError, PipelineError):
        if any(
            zarr_metadata.attributes(inside(folder.parent, str(n))) is not None for n in names or ()
        ):
            hint = f"{DATASET} (to keep them, name the store and give --variable {folder.name})"
            return source.with_metadata(extras={**source.metadata.extras, hint: None})
    return source

"""Opening xarray's DataArrays and Zarr stores."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipeline.core.axes import CHANNEL, letter_of
from pipeline.core.geometry import Selection
from pipeline.core.metadata import Metadata
from pipeline.core.units import Length
from pipeline.errors import InvalidValueError, PipelineError, suggest
from pipeline.formats import ome_zarr, zarr_input
from pipeline.formats.source import Source, refuse_several
from pipeline.storage import Folder, zarr_metadata
from pipeline.storage.output import RECORD_ATTRIBUTE
from pipeline.storage.places import inside

DATASET = "xarray's coordinates"
DIMENSIONS = "_ARRAY_DIMENSIONS"  # the attribute that holds dimension names in Zarr v2
_REFERENCES = "coordinates", "grid_mapping", "bounds"
_MARKS = "_FillValue", "missing_value"
_PACKING = "scale_factor", "add_offset", "_Unsigned"
_VALID = "valid_range", "valid_min", "valid_max"
_MOST_COORDINATES = 2**24


@dataclass(frozen=True)
class Dataset:
    """What an xarray store holds beside the variable that was opened."""

    folder: Folder
    variable: str
    coordinates: Mapping[str, Any]  # Zarr arrays, which include bounds and grid mappings
    attributes: Mapping[str, Any]
    # The range or index that crops have selected on each dimension, and the coordinates' attributes
    # as updated for those crops.
    spans: Mapping[str, range | int] = field(default_factory=dict)
    renewed: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def attributes_of(self, name: str) -> dict[str, Any]:
        return dict(self.renewed.get(name, self.coordinates[name].attrs.asdict()))

    def selection(self, name: str) -> Selection | None:
        """Return the part of a coordinate that matches the crop, or None if it is not cropped."""
        array = self.coordinates[name]
        names = dimensions_of(array)
        if not self.spans.keys() & set(names):
            return None
        items = [self.spans.get(n, range(size)) for n, size in zip(names, array.shape, strict=True)]
        box = tuple(item if isinstance(item, range) else range(item, item + 1) for item in items)
        return Selection(box, tuple(a for a, item in enumerate(items) if isinstance(item, range)))

    def frame(self, attributes: Mapping[str, Any]) -> Any:
        """Return the variable as a lazy DataArray with these attributes, or None on failure."""
        import xarray

        options: Any = {"chunks": None, "mask_and_scale": {self.variable: False}}
        options |= {"decode_coords": "all", "consolidated": False}
        spans = self.spans.items()
        index = {n: slice(s.start, s.stop) if isinstance(s, range) else s for n, s in spans}
        try:
            with zarr_metadata.quietly():
                for name, array in self.coordinates.items():
                    if array.ndim < 2:  # xarray loads these eagerly, so check their size first
                        zarr_input.coordinate_values(array, self.folder / name)
                store = xarray.open_zarr(self.folder.zarr_store(), **options)
                frame = store[self.variable].isel(index)
        except Exception:
            return None
        hidden = {DIMENSIONS, "coordinates", *frame.encoding.keys() & _REFERENCES}
        frame.attrs = {key: value for key, value in attributes.items() if key not in hidden}
        for name in self.renewed.keys() & frame.coords.keys():
            new, old = self.renewed[name], frame[name].attrs
            frame[name].attrs = {key: new[key] for key in old if key in new}
        return frame


def of_data_array(array: Any, inner: Source) -> Source:
    """Add a DataArray's metadata to `inner`. As in xarray, NaN always means missing data."""
    stated = [array.attrs[key] for key in _MARKS if array.attrs.get(key) is not None]
    nodata = next((n for n in stated if np.ndim(n) == 0 and n == n), np.nan if stated else None)
    if nodata is None and array.dtype.kind == "f":
        nodata = np.nan
    coordinates = map(dict(array.coords).get, array.dims)
    present = {"coordinates": array.coords, "attributes": array.attrs.keys() - set(_MARKS)}
    untrue: tuple[str, ...] = ()
    if array.attrs.keys() & _VALID and array.encoding.keys() & _PACKING:
        unpacked, array = _unpacked_range(array), array.copy(deep=False)
        others = {key: value for key, value in array.attrs.items() if key not in _VALID}
        array.attrs = others | (unpacked or {})
        untrue = ("a valid range that may or may not be packed",) * (unpacked is None)
    metadata = Metadata(
        names=tuple(map(str, array.dims)),
        spacing=tuple(None if c is None else _step(c.values, c.attrs) for c in coordinates),
        channels=_channels(array),
        frame=array,
        extras={f"the DataArray's {kind}": None for kind, has in present.items() if has},
        nodata=np.asarray(nodata).item() if np.asarray(nodata).dtype.kind in "iuf" else None,
        untrue=untrue,
    )
    return dataclasses.replace(inner, metadata=metadata)


def _unpacked_range(array: Any) -> dict[str, Any] | None:
    """Return the valid range of an array that xarray has decoded, or None if its unit is in doubt.

    xarray unpacks the values and leaves the range packed. The ends go through the same arithmetic
    here, so that a pixel at an end stays within the range.
    """
    encoding, unpacked = array.encoding, {}
    scale, offset = encoding.get("scale_factor", 1), encoding.get("add_offset", 0)
    is_scaled = bool(encoding.keys() & {"scale_factor", "add_offset"})
    stored = np.dtype(encoding.get("dtype", "int64"))
    if any(np.size(n) != 1 or np.asarray(n).dtype.kind not in "iuf" for n in (scale, offset)):
        return None
    scale, offset = (np.asarray(n).item() if np.ndim(n) else n for n in (scale, offset))
    opposite = {"valid_min": "valid_max", "valid_max": "valid_min"} if scale < 0 else {}
    for key in (key for key in _VALID if key in array.attrs):
        ends = np.array(array.attrs[key], ndmin=1)
        if ends.dtype.kind not in "iuf" or ends.shape != (1 + (key == "valid_range"),):
            return None
        if is_scaled and ends.dtype.kind == "f" and stored.kind != "f":
            return None  # some files state it in physical units, against the CF conventions
        if encoding.get("_Unsigned") == "true" and stored.kind == "i":
            ends = np.where(ends < 0, ends.astype(float) + 256.0**stored.itemsize, ends)
        elif encoding.get("_Unsigned") == "false" and stored.kind == "u":
            half = 256.0**stored.itemsize / 2
            ends = np.where(ends >= half, ends.astype(float) - 2 * half, ends)
        if is_scaled:
            ends = ends.astype(array.dtype if array.dtype.kind == "f" else float)
            ends *= scale
            ends += offset
        found = sorted(ends.tolist())
        unpacked[opposite.get(key, key)] = found if key == "valid_range" else found[0]
    return unpacked


def _channels(array: Any) -> tuple[str, ...]:
    for name in array.dims:
        if letter_of(name) == CHANNEL and array[name].dtype.kind in "UOT":
            return tuple(map(str, array[name].values))
    return ()


def _step(values: Any, attributes: Mapping[str, Any]) -> Length | None:
    """Return the pixel size if the coordinates are evenly spaced lengths, or else None."""
    if values.ndim != 1 or len(values) < 2 or values.dtype.kind not in "iuf":
        return None
    steps = np.diff(values.astype(float))
    is_even = np.allclose(steps, steps.mean(), rtol=1e-3, atol=0)
    return Length.stated(f"{abs(steps.mean()):.12g}", attributes.get("units")) if is_even else None


def open_dataset(group: Any, folder: Folder, variable: str | None) -> Source | None:
    """Open a variable of an xarray store. Return None unless every array names its dimensions."""
    try:
        with zarr_metadata.quietly():
            arrays, groups = dict(group.arrays()), sorted(group.group_keys())
        layouts = {name: dimensions_of(array) for name, array in arrays.items()}
    except Exception:
        return None
    if not arrays or any(names is None for names in layouts.values()):
        return None
    holders = [group, *arrays.values()]
    referred = {n for a in holders for key in _REFERENCES for n in str(a.attrs.get(key)).split()}
    referred |= {name for names in layouts.values() for name in names}
    images = sorted(name for name, array in arrays.items() if array.ndim and name not in referred)
    if variable is None and len(images) > 1:
        hint = f"--variable {images[0]} (variable= in Python)"
        refuse_several(folder, "an xarray store of several variables", images, hint)
    if variable is not None and variable not in images:
        raise InvalidValueError(
            f"{folder} has no variable {variable!r}. {suggest(variable, images)}"
        )
    if not images:
        return None
    variable = variable or images[0]
    place = inside(folder, variable)
    source = zarr_input.plain_source(zarr_input.open_node(place), place)
    kept = {name: array for name, array in arrays.items() if name not in images}
    extras = {**source.metadata.extras, DATASET: Dataset(folder, variable, kept, dict(group.attrs))}
    if others := [name for name in images if name != variable]:
        extras[f"the other variables ({', '.join(others)})"] = None
    if groups:
        extras[f"the groups within it ({', '.join(groups)})"] = None
    along = {name: kept.get(name) for name in layouts[variable]}
    values = {
        name: zarr_input.coordinate_values(array, inside(folder, name))
        for name, array in along.items()
        if array is not None and array.size <= _MOST_COORDINATES
    }
    record = None
    with contextlib.suppress(TypeError, ValueError):
        record = json.loads(group.attrs.get(RECORD_ATTRIBUTE))
    metadata = dataclasses.replace(
        source.metadata,
        format=f"xarray, in {source.metadata.format}",
        spacing=tuple(
            _step(values[name], kept[name].attrs) if name in values else None
            for name in layouts[variable]
        ),
        channels=_stored_channels(values),
        record=record,
        group=folder,
        extras=extras,
    )
    return dataclasses.replace(source, metadata=metadata, variable=variable)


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
            metadata = dataclasses.replace(
                source.metadata, extras={**source.metadata.extras, hint: None}
            )
            return dataclasses.replace(source, metadata=metadata)
    return source


def dimensions_of(array: Any) -> Any:
    """Return a Zarr array's dimension names from where xarray stores them, or None."""
    if array.metadata.zarr_format == 2:
        return array.attrs.get(DIMENSIONS)
    return array.metadata.dimension_names if array.ndim else ()


def _stored_channels(coordinates: Mapping[str, Any]) -> tuple[str, ...]:
    for name, values in coordinates.items():
        if letter_of(name) == CHANNEL and values.dtype.kind in "UOT":
            return tuple(map(str, values))
    return ()

"""xarray's DataArrays and Zarr stores, in and out."""

import contextlib
import dataclasses
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.core.axes import CHANNEL, letter_of
from pipeline.core.geometry import ceil_div
from pipeline.core.metadata import Metadata
from pipeline.core.spec import ImageSpec
from pipeline.core.units import Length
from pipeline.errors import InvalidValueError, PipelineError, suggest
from pipeline.formats import ome_zarr, zarr_input
from pipeline.formats.output_format import Copy, WriteOptions, ZarrArray
from pipeline.formats.source import Source
from pipeline.storage import Folder, zarr_metadata
from pipeline.storage.output import RECORD_ATTRIBUTE
from pipeline.storage.places import inside

DATASET = "xarray's coordinates"
_REFERENCES = "coordinates", "grid_mapping", "bounds"
_MARKS = "_FillValue", "missing_value"
_MOST_COORDINATES = 2**24


@dataclass(frozen=True)
class Dataset:
    folder: Folder
    variable: str
    coordinates: Mapping[str, Any]  # Zarr arrays
    attributes: Mapping[str, Any]


def of_data_array(array: Any, inner: Source) -> Source:
    """To xarray a NaN is missing data, so it is a hole whatever the attributes say."""
    stated = [array.attrs[key] for key in _MARKS if array.attrs.get(key) is not None]
    nodata = next((n for n in stated if np.ndim(n) == 0 and n == n), np.nan if stated else None)
    if nodata is None and array.dtype.kind == "f":
        nodata = np.nan
    coordinates = map(dict(array.coords).get, array.dims)
    present = {"coordinates": array.coords, "attributes": array.attrs.keys() - set(_MARKS)}
    metadata = Metadata(
        names=tuple(map(str, array.dims)),
        spacing=tuple(None if c is None else _step(c.values, c.attrs) for c in coordinates),
        channels=_channels(array),
        frame=array,
        extras={f"the DataArray's {kind}": None for kind, has in present.items() if has},
        nodata=np.asarray(nodata).item() if np.asarray(nodata).dtype.kind in "iuf" else None,
    )
    return dataclasses.replace(inner, metadata=metadata)


def _channels(array: Any) -> tuple[str, ...]:
    for name in array.dims:
        if letter_of(name) == CHANNEL and array[name].dtype.kind in "UOT":
            return tuple(map(str, array[name].values))
    return ()


def _step(values: Any, attributes: Mapping[str, Any]) -> Length | None:
    """That of coordinates which are evenly spaced lengths."""
    if values.ndim != 1 or len(values) < 2 or values.dtype.kind not in "iuf":
        return None
    steps = np.diff(values.astype(float))
    is_even = np.allclose(steps, steps.mean(), rtol=1e-3, atol=0)
    return Length.stated(f"{abs(steps.mean()):.12g}", attributes.get("units")) if is_even else None


def open_dataset(group: Any, folder: Folder, variable: str | None) -> Source | None:
    """None unless every array of the group names its dimensions, as xarray's do."""
    try:
        with zarr_metadata.quietly():
            arrays, groups = dict(group.arrays()), sorted(group.group_keys())
        layouts = {name: _stated(array) for name, array in arrays.items()}
    except Exception:
        return None
    if not arrays or any(names is None for names in layouts.values()):
        return None
    holders = [group, *arrays.values()]
    referred = {n for a in holders for key in _REFERENCES for n in str(a.attrs.get(key)).split()}
    referred |= {name for names in layouts.values() for name in names}
    images = sorted(name for name, array in arrays.items() if array.ndim and name not in referred)
    if variable is None and len(images) > 1:
        how = f"--variable {images[0]} (variable= in Python)"
        zarr_input.refuse_several(folder, "an xarray store of several variables", images, how)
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
    return dataclasses.replace(source, metadata=metadata)


def noting_its_store(source: Source) -> Source:
    """A variable that is named by its path is a plain array, and so is its output."""
    layout, folder = source.layout, source.pixels.folder
    names = (
        source.metadata.names if layout and ome_zarr.PYRAMID not in source.metadata.extras else None
    )
    with contextlib.suppress(OSError, PipelineError):
        if any(
            zarr_metadata.attributes(inside(folder.parent, str(n))) is not None for n in names or ()
        ):
            how = f"{DATASET} (to keep them, name the store and give --variable {folder.name})"
            metadata = dataclasses.replace(
                source.metadata, extras={**source.metadata.extras, how: None}
            )
            return dataclasses.replace(source, metadata=metadata)
    return source


def _stated(array: Any) -> Any:
    if array.metadata.zarr_format == 2:
        return array.attrs.get("_ARRAY_DIMENSIONS")
    return array.metadata.dimension_names if array.ndim else ()


def _stored_channels(coordinates: Mapping[str, Any]) -> tuple[str, ...]:
    for name, values in coordinates.items():
        if letter_of(name) == CHANNEL and values.dtype.kind in "UOT":
            return tuple(map(str, values))
    return ()


class XarrayStore(ZarrArray):
    """The filtered variable, beside copies of the coordinates."""

    format = "xarray"

    def __init__(self, result: ImageSpec, write_options: WriteOptions) -> None:
        super().__init__(result, write_options)
        like = result.layout
        self._dataset: Dataset = result.metadata.extras[DATASET]
        assert like
        if self.layout.zarr_format != like.zarr_format:
            raise InvalidValueError("This xarray store is Zarr v2, which has no shards.")
        names = {
            key: like.attributes[key] for key in like.attributes.keys() & {"_ARRAY_DIMENSIONS"}
        }
        self.layout = dataclasses.replace(
            self.layout,
            attributes={**self.layout.attributes, **names},
            dimension_names=like.dimension_names,
        )
        self.key, self.keeps = self._dataset.variable, self.keeps | {DATASET}

    def copies(self) -> Iterator[Copy]:
        for name, array in self._dataset.coordinates.items():
            counts = map(ceil_div, array.shape, (max(n, 1) for n in array.shards or array.chunks))
            # With room for filters that widen the values, and for text of any length.
            most = 2**24 + 8 * math.prod(array.shards or array.chunks) * array.dtype.itemsize
            for index in itertools.product(*map(range, counts)):
                key = array.metadata.encode_chunk_key(index)
                yield Copy(inside(self._dataset.folder, name), key, f"{name}/{key}", most)

    def documents(self, folder: Folder, record: Mapping[str, Any]) -> dict[str, bytes]:
        """The record is text here, since xarray could not write a mapping to netCDF."""
        dataset, version = self._dataset, self.layout.zarr_format
        files = zarr_metadata.below(self.key, self.array_documents())
        for name in dataset.coordinates:
            for key in ("zarr.json",) if version == 3 else (".zattrs", ".zarray"):
                if data := inside(dataset.folder, name).read(key, zarr_metadata.MOST_BYTES):
                    files[f"{name}/{key}"] = data
        attributes = {**dataset.attributes, RECORD_ATTRIBUTE: json.dumps(record)}
        if version == 3:
            every = {key.rpartition("/")[0]: json.loads(data) for key, data in files.items()}
            summary = {"kind": "inline", "must_understand": False, "metadata": every}
            return files | zarr_metadata.new_group(3, attributes, consolidated_metadata=summary)
        files |= zarr_metadata.new_group(2, attributes)
        every = {key: json.loads(data) for key, data in files.items()}
        summary = {"zarr_consolidated_format": 1, "metadata": every}
        return files | {".zmetadata": json.dumps(summary, indent=2).encode()}

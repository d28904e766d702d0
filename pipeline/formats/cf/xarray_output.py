"""Writing an xarray store: the filtered variable, beside the input's coordinates."""

import dataclasses
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pipeline.core import metadata as kinds
from pipeline.core.geometry import Selection, ceil_div, whole
from pipeline.core.spec import ImageSpec
from pipeline.errors import InvalidValueError
from pipeline.formats.cf import cf_grids, frames
from pipeline.formats.cf.datasets import DATASET, Dataset
from pipeline.formats.cf.variables import Held, Variable, as_json
from pipeline.formats.cf.xarrays import OWN_ATTRIBUTES, OWN_COORDINATES, InZarr
from pipeline.formats.maps import geotiff
from pipeline.formats.maps.georeference import GEO
from pipeline.formats.output_format import Copy, WriteOptions, ZarrArray, new_files
from pipeline.formats.pyramids import Derivation
from pipeline.storage import Folder, Layout, Reader, output_layout, separators, zarr_metadata
from pipeline.storage.layout import DIMENSIONS, cropped, default_chunks, fill_attribute, marks_of
from pipeline.storage.output import RECORD_ATTRIBUTE
from pipeline.storage.reader import selected

_NAME = re.compile(r"[^./\\][^/\\]*")  # one that can be a folder's in the store
_CHUNK_SIDE = 2048


class PlacedArray(ZarrArray):
    """A plain Zarr array. If it is a map, its attributes give its CRS and transform."""

    def __init__(self, result: ImageSpec, write_options: WriteOptions) -> None:
        super().__init__(result, write_options)
        names = dict(zip(result.axes, self.layout.dimension_names or (), strict=True))
        geo, plane = result.metadata.extras.get(GEO), (str(names.get("y")), str(names.get("x")))
        if geo and (stated := cf_grids.array_attributes(geo, plane)):
            attributes = {**self.layout.attributes, **stated}
            self.layout = dataclasses.replace(self.layout, attributes=attributes)
            self.keeps |= set() if geo.rpcs else {GEO}

    @property
    def dropped(self) -> tuple[str, ...]:
        advised = GEO, OWN_COORDINATES, OWN_ATTRIBUTES, geotiff.SCALING
        advice = " (an output that ends in .xr.zarr has a place for that)"
        return tuple(kind + advice * (kind in advised) for kind in super().dropped)


class XarrayStore(ZarrArray):
    """An xarray store. Another store's coordinates are copied file by file, unless cropped.

    A multidimensional coordinate can be as large as the image, so it is written in tiles.
    """

    format = "xarray"

    def __init__(self, result: ImageSpec, write_options: WriteOptions) -> None:
        keeps = {DATASET, GEO, OWN_COORDINATES, OWN_ATTRIBUTES, geotiff.SCALING}
        keeps |= {kinds.POSITION, kinds.INTERVAL, kinds.COLOURS}
        if frames.band_attributes(result)[1]:
            keeps |= {geotiff.GDAL, geotiff.STATISTICS}
        if not result.metadata.extras.get(DATASET):
            result = _with_dataset(result)
        super().__init__(result, write_options)
        like = result.layout
        self._dataset: Dataset = result.metadata.extras[DATASET]
        assert like
        if self.layout.zarr_format != like.zarr_format:
            raise InvalidValueError("This xarray store is Zarr v2, which has no shards.")
        for name in (self._dataset.variable, *self._dataset.coordinates):
            if not _NAME.fullmatch(name):
                raise InvalidValueError(f"A Zarr store cannot hold a variable called {name!r}.")
        names = {key: like.attributes[key] for key in like.attributes.keys() & {DIMENSIONS}}
        self.layout = dataclasses.replace(
            self.layout,
            attributes={**self.layout.attributes, **names},
            dimension_names=like.dimension_names,
        )
        self.key, self.keeps = self._dataset.variable, self.keeps | keeps
        self._copied: dict[str, InZarr] = {}
        self._tiled: dict[str, tuple[Reader, Layout]] = {}
        for name, own in self._dataset.coordinates.items():
            part = self._part(name)
            is_large = len(part.shape) > 1 and all(part.shape) and own.dtype.kind in "iuf"
            if isinstance(own, InZarr) and not self._dataset.selection(name):
                self._copied[name] = own
            elif is_large and (stored := own.stored()):
                self._tiled[name] = selected(stored[0], part), self._tiled_layout(name, stored[1])

    def copies(self) -> Iterator[Copy]:
        for name, own in self._copied.items():
            unit = own.array.shards or own.array.chunks
            counts = map(ceil_div, own.shape, (max(n, 1) for n in unit))
            # This leaves room for filters that widen the values, and for text of any length.
            most = 2**24 + 8 * math.prod(unit) * own.dtype.itemsize
            in_use = separators.in_use(own.array, own.folder)
            for index in itertools.product(*map(range, counts)):
                key = own.array.metadata.encode_chunk_key(index)
                for stored in separators.spellings(key, in_use):
                    yield Copy(own.folder, stored, f"{name}/{key}", most)

    def derivations(self, folder: Folder) -> Iterator[Derivation]:
        for name, (reader, layout) in self._tiled.items():
            files = new_files(folder / name, reader.shape, reader.dtype, layout)
            yield Derivation(reader, files, (1,) * len(reader.shape))

    def documents(self, folder: Folder, record: Mapping[str, Any]) -> dict[str, bytes]:
        """Return the metadata files. The record is a string, as netCDF cannot hold a mapping."""
        dataset, version = self._dataset, self.layout.zarr_format
        files = zarr_metadata.below(self.key, self.array_documents())
        for name in dataset.coordinates:
            files |= zarr_metadata.below(name, self._coordinate_files(name))
        attributes = {**dataset.attributes, RECORD_ATTRIBUTE: json.dumps(record)}
        if version == 3:
            every = {key.rpartition("/")[0]: each for key, each in _parsed(files).items()}
            summary = {"kind": "inline", "must_understand": False, "metadata": every}
            return files | zarr_metadata.new_group(3, attributes, consolidated_metadata=summary)
        files |= zarr_metadata.new_group(2, attributes)
        summary = {"zarr_consolidated_format": 1, "metadata": _parsed(files)}
        return files | {".zmetadata": json.dumps(summary, indent=2).encode()}

    def _part(self, name: str) -> Selection:
        shape = self._dataset.coordinates[name].shape
        return self._dataset.selection(name) or Selection(whole(shape), tuple(range(len(shape))))

    def _coordinate_files(self, name: str) -> dict[str, bytes]:
        if name in self._tiled:
            reader, layout = self._tiled[name]
            return zarr_metadata.array_documents(reader.shape, reader.dtype, layout)
        if not (own := self._copied.get(name)):
            return self._all_files(name)
        is_v3 = self.layout.zarr_format == 3
        keys = ("zarr.json",) if is_v3 else (".zattrs", ".zarray")
        files = {k: data for k in keys if (data := own.folder.read(k, zarr_metadata.MOST_BYTES))}
        if (stated := own.attributes) != own.array.attrs.asdict():
            stated = json.loads(files[keys[0]]) | {"attributes": stated} if is_v3 else stated
            files[keys[0]] = json.dumps(stated, indent=2).encode()
        return files

    def _described(self, name: str) -> tuple[dict[str, Any], tuple[str, ...], Any]:
        """Return the attributes, dimension names and fill value of a coordinate that is written."""
        own, is_v2 = self._dataset.coordinates[name], self.layout.zarr_format == 2
        names, attributes = self._part(name).of_axes(own.dims), as_json(own.attributes)
        attributes |= {DIMENSIONS: list(names)} if is_v2 else {}
        if isinstance(own, InZarr):
            return attributes, names, own.array.fill_value
        fill = next(iter(marks_of({}, attributes.pop("_FillValue", None))), None)
        if fill is not None and not is_v2:
            attributes["_FillValue"] = fill_attribute(fill, own.dtype)
        return attributes, names, fill

    def _tiled_layout(self, name: str, given: Layout) -> Layout:
        part, (attributes, names, fill) = self._part(name), self._described(name)
        dtype = self._dataset.coordinates[name].dtype
        layout = output_layout(cropped(given, part), part.shape, "", dtype)
        return dataclasses.replace(
            layout, fill_value=as_json(fill), attributes=attributes, dimension_names=names
        )

    def _all_files(self, name: str) -> dict[str, bytes]:
        """Return the files of a coordinate that fits in memory. It may hold text or a scalar."""
        import zarr

        own, (attributes, names, fill) = self._dataset.coordinates[name], self._described(name)
        values, version = own.values(self._part(name)), self.layout.zarr_format
        if isinstance(own, InZarr):
            dtype = own.array.metadata.dtype if version == 2 else own.array.metadata.data_type
        elif own.dtype.kind in "OSTU":
            values, dtype = np.vectorize(lambda each: str(as_json(each)), [object])(values), str
        else:
            dtype = own.dtype.newbyteorder("=")
        stored, most = dict[str, Any](), _CHUNK_SIDE if np.ndim(values) > 1 else math.inf
        with zarr_metadata.quietly():
            written = zarr.create_array(
                zarr.storage.MemoryStore(stored),
                shape=np.shape(values),
                dtype=dtype,
                chunks=tuple(int(min(max(length, 1), most)) for length in np.shape(values)),
                fill_value=fill,
                zarr_format=version,
                attributes=attributes,
                dimension_names=None if version == 2 else names,
                config={"write_empty_chunks": True},
            )
            written[...] = values
        keys = sorted(stored, key=zarr_metadata.OPENING.__contains__)
        return {key: stored[key].to_bytes() for key in keys}


def _with_dataset(result: ImageSpec) -> ImageSpec:
    """Give an image that has no `Dataset` one, with the coordinates of its frame."""
    frame, geo = frames.frame_of(result, "An xarray store"), result.metadata.extras.get(GEO)
    if not frames.has_own_coordinates(result):  # the transform says as much, in six numbers
        frame = frame.drop_vars(["xc", "yc"], errors="ignore")
    if geo and not geo.transform:  # the grid mapping is renewed below, and these must match it
        plane = (name for name, a in zip(frame.dims, result.axes, strict=True) if a in "yx")
        frame = frame.assign_coords(cf_grids.pixel_centres({n: frame.sizes[n] for n in plane}))
    dims, attributes = tuple(map(str, frame.dims)), as_json(frame.attrs)
    coordinates = {str(name): _encoded(each) for name, each in frame.coords.variables.items()}
    if mapping := frame.encoding.get("grid_mapping"):
        attributes["grid_mapping"] = mapping
    if geo and (own := coordinates.get(name := attributes.get("grid_mapping", cf_grids.MAPPING))):
        stated = {**own.attributes, **cf_grids.placing(geo)}  # xarray's slices leave it stale
        coordinates[name] = dataclasses.replace(own, attributes=stated)
    if others := [name for name in coordinates if name not in dims]:
        attributes["coordinates"] = " ".join(others)
    like = result.layout or Layout(default_chunks(result.shape, result.axes))
    like = dataclasses.replace(
        like,
        fill_value=like.fill_value if result.layout else result.nodata or 0,
        attributes=attributes | ({DIMENSIONS: list(dims)} if like.zarr_format == 2 else {}),
        dimension_names=dims,
    )
    name = "image" if frame.name is None or frame.name in coordinates else str(frame.name)
    extras = {**result.metadata.extras, DATASET: Dataset(name, dims, coordinates, {})}
    metadata = dataclasses.replace(result.metadata, extras=extras)
    return dataclasses.replace(result, layout=like, metadata=metadata)


def _encoded(coordinate: Any) -> Variable:
    """Return a DataArray's coordinate with its dates and durations as CF's numbers."""
    from xarray import Variable, coders

    own = coordinate.to_base_variable()
    if not isinstance(own.dtype, np.dtype):  # one of pandas's, such as categories
        values = np.asarray(own.values, "M8[ns]" if own.dtype.kind == "M" else None)
        own = Variable(own.dims, values, own.attrs)
    own = coders.CFTimedeltaCoder().encode(coders.CFDatetimeCoder().encode(own))
    return Held.of(own.dims, own, own.attrs)


def _parsed(files: Mapping[str, bytes]) -> dict[str, Any]:
    """Parse the Zarr metadata files among `files`."""
    keys = (key for key in files if key.rpartition("/")[2].startswith((".z", "zarr.json")))
    return {key: json.loads(files[key]) for key in keys}

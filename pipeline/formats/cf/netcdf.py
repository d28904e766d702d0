"""Opens a variable of a NetCDF file, classic or NetCDF-4, with its coordinates."""

import contextlib
import dataclasses
import math
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.core import dtypes
from pipeline.core.geometry import whole
from pipeline.core.metadata import ATTRIBUTES, Metadata
from pipeline.errors import InvalidValueError
from pipeline.formats.attributes import dropping, source_with
from pipeline.formats.cf import cf_axes, cf_values, datasets, netcdf_classic
from pipeline.formats.cf.variables import (
    MOST_BYTES,
    REFERENCES,
    Held,
    InFile,
    Variable,
    as_json,
    names_in,
)
from pipeline.formats.cf.xarray_output import XarrayStore
from pipeline.formats.entry import Format, Request
from pipeline.formats.hdf5 import hdf5_files, hdf5_readers
from pipeline.formats.mosaic import Member, Mosaic, Piece
from pipeline.formats.source import Source
from pipeline.storage import Folder, Reader, streams

_SUFFIXES = ".nc", ".nc4", ".cdf", ".netcdf"
_SIGNS = b"_NCProperties", b"_Netcdf4Dimid", b"_nc3_strict"  # attributes that the library adds

Attributes = dict[str, Any]


@dataclass(frozen=True)
class _InHdf5(InFile):
    path: str  # of its HDF5 dataset
    codec: str
    is_chunked: bool
    fill: float

    def reader(self) -> Reader:
        files = hdf5_files.Files(self.file)
        with files.find(self.path) as found:
            reader = hdf5_readers.reader_of(files, found)
        if reader.shape == self.shape:
            return reader
        # Along an unlimited dimension, a variable ends where it was last written.
        pieces = [Piece(reader, whole(reader.shape), whole(reader.shape))] * all(reader.shape)
        return Mosaic(self.file, self.shape, self.dtype, pieces, self.fill)


def _recognises(request: Request) -> bool:
    if not request.start.startswith(hdf5_files.SIGNATURE):
        return request.start.startswith(netcdf_classic.STARTS)
    is_named = request.place.name.lower().endswith(_SUFFIXES)
    return is_named or any(sign in request.start for sign in _SIGNS)


def _read(request: Request) -> Source:
    file = request.place
    if request.start.startswith(netcdf_classic.STARTS):
        variables, own = netcdf_classic.contents(file)
        groups = {"": own}
    else:
        variables, groups = _contents(file)
    images = datasets.images_in(variables, groups[""])
    path = _chosen(request, variables, groups, images)
    image, name = variables[path], posixpath.basename(path)
    dtypes.supported(image.dtype, "The image's dtype")
    assert isinstance(image, InFile)
    images += [key for key, each in variables.items() if each.dtype.kind in "VO"]  # left out too
    beside = _in_scope(path, variables, images)
    source = _source(image, beside, file / path, beside[name].attributes)
    attributes = {k: v for group in _lineage(path)[::-1] for k, v in groups[group].items()}
    source = datasets.with_dataset(
        source, name, beside, [p for p in images if p != path], attributes
    )
    return dataclasses.replace(source, variable=path)


def _source(
    image: InFile, beside: Mapping[str, Variable], folder: Folder, stated: Mapping[str, Any]
) -> Source:
    metadata = Metadata("NetCDF", names=cf_axes.dimensions(image, beside))
    if stated.keys() - {"_FillValue"}:
        metadata = dropping(metadata, ATTRIBUTES)
    if isinstance(image, _InHdf5):
        metadata = dataclasses.replace(metadata, format="NetCDF-4", codec=image.codec)
    reader = Member(image.reader(), folder, [image.file])
    is_chunked = isinstance(image, _InHdf5) and image.is_chunked
    layout = source_with(reader, metadata, {}, is_chunked=is_chunked).layout
    assert layout
    layout = dataclasses.replace(layout, attributes=stated, dimension_names=image.dims)
    return cf_values.of_stored(Source(reader, layout, metadata), has_default_fill=True)


def _chosen(
    request: Request,
    variables: Mapping[str, Variable],
    groups: Mapping[str, Attributes],
    images: list[str],
) -> str:
    """Return the path of the variable that the member and the `variable` option name together."""
    member, variable = request.member.strip("/"), (request.variable or "").strip("/")
    wanted = variable if variable == member else posixpath.join(member, variable).strip("/")
    if wanted in groups:
        images = [path for path in images if wanted in _lineage(path)]
    name = None if wanted in groups else wanted
    if path := datasets.chosen(request.place, "a NetCDF file", variables, images, name):
        return path
    raise InvalidValueError(f"The input {request.place / wanted} holds no variable of numbers.")


def _lineage(path: str) -> list[str]:
    """Return the groups around a variable, from its own to the root, which is ""."""
    parts = path.split("/")
    return ["/".join(parts[:count]) for count in reversed(range(len(parts)))]


def _in_scope(
    path: str, variables: Mapping[str, Variable], images: list[str]
) -> dict[str, Variable]:
    """Return a variable and those that may describe it, as if they were all in one group.

    They are in its own group or one around it, or are named in its attributes. The other images
    keep their paths, so that they hide none of these.
    """
    image, lineage = variables[path], _lineage(path)
    lengths = dict(zip(image.dims, image.shape, strict=True))
    near = [p for group in lineage for p in variables if posixpath.dirname(p) == group]
    words = sorted(names_in(image.attributes))
    named = [posixpath.normpath(posixpath.join("/", lineage[0], word))[1:] for word in words]
    far = [p for p in variables if posixpath.basename(p) in words]
    found: dict[str, Variable] = {}
    for each in filter(variables.__contains__, [path, *named, *near, *far]):
        own = variables[each]
        name = each if each in images and each != path else posixpath.basename(each)
        fits = all(lengths.get(d, n) == n for d, n in zip(own.dims, own.shape, strict=True))
        if fits and name not in found:
            found[name] = _flattened(_as_text(own) if own.dtype == "S1" else own)
    return found


def _flattened(variable: Variable) -> Variable:
    """Leave the groups out of the names in a variable's attributes."""
    stated = variable.attributes
    own = {k: re.sub(r"\S*/", "", str(stated[k])) for k in stated.keys() & REFERENCES}
    return dataclasses.replace(variable, attributes={**stated, **own})


def _as_text(variable: Variable) -> Variable:
    """Join the characters along the last dimension. A single one is only there for attributes."""
    if not (variable.dims and all(variable.shape)):
        return Held.of((), np.array(0), variable.attributes)
    joined = np.ascontiguousarray(variable.values()).view(f"S{variable.shape[-1]}")[..., 0]
    stated = {key: value for key, value in variable.attributes.items() if key != "_Encoding"}
    return Held.of(variable.dims[:-1], np.array(as_json(joined), str), stated)


def _contents(file: Folder) -> tuple[dict[str, Variable], dict[str, Attributes]]:
    """Return the variables of a NetCDF-4 file and the attributes of its groups, by their paths."""
    import h5netcdf

    variables, groups = {}, {}
    with contextlib.ExitStack() as stack:
        root = stack.enter_context(hdf5_files.opened(file))
        hdf5_files.refuse_references(root, file)
        stream = stack.enter_context(streams.streamed(file))
        top = stack.enter_context(h5netcdf.File(stream, "r", phony_dims="sort"))
        for path, group in _groups(top, ""):
            groups[path] = as_json(dict(group.attrs))
            for name, own in group.variables.items():
                # The library renames a variable that has a dimension's name and is not along it.
                stored = root[f"/{path}"].get(f"_nc4_non_coord_{name}") or root[f"/{path}"][name]
                variables[posixpath.join(path, name)] = _variable(file, own, stored)
    return variables, groups


def _groups(group: Any, path: str) -> Iterator[tuple[str, Any]]:
    yield path, group
    for name, inner in group.groups.items():
        yield from _groups(inner, posixpath.join(path, name))


def _variable(file: Folder, own: Any, dataset: Any) -> Variable:
    """`own` is h5netcdf's variable, and `dataset` is h5py's view of the same."""
    dims, shape, attributes = own.dimensions, own.shape, as_json(dict(own.attrs))
    dtype = dataset.dtype
    if not shape or dtype.kind not in "iuf":  # a scalar, or text
        is_small = math.prod(shape) * dtype.itemsize <= MOST_BYTES
        if dtype.kind in "iufS" and is_small:
            return Held.of(dims, np.asarray(own[...]), attributes)
        if own.dtype == object and dtype.metadata.get("vlen") in (str, bytes) and is_small:
            return Held.of(dims, np.array(as_json(own[...]), str), attributes)
    dtype = np.dtype(dtype.str).newbyteorder("=")
    stored = hdf5_readers.codec_of(dataset), bool(dataset.chunks), as_json(dataset.fillvalue)
    return _InHdf5(dims, shape, dtype, attributes, file, dataset.name, *stored)


FORMAT = Format(
    "NetCDF",
    _SUFFIXES,
    _recognises,
    _read,
    has_members=True,
    extra="netcdf",
    modules=("h5netcdf", "h5py", "hdf5plugin"),
    writers={"xr-zarr": XarrayStore},  # NetCDF's data model, stored in Zarr
)

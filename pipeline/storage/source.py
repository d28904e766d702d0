"""Anything that `pl.open` accepts, as one type."""

import contextlib
import io
import os
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline import dtypes
from pipeline.errors import InvalidTypeError, InvalidValueError
from pipeline.geometry import Box, Grid, Shape, shape_of, slices
from pipeline.storage import ome, zarr_input
from pipeline.storage.folders import Folder
from pipeline.storage.layout import Layout, check_limits
from pipeline.storage.places import bucket_of, folder_of, locate
from pipeline.storage.reader import Reader
from pipeline.units import Length


def _is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_dask(value: object) -> bool:
    return _is_instance(value, "dask.array", "Array")


def is_xarray(value: object) -> bool:
    return _is_instance(value, "xarray", "DataArray")


@dataclass(frozen=True)
class Source:
    pixels: Any  # a NumPy, CuPy or Dask array, or a Reader
    layout: Layout | None = None
    names: tuple[str | None, ...] | None = None
    notes: tuple[str, ...] = ()
    spacing: tuple[Length | None, ...] | None = None  # of the pixels along each axis

    def __post_init__(self) -> None:
        dtypes.supported(self.pixels.dtype, "The image's dtype")
        if not self.pixels.shape:
            raise InvalidValueError("The image is a single number. It needs at least one axis.")

    @property
    def shape(self) -> Shape:
        return tuple(self.pixels.shape)

    @property
    def dtype(self) -> dtypes.DType:
        return dtypes.supported(self.pixels.dtype)

    @property
    def blocks(self) -> Grid | None:
        """The blocks of a Dask array."""
        return Grid(self.pixels.chunks) if is_dask(self.pixels) else None

    @property
    def on_gpu(self) -> bool:
        return dtypes.is_cupy(self.pixels._meta if is_dask(self.pixels) else self.pixels)

    @property
    def reader(self) -> Reader | None:
        return self.pixels if isinstance(self.pixels, Reader) else None

    def folders(self) -> list[Folder]:
        """The places that the pixels come from, as far as can be told."""
        arrays = _arrays_in(self.pixels) if is_dask(self.pixels) else [self.pixels]
        found = [a.home if isinstance(a, Reader) else folder_of(a) or bucket_of(a) for a in arrays]
        return [folder for folder in found if folder is not None]

    def host_arrays(self) -> list[np.ndarray[Any, Any]]:
        """The NumPy arrays that the pixels come from, as far as can be told."""
        arrays = _arrays_in(self.pixels) if is_dask(self.pixels) else [self.pixels]
        return [array for array in arrays if isinstance(array, np.ndarray)]

    def part(self, box: Box) -> "Source":
        """The pixels in `box`. Those of a Zarr array are read now."""
        if self.reader is None:
            return Source(self.pixels[slices(box)])
        pixels = np.empty(shape_of(box), self.dtype)
        self.reader.check()
        self.reader.read(box, pixels)
        return Source(pixels)


def _arrays_in(lazy: Any) -> list[Any]:
    """The Zarr and NumPy arrays that a Dask graph refers to, however deep in its tasks.

    Pickling is the one walk that reaches them all. Its bytes are thrown away.
    """
    import cloudpickle

    found = []

    def skip(value: object) -> int | None:
        if isinstance(value, Reader | np.ndarray) or _is_instance(value, "zarr", "Array"):
            found.append(value)
            return 0
        return 0 if dtypes.is_cupy(value) else None

    walker = type("Walker", (cloudpickle.Pickler,), {"persistent_id": staticmethod(skip)})
    for layer in lazy.dask.layers.values():
        with contextlib.suppress(Exception):  # a graph for threads need not pickle
            walker(io.BytesIO()).dump(layer)
    return found


def open_source(source: Any) -> Source:
    folder: Folder | None = None
    if isinstance(source, str | os.PathLike | Folder):
        source = zarr_input.open_array(folder := locate(source))
    elif _is_instance(source, "zarr", "Group"):
        zarr_input.refuse_group(source, str(source.store_path))
    if _is_instance(source, "zarr", "Array"):
        dtypes.supported(source.dtype, "The image's dtype")
        zarr_input.check_codecs(source)
        layout = zarr_input.layout_of(source)
        check_limits(layout.chunks, layout.shards, source.dtype, "Save the input with smaller {}.")
        reader = Reader(source, folder_of(source) or folder)
        level = ome.level(reader.folder.resolved()) if reader.folder else None
        names, spacing = zarr_input.axis_names(layout, level), level.spacing if level else None
        return Source(reader, layout, names, zarr_input.notes(layout), spacing)
    if is_xarray(source):
        inner = open_source(source.data)
        return Source(inner.pixels, inner.layout, tuple(map(str, source.dims)), (), inner.spacing)
    if isinstance(source._meta if is_dask(source) else source, np.ma.MaskedArray):
        raise InvalidTypeError("Masked arrays are not supported yet. Fill the holes first.")
    if is_dask(source):
        if any(np.isnan(length) for length in source.shape):
            raise InvalidValueError(
                "The Dask array's shape is unknown. Call compute_chunk_sizes()."
            )
        return Source(source, Layout(tuple(max(length, 1) for length in source.chunksize)))
    if dtypes.is_cupy(source):
        return Source(source)
    if isinstance(source, np.ndarray):
        return Source(np.asarray(source))
    raise InvalidTypeError(
        f"Cannot filter a {type(source).__name__}. "
        "Give a Zarr path, or a NumPy, CuPy, Dask, Zarr or xarray array."
    )

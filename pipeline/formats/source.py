"""Anything that `pl.open` accepts, as one type."""

import contextlib
import dataclasses
import io
import sys
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.core import dtypes
from pipeline.core.geometry import Box, Grid, Shape, shape_of, slices
from pipeline.core.metadata import Metadata
from pipeline.errors import InvalidValueError
from pipeline.storage import Folder, Layout, Reader
from pipeline.storage.places import bucket_of, folder_of
from pipeline.storage.reader import Wrapped

if TYPE_CHECKING:
    from pipeline.formats.plates import Collection


def is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_dask(value: object) -> bool:
    return is_instance(value, "dask.array", "Array")


def is_xarray(value: object) -> bool:
    return is_instance(value, "xarray", "DataArray")


@dataclass(frozen=True)
class Source:
    pixels: Any  # a NumPy, CuPy or Dask array, or a Reader
    layout: Layout | None = None
    metadata: Metadata = field(default_factory=Metadata)
    # Of the same kind as `pixels`, and 0 in the holes. One length may stand for a whole axis.
    valid: Any = None
    collection: "Collection | None" = None  # that it is the first image of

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
        found: list[Folder | None] = [self.collection.folder] if self.collection else []
        for each in [*arrays, *([self.valid] if isinstance(self.valid, Reader) else [])]:
            is_ours = isinstance(each, Reader)
            found += each.places() if is_ours else [folder_of(each) or bucket_of(each)]
        return [folder for folder in (*found, self.metadata.group) if folder is not None]

    def host_arrays(self) -> list[np.ndarray[Any, Any]]:
        """The NumPy arrays that the pixels come from, as far as can be told."""
        arrays = _arrays_in(self.pixels) if is_dask(self.pixels) else [self.pixels]
        return [array for array in arrays if isinstance(array, np.ndarray)]

    def with_nan(self) -> "Source":
        """In the working float, with NaN where it is not `valid`."""
        work = dtypes.working_float(self.dtype)
        if self.reader:
            pixels: Any = _WithNan(self.reader, self.valid)
        else:
            pixels = np.where(self.valid, self.pixels.astype(work), work.type(np.nan))
        return dataclasses.replace(self, pixels=pixels, valid=None)

    def part(self, box: Box) -> "Source":
        """The pixels in `box`. Those of a stored image are read now."""
        if self.reader is None:
            return Source(self.pixels[slices(box)])
        pixels = np.empty(shape_of(box), self.dtype)
        self.reader.check()
        self.reader.read(box, pixels)
        return Source(pixels)


class _WithNan(Wrapped):
    def __init__(self, inner: Reader, valid: Reader) -> None:
        super().__init__(inner)
        self._valid, self.dtype, self.makes_copies = valid, dtypes.working_float(inner.dtype), True

    def read(self, box: Box, out: dtypes.Array, gaps: list[Box] | None = None) -> int:
        lengths = zip(box, self._valid.shape, strict=True)
        own = tuple(span if length > 1 else range(1) for span, length in lengths)
        valid = np.empty(shape_of(own), self._valid.dtype)
        pixels = np.empty(out.shape, self.inner.dtype)
        self._valid.read(own, valid)
        decoded = self.inner.read(box, pixels)
        np.copyto(out, pixels, "unsafe")
        np.copyto(out, np.nan, where=valid == 0)
        return decoded


def _arrays_in(lazy: Any) -> list[Any]:
    """The Zarr and NumPy arrays that a Dask graph refers to, however deep in its tasks.

    Pickling is the one walk that reaches them all. Its bytes are thrown away.
    """
    import cloudpickle

    found = []

    def skip(value: object) -> int | None:
        if isinstance(value, Reader | np.ndarray) or is_instance(value, "zarr", "Array"):
            found.append(value)
            return 0
        return 0 if dtypes.is_cupy(value) else None

    walker = type("Walker", (cloudpickle.Pickler,), {"persistent_id": staticmethod(skip)})
    for layer in lazy.dask.layers.values():
        with contextlib.suppress(Exception):  # a graph for threads need not pickle
            walker(io.BytesIO()).dump(layer)
    return found

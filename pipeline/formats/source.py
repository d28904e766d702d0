"""`Source`, the common type of everything that `pl.open` accepts."""

import contextlib
import io
import sys
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from pipeline.core import dtypes
from pipeline.core.geometry import Grid, Shape
from pipeline.core.metadata import Metadata
from pipeline.errors import InvalidValueError
from pipeline.storage import Folder, Layout, Reader
from pipeline.storage.places import bucket_of, folder_of

if TYPE_CHECKING:
    from pipeline.formats.zarr.plates import Collection

# The key of `Metadata.extras` for an input whose position cannot be expressed in pixels. Such an
# image does not start at the origin, so a crop of it must not be given a position either.
UNUSABLE_POSITION = "a position that cannot be converted"


class SeveralImagesError(InvalidValueError):
    """The input holds several images. `members` lists those that the user can choose from."""

    members: tuple[str, ...] = ()


def refuse_several(name: object, what: str, members: list[str], example: str = "") -> NoReturn:
    listed = ", ".join(members[:8]) + (", ..." if len(members) > 8 else "")
    hint = " Name an array in it."
    if members:
        hint = f" It holds {listed}. Name one, as in {example or f'{name}/{members[0]}'}"
    error = SeveralImagesError(f"{name} is {what}.{hint}")
    error.members = tuple(members)
    raise error


def is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_dask(value: object) -> bool:
    return is_instance(value, "dask.array", "Array")


def example_block(pixels: Any) -> Any:
    """Return an empty array like a Dask array's blocks. Return any other value unchanged."""
    if not is_dask(pixels):
        return pixels
    from dask.array.utils import meta_from_array

    return meta_from_array(pixels)


def is_xarray(value: object) -> bool:
    return is_instance(value, "xarray", "DataArray")


@dataclass(frozen=True)
class Source:
    pixels: Any  # a NumPy, CuPy or Dask array, or a Reader
    layout: Layout | None = None
    metadata: Metadata = field(default_factory=Metadata)
    # A mask of the same kind as `pixels`, 0 where data is missing. Axes of length 1 are broadcast.
    valid: Any = None
    collection: "Collection | None" = None  # set if this is the first image of a plate or series
    name: str = ""  # the path or URL that the user gave
    variable: str | None = None  # the one that was opened, of a format that has variables
    allows_external: bool = False  # whether the user let it refer to other folders and to URLs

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
        return dtypes.is_cupy(example_block(self.pixels))

    @property
    def reader(self) -> Reader | None:
        return self.pixels if isinstance(self.pixels, Reader) else None

    def with_metadata(self, **fields: Any) -> "Source":
        return replace(self, metadata=replace(self.metadata, **fields))

    def noting(self, note: str) -> "Source":
        return replace(self, metadata=self.metadata.noting(note))

    def folders(self) -> list[Folder]:
        """Return the locations that the pixels are read from, as far as they can be found."""
        arrays = _arrays_in(self.pixels) if is_dask(self.pixels) else [self.pixels]
        whole = (self.collection.folder, self.collection.root) if self.collection else ()
        found: list[Folder | None] = [*dict.fromkeys(whole)]
        for each in [*arrays, *([self.valid] if isinstance(self.valid, Reader) else [])]:
            is_ours = isinstance(each, Reader)
            found += each.places() if is_ours else [folder_of(each) or bucket_of(each)]
        return [folder for folder in (*found, self.metadata.group) if folder is not None]

    def host_arrays(self) -> list[np.ndarray[Any, Any]]:
        """Return the NumPy arrays that the pixels come from, as far as they can be found."""
        arrays = _arrays_in(self.pixels) if is_dask(self.pixels) else [self.pixels]
        return [array for array in arrays if isinstance(array, np.ndarray)]


def _arrays_in(lazy: Any) -> list[Any]:
    """Return the readers and the Zarr and NumPy arrays that a Dask graph refers to at any depth.

    Only pickling reaches them all. The pickled bytes are discarded.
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
        with contextlib.suppress(Exception):  # a graph for the threaded scheduler may not pickle
            walker(io.BytesIO()).dump(layer)
    return found

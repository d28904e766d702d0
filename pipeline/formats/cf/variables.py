"""`Variable`, a named array of NetCDF's data model, wherever it is stored.

DataArrays, xarray stores and NetCDF files all describe their coordinates this way, so the CF
conventions are interpreted once for the three of them.
"""

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.core.geometry import Selection, Shape, shape_of, size_of, whole
from pipeline.errors import InvalidValueError
from pipeline.storage import Folder, Layout, Reader
from pipeline.storage.layout import default_chunks

# The attributes that name other variables, which then belong to the one that has them.
REFERENCES = (
    "coordinates",
    "grid_mapping",
    "bounds",
    "climatology",
    "cell_measures",
    "formula_terms",
)
MOST_BYTES = 2**27  # of a coordinate that is read at once


@dataclass(frozen=True)
class Variable(abc.ABC):
    dims: tuple[str, ...]
    shape: Shape
    dtype: Any
    attributes: Mapping[str, Any]

    @abc.abstractmethod
    def values(self, part: Selection | None = None) -> Any:
        """Read the stored values, or a part. It must be small, since no plan counts its memory."""

    def stored(self) -> tuple[Reader, Layout] | None:
        """Return a reader and a layout for copying numbers in tiles, or None if they are held."""
        return None

    def cf_attributes(self) -> dict[str, Any]:
        """Return the attributes as a NetCDF file would have them."""
        return dict(self.attributes)

    @property
    def is_numeric(self) -> bool:
        return self.dtype.kind in "iufb"

    def text(self, key: str) -> str:
        """Return an attribute in lower case, or "" if it is absent or is not text."""
        value = self.attributes.get(key)
        return value.strip().lower() if isinstance(value, str) else ""


@dataclass(frozen=True)
class Held(Variable):
    """A variable whose values are in a NumPy or Dask array."""

    data: Any

    @classmethod
    def of(cls, dims: Any, data: Any, attributes: Mapping[str, Any]) -> "Held":
        return cls(tuple(map(str, dims)), data.shape, data.dtype, attributes, data)

    def values(self, part: Selection | None = None) -> Any:
        return np.asarray(self.data[part.index] if part else self.data)


@dataclass(frozen=True)
class InFile(Variable):
    """A variable in a NetCDF file."""

    file: Folder

    @abc.abstractmethod
    def reader(self) -> Reader:
        """Return a reader of the values. A scalar has one axis of length 1."""

    def values(self, part: Selection | None = None) -> Any:
        box = (part.box if part else whole(self.shape)) or (range(1),)
        if size_of(box) * self.dtype.itemsize > MOST_BYTES:
            raise InvalidValueError(f"A coordinate in {self.file} is over {MOST_BYTES:,} bytes.")
        found = np.empty(shape_of(box), self.dtype)
        if found.size:
            self.reader().read(box, found)
        return found.reshape(part.shape if part else self.shape)

    def stored(self) -> tuple[Reader, Layout]:
        axes = "yx".rjust(len(self.shape), "t")
        return self.reader(), Layout(default_chunks(self.shape, axes))


def names_in(attributes: Mapping[str, Any]) -> set[str]:
    """Return the variables that these attributes refer to.

    A word before a colon names a variable only in a grid mapping. Elsewhere it is a term's name.
    """
    stated = ((key, attributes.get(key)) for key in REFERENCES)
    words = ((key, w) for key, text in stated if isinstance(text, str) for w in text.split())
    return {w.rstrip(":") for key, w in words if key == "grid_mapping" or not w.endswith(":")}


def as_json(value: Any) -> Any:
    """Convert an attribute, or a mapping of them, to what JSON can hold."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.astype(str).tolist() if value.dtype.kind in "Mm" else value.tolist()
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, Mapping):
        return {str(key): as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    return value if isinstance(value, str | int | float | None) else str(value)

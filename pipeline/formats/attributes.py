"""Gives an image from a format other than Zarr its attributes, which live in a `Layout`."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.core.axes import SPACE, resolve
from pipeline.core.geometry import Shape
from pipeline.core.metadata import ATTRIBUTES, Metadata
from pipeline.core.units import Length
from pipeline.errors import InvalidValueError
from pipeline.formats.cf import cf_values
from pipeline.formats.source import UNUSABLE_POSITION, Source
from pipeline.storage import Layout, Reader
from pipeline.storage.layout import default_chunks, fitted

_LEAST_CHUNK_BYTES, _MOST_CHUNK_BYTES = 2**21, 2**26  # that an output inherits


def source_with(
    reader: Reader, metadata: Metadata, attributes: Mapping[str, Any], *, is_chunked: bool
) -> Source:
    """Return a source whose attributes mean what they would on a Zarr array.

    If the input `is_chunked`, a Zarr output's chunks line up with its own.
    """
    layout = Layout(_chunks(reader, metadata, is_chunked), attributes=attributes)
    layout = dataclasses.replace(layout, fill_value=next(iter(layout.nodata()), 0))
    if attributes.keys() - {"_FillValue"}:
        metadata = dropping(metadata, ATTRIBUTES)
    return cf_values.of_stored(Source(reader, fitted(layout, reader.shape), metadata))


def _chunks(reader: Reader, metadata: Metadata, is_chunked: bool) -> Shape:
    shape, itemsize = reader.shape, reader.dtype.itemsize
    try:
        axes = resolve(shape, None, metadata.names)[0]
    except InvalidValueError:  # the user is going to name them
        axes = SPACE.rjust(len(shape), "t")
    usual, chunks = default_chunks(shape, axes), list(reader.chunks)
    if not is_chunked or math.prod(chunks) * itemsize > _MOST_CHUNK_BYTES:
        return usual
    while math.prod(map(min, chunks, shape)) * itemsize < _LEAST_CHUNK_BYTES:
        shortest = min(range(len(shape)), key=lambda axis: chunks[axis] / usual[axis])
        if chunks[shortest] >= usual[shortest]:
            break
        chunks[shortest] *= 2
    return tuple(chunks)


def placed(metadata: Metadata, origin: Sequence[float]) -> Metadata:
    """Set the position from the first pixel's centre, in the unit of each axis's spacing."""
    sizes: Sequence[Length | None] = metadata.spacing or [None] * len(origin)
    pairs = list(zip(origin, sizes, strict=True))
    if any(start and not (size and math.isfinite(start)) for start, size in pairs):
        return dropping(metadata, UNUSABLE_POSITION)
    position = tuple(float(start / size.value) if size else 0.0 for start, size in pairs)
    return dataclasses.replace(metadata, position=position if any(position) else None)


def dropping(metadata: Metadata, *kinds: str) -> Metadata:
    """Mark metadata that the input has and that no output keeps."""
    return dataclasses.replace(metadata, extras={**metadata.extras, **dict.fromkeys(kinds)})


def shortest(number: Any) -> Any:
    """Return a number that was stored as float32 as it was meant: 0.1, and not 0.100000001."""
    with np.errstate(over="ignore"):
        is_single = isinstance(number, float | np.float32) and float(np.float32(number)) == number
    return float(str(np.float32(number))) if is_single else number

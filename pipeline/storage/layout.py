"""How a Zarr array is chunked and encoded, and how an output's layout is chosen."""

import base64
import dataclasses
import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from pipeline.core.axes import SPACE, means
from pipeline.core.dtypes import DType
from pipeline.core.geometry import Selection, Shape, round_up
from pipeline.errors import InvalidValueError
from pipeline.storage.codecs import BYTE_CODECS, encoder_bytes, numcodecs_config
from pipeline.util import values

# name: (default level, lowest, highest)
CODECS = {
    "zstd": (3, 1, 22),
    "blosc-lz4": (5, 1, 9),
    "blosc-zstd": (5, 1, 9),
    "gzip": (5, 1, 9),
    "none": (0, 0, 0),
}
DIMENSIONS = "_ARRAY_DIMENSIONS"  # where xarray has the dimension names in Zarr v2
# Zarr v2 has no place for dimension names. xarray's attribute would make the fill value nodata.
AXES_ATTRIBUTE = "dimension_names"
MARKS = "_FillValue", "missing_value"
_DEFAULT_CODEC = "blosc-lz4"
CHECKSUM = "crc32c"  # the one checksum that every reader of Zarr v3 knows
_DEFAULT_CHUNKS = {1: (2**20,), 2: (1024, 1024), 3: (64, 256, 256)}  # by number of space axes
_MAX_CHUNK_BYTES = 2**31 - 64  # Blosc's limit
_MAX_CHUNKS_IN_A_SHARD = 2**22  # a shard's index has an entry for each


@dataclass(frozen=True)
class Layout:
    chunks: Shape
    shards: Shape | None = None
    zarr_format: Literal[2, 3] = 3
    # The codecs as they appear in the array's metadata. None means that they are not yet chosen.
    compressors: tuple[Mapping[str, Any], ...] | None = None
    separator: str = "/"
    fill_value: Any = 0
    attributes: Mapping[str, Any] = field(default_factory=dict)
    dimension_names: tuple[str | None, ...] | None = None

    @property
    def unit(self) -> Shape:
        """The shape that one file holds, and therefore that one task must write whole."""
        return self.shards or self.chunks

    def nodata(self, *, by_fill: bool = True) -> list[float]:
        """Return the nodata values, from the places where xarray stores them. NaN comes last."""
        is_xarrays = by_fill and self.zarr_format == 2 and DIMENSIONS in self.attributes
        stated = [self.fill_value] * is_xarrays
        return marks_of(self.attributes, *stated)

    def named(self, shape: Shape, axes: str, names: tuple[str | None, ...] | None) -> "Layout":
        """Return the layout with dimension names that are read back as `axes`.

        The input's `names` are kept if they still mean that.
        """
        names = names and tuple(name and str(name) for name in names)  # a letter is not stored
        if names is None or not means(names, shape, axes):
            names = tuple(axes)
        attributes = dict(self.attributes)
        if self.zarr_format == 2 and DIMENSIONS in attributes:
            attributes[DIMENSIONS] = list(names)
        elif self.zarr_format == 2:
            attributes[AXES_ATTRIBUTE] = list(names)
        else:
            attributes.pop(DIMENSIONS, None)
            attributes.pop(AXES_ATTRIBUTE, None)
        return dataclasses.replace(self, attributes=attributes, dimension_names=names)

    def without_checksum(self) -> "Layout":
        """Return the layout without CRC-32C, for jobs begun before Zarr v3 outputs all had it."""
        kept = tuple(each for each in self.compressors or () if each.get("name") != CHECKSUM)
        return dataclasses.replace(self, compressors=kept)

    def encoder_bytes(self, dtype: DType) -> int:
        chunk = math.prod(self.chunks) * dtype.itemsize
        return sum(encoder_bytes(numcodecs_config(each), chunk) for each in self.compressors or ())

    @property
    def codec(self) -> str:
        names = []
        for codec in self.compressors or ():
            settings = codec.get("configuration", codec)
            name = codec.get("name") or codec["id"]
            names.append(f"{name}-{settings['cname']}" if "cname" in settings else name)
        return "+".join(names) or "none"


def marks_of(attributes: Mapping[str, Any], *first: object) -> list[float]:
    """Return the values that mark missing data by the CF conventions. NaN comes last."""
    stated = [*first, *map(attributes.get, MARKS)]
    numbers = (n for each in stated for n in np.ravel(np.array(each, object)))
    found = {repr(float(n)): n for n in map(_number, numbers) if n is not None}
    return sorted(found.values(), key=math.isnan)


def _number(value: object) -> float | None:
    value = value.item() if isinstance(value, np.generic) else value
    try:  # xarray writes a float as base64
        value = struct.unpack("<d", base64.b64decode(value))[0] if isinstance(value, str) else value
    except (ValueError, struct.error):
        return None
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def output_layout(
    like: Layout | None,
    shape: Shape,
    axes: str,
    dtype: DType,
    *,
    chunks: object = None,
    shards: object = None,
    codec: object = None,
    nodata: float | None = None,
    zarr_format: Literal[2, 3] | None = None,
) -> Layout:
    """Return an output's layout: that of the input, `like`, changed where the user asks."""
    layout = like or Layout(default_chunks(shape, axes), fill_value=nodata or 0)
    inner = layout.chunks if chunks is None else values.lengths(chunks, "chunks", len(shape))
    if chunks is not None and shards is None and len(values.shape(chunks, "chunks")) < len(shape):
        inner = _clipped(inner, shape)  # chunks=1024 should not make a chunk 1024 channels long
    outer = None if zarr_format == 2 else layout.shards
    if shards is None and outer is not None:
        outer = tuple(map(round_up, outer, inner))
    elif shards is False or str(shards).lower() == "none":
        outer = None
    elif shards is not None:
        outer = values.lengths(shards, "shards", len(shape))
        if chunks is None:
            inner = tuple(map(_largest_divisor, outer, inner))
        if any(shard % chunk for shard, chunk in zip(outer, inner, strict=True)):
            raise InvalidValueError(f"shards {outer} must be whole multiples of chunks {inner}.")
    check_limits(inner, outer, dtype, "Set smaller {}.")

    zarr_format = 3 if outer else zarr_format or layout.zarr_format
    if codec is not None:
        compressors = _compressors(codec, zarr_format)
    elif layout.compressors is None or not all(map(_suits_any_dtype, layout.compressors)):
        compressors = _compressors(_DEFAULT_CODEC, zarr_format)
    elif zarr_format != layout.zarr_format:
        name = layout.codec if layout.codec in CODECS else _DEFAULT_CODEC
        compressors = _compressors(name, zarr_format)
    else:
        compressors = layout.compressors
    # Zarr v2 has no checksum codec that its readers share, though gzip and zlib hold their own.
    if zarr_format == 3 and not any(each.get("name") == CHECKSUM for each in compressors):
        compressors = (*compressors, {"name": CHECKSUM})
    return dataclasses.replace(
        layout,
        chunks=inner,
        shards=outer,
        zarr_format=zarr_format,
        compressors=tuple(_for_dtype(each, dtype) for each in compressors),
        **_fill(layout, zarr_format, dtype, nodata),
    )


def check_limits(chunks: Shape, shards: Shape | None, dtype: DType, fix: str) -> None:
    """Refuse chunks or shards that are too large. `fix` is advice, with {} for either word."""
    if math.prod(chunks) * dtype.itemsize > _MAX_CHUNK_BYTES:
        raise InvalidValueError(
            f"A chunk of {chunks} {dtype} is over 2 GiB. {fix.format('chunks')}"
        )
    if shards and math.prod(shards) // math.prod(chunks) > _MAX_CHUNKS_IN_A_SHARD:
        raise InvalidValueError(
            f"A shard of {shards} has over {_MAX_CHUNKS_IN_A_SHARD:,} chunks of {chunks}. "
            f"{fix.format('shards')}"
        )


def default_chunks(shape: Shape, axes: str) -> Shape:
    space = iter(_DEFAULT_CHUNKS.get(sum(letter in SPACE for letter in axes), ()))
    wanted = [next(space) if letter in SPACE else 1 for letter in axes]
    if axes[-1] not in SPACE:
        wanted[-1] = 16  # interleaved channels stay together
    return _clipped(tuple(wanted), shape)


def fitted(layout: Layout, shape: Shape) -> Layout:
    """Return `layout` with its chunks and shards cut down to what an array of `shape` needs."""
    chunks = _clipped(layout.chunks, shape)
    shards = layout.shards and tuple(map(round_up, _clipped(layout.shards, shape), chunks))
    return dataclasses.replace(layout, chunks=chunks, shards=shards)


def cropped(layout: Layout, selection: Selection) -> Layout:
    """Return `layout` for the selected part of its array."""
    layout = dataclasses.replace(
        layout,
        chunks=selection.of_axes(layout.chunks),
        shards=layout.shards and selection.of_axes(layout.shards),
        dimension_names=layout.dimension_names and selection.of_axes(layout.dimension_names),
    )
    return fitted(layout, selection.shape)


def _clipped(lengths: Shape, shape: Shape) -> Shape:
    return tuple(max(1, min(pair)) for pair in zip(shape, lengths, strict=True))


def _largest_divisor(shard: int, at_most: int) -> int:
    size = next(size for size in range(min(shard, at_most), 0, -1) if shard % size == 0)
    return size if 4 * size >= min(shard, at_most) else shard


def read_codec(codec: object) -> tuple[str, int]:
    """Parse "zstd" or "zstd:9" as a codec's name and level."""
    name, _, given = str(codec).partition(":")
    name = values.choice(list(CODECS))("gzip" if name.lower() == "deflate" else name, "codec")
    default, low, high = CODECS[name]
    return name, values.integer(low, high)(given, f"The level of {name}") if given else default


def _compressors(codec: object, zarr_format: int) -> tuple[Mapping[str, Any], ...]:
    name, level = read_codec(codec)
    if name == "none":
        return ()
    name, _, inner = name.partition("-")
    shuffle = 1 if zarr_format == 2 else "shuffle"
    blosc = {"cname": inner, "clevel": level, "shuffle": shuffle, "blocksize": 0}
    settings: dict[str, Any] = blosc if inner else {"level": level}
    if zarr_format == 2:
        return ({"id": name, **settings},)
    if name == "zstd":
        settings["checksum"] = False
    return ({"name": name, "configuration": settings},)


def _suits_any_dtype(codec: Mapping[str, Any]) -> bool:
    """Return whether a codec works on plain bytes, so that an output can inherit it.

    Others, such as zfp or a shuffle, are lossy or are configured for the input's dtype.
    """
    return numcodecs_config(codec)["id"] in BYTE_CODECS


def _for_dtype(codec: Mapping[str, Any], dtype: DType) -> Mapping[str, Any]:
    if codec.get("name") != "blosc":
        return codec
    return {**codec, "configuration": {**codec["configuration"], "typesize": dtype.itemsize}}


def _held(value: Any, dtype: DType) -> Any:
    """Return `value` cast to `dtype`, or None if `dtype` cannot hold it exactly."""
    if value is None:
        return None
    with np.errstate(all="ignore"):
        cast = np.array(value).astype(dtype).item()
    return cast if cast == value or (cast != cast and value != value) else None


def _fill(layout: Layout, zarr_format: int, dtype: DType, nodata: float | None) -> dict[str, Any]:
    """Return the output's fill value and attributes, which declare `nodata` or its absence."""
    fill, attributes = _held(layout.fill_value, dtype), dict(layout.attributes)
    attributes.pop("_FillValue", None)
    if attributes.get("missing_value") != nodata:
        attributes.pop("missing_value", None)
    if zarr_format == 2 and DIMENSIONS in attributes:
        fill = nodata
    elif nodata is not None:
        attributes["_FillValue"] = fill_attribute(nodata, dtype)
    return {"fill_value": fill, "attributes": attributes}


def fill_attribute(nodata: float, dtype: DType) -> float | str:
    """Return `_FillValue` as xarray stores it in Zarr v3."""
    if dtype.kind != "f":
        return nodata
    return base64.standard_b64encode(struct.pack("<d", nodata)).decode()

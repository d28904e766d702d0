"""Opening Zarr arrays, through zarr-python."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

from pipeline.core import dtypes
from pipeline.core.geometry import Selection
from pipeline.core.metadata import ATTRIBUTES, Metadata
from pipeline.core.units import Length
from pipeline.errors import InvalidValueError, brief
from pipeline.formats.cf import cf_grids, cf_values
from pipeline.formats.cf.variables import MOST_BYTES
from pipeline.formats.source import Source
from pipeline.formats.zarr import ome_zarr
from pipeline.storage import Folder, zarr_metadata
from pipeline.storage.faults import wrap_errors
from pipeline.storage.layout import AXES_ATTRIBUTE, Layout, check_limits
from pipeline.storage.output import RECORD_ATTRIBUTE
from pipeline.storage.places import folder_of
from pipeline.storage.zarr_reader import ZarrReader

_UNDERSTOOD = {"_ARRAY_DIMENSIONS", "_FillValue", AXES_ATTRIBUTE, RECORD_ATTRIBUTE}
_MOST_LISTED = 200


def open_node(folder: Folder) -> Any:
    """Open a Zarr array or group for reading."""
    import zarr

    if (array := open_array(folder)) is not None:
        return array
    with _opening(folder), zarr_metadata.quietly():
        return zarr.open(folder.zarr_store(), mode="r")


def open_array(folder: Folder) -> Any:
    """Open a Zarr array for reading. Return None if the folder holds none."""
    with _opening(folder):
        return zarr_metadata.open_array(folder)


@contextlib.contextmanager
def _opening(folder: Folder) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InvalidValueError(f"Cannot open {folder} as Zarr: {brief(error)}") from error


def plain_source(array: Any, folder: Folder | None, *, is_level: bool = False) -> Source:
    """Return a source with only the array's own metadata.

    With `is_level`, the fill value is not taken as nodata: a pyramid level may look like an xarray
    variable, but is not one.
    """
    if not hasattr(array, "shape"):
        raise InvalidValueError(f"{folder} is a Zarr group, where an array should be.")
    dtypes.supported(array.dtype, "The image's dtype")
    layout = layout_of(array)
    check_limits(layout.chunks, layout.shards, array.dtype, "Save the input with smaller {}.")
    reader = ZarrReader(array, folder_of(array) or folder)
    if not reader.batched_files:  # The common codecs are known to be bounded.
        check_codecs(array)
    nodata = layout.nodata(by_fill=not is_level)
    metadata = Metadata(
        f"Zarr v{layout.zarr_format}",
        layout.codec,
        names=dimension_names(layout),
        nodata=next(iter(nodata), None),
        record=layout.attributes.get(RECORD_ATTRIBUTE),
        extras={ATTRIBUTES: None} if layout.attributes.keys() - _UNDERSTOOD else {},
    )
    return Source(reader, layout, _with_record(metadata, array.shape))


def array_source(array: Any, folder: Folder | None) -> Source:
    """Return a source for an array, with the OME metadata if it is a level of a pyramid."""
    source = plain_source(array, folder)
    folder = source.pixels.folder
    pyramid = folder and ome_zarr.Pyramid.holding(folder.resolved())
    if not pyramid:
        return cf_grids.with_stated_grid(cf_values.of_stored(source))
    source = plain_source(array, folder, is_level=True)
    metadata = pyramid.metadata(source.metadata, source.shape)
    metadata = dataclasses.replace(metadata, names=source.metadata.names or metadata.names)
    return dataclasses.replace(source, metadata=metadata)


def image_source(pyramid: ome_zarr.Pyramid) -> Source:
    """Return a source for the first level of an OME-Zarr pyramid."""
    folder = pyramid.level(0)
    source = plain_source(open_node(folder), folder, is_level=True)
    metadata = pyramid.metadata(source.metadata, source.shape)
    record = pyramid.group.others.get(RECORD_ATTRIBUTE)
    metadata = dataclasses.replace(metadata, record=record, group=pyramid.group.folder)
    if ome_zarr.mapping(ome_zarr.mapping(record).get("image")).get("categorical") is True:
        metadata = dataclasses.replace(metadata, categorical=True)
    return dataclasses.replace(source, metadata=metadata)


def _with_record(metadata: Metadata, shape: tuple[int, ...]) -> Metadata:
    """Add the spacing and channel metadata that our plain Zarr outputs hold only in the record."""
    found: Any = metadata.record
    with contextlib.suppress(LookupError, TypeError, AttributeError):
        if tuple(found["output"].get("shape") or found["input"]["shape"]) == shape:
            lengths = (Length.parse(found["spacing"].get(letter)) for letter in found["axes"])
            image = found.get("image", {})
            return dataclasses.replace(
                metadata,
                spacing=tuple(each if each and each.value > 0 else None for each in lengths),
                channels=tuple(map(str, image.get("channels", ()))),
                alpha=image["alpha"] if isinstance(image.get("alpha"), int) else None,
                categorical=image.get("categorical") is True,
            )
    return metadata


def array_paths(folder: Folder, depth: int = 4) -> list[str]:
    """Return the paths of a group's first arrays.

    The folders are walked here because zarr-python would stop at an array that it cannot open.
    """

    def walk(place: Folder, path: str, depth: int) -> Any:
        for name in place.children():
            child = place / name
            v3 = zarr_metadata.document(child, "zarr.json") or {}
            if v3.get("node_type") == "array" or zarr_metadata.document(child, ".zarray"):
                yield path + name
            elif depth and (v3 or zarr_metadata.document(child, ".zgroup")):
                yield from walk(child, f"{path}{name}/", depth - 1)

    keys: list[str] = list(itertools.islice(walk(folder, "", depth), _MOST_LISTED))
    return sorted(keys, key=lambda key: (key.count("/"), key))


def check_codecs(array: Any) -> None:
    """Refuse a codec that is missing or whose output size cannot be bounded, before any read."""
    from pipeline.storage.zarr_limits import bounded

    bounded(array)


def coordinate_values(array: Any, folder: Folder, part: Selection | None = None) -> Any:
    """Read a coordinate, or a part of it. It has to be small, since no plan counts its memory."""
    from pipeline.storage.zarr_limits import bounded

    with wrap_errors(InvalidValueError, "read the coordinates", folder):
        for lengths in (part.shape if part else array.shape, array.chunks):
            if math.prod(lengths) * array.dtype.itemsize > MOST_BYTES:
                raise ValueError(f"they or their chunks are over {MOST_BYTES:,} bytes")
        return bounded(array, folder)[part.index if part else ...]


def layout_of(array: Any) -> Layout:
    stated = array.metadata
    v2 = stated.zarr_format == 2
    return Layout(
        chunks=tuple(max(length, 1) for length in array.chunks),
        shards=array.shards,
        zarr_format=stated.zarr_format,
        compressors=tuple(c.get_config() if v2 else c.to_dict() for c in array.compressors),
        separator=stated.dimension_separator if v2 else "/",
        fill_value=None if array.fill_value is None else array.fill_value.item(),
        attributes=array.attrs.asdict(),
        dimension_names=None if v2 else stated.dimension_names,
    )


def dimension_names(layout: Layout) -> tuple[str | None, ...] | None:
    stated = layout.attributes.get
    names = layout.dimension_names or stated("_ARRAY_DIMENSIONS") or stated(AXES_ATTRIBUTE)
    return tuple(names) if isinstance(names, list | tuple) else None

"""Opening Zarr arrays, through zarr-python."""

import itertools
import json
import os
import warnings
from pathlib import Path
from typing import Any, NoReturn

from pipeline.errors import (
    AccessError,
    InvalidTypeError,
    InvalidValueError,
    NotFoundError,
    PipelineError,
    brief,
)
from pipeline.storage.layout import AXES_ATTRIBUTE, Layout
from pipeline.values import expanded

METADATA = ("zarr.json", ".zarray", ".zgroup")


def as_local_path(place: str | os.PathLike[str]) -> Path:
    if not isinstance(place, str | os.PathLike):
        raise InvalidTypeError(f"A path is needed, not a {type(place).__name__}.")
    text = os.fspath(place).removeprefix("file://")
    if "://" in text:
        scheme = text.partition("://")[0]
        raise InvalidValueError(f"{scheme}:// addresses are not supported yet. Give a local path.")
    return expanded(text)


def open_array(place: str | os.PathLike[str]) -> Any:
    import zarr

    path = as_local_path(place)
    try:
        if not path.exists():
            raise NotFoundError(f"The input {path} does not exist.")
        if not any((path / name).is_file() for name in METADATA):
            raise InvalidValueError(
                f"The input {path} is not a Zarr array: it is not a folder with a zarr.json or a "
                ".zarray. Other formats are not supported yet."
            )
    except PipelineError:
        raise
    except OSError as error:
        raise AccessError(f"Cannot read the input {path}: {brief(error)}.") from error
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about codecs and metadata that a reader cannot change
            node = zarr.open(zarr.storage.LocalStore(path.absolute(), read_only=True), mode="r")
    except Exception as error:
        raise InvalidValueError(f"Cannot open {path} as Zarr: {brief(error)}") from error
    if isinstance(node, zarr.Group):
        refuse_group(node, str(path))
    return node


def refuse_group(group: Any, name: str) -> NoReturn:
    import zarr

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = (key for key, m in group.members(max_depth=4) if isinstance(m, zarr.Array))
            keys = sorted(itertools.islice(found, 200), key=lambda key: (key.count("/"), key))
    except Exception:  # a member that cannot be opened must not hide the real message
        keys = []
    listed = ", ".join(keys[:8]) + (", ..." if len(keys) > 8 else "")
    hint = f" It holds {listed}. Name one, as in {name}/{keys[0]}" if keys else " Name one in it."
    raise InvalidValueError(f"{name} is a Zarr group, not an array.{hint}")


def local_path(array: Any) -> Path | None:
    """The folder of a Zarr array on a local disk."""
    store: Any = getattr(array, "store", None)
    root = getattr(store, "root", None)
    if "file" in getattr(getattr(store, "fs", None), "protocol", ()):  # through fsspec
        root = Path(store.path)
    return (root / array.path).absolute() if isinstance(root, Path) else None


def check_codecs(array: Any) -> None:
    """Some versions of zarr-python look a numcodecs codec up only when a chunk is read."""
    import numcodecs

    if array.metadata.zarr_format == 2:
        return
    for codec in (*array.filters, array.serializer, *array.compressors):
        library, _, name = codec.to_dict()["name"].partition(".")
        if library == "numcodecs":
            try:
                numcodecs.get_codec({"id": name, **codec.codec_config})
            except Exception as error:
                raise InvalidValueError(
                    f"The input needs the codec {name}, which cannot be loaded: {brief(error)}"
                ) from error


def layout_of(array: Any) -> Layout:
    metadata = array.metadata
    v2 = metadata.zarr_format == 2
    return Layout(
        chunks=tuple(max(length, 1) for length in array.chunks),
        shards=array.shards,
        zarr_format=metadata.zarr_format,
        compressors=tuple(c.get_config() if v2 else c.to_dict() for c in array.compressors),
        separator=metadata.dimension_separator if v2 else "/",
        fill_value=None if array.fill_value is None else array.fill_value.item(),
        attributes=array.attrs.asdict(),
        dimension_names=None if v2 else metadata.dimension_names,
    )


def axis_names(array: Any, layout: Layout) -> tuple[str | None, ...] | None:
    stated = layout.attributes.get
    names = layout.dimension_names or stated("_ARRAY_DIMENSIONS") or stated(AXES_ATTRIBUTE)
    if not names and (path := local_path(array)):
        names = _ome_axis_names(path.resolve())
    return tuple(names) if isinstance(names, list | tuple) else None


def _ome_axis_names(path: Path) -> list[str] | None:
    """A level of an OME-Zarr pyramid has its axes in the group above it."""
    for name in (".zattrs", "zarr.json"):
        try:
            found = json.loads((path.parent / name).read_bytes())
            found = found.get("attributes", found)
            for pyramid in found.get("ome", found)["multiscales"]:
                if any(level["path"] == path.name for level in pyramid["datasets"]):
                    axes = pyramid.get("axes", "tczyx")  # fixed before version 0.3
                    return [axis if isinstance(axis, str) else axis["name"] for axis in axes]
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            continue
    return None


def notes(layout: Layout) -> tuple[str, ...]:
    """A warning if the array says that some of its pixels are holes."""
    if layout.nodata is None or layout.nodata != layout.nodata:
        return ()
    return ("The input declares a _FillValue. Such pixels are filtered as data, not as holes.",)

"""Opening Zarr arrays, through zarr-python."""

import contextlib
import itertools
from typing import Any, NoReturn

from pipeline.errors import AccessError, InvalidValueError, NotFoundError, brief, redacted
from pipeline.storage import metadata
from pipeline.storage.faults import naming
from pipeline.storage.folders import Folder
from pipeline.storage.layout import AXES_ATTRIBUTE, Layout
from pipeline.storage.ome import Level
from pipeline.storage.workspaces import RECORD, Workspace


def open_array(folder: Folder) -> Any:
    import zarr

    with naming(AccessError, "read the input", folder):
        _check_is_zarr(folder)
    try:
        with metadata.quietly():
            node = zarr.open(folder.zarr_store(), mode="r")
    except Exception as error:
        raise InvalidValueError(f"Cannot open {folder} as Zarr: {brief(error)}") from error
    if isinstance(node, zarr.Group):
        refuse_group(node, str(folder))
    return node


def _check_is_zarr(folder: Folder) -> None:
    with contextlib.suppress(NotADirectoryError):
        for name in (*metadata.OPENING, ".zgroup"):
            if folder.read(name, metadata.MOST_BYTES) is not None:
                return
    if metadata.document(Workspace.of(folder.resolved()).folder, RECORD):
        raise NotFoundError(f"{folder} is not finished. Let its job end, or resume it.")
    if not folder.resolved().exists():
        raise NotFoundError(f"The input {folder} does not exist.")
    raise InvalidValueError(
        f"The input {folder} is not a Zarr array: it is not a folder with a zarr.json or a "
        ".zarray. Other formats are not supported yet."
    )


def refuse_group(group: Any, name: str) -> NoReturn:
    import zarr

    name = redacted(name)
    try:
        with metadata.quietly():
            found = (key for key, m in group.members(max_depth=4) if isinstance(m, zarr.Array))
            keys = sorted(itertools.islice(found, 200), key=lambda key: (key.count("/"), key))
    except Exception:  # a member that cannot be opened must not hide the real message
        keys = []
    listed = ", ".join(keys[:8]) + (", ..." if len(keys) > 8 else "")
    hint = f" It holds {listed}. Name one, as in {name}/{keys[0]}" if keys else " Name one in it."
    raise InvalidValueError(f"{name} is a Zarr group, not an array.{hint}")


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


def axis_names(layout: Layout, level: Level | None) -> tuple[str | None, ...] | None:
    stated = layout.attributes.get
    names = layout.dimension_names or stated("_ARRAY_DIMENSIONS") or stated(AXES_ATTRIBUTE)
    names = names or (level.names if level else None)
    return tuple(names) if isinstance(names, list | tuple) else None


def notes(layout: Layout) -> tuple[str, ...]:
    """A warning if the array says that some of its pixels are holes."""
    if layout.nodata is None or layout.nodata != layout.nodata:
        return ()
    return ("The input declares a _FillValue. Such pixels are filtered as data, not as holes.",)

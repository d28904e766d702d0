"""The files that make a folder a Zarr array or group."""

import contextlib
import json
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from pipeline.core.dtypes import DType
from pipeline.core.geometry import Shape
from pipeline.storage.faults import retry
from pipeline.storage.folders import Folder
from pipeline.storage.layout import Layout

MOST_BYTES = 2**26
# Readers can open a folder that has one of these files, and assume that it is complete.
OPENING = ("zarr.json", ".zarray", ".zgroup", ".zmetadata")
_filters = threading.RLock()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Suppress zarr-python's warnings about codecs and metadata, which a user cannot act on."""
    with _filters, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def new_array(shape: Shape, dtype: DType, layout: Layout) -> tuple[Any, dict[str, bytes]]:
    """Return an empty array in memory, and its metadata files in the order to write them."""
    import zarr

    v2 = layout.zarr_format == 2
    compressors: Any = layout.compressors
    if v2:
        import numcodecs

        compressors = [numcodecs.get_codec(dict(codec)) for codec in compressors]
    keys: Any = {"name": "v2" if v2 else "default", "separator": layout.separator}
    stored: dict[str, Any] = {}
    with quietly():
        array = zarr.create_array(
            zarr.storage.MemoryStore(stored),
            shape=shape,
            dtype=dtype,
            chunks=layout.chunks,
            shards=layout.shards,
            compressors=compressors or None,
            filters=None,
            fill_value=layout.fill_value if v2 else layout.fill_value or 0,
            zarr_format=layout.zarr_format,
            attributes=dict(layout.attributes),
            chunk_key_encoding=keys,
            dimension_names=None if v2 else layout.dimension_names,
        )
    return array, {key: stored[key].to_bytes() for key in sorted(stored, key=OPENING.__contains__)}


def document(folder: Folder, key: str) -> dict[str, Any] | None:
    """Read a JSON object. Return None if the file is absent or holds something else."""
    with contextlib.suppress(ValueError, RecursionError, NotADirectoryError, IsADirectoryError):
        found = json.loads(retry(folder.read, key, MOST_BYTES) or b"")
        return found if isinstance(found, dict) else None
    return None


def attributes(folder: Folder) -> dict[str, Any] | None:
    """Return the attributes of the array or group in `folder`, or None if there is neither."""
    if (v3 := document(folder, "zarr.json")) is not None:
        found = v3.get("attributes")
        return found if isinstance(found, dict) else {}
    if document(folder, ".zarray") is None and document(folder, ".zgroup") is None:
        return None
    return document(folder, ".zattrs") or {}


def new_group(zarr_format: int, attributes: Mapping[str, Any], **more: Any) -> dict[str, bytes]:
    """Return the metadata files of a new group, in the order to write them."""
    stated: dict[str, Any] = {".zattrs": attributes, ".zgroup": {"zarr_format": 2}}
    if zarr_format == 3:
        own = {"zarr_format": 3, "node_type": "group", "attributes": attributes, **more}
        stated = {"zarr.json": own}
    return {key: json.dumps(each, indent=2).encode() for key, each in stated.items()}


def below(path: str, files: Mapping[str, bytes]) -> dict[str, bytes]:
    return {f"{path}/{key}".lstrip("/"): data for key, data in files.items()}

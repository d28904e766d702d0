"""The files that make a folder a Zarr array or group."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pipeline.core.dtypes import DType
from pipeline.core.geometry import Shape
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.disk import Disk
from pipeline.storage.faults import retry
from pipeline.storage.folders import Folder
from pipeline.storage.layout import Layout

T = TypeVar("T")

MOST_BYTES = 2**26
# Readers can open a folder that has one of these files, and assume that it is complete.
OPENING = ("zarr.json", ".zarray", ".zgroup", ".zmetadata")
_REMEMBERED, _SHORT = 256, 2**14  # texts or layouts, and bytes
_filters = threading.RLock()


def remembering(function: Callable[..., T]) -> Callable[..., T]:
    """Cache a function of short texts. The images of a batch often have the very same metadata."""
    cached = functools.lru_cache(_REMEMBERED)(function)
    return lambda *texts: (cached if sum(map(len, texts)) <= _SHORT else function)(*texts)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Suppress zarr-python's warnings about codecs and metadata, which a user cannot act on."""
    with _filters, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


class _NewArray(NamedTuple):
    """What zarr-python makes of a layout, apart from the attributes."""

    files: ChunkFiles  # in no particular folder
    stated: dict[str, Any]  # the content of zarr.json or .zarray


_new_arrays: dict[str, _NewArray] = {}


def new_files(folder: Folder, shape: Shape, dtype: DType, layout: Layout) -> ChunkFiles:
    """Return the chunk files that a new array will have."""
    return dataclasses.replace(_new_array(shape, dtype, layout).files, folder=folder)


def array_documents(shape: Shape, dtype: DType, layout: Layout) -> dict[str, bytes]:
    """Return the metadata files of a new array, in the order to write them."""
    stated, attributes = _new_array(shape, dtype, layout).stated, dict(layout.attributes)
    if layout.zarr_format == 3:
        return _encoded({"zarr.json": stated | {"attributes": attributes}})
    return _encoded({".zattrs": attributes, ".zarray": stated})


def _new_array(shape: Shape, dtype: DType, layout: Layout) -> _NewArray:
    """zarr-python takes milliseconds, which every level of every image of a batch would cost."""
    key = repr((shape, dtype.str, vars(layout) | {"attributes": None}))
    if (found := _new_arrays.get(key)) is None:
        if len(_new_arrays) >= _REMEMBERED:
            _new_arrays.clear()
        found = _new_arrays[key] = _created(shape, dtype, layout)
    return found


def _created(shape: Shape, dtype: DType, layout: Layout) -> _NewArray:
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
            chunk_key_encoding=keys,
            dimension_names=None if v2 else layout.dimension_names,
        )
    stated = json.loads(stored[".zarray" if v2 else "zarr.json"].to_bytes())
    return _NewArray(ChunkFiles.of(array, Disk(Path())), stated)


def open_array(folder: Folder, zarr_format: int | None = None) -> Any:
    """Open the array in `folder` for reading, as zarr-python's. Return None if there is none.

    `zarr.open` goes through an event loop and parses the metadata every time. That takes longer
    than filtering a small image.
    """
    import zarr

    read = folder.read_optional
    if zarr_format != 2 and (text := read("zarr.json", MOST_BYTES)) is not None:
        metadata = _parsed(text)
    elif zarr_format != 3 and (text := read(".zarray", MOST_BYTES)) is not None:
        attributes = read(".zattrs", MOST_BYTES)  # An empty file is damaged, and not absent.
        metadata = _parsed(text, b"{}" if attributes is None else attributes)
    else:
        return None
    path = zarr.storage.StorePath(folder.zarr_store())
    with quietly():
        return metadata and zarr.Array(zarr.AsyncArray(metadata, path))


@remembering
def _parsed(text: bytes, v2_attributes: bytes | None = None) -> Any:
    import zarr

    stated = json.loads(text)
    if v2_attributes is not None:
        stated["attributes"] = json.loads(v2_attributes)
    elif stated.get("node_type") != "array":
        return None
    with quietly():
        return zarr.AsyncArray(stated, zarr.storage.StorePath(zarr.storage.MemoryStore())).metadata


def array_digest(folder: Folder, key: str) -> str:
    """Return a digest of an array's metadata, without the attributes, which affect no pixel."""
    with contextlib.suppress(ValueError, TypeError, RecursionError, NotADirectoryError):
        return _digest(retry(folder.read, key, MOST_BYTES) or b"")
    raise ValueError("there is no array")


@remembering
def _digest(text: bytes) -> str:
    stated = {key: value for key, value in dict(json.loads(text)).items() if key != "attributes"}
    return hashlib.sha256(json.dumps(stated, sort_keys=True).encode()).hexdigest()


def document(folder: Folder, key: str) -> dict[str, Any] | None:
    """Read a JSON object. Return None if the file is absent or holds something else."""
    with contextlib.suppress(ValueError, RecursionError, NotADirectoryError, IsADirectoryError):
        found = json.loads(folder.read_optional(key, MOST_BYTES) or b"")
        return found if isinstance(found, dict) else None
    return None


def is_absent(folder: Folder) -> bool:
    """Whether one quick look shows that there is no such folder, which saves one for each file."""
    return isinstance(folder, Disk) and not folder.exists()


def attributes(folder: Folder) -> dict[str, Any] | None:
    """Return the attributes of the array or group in `folder`, or None if there is neither."""
    if is_absent(folder):
        return None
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
    return _encoded(stated)


def _encoded(documents: Mapping[str, Any]) -> dict[str, bytes]:
    return {key: _indented(json.dumps(each).encode()) for key, each in documents.items()}


@remembering
def _indented(text: bytes) -> bytes:
    """Indenting takes ten times as long as encoding."""
    return json.dumps(json.loads(text), indent=2).encode()


def below(path: str, files: Mapping[str, bytes]) -> dict[str, bytes]:
    return {f"{path}/{key}".lstrip("/"): data for key, data in files.items()}

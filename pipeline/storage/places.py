"""From what a user calls a place to its folder."""

import os
from pathlib import Path
from typing import Any

from pipeline.errors import InvalidTypeError, InvalidValueError
from pipeline.storage.buckets import Bucket
from pipeline.storage.folders import Disk, Folder
from pipeline.values import expanded

Place = str | os.PathLike[str] | Folder


def locate(place: Place, base: Path | None = None) -> Folder:
    """A relative path starts at `base`."""
    if isinstance(place, Folder):
        return place
    if not isinstance(place, str | os.PathLike):
        raise InvalidTypeError(f"A path is needed, not a {type(place).__name__}.")
    text = os.fspath(place).removeprefix("file://")
    scheme, is_url, _ = text.partition("://")
    if is_url and scheme.lower() == "s3":
        return Bucket.at(text)
    if is_url:
        raise InvalidValueError(f"{scheme}:// is not supported yet. Give a path, or s3://.")
    if "\0" in text:
        raise InvalidValueError(f"{text!r} is not a path.")
    return Disk(expanded(text) if base is None else base / expanded(text))


def folder_of(array: Any) -> Disk | None:
    """Where a Zarr array is, if that is on a disk."""
    store: Any = getattr(array, "store", None)
    root = getattr(store, "root", None)
    if "file" in getattr(getattr(store, "fs", None), "protocol", ()):  # through fsspec
        root = Path(store.path)
    return Disk((root / array.path).absolute()) if isinstance(root, Path) else None


def bucket_of(array: Any) -> Bucket | None:
    """Where a Zarr array is, if that is in S3. Only the array knows how to get there."""
    store: Any = getattr(array, "store", None)
    if "s3" not in getattr(getattr(store, "fs", None), "protocol", ()):
        return None
    return Bucket(f"{store.path}/{array.path}".rstrip("/"))

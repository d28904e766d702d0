"""Turn a user's path or URL into a `Folder`."""

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline import redaction
from pipeline.errors import InvalidTypeError, InvalidValueError
from pipeline.storage.buckets import SCHEMES, Bucket
from pipeline.storage.disk import Disk
from pipeline.storage.folders import Folder
from pipeline.storage.web import Web
from pipeline.util.values import expanded, shown

Place = str | os.PathLike[str] | Folder


def locate(
    place: Place, base: Path | None = None, options: Mapping[str, Any] | None = None
) -> Folder:
    """Return the folder for a path or URL.

    A relative path is resolved against `base`. `options` are for a remote store.
    """
    if not isinstance(options, Mapping | None):
        raise InvalidTypeError(f"storage_options is a mapping, not a {type(options).__name__}.")
    if isinstance(place, Folder):
        return place
    if not isinstance(place, str | os.PathLike):
        raise InvalidTypeError(f"A path is needed, not a {type(place).__name__}.")
    text = os.fspath(place).removeprefix("file://")
    scheme, is_url, _ = text.partition("://")
    redaction.register_url(text)
    redaction.register_options(options)
    if is_url:
        redaction.protect_logs()
    if is_url and scheme.lower() in SCHEMES:
        return Bucket.at(text, options or {})
    if is_url and scheme.lower() in ("http", "https"):
        return Web.at(text, options or {})
    if is_url:
        raise InvalidValueError(
            f"{scheme}:// is not supported. Give a path, or s3://, gs://, az:// or https://."
        )
    if "\0" in text:
        raise InvalidValueError(f"{text!r} is not a path.")
    return Disk(expanded(text) if base is None else base / expanded(text))


def query_digest(folder: Folder | None) -> str | None:
    """Return a digest of the query in `folder`'s URL, if any, since its `str` leaves that out."""
    around = folder.lineage() if folder else ()  # a member of a zip file has the file's query
    return next((each.query_digest for each in around if isinstance(each, Web)), None)


def folder_of(array: Any) -> Disk | None:
    """Return the folder of a Zarr array if it is on a disk, and otherwise None."""
    store: Any = getattr(array, "store", None)
    root = getattr(store, "root", None)
    if "file" in getattr(getattr(store, "fs", None), "protocol", ()):  # through fsspec
        root = Path(store.path)
    return Disk((root / array.path).absolute()) if isinstance(root, Path) else None


def bucket_of(array: Any) -> Bucket | None:
    """Return the location of a Zarr array if it is in a bucket, without endpoint or credentials."""
    store: Any = getattr(array, "store", None)
    system = getattr(store, "fs", None)
    system = getattr(system, "fs", system)  # behind a cache, as with simplecache::
    protocol = getattr(system, "protocol", ())
    for scheme in SCHEMES.keys() & ({protocol} if isinstance(protocol, str) else set(protocol)):
        with contextlib.suppress(InvalidValueError):
            return Bucket.at(f"{scheme}://{store.path}/{array.path}", {})
    return None


def inside(folder: Folder, path: object) -> Folder:
    """Join a path from a file's metadata to `folder`, and refuse one that leads outside it."""
    text = str(path) if isinstance(path, str | int) else ".."
    names = [name for name in text.split("/") if name not in ("", ".")]
    if ".." in names or text.startswith(("/", "~")) or re.search(r"[\\\0]|^\w+:", text):
        raise InvalidValueError(f"{folder} names the path {shown(path)}, which leads outside it.")
    return folder / "/".join(names) if names else folder

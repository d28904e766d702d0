"""What a Zarr output holds, and whether replacing it would delete something that a user added.

A *member* is an array or a group within an output, other than the levels of its images: labels,
tables, wells and coordinates. The output's record lists those that its job wrote.
"""

import contextlib
import functools
import json
import os
import re
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.geometry import cells, grown, slices, whole
from pipeline.storage import waiting, zarr_metadata
from pipeline.storage.disk import Disk
from pipeline.storage.faults import retry
from pipeline.storage.folders import Folder

RECORD_ATTRIBUTE = "halo_pipeline"
MEMBERS = "members"  # the record's key for the list
WEIGHTS_FILE = re.compile(r"weights-[0-9a-f]{16}\.npy")
PROBE = "tmp-"  # the prefix of probe files, which a killed job may leave in an output

# Beside its chunks, an array's folder holds its metadata and what file browsers leave behind.
_OWN = re.compile(
    rf"zarr\.json|\.zarray|\.zattrs|{WEIGHTS_FILE.pattern}|{PROBE}[0-9a-f]{{32}}"
    r"|(.*/)?(\.DS_Store|Thumbs\.db)"
)
_OWN_IN_GROUP = re.compile(rf"{_OWN.pattern}|\.zgroup|\.zmetadata|METADATA\.ome\.xml")
_ANY_CHUNK = re.compile(r"(c/)?\d+([./]\d+)*")
# Matches the end of a key that any unfinished group may hold: levels, chunks, metadata, or the
# workspace of one of its images.
_UNFINISHED = re.compile(rf"(/c|/[\d.]+)*(/({_OWN_IN_GROUP.pattern})|/\.[^/]+\.partial/.*)?$")
_COMPARED_PIXELS = 2**22  # pixels that are compared at a time
_DIGESTED_BYTES = 2**22


class _Member(NamedTuple):
    path: str
    is_image: bool  # whether it is an image of a plate or series, with its own record and members


def inventory(
    group: Folder, documents: Mapping[str, bytes], own: str | None
) -> dict[str, str | None]:
    """Return the members of a new output, each with a digest of its files if it has pixels.

    `documents` holds the group's metadata, which is not yet written. `own` is the path of the
    filtered array, which gets no digest.
    """
    stated = json.loads(documents.get("zarr.json") or documents[".zattrs"])
    stated = stated["attributes"] if "zarr.json" in documents else stated
    return {
        path: None if path == own else _digest(group / path)
        for path, is_image in _members(group, stated)
        if not is_image
    }


class Contents:
    """Finds anything in an old output that overwriting it must not delete.

    Its methods return an objection, such as "it also holds notes.txt", or None if there is none.
    """

    def __init__(self, folder: Folder, inputs: Sequence[Folder] | None) -> None:
        """`inputs` is None for an image within an unfinished plate or series."""
        self._folder, self._inputs = folder, inputs
        self._copies: set[tuple[Folder, str | None]] = set()  # members known to equal the input's

    def added(self, marks: Collection[str]) -> str | None:
        """Check a finished output. A group must have one of the attributes `marks` to be one."""
        folder = self._folder
        chunk_key, stated = _chunk_key(folder), zarr_metadata.attributes(folder) or {}
        if chunk_key is None and stated.keys() & marks:
            return _foreign_file_in_group(folder) or self._added_member("")
        return _foreign_file(folder, chunk_key)

    def added_to_unfinished(self, is_group: bool) -> str | None:
        """Check an output that is being written in place, and has no metadata yet."""
        if not is_group:
            return _foreign_file(self._folder, _ANY_CHUNK)
        keys = {_UNFINISHED.sub("", f"/{key}", count=1)[1:]: key for key in _keys(self._folder)}
        for path in sorted(keys.keys() - {""}) if self._inputs is not None else ():
            # On a web server, a plate's row that has no metadata can be found only by its wells.
            child = "/".join(keys[path].split("/")[: path.count("/") + 2])
            if not (self._originals(path) or self._originals(child)):
                return f"it also holds {path}, which the input has not"
        return None

    def _added_member(self, image: str) -> str | None:
        """Check the members of `image`. Each must be an unchanged copy of one in the input."""
        stated = zarr_metadata.attributes(self._folder / image) or {}
        listed = _record(stated).get(MEMBERS)
        for name, is_image in _members(self._folder / image, stated):
            path = f"{image}/{name}".lstrip("/")
            if self._inputs is not None and not self._originals(path):
                return f"it also holds {path}, which the input has not"
            if is_image:
                if objection := self._added_member(path):
                    return objection
            elif not isinstance(listed, dict):
                if self._inputs is not None and not self._is_from_input(path, stated):
                    return f"it also holds {path}, which differs from the input's"
            elif name not in listed:
                return f"it also holds {path}, which was added to it"
            elif listed[name] is not None and listed[name] != _digest(self._folder / path):
                return f"its {path} has been changed since it was written"
        return None

    def _originals(self, path: str) -> list[Folder]:
        def has_it(given: Folder) -> bool:
            # The older layouts of bioformats2raw keep this group's OME-XML in another place.
            stated = path == "OME" and zarr_metadata.attributes(given)
            return (stated or {}).get("bioformats2raw.layout") in (1, 2) or _exists(given / path)

        return [each / path for each in self._inputs or () if has_it(each)]

    def _is_from_input(self, path: str, stated: Mapping[str, Any]) -> bool:
        """Return whether a member was copied from the input, by comparing their pixels.

        This is for outputs that list no members: those of record format 1, or of another program.
        """
        member, originals = self._folder / path, self._originals(path)
        is_dataset = isinstance(stated.get(RECORD_ATTRIBUTE), str)
        is_filtered_variable = is_dataset and any(o in (self._inputs or ()) for o in originals)
        if is_filtered_variable or not (array := _array_of(member)):
            return True
        seen = member, _digest(member)
        originals = [each for each in originals if _annotations(each) == _annotations(member)]
        if seen in self._copies or any(_are_equal(array, _array_of(each)) for each in originals):
            self._copies.add(seen)
        return seen in self._copies


def _members(group: Folder, stated: Mapping[str, Any], path: str = "") -> Iterator[_Member]:
    """Yield the members below `path`, whose own attributes are `stated`."""
    ome, levels = _ome(stated), {level.split("/")[0] for level in _levels(stated)}
    for name in sorted(set((group / path).children()) - levels):
        if _OWN_IN_GROUP.fullmatch(name):
            continue
        member = f"{path}/{name}".lstrip("/")
        own = zarr_metadata.attributes(group / member) or {}
        is_image = bool(_levels(own)) and _names_image(ome, name)
        yield _Member(member, is_image)
        if not (is_image or _chunk_key(group / member)):
            yield from _members(group, own, member)


def _names_image(ome: Mapping[str, Any], name: str) -> bool:
    """Return whether a well's or a series' metadata lists its child `name` as an image."""
    with contextlib.suppress(LookupError, TypeError):
        return any(str(image["path"]) == name for image in ome["well"]["images"])
    return "bioformats2raw.layout" in ome and name.isdecimal()


def _ome(stated: Mapping[str, Any]) -> Mapping[str, Any]:
    return stated["ome"] if isinstance(stated.get("ome"), dict) else stated


def _levels(stated: Mapping[str, Any]) -> list[str]:
    with contextlib.suppress(LookupError, TypeError):
        pyramids = _ome(stated)["multiscales"]
        return [str(level["path"]) for each in pyramids for level in each["datasets"]]
    return []


def _record(stated: Mapping[str, Any]) -> Mapping[str, Any]:
    record = stated.get(RECORD_ATTRIBUTE)
    if isinstance(record, str):  # an xarray store keeps the record as JSON text
        with contextlib.suppress(ValueError):
            record = json.loads(record)
    return record if isinstance(record, dict) else {}


def _array_of(member: Folder) -> Folder | None:
    """Return the member itself if it is an array, or its first level if it is a pyramid."""
    if _chunk_key(member):
        return member
    levels = _levels(zarr_metadata.attributes(member) or {})
    return member / levels[0] if levels else None


def _digest(member: Folder) -> str | None:
    """Return a digest of a member's attributes and chunk bytes, which copying does not change."""
    if not (array := _array_of(member)):
        return None

    def checksum(key: str) -> int:
        total = zlib.crc32(key.encode())
        with array.opened(key) as file:
            for start in range(0, file.size if file else 0, _DIGESTED_BYTES):
                assert file
                total = zlib.crc32(file.read(start, min(_DIGESTED_BYTES, file.size - start)), total)
        return total

    keys = (entry.key for entry in array.entries() if not _OWN.fullmatch(entry.key))
    chunks = waiting.for_each(functools.partial(retry, checksum), keys, remote=array.is_remote)
    attributes = json.dumps(zarr_metadata.attributes(member), sort_keys=True).encode()
    return f"{sum(chunks) + zlib.crc32(attributes):x}"


def _annotations(member: Folder) -> list[Any]:
    """Return the colours and properties of a label image, which annotation tools add to."""
    stated = _ome(zarr_metadata.attributes(member) or {}).get("image-label")
    return [
        stated.get(key) if isinstance(stated, dict) else None for key in ("colors", "properties")
    ]


def _are_equal(one: Folder, other: Folder | None) -> bool:
    import zarr

    from pipeline.storage.zarr_limits import bounded

    if other is None:
        return False
    with contextlib.suppress(Exception):  # an unreadable array does not count as a copy
        with zarr_metadata.quietly():
            a, b = (
                bounded(zarr.open_array(each.zarr_store(), mode="r"), each) for each in (one, other)
            )
        if a.shape != b.shape:
            return False
        boxes = cells(whole(a.shape), grown(a.chunks, a.shape, _COMPARED_PIXELS))
        has_nan = a.dtype.kind in "fc"
        return all(np.array_equal(a[at], b[at], has_nan) for at in map(slices, boxes))
    return False


def _exists(member: Folder) -> bool:
    with contextlib.suppress(OSError):
        return zarr_metadata.attributes(member) is not None or member.exists()
    return False


def _foreign_file(folder: Folder, chunk_key: re.Pattern[str] | None) -> str | None:
    for key in _keys(folder):
        if chunk_key is None:
            return "it is not a Zarr array"
        if not (_OWN.fullmatch(key) or chunk_key.fullmatch(key)):
            return f"it also holds {key}"
    return None


def _foreign_file_in_group(folder: Folder) -> str | None:
    """Object to any file that is neither group metadata nor part of its outermost array."""
    keys = list(_keys(folder))
    paths = (key.rpartition("/") for key in keys)
    nodes = {
        path: _chunk_key(folder / path) for path, _, name in paths if name in zarr_metadata.OPENING
    }
    for key in keys:
        names = key.split("/")
        around = ("/".join(names[:count]) for count in range(1, len(names)))
        array = next(filter(nodes.get, around), "")
        if chunk_key := nodes.get(array):
            rest = key[len(array) + 1 :]
            is_own = _OWN.fullmatch(rest) or chunk_key.fullmatch(rest)
        else:
            is_own = _OWN_IN_GROUP.fullmatch(names[-1])
        if not is_own:
            return f"it also holds {key}"
    return None


def _keys(folder: Folder) -> Iterator[str]:
    """Yield the keys of all files, links and unreadable folders."""
    if not isinstance(folder, Disk):
        yield from (entry.key for entry in folder.entries())
        return
    for key, found in folder.walk():
        if not (found.is_dir(follow_symlinks=False) and os.access(found, os.R_OK | os.X_OK)):
            yield key


def _chunk_key(folder: Folder) -> re.Pattern[str] | None:
    """Return a pattern for the chunk keys of the array in `folder`, or None if it has no array."""
    for name in ("zarr.json", ".zarray"):
        with contextlib.suppress(TypeError, LookupError, AttributeError):
            stated = zarr_metadata.document(folder, name) or {}
            keys = stated.get("chunk_key_encoding", {})
            prefix = ["c"] if keys.get("name") == "default" else []
            chosen = keys.get("configuration", {}).get("separator")
            separator = chosen or stated.get("dimension_separator") or ("/" if prefix else ".")
            parts = prefix + [r"\d+"] * len(stated["shape"])
            return re.compile(re.escape(separator).join(parts) or "0")
    return None

"""Opens a dataset of an HDF5 file, from its path or from an `h5py.Dataset`."""

import dataclasses
import os
import posixpath
from pathlib import Path
from typing import Any

from pipeline.core.metadata import Metadata
from pipeline.errors import InvalidValueError
from pipeline.formats.attributes import dropping, source_with
from pipeline.formats.entry import Format, Request
from pipeline.formats.hdf5 import bigdataviewer, hdf5_files, hdf5_metadata
from pipeline.formats.hdf5.hdf5_files import Files, Found
from pipeline.formats.hdf5.hdf5_readers import codec_of, dataset_reader
from pipeline.formats.source import Source, refuse_several
from pipeline.storage import Disk
from pipeline.storage.faults import wrap_errors


def read(request: Request) -> Source:
    import h5py

    files = Files(request.place, allow_external=request.allow_external)
    with files.root(files.file) as root, files.find(request.member) as found:
        if isinstance(found.node, h5py.Dataset):
            return _source(files, found, request.member)
        member = posixpath.join(request.member, _only_image(request, found.node))
        with files.find(member) as image:
            source = _source(files, image, member)
        if request.member or not len(root.attrs):
            return source
        return dataclasses.replace(
            source, metadata=dropping(source.metadata, "the file's own attributes")
        )


def _only_image(request: Request, group: Any) -> str:
    """Return the path of the one image in a group, or refuse the group with a list of them."""
    ranks = {path: _rank(group, path, link) for path, link in hdf5_files.links(group)}
    best = max([1, *ranks.values()])
    images = sorted((p for p in ranks if ranks[p] == best), key=lambda p: (p.count("/"), p))
    place = request.place / request.member if request.member else request.place
    if not images:
        raise InvalidValueError(f"The input {place} holds no array of numbers.")
    if len(images) > 1:
        kind = "group" if request.member else "file"
        refuse_several(place, f"an HDF5 {kind} of several arrays", images)
    return images[0]


def _rank(group: Any, path: str, link: Any) -> int:
    """2 if a link may lead to an image, 1 if it leads to a list of numbers, and otherwise 0."""
    import h5py

    if not isinstance(link, h5py.HardLink):
        return 2 * isinstance(link, h5py.ExternalLink)
    node = group[path]
    if not isinstance(node, h5py.Dataset) or node.dtype.kind not in "iufb" or node.is_scale:
        return 0
    if node.is_virtual:
        return 2
    return min(sum(length > 1 for length in node.shape), 2) if node.size else 0


def _source(files: Files, found: Found, member: str) -> Source:
    dataset = found.node
    reader = dataset_reader(files, found, files.file / member.strip("/"))
    metadata, attributes = hdf5_metadata.described(dataset, Metadata("HDF5", codec_of(dataset)))
    metadata, attributes = bigdataviewer.described(files, found, metadata, attributes)
    return source_with(reader, metadata, attributes, is_chunked=bool(dataset.chunks))


def of_dataset(dataset: Any, *, allow_external: bool = False) -> Source:
    """Open the dataset's file again by its path, since the workers cannot share the handle."""
    if not dataset:
        raise InvalidValueError("The h5py dataset's file is closed.")
    file = dataset.file
    if file.driver not in ("sec2", "windows", "stdio") or not dataset.name:
        raise InvalidValueError(
            "The h5py dataset has no path on a disk. Give its path or URL, as in "
            "cells.h5/raw, or its values, as dataset[...]."
        )
    place = Disk(Path(file.filename).absolute())
    now = place.status()
    is_there = now and (
        file.driver != "sec2" or os.path.samestat(now, os.fstat(file.id.get_vfd_handle()))
    )
    if not is_there:
        raise InvalidValueError(f"The h5py dataset's file is no longer at {place}.")
    if file.mode != "r":
        file.flush()
    with wrap_errors(InvalidValueError, "open", place):
        source = FORMAT.open(Request(place, member=dataset.name, allow_external=allow_external))
    return dataclasses.replace(source, name=source.pixels.name)


FORMAT = Format(
    "HDF5",
    hdf5_files.SUFFIXES,
    hdf5_files.is_hdf5,
    read,
    has_members=True,
    extra="hdf5",
    modules=("h5py", "hdf5plugin"),
)

"""Digests of everything that an output takes from its input: pixel files, metadata and members.

This module names no particular sidecar or attribute. It hashes the input's whole `Metadata`, the
metadata that a Zarr output would write, and the files that it would copy. Anything that a format
learns to read or write is therefore covered automatically.

Stored records hold these digests, so a change to how they are made needs a new format version.
"""

import dataclasses
import hashlib
import json
import pickle
import tempfile
import uuid
from collections.abc import Iterable, Mapping
from typing import Any
from xml.etree import ElementTree

import numpy as np

from pipeline.core.geometry import grown, pieces, slices, whole
from pipeline.errors import ReadError
from pipeline.formats import OutputFormat, Source
from pipeline.formats.maps.georeference import Georeference
from pipeline.formats.output_format import Copy, ZarrArray
from pipeline.formats.source import is_instance
from pipeline.formats.tiff.ome_xml import Changes
from pipeline.formats.zarr import ome_zarr_members
from pipeline.formats.zarr.plates import Collection
from pipeline.storage import Disk, Folder, Reader, waiting, zarr_metadata
from pipeline.storage.faults import retry, wrap_errors
from pipeline.storage.listing import Listing, Stamp
from pipeline.storage.places import query_digest
from pipeline.storage.web import Web

# The keys of a fingerprint. Members, such as labels and coordinates, are copied when a job ends.
IMAGE, METADATA, MEMBERS, OTHERS = "image", "metadata", "members", "others"
_HASHED_AT_ONCE = 2**22  # pixels
_SCALARS = str, int, float, type(None)


def stamps(source: Source, listing: Listing | Stamp) -> tuple[str, str]:
    """Return two digests that change if an input file is written, replaced, added or removed.

    The first is the current form. The second is the one that format 1 stored, from sizes and
    modification times alone.
    """
    assert source.reader
    source.reader.check()
    sample = source.reader.fingerprint()[:16]
    return f"{listing.digest:016x}{sample}", f"{listing.as_format_1().digest:016x}{sample}"


def of_output(source: Source, output_format: OutputFormat) -> dict[str, str]:
    """Return the fingerprint of an output whose input was opened from a path."""
    assert source.reader
    spec = output_format.result
    result = [spec.axes, spec.spacing, spec.dtype, spec.nodata, spec.holes, spec.masks]
    documents, members = {}, []
    if isinstance(output_format, ZarrArray):
        with wrap_errors(ReadError, "read", source.reader.name):
            # This stands in for the output, whose pixels must not affect this. It is never made.
            empty = Disk(tempfile.gettempdir()) / uuid.uuid4().hex
            documents = output_format.documents(empty, {})
            arrays = [each.source for each in output_format.derivations(empty)]
            given = [each for each in arrays if each.folder and empty not in each.folder.lineage()]
        members = [(each.description, each.listing().digest) for each in given]
        members += _copied(output_format.copies())
    return {
        IMAGE: _digest(_address(source.reader)),
        METADATA: _hashed([*_plain([result, *_metadata(source)]), _plain_documents(documents)]),
        MEMBERS: _digest(members),
    }


def of_metadata(source: Source) -> str:
    """Return a digest of all that is known about an input, apart from its pixels."""
    address = _address(source.reader) if source.reader and source.reader.folder else None
    return _digest([address, *_metadata(source)])


def of_array(source: Source) -> str | None:
    """Return a digest of a NumPy array and its mask. It is None for any other input."""
    arrays = [each for each in (source.pixels, source.valid) if each is not None]
    if not all(isinstance(each, np.ndarray) for each in arrays):
        return None
    digest = hashlib.sha256(repr([(each.shape, each.dtype) for each in arrays]).encode())
    for each in arrays:
        for part in pieces(whole(each.shape), grown((1,) * each.ndim, each.shape, _HASHED_AT_ONCE)):
            digest.update(np.ascontiguousarray(each[slices(part)]).data)
    return digest.hexdigest()[:32]


def _metadata(source: Source) -> list[Any]:
    metadata = dataclasses.replace(
        source.metadata, notes=(), why_no_spacing=None, record=None, extras={}
    )
    # Only the values of the extras are hashed, since their keys are text for messages. None marks
    # metadata that no output keeps.
    extras = sorted(
        _digest(value) for value in source.metadata.extras.values() if value is not None
    )
    mask = None
    if isinstance(source.valid, Reader):
        source.valid.check()
        mask = source.valid.description
    return [metadata, extras, mask]


def of_collection(collection: Collection, source: Source, first: OutputFormat) -> dict[str, str]:
    """Return the fingerprint of a plate or a series. Each image also has its own."""
    version, own = first.layout.zarr_format, of_output(source, first)
    members = ome_zarr_members.of_collection(collection, version, Changes())
    documents = members.documents | collection.groups[""].documents(version)
    return own | {
        METADATA: _hashed([own[METADATA], _plain_documents(documents)]),
        MEMBERS: _digest(_copied(members.copies())),
    }


def _address(reader: Reader) -> str:
    """Return what file stamps cannot identify: the image within a file, or its URL."""
    assert reader.folder
    place = str(reader.folder)
    if isinstance(reader.folder, Web):  # an ETag is unique only for one URL
        return f"{place}?{query_digest(reader.folder)}"
    file = str(reader.places()[0])
    return place.removeprefix(file) if place.startswith(file) else ""


def _copied(copies: Iterable[Copy]) -> list[Any]:
    def stamp(copy: Copy) -> tuple[str, int | None]:
        with wrap_errors(ReadError, "read", copy.folder, copy.key):
            entry = retry((copy.folder / copy.key).entry)
        return copy.target, entry and Stamp([entry]).digest

    every = sorted(copies, key=lambda copy: copy.target)
    return waiting.for_each(stamp, every, remote=any(copy.folder.is_remote for copy in every))


def _plain_documents(documents: Mapping[str, bytes]) -> list[Any]:
    """The files as `_plain` would give them, with Zarr's metadata parsed."""

    def plain(name: str, data: bytes) -> Any:
        if not name.rpartition("/")[2].startswith((".z", "zarr.json")):
            return _plain(data)
        return None if name == ".zmetadata" else _plain_metadata(data)  # it repeats the others

    return [[name, plain(name, documents[name])] for name in sorted(documents, key=json.dumps)]


@zarr_metadata.remembering
def _plain_metadata(text: bytes) -> Any:
    """The codecs are dropped, since `differences` compares them separately."""
    stated = json.loads(text).items()
    return _plain({k: v for k, v in stated if k not in ("codecs", "consolidated_metadata")})


def _digest(value: object) -> str:
    return _hashed(_plain(value))


def _hashed(plain: object) -> str:
    return hashlib.sha256(json.dumps(plain).encode()).hexdigest()[:16]


def _plain(value: Any) -> Any:
    """Convert a value to JSON data that depends on neither the input's path nor this process."""
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, (list, tuple)):
        return [each if isinstance(each, _SCALARS) else _plain(each) for each in value]
    if isinstance(value, (dict, Mapping)):  # The test for a dict is far quicker.
        pairs = ([_plain(key), _plain(each)] for key, each in value.items())
        return sorted(pairs, key=lambda pair: json.dumps(pair[0]))
    if isinstance(value, Folder):
        return None
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=json.dumps)
    if isinstance(value, ElementTree.Element):
        return ElementTree.tostring(value, encoding="unicode")
    if is_instance(value, "zarr", "Array"):  # its chunks are among the copied members
        return _plain([value.shape, value.attrs.asdict()])
    if isinstance(value, Georeference):
        value = dataclasses.replace(value, crs=value.crs_name)
    if dataclasses.is_dataclass(value):  # a new field changes no digest until it is set
        fields = ((f, _plain(getattr(value, f.name))) for f in dataclasses.fields(value))
        return _plain({f.name: own for f, own in fields if not _is_default(f, own)})
    return _plain(pickle.dumps(value, protocol=5))


def _is_default(field: dataclasses.Field[Any], plain: object) -> bool:
    if field.default_factory is not dataclasses.MISSING:
        return bool(plain == _plain(field.default_factory()))
    return field.default is not dataclasses.MISSING and bool(plain == _plain(field.default))

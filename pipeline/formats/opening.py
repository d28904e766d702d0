"""Open anything that `pl.open` accepts as a `Source`. A file's first bytes decide its format."""

import contextlib
import dataclasses
import functools
import glob
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pipeline.core import dtypes
from pipeline.errors import (
    AccessError,
    InvalidTypeError,
    InvalidValueError,
    NotFoundError,
    PipelineError,
    brief,
)
from pipeline.formats.catalogue import FILE_SUFFIXES, FORMATS
from pipeline.formats.cf import xarrays
from pipeline.formats.entry import START_BYTES, Request
from pipeline.formats.hdf5 import hdf5
from pipeline.formats.planes import stacks
from pipeline.formats.source import (
    Source,
    example_block,
    is_dask,
    is_instance,
    is_xarray,
    refuse_several,
)
from pipeline.formats.zarr import zarr_input, zarr_stores
from pipeline.formats.zarr.plates import Collection
from pipeline.storage import Disk, Folder, Layout, locate, streams, zarr_metadata
from pipeline.storage.faults import is_refusal, retry, wrap_errors
from pipeline.storage.output import RECORD_ATTRIBUTE
from pipeline.storage.places import folder_of
from pipeline.storage.workspaces import RECORD, Workspace
from pipeline.storage.zipped import Zipped

_ZIP_START = b"PK"
_WHAT_IS_READ = f"These formats are read: {', '.join(each.name for each in FORMATS)}."
# The remote files that a path can lead into.
_FILE_SUFFIXES = ".zip", ".ozx", *(s for each in FORMATS if each.has_members for s in each.suffixes)


def open_source(
    source: Any,
    variable: str | None = None,
    options: Mapping[str, Any] | None = None,
    *,
    allow_external: bool = False,
    axes: object = None,
) -> Source:
    """Open an input. `axes` are the user's, which say how a folder's files are to be stacked."""
    if is_instance(source, "zarr", "Group"):
        if (folder := folder_of(source)) is None:
            names = sorted(name for name, _ in source.arrays())
            refuse_several(source.store_path, "a Zarr group", names, "group[name]")
        source = folder
    if isinstance(source, str | os.PathLike | Folder):
        place = locate(source, options=options)
        with wrap_errors(AccessError, "read the input", place):
            request = Request(place.as_input(), variable=variable, allow_external=allow_external)
            opened = dataclasses.replace(_open_place(request, axes), name=str(place))
    else:
        opened = _open_array(source, allow_external)
    if variable is not None and opened.variable is None:
        raise InvalidValueError(
            "variable is for an xarray store or a NetCDF file, which the input is not."
        )
    return dataclasses.replace(opened, allows_external=True) if allow_external else opened


def _open_array(source: Any, allow_external: bool = False) -> Source:
    if is_instance(source, "h5py", "Dataset"):
        return hdf5.of_dataset(source, allow_external=allow_external)
    if is_instance(source, "zarr", "Array"):
        return zarr_input.array_source(source, None)
    if is_xarray(source):
        return xarrays.of_data_array(source, _open_array(source.data))
    is_array = isinstance(source, np.ndarray) or is_dask(source) or dtypes.is_cupy(source)
    if is_array and source.dtype == bool:
        as_bytes = source.astype("uint8") if is_dask(source) else source.view("uint8")
        return _open_array(as_bytes).with_metadata(is_boolean=True)
    if isinstance(source, np.ma.MaskedArray):
        return Source(source.data, valid=~np.ma.getmaskarray(source))
    if is_dask(source):
        import dask.array as da

        if any(np.isnan(length) for length in source.shape):
            raise InvalidValueError(
                "The Dask array's shape is unknown. Call compute_chunk_sizes()."
            )
        layout = Layout(tuple(max(length, 1) for length in source.chunksize))
        if isinstance(example_block(source), np.ma.MaskedArray):
            return Source(da.ma.getdata(source), layout, valid=~da.ma.getmaskarray(source))
        return Source(source, layout)
    if dtypes.is_cupy(source):
        return Source(source)
    if isinstance(source, np.ndarray):
        return Source(np.asarray(source))
    raise InvalidTypeError(
        f"Cannot filter a {type(source).__name__}. "
        "Give a path, or a NumPy, CuPy, Dask, Zarr, h5py or xarray array."
    )


def _open_place(request: Request, axes: object) -> Source:
    place = request.place
    if found := holding_file(place):
        file, member = found
        if not (start := _start(file)).startswith(_ZIP_START):
            return open_file(dataclasses.replace(request, place=file, start=start, member=member))
        with _parsing(file):
            place = _within_zip(file, member)
            request = dataclasses.replace(request, place=place)
            inner, member = holding_file(place) or found
            if inner != file:
                return open_file(dataclasses.replace(request, place=inner, member=member))
    for entry in FORMATS:
        if entry.is_folder and entry.recognises(request):
            return entry.open(request)
    if labels := Collection.of_labels(place):
        return labels.first()
    is_pattern = glob.has_magic(str(place)) and not place.exists()
    files = stacks.planes_like(place) if is_pattern else stacks.planes_in(place, FILE_SUFFIXES)
    if files:
        return stacks.open_stack(place, files, functools.partial(_open_plane, request), axes)
    workspace = Workspace.of(place.resolved())
    if zarr_metadata.document(workspace.folder, RECORD):
        if workspace.is_swapping():
            workspace.find_array()
            raise NotFoundError(
                f"{place} is not finished: a job is copying its result there from "
                f"{workspace.array}. If that job was stopped, the next save to {place} finishes "
                "the copy before anything else."
            )
        raise NotFoundError(f"{place} is not finished. Let its job end, or resume it.")
    if is_pattern:
        raise NotFoundError(f"No file matches the input {place}.")
    if not place.can_list:  # Each refusal was taken for an absent file. This reports its reason.
        retry(place.read, zarr_metadata.OPENING[0], zarr_metadata.MOST_BYTES)
    if not place.resolved().exists():
        raise NotFoundError(f"The input {place} does not exist.")
    raise InvalidValueError(f"The input {place} is not an image, and holds none. {_WHAT_IS_READ}")


def _open_plane(stack: Request, file: Folder) -> Source:
    return open_file(dataclasses.replace(stack, place=file))


def holding_file(place: Folder) -> tuple[Folder, str] | None:
    """Return the file that is or contains `place`, and the path within it, or None."""
    rest: list[str] = []
    for each in place.lineage():
        if _is_file(each, is_last=not rest):
            return each, "/".join(reversed(rest))
        if isinstance(each, Disk) and each.exists():
            break
        rest.append(each.name)
    return None


def _is_file(place: Folder, *, is_last: bool) -> bool:
    if not place.is_remote:
        return bool(retry(place.entry))
    if place.name.lower().endswith(_FILE_SUFFIXES):
        return bool(place.parent.look_for(place.name, lambda name: (place.parent / name).entry()))
    if not is_last or zarr_stores.is_store(place, ignore_errors=True):
        return False
    try:
        return bool(retry(place.entry))
    except Exception as error:  # A server may refuse a request for a folder.
        if place.can_list or not is_refusal(error):
            raise
        return False


def _within_zip(file: Folder, member: str) -> Folder:
    """Locate a member of a zip, whose store may be at its root or in a single top folder."""
    root: Folder = Zipped.of(file)
    names = [name for name in root.children() if name != "__MACOSX"]
    if len(names) == 1 and not zarr_stores.is_store(root) and member.partition("/")[0] != names[0]:
        root /= names[0]
    return root / member


def open_file(request: Request) -> Source:
    file = request.place
    with _parsing(file):
        request = dataclasses.replace(request, start=request.start or _start(file))
        for entry in FORMATS:
            if not entry.is_folder and entry.recognises(request):
                return entry.open(request)
    if not request.start:
        raise InvalidValueError(f"The input {file} is an empty file.")
    named = [each.name for each in FORMATS if file.name.lower().endswith(each.suffixes)]
    doubt = f"It is named like {named[0]}, so it may be damaged or cut short. " if named else ""
    raise InvalidValueError(
        f"The input {file} is not an image in a known format. {doubt}{_WHAT_IS_READ}"
    )


def _start(file: Folder) -> bytes:
    with streams.opened(file) as opened:
        return retry(opened.read, 0, min(opened.size, START_BYTES))


@contextlib.contextmanager
def _parsing(file: Folder) -> Iterator[None]:
    """Convert whatever a parser raises on a damaged file into one of our errors."""
    try:
        yield
    except PipelineError:
        raise
    except Exception as error:
        kind = AccessError if isinstance(error, OSError) and error.errno else InvalidValueError
        raise kind(f"Cannot open {file}: {brief(error)}") from error


def stored_attributes(place: Folder) -> dict[str, Any] | None:
    """Return a finished image's attributes, including any record, or None if there is no image."""
    if retry(place.entry):
        record = None
        with contextlib.suppress(PipelineError):
            record = open_file(Request(place)).metadata.record
        return {RECORD_ATTRIBUTE: record} if record else {}
    stated = zarr_metadata.attributes(place)
    if stated and isinstance(text := stated.get(RECORD_ATTRIBUTE), str):
        with contextlib.suppress(ValueError):
            return stated | {RECORD_ATTRIBUTE: json.loads(text)}
    return stated

"""Warn about a Zarr input that has no chunks. That is valid, but seldom what the user meant."""

import contextlib
import math
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from pipeline.core.geometry import Shape, ceil_div, whole
from pipeline.errors import warn
from pipeline.storage import waiting
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.faults import retry
from pipeline.storage.reader import Reader, Wrapped
from pipeline.storage.zarr_reader import ZarrReader

_MAX_PROBES = 1024  # requests to a store that cannot list its files


def warn_if_empty(reader: Reader | None) -> None:
    """Warn if the input of a job that is about to start is a Zarr array with no chunks."""
    while isinstance(reader, Wrapped):
        reader = reader.inner
    if not isinstance(reader, ZarrReader) or not all(reader.shape):
        return
    if finding := _of_files(reader.files) if reader.files else _of_array(reader.array):
        warn(
            f"{reader.name} {finding}, so its pixels read as the fill value, {reader.fill}. "
            "Unless it is meant to be empty, check that it was written or copied whole."
        )


def _of_files(files: ChunkFiles) -> str | None:
    """Return a phrase such as "has no chunks", or None if it has one or we cannot tell."""

    def exists(index: Shape) -> bool:
        key = files.key(files.cell(int(np.ravel_multi_index(index, files.counts))))
        return bool(files.find(key, lambda name: retry((files.folder / name).exists) or None))

    with contextlib.suppress(Exception):  # reading the pixels will report the error
        if not files.folder.can_list:
            return _probed(files.counts, exists)
        if (files.folder / files.key(whole(files.shape))).entry():
            return None  # one request, where a listing may take many
        if all(files.numbers_of([entry.key])[0] < 0 for entry in files.folder.entries()):
            return "has no chunks"
    return None


def _of_array(array: Any) -> str | None:
    """Like `_of_files`, for an array in a store that only zarr-python can reach."""
    from zarr.core.sync import sync

    def exists(index: Shape) -> bool:
        return bool(sync((array.store_path / array.metadata.encode_chunk_key(index)).exists()))

    with contextlib.suppress(Exception):
        return _probed(tuple(map(ceil_div, array.shape, array.shards or array.chunks)), exists)
    return None


def _probed(counts: Shape, exists: Callable[[Shape], bool]) -> str | None:
    """Look for the first chunk file, and then through a random sample until one is found."""
    if exists((0,) * len(counts)):
        return None
    total = math.prod(counts)
    numbers = random.Random(0).sample(range(total), min(total, _MAX_PROBES))
    indices = [tuple(map(int, np.unravel_index(number, counts))) for number in numbers]
    for start in range(0, len(indices), waiting.AT_ONCE):
        if any(waiting.for_each(exists, indices[start : start + waiting.AT_ONCE], remote=True)):
            return None
    if total > _MAX_PROBES:
        return f"seems to have no chunks (none in a sample of {_MAX_PROBES:,} of {total:,})"
    return "has no chunks"

"""Find out whether a Zarr v2 array's chunks are named like 0.0 or like 0/0.

The metadata may be wrong about this: OME-Zarr 0.2 and zarr-python's old nested stores use slashes
without saying so. Under the wrong names, every chunk would seem absent and read as the fill value.
The metadata is believed if a chunk is found that follows it.
"""

import math
import random
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.core.geometry import ceil_div
from pipeline.storage import waiting
from pipeline.storage.faults import is_transient, retry
from pipeline.storage.folders import Folder

_KEY = re.compile(r"\d+([./])\d+(?:\1\d+)*", re.ASCII)
_OTHER = {".": "/", "/": "."}
_SAMPLE = 128  # chunks that are asked for by name in a remote store
_ROUNDS = slice(1), slice(1, 8), slice(8, _SAMPLE)


def possible(array: Any) -> str:
    """Return the declared separator and then the other, or "" if there can be no doubt."""
    if array.metadata.zarr_format != 2 or array.ndim < 2 or not all(array.shape):
        return ""
    declared: str = array.metadata.dimension_separator
    return declared + _OTHER[declared]


def in_use(array: Any, folder: Folder) -> str:
    """Return the separators to try for each chunk, or "" if the metadata is right.

    There are two only for a very sparse array in a store that cannot list its files.
    """
    if not (both := possible(array)):
        return ""
    counts = tuple(ceil_div(n, max(c, 1)) for n, c in zip(array.shape, array.chunks, strict=True))
    if _has_any(folder, [(0,) * len(counts)], both[0]):
        return ""
    if folder.is_remote:  # Listing a large array takes much longer than this.
        total = min(math.prod(counts), 2**62)
        numbers = [0, *random.Random(0).sample(range(1, total), min(total, _SAMPLE) - 1)]
        sample = np.transpose(np.unravel_index(numbers, counts)).tolist()
        for some in _ROUNDS:
            if some.start and _has_any(folder, sample[some], both[0]):
                return ""
            if not folder.can_list and _has_any(folder, sample[some], both[1]):
                return both[1]
    return retry(_by_listing, folder, *both) if folder.can_list else both


def spellings(key: str, separators: str) -> list[str]:
    """Return the names to try for a chunk. Any other file has only its own."""
    if separators and (found := _KEY.fullmatch(key)):
        return [key.replace(found[1], separator) for separator in separators]
    return [key]


def _has_any(folder: Folder, indices: Sequence[Sequence[int]], separator: str) -> bool:
    def exists(index: Sequence[int]) -> bool:
        try:
            return retry((folder / separator.join(map(str, index))).entry) is not None
        except Exception as error:  # Reading the chunk will report any other error.
            if is_transient(error):
                raise
            return False

    return any(waiting.for_each(exists, indices, remote=folder.is_remote))


def _by_listing(folder: Folder, declared: str, other: str) -> str:
    first = next(filter(None, (_KEY.fullmatch(entry.key) for entry in folder.entries())), None)
    if first is None or first[1] == declared:
        return ""
    follows = _KEY.fullmatch if declared == "." else str.isdecimal
    return "" if any(map(follows, folder.children())) else other

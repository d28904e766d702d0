"""A listing of a Zarr array on a web server, which lists no files: each is asked for by name."""

import itertools
import math
import secrets
import threading
from collections.abc import Iterator

from pipeline.storage import waiting
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.faults import retry
from pipeline.storage.folders import Entry
from pipeline.storage.listing import Listing, Stamp

_AT_ONCE = waiting.AT_ONCE // 2  # the job's own reads may share the threads


class ProbedListing(Listing):
    """It takes one small request for each chunk file that the array has room for."""

    def __init__(self, files: ChunkFiles, stop: threading.Event | None) -> None:
        super().__init__(files, _entries(files, stop), stamped=True)

    def as_format_1(self) -> Stamp:
        """Format 1 knew nothing of the files on a web server."""
        return Stamp(())


def _entries(files: ChunkFiles, stop: threading.Event | None) -> Iterator[Entry]:
    def probe(key: str) -> Entry | None:
        try:
            entry = retry((files.folder / key).entry)
        except (OSError, ValueError):  # reading it will report that
            entry = Entry(key, 0, 0, 0.0)
        # A file with no validator must never look the same twice.
        return entry and entry._replace(key=key, stamp=entry.stamp or secrets.randbits(63))

    keys = (files.key(files.cell(number)) for number in range(math.prod(files.counts)))
    while not (stop and stop.is_set()) and (some := list(itertools.islice(keys, _AT_ONCE))):
        yield from filter(None, waiting.for_each(probe, some, remote=True))

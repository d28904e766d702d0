"""A listing of a Zarr array on a web server, which lists no files: each is asked for by name."""

import itertools
import secrets
import threading
from collections.abc import Iterator, Sequence

from pipeline.core.geometry import Box, cells, folded, round_up, whole
from pipeline.core.regions import Region
from pipeline.storage import waiting
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.finding import numbered
from pipeline.storage.folders import Entry
from pipeline.storage.listing import Listing, Stamp

_AT_ONCE = waiting.AT_ONCE // 2  # the job's own reads may share the threads


class ProbedListing(Listing):
    """It takes one small request for each chunk file that `boxes` touch."""

    def __init__(
        self, files: ChunkFiles, stop: threading.Event | None, boxes: Sequence[Box] | None
    ) -> None:
        super().__init__(files, numbered(files, _entries(files, stop, boxes)), stamped=True)

    def as_format_1(self) -> Stamp:
        """Format 1 knew nothing of the files on a web server."""
        return Stamp(())


def _entries(
    files: ChunkFiles, stop: threading.Event | None, boxes: Sequence[Box] | None
) -> Iterator[Entry]:
    def probe(key: str) -> Entry | None:
        try:
            entry = files.entry(key)
        except (OSError, ValueError):  # reading it will report that
            entry = Entry(key, 0, 0, 0.0)
        # A file with no validator must never look the same twice.
        return entry and entry._replace(key=key, stamp=entry.stamp or secrets.randbits(63))

    wanted = Region()  # in whole files, so that none is asked for twice
    for lap in (lap for box in boxes or [whole(files.shape)] for lap in cells(box, files.shape)):
        spans = zip(folded(lap, files.shape), files.unit, strict=True)
        wanted.add(tuple(range(s.start // n * n, round_up(s.stop, n)) for s, n in spans))
    keys = (files.key(cell) for box in wanted.boxes() for cell in cells(box, files.unit))
    while not (stop and stop.is_set()) and (some := list(itertools.islice(keys, _AT_ONCE))):
        yield from filter(None, waiting.for_each(probe, some, remote=True))

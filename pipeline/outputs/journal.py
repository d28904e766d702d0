"""The journal records which tiles of a job are done, so that another run can do the rest.

A line of the journal covers the tiles that ended since the line before it, and holds digests of the
files that they wrote and read. It counts for as long as those files are as they were.
"""

import contextlib
import itertools
import json
import threading
import time
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from pipeline.backends import Counts
from pipeline.core.geometry import Box
from pipeline.core.regions import Region
from pipeline.diagnostics.meter import TileResult
from pipeline.errors import ReadError, StoreError
from pipeline.outputs import fingerprints
from pipeline.outputs.job_input import JobInput
from pipeline.storage import listing
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.faults import retry, wrap_errors
from pipeline.storage.listing import Listing, Stamp
from pipeline.storage.workspaces import Workspace

Line = dict[str, Any]

# The gap between lines grows with the job's age: they stay few, and a kill costs a small share.
_SHARE_AT_RISK, _LONGEST_GAP = 1e-3, 10.0
_COUNTED = [name for name, zero in Counts._field_defaults.items() if zero == 0]


def stated_counts(counts: Counts) -> dict[str, int]:
    """By name, as the journal and the record hold them."""
    return {name: getattr(counts, name) for name in _COUNTED}


def read_counts(stated: Mapping[str, Any] | list[int]) -> Counts:
    """From a record or a line of the journal. A count that it lacks is 0."""
    if isinstance(stated, list):  # the journal of format 1
        stated = dict(zip(("clipped", "nans"), stated, strict=True))
    return Counts(**{name: stated.get(name, 0) for name in _COUNTED})


def lines(workspace: Workspace) -> Iterator[Line]:
    """The newest first, less any that is torn."""
    for line in workspace.journal():
        check, _, text = line.partition(b" ")
        if check == b"%08x" % zlib.crc32(text):
            yield json.loads(text)


class Journal:
    """Counts the tiles, checks that an input on a path stays the same, and keeps the journal.

    A job that cannot be resumed has no journal.
    """

    def __init__(
        self,
        workspace: Workspace,
        files: ChunkFiles,
        job_input: JobInput,
        why_not_resumable: str | None = None,
    ) -> None:
        self.done, self.counts = Region(), Counts()  # the region is that of earlier runs only
        self.stamp: str | None = None  # the input's
        self.has_work = False  # whether the journal holds any
        self._workspace, self._files, self._job_input = workspace, files, job_input
        source = job_input.source
        self._source = source if source.reader and source.reader.folder else None
        self._has_journal = not why_not_resumable
        self._stamps: tuple[str, ...] = ()  # all that stand for the input as it is
        self._written = 0  # a digest
        self._input: Listing | Stamp | None = None
        self._pending: list[TileResult] = []
        self._stirred, self._ending, self._hurry = (threading.Event() for _ in range(3))
        self._is_in_doubt = False  # whether pending tiles may have read something else
        self._failure: Exception | None = None
        self._clerk = threading.Thread(target=self._keep, name="pipeline-journal", daemon=True)

    def take_up(self, inputs: Listing | Stamp) -> None:
        """Count what earlier runs have done and still holds, and remove what else they wrote."""
        self._input, self.has_work, outputs = inputs, True, self._output_listing()
        for boxes, line in self._standing():
            if (
                all(self.done.missing(box) == [box] for box in boxes)
                and line["wrote"] == f"{outputs.digest_of(boxes):x}"
                and self._has_read(line, boxes, inputs)
            ):
                for box in boxes:
                    self.done.add(box)
                self._count(read_counts(line["counts"]), int(line["wrote"], 16))
        files, others = self._files, outputs.without(self.done.boxes()).numbers.tolist()
        files.folder.remove(files.key(files.cell(number)) for number in others)

    def start(self) -> None:
        if self._source:
            self._clerk.start()

    def add(self, result: TileResult) -> None:
        """For a tile whose files are durable."""
        self._count(result.counts, result.written)
        if self._source:
            self._pending.append(result)
            self._stirred.set()
        if self._failure:
            raise self._failure

    def finish(self) -> int:
        """The number of files, once sure that only the tiles have changed any, in or out."""
        self._end()
        if self._failure:
            raise self._failure
        self._check_read(self._pending)
        outputs = self._output_listing()
        if outputs.digest != self._written:
            raise StoreError(f"Files in {self._files.folder} were changed while the job ran.")
        return len(outputs)

    def check_read(self, results: list[TileResult]) -> None:
        """For a job that has now read all that it will of the input, in these tiles."""
        if self._is_stamped():
            self._check_read(results)

    def note_state(self, line: Line) -> None:
        """Of a checkpoint that is durable."""
        if self._is_stamped():
            self._note(line | {"read": self.stamp})
            self.has_work = self._has_journal

    def states(self) -> list[Line]:
        """The checkpoints that were made from the input as it is, the newest first."""
        noted = lines(self._workspace) if self.has_work and self._is_stamped() else ()
        return [line for line in noted if "state" in line and line["read"] in self._stamps]

    def _is_stamped(self) -> bool:
        """Waits for that, if the input is a path."""
        while self.stamp is None and self._clerk.is_alive():
            time.sleep(0.01)
        if self._failure:
            raise self._failure
        return self.stamp is not None

    def _check_read(self, results: list[TileResult]) -> None:
        if self._source:
            self._check_gaps(results)
        # Probing a web server a second time would cost as much again.
        if self._source and self._source.reader and not self._source.reader.is_probed:
            now = self._job_input.listing()
            self._check_input(now, f"its newest file is {now.newest and now.newest.key}")

    def note_all(self) -> None:
        """After `finish`, for a job that has more to do."""
        if self._source:
            self._note_pending()

    def abandon(self, cause: BaseException) -> None:
        """Note what is not yet noted, if the store lets us."""
        self._end(patience=5)
        if self._source and self.stamp:
            with contextlib.suppress(StoreError):
                if not self._is_in_doubt:
                    self._note_pending()
            with contextlib.suppress(StoreError):
                if isinstance(cause, ReadError):
                    self._note({"unreadable": str(cause)})

    def _end(self, patience: float | None = None) -> None:
        """`patience` is for the listing of a large input."""
        self._ending.set()
        self._stirred.set()
        if self._clerk.is_alive():
            self._clerk.join(patience)
            self._hurry.set()
            self._clerk.join()

    def _keep(self) -> None:
        assert self._source
        started = time.monotonic()
        try:
            if self._input is None:
                self._input = self._job_input.listing(self._hurry)
            if self._hurry.is_set():
                return
            self._stamps = fingerprints.stamps(self._source, self._input)
            self._note({"input": self._stamps[0]})
            self.stamp = self._stamps[0]
            while self._stirred.wait() and not self._ending.is_set():
                self._stirred.clear()
                self._note_pending()
                gap = min((time.monotonic() - started) * _SHARE_AT_RISK, _LONGEST_GAP)
                if self._ending.wait(max(gap, self._workspace.least_gap)):
                    return
        except Exception as error:
            self._failure = error

    def _note_pending(self) -> None:
        if results := self._pending[:]:
            assert self._input is not None
            self._check_gaps(results)
            boxes = Region(result.box for result in results).boxes()
            line = {
                "boxes": [[(span.start, span.stop) for span in box] for box in boxes],
                "wrote": f"{listing.total(result.written for result in results):x}",
                "read": self._read_for(boxes, self._input),
                "counts": stated_counts(Counts.total(result.counts for result in results)),
            }
            self._note(line)
            del self._pending[: len(results)]
            self.has_work = self._has_journal

    def _check_gaps(self, results: list[TileResult]) -> None:
        """A file that is away for a moment reads as the fill value, and leaves no other trace."""
        listed, reader = self._input, self._source and self._source.reader
        if not (isinstance(listed, Listing) and reader and reader.files):
            return
        gaps = Region(gap for result in results for gap in result.gaps).boxes()
        if gaps and listed.digest_of(gaps):
            lost = reader.files.key(reader.files.cell(listed.numbers[listed.touched(gaps)][0]))
            self._check_input(listed.without(gaps), f"{reader.name}/{lost} was missing")

    def _check_input(self, seen: Listing | Stamp, cause: str) -> None:
        """If it differs, no tile that it reaches counts, even if the input is then put back."""
        assert self._input is not None
        if seen.digest != self._input.digest:
            self._is_in_doubt = True
            reached = (
                line["boxes"]
                for boxes, line in self._standing()
                if not self._has_read(line, boxes, seen)
            )
            self._note({"void": list(reached)})
            raise ReadError(f"The input has changed while the job ran: {cause}.")

    def _standing(self) -> Iterator[tuple[list[Box], Line]]:
        """The lines about tiles that no later line has made void."""
        void = set[str]()
        for line in lines(self._workspace):
            void.update(map(str, line.get("void", ())))
            if line.get("boxes") and str(line["boxes"]) not in void:
                yield [tuple(itertools.starmap(range, box)) for box in line["boxes"]], line

    def _note(self, line: Line) -> None:
        if not self._has_journal:
            return
        text = json.dumps(line, separators=(",", ":")).encode()
        with wrap_errors(StoreError, "write in", self._workspace.folder):
            retry(self._workspace.append, b"%08x %s" % (zlib.crc32(text), text))

    def _has_read(self, line: Line, boxes: list[Box], inputs: Listing | Stamp) -> bool:
        """Whether the line's tiles were made from these files. Either format may have noted it."""
        # For a slice, format 1 took the digest of the whole input.
        forms = inputs, inputs.as_format_1(), Stamp.of(inputs).as_format_1()
        return any(line["read"] == self._read_for(boxes, form) for form in forms)

    def _read_for(self, boxes: list[Box], inputs: Listing | Stamp) -> str:
        needed = (each for box in boxes for each in self._job_input.needed(box))
        return f"{inputs.digest_of(needed):x}"

    def _count(self, counts: Counts, written: int) -> None:
        self.counts = Counts.total((self.counts, counts))
        self._written = listing.total((self._written, written))

    def _output_listing(self) -> Listing:
        files = self._files
        with wrap_errors(StoreError, "read", files.folder):
            return retry(lambda: Listing(files, files.folder.entries(), stamped=False))

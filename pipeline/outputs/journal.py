"""The journal records which tiles of a job are done, so that another run can do the rest.

Each line covers the tiles that finished since the previous line, and holds digests of the files
that they wrote and read. A line is valid for as long as those files are unchanged.
"""

import contextlib
import itertools
import json
import threading
import time
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pipeline.backends import Counts
from pipeline.core.geometry import Box
from pipeline.core.regions import Region
from pipeline.diagnostics.meter import TileResult
from pipeline.errors import ReadError, StoreError
from pipeline.outputs.job_input import InputFiles, JobInput
from pipeline.storage import listing
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.faults import retry, wrap_errors
from pipeline.storage.listing import Listing
from pipeline.storage.workspaces import Workspace

Line = dict[str, Any]

# The time between lines grows with the job's age. That keeps the journal short, while a killed job
# loses only a small share of its work.
_SHARE_AT_RISK, _LONGEST_GAP = 1e-3, 10.0
_COUNTED = [name for name, zero in Counts._field_defaults.items() if zero == 0]


def stated_counts(counts: Counts) -> dict[str, int]:
    """Return the counts by name, as the journal and the record store them."""
    return {name: getattr(counts, name) for name in _COUNTED}


def read_counts(stated: Mapping[str, Any] | list[int]) -> Counts:
    """Read the counts from a record or a journal line. A missing count is 0."""
    if isinstance(stated, list):  # the journal of format 1
        stated = dict(zip(("clipped", "nans"), stated, strict=True))
    return Counts(**{name: stated.get(name, 0) for name in _COUNTED})


def lines(workspace: Workspace) -> Iterator[Line]:
    """Yield the journal's lines, newest first, skipping any whose checksum does not match."""
    for line in workspace.journal():
        check, _, text = line.partition(b" ")
        if check == b"%08x" % zlib.crc32(text):
            yield json.loads(text)


class Journal:
    """Keeps the journal, sums the tiles' counts, and checks that the input's files do not change.

    For a job that cannot be resumed, no lines are written. Nor are any for one that `is_whole`, so
    small that it is done again from its start.
    """

    def __init__(
        self,
        workspace: Workspace,
        files: ChunkFiles,
        job_input: JobInput,
        why_not_resumable: str | None = None,
        is_whole: bool = False,
    ) -> None:
        self.is_whole = is_whole
        self.done, self.counts = Region(), Counts()  # `done` covers only earlier runs
        self.stamp: str | None = None  # the digest of the input files
        self.has_work = False  # whether the journal holds work that a later run could reuse
        self._workspace, self._files, self._job_input = workspace, files, job_input
        source = job_input.source
        self._source = source if source.reader and source.reader.folder else None
        self._has_journal = not (why_not_resumable or is_whole)
        self._stamps: tuple[str, ...] = ()  # the input's digest in each record format
        self._written = 0  # the digest of the output files written so far
        self._input: InputFiles | None = None
        self._pending: list[TileResult] = []
        self._wake, self._ending, self._stop_listing = (threading.Event() for _ in range(3))
        self._has_input_changed = False  # whether pending tiles may have read a changed input
        self._failure: Exception | None = None
        self._thread: threading.Thread | None = None

    def take_up(self, inputs: InputFiles) -> None:
        """Reuse the tiles of earlier runs that are still valid, and delete their other files."""
        self._input, self.has_work, outputs = inputs, True, self._output_listing()
        for boxes, line in self._valid_lines():
            if (
                all(self.done.missing(box) == [box] for box in boxes)
                and line["wrote"] == f"{outputs.digest_of(boxes):x}"
                and self._matches_input(line, boxes, inputs)
            ):
                for box in boxes:
                    self.done.add(box)
                self._count(read_counts(line["counts"]), int(line["wrote"], 16))
        self._remove_undone(outputs)

    def discard_tiles(self) -> None:
        """Give up the tiles of earlier runs. No tile of this run may have been added yet."""
        if self.done.boxes():
            self._note({"void": [line["boxes"] for _, line in self._valid_lines()]})
            self.done, self.counts, self._written = Region(), Counts(), 0
            self._remove_undone(self._output_listing())

    def _remove_undone(self, outputs: Listing) -> None:
        files, others = self._files, outputs.without(self.done.boxes()).numbers.tolist()
        files.folder.remove(files.key(files.cell(number)) for number in others)

    def start(self) -> None:
        if self._source and self.is_whole:
            self._list_input()
        elif self._source:
            # Not made in `__init__`: a thread that is never started keeps its target, and with
            # it the job's pixels, in a reference cycle.
            self._thread = threading.Thread(
                target=self._write_lines, name="pipeline-journal", daemon=True
            )
            self._thread.start()

    def add(self, result: TileResult) -> None:
        """Record a finished tile. Its files must already be durably stored."""
        self._count(result.counts, result.written)
        if self._source:
            self._pending.append(result)
            self._wake.set()
        if self._failure:
            raise self._failure

    def finish(self) -> int:
        """Return the number of output files, after checking for outside changes.

        The input must be unchanged, and the output must hold exactly what the tiles wrote.
        """
        self._end()
        if self._failure:
            raise self._failure
        if self.is_whole:
            self._check_read(self._pending)
            outputs = self._output_listing()
        else:
            with ThreadPoolExecutor(1) as pool:  # both listings mostly wait for their stores
                listed = pool.submit(self._output_listing)
                self._check_read(self._pending)
            outputs = listed.result()
        if outputs.digest != self._written:
            raise StoreError(f"Files in {self._files.folder} were changed while the job ran.")
        return len(outputs)

    def check_read(self, results: list[TileResult]) -> None:
        """Check that the input is unchanged, once the tiles in `results` have read it all."""
        if self._wait_for_stamp():
            self._check_read(results)

    def note_state(self, line: Line) -> None:
        """Record a checkpoint. Its files must already be durably stored."""
        if self._wait_for_stamp():
            self._note(line | {"read": self.stamp})
            self.has_work = self._has_journal

    def note_value(self, number: int, value: Any) -> None:
        """Record a statistic, once the input is known to have stayed as it was."""
        if self._has_journal:
            self.check_read([])
            self.note_state({"found": number, "value": value})

    def states(self) -> list[Line]:
        """Return the checkpoints that were made from the current input, newest first."""
        return self._current("state")

    def stored(self) -> list[Line]:
        """Return the images between passes that were made from the current input, newest first."""
        return self._current("stored")

    def values(self) -> dict[int, Any]:
        """Return the statistics that were found in the current input, by their numbers."""
        return {line["found"]: line["value"] for line in self._current("found")}

    def _current(self, kind: str) -> list[Line]:
        noted = lines(self._workspace) if self.has_work and self._wait_for_stamp() else ()
        return [line for line in noted if kind in line and line["read"] in self._stamps]

    def _wait_for_stamp(self) -> bool:
        """Wait for the input's digest. Return False for an input that has no files to hash."""
        while self.stamp is None and self._thread and self._thread.is_alive():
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
            source, files = now.latest
            name = f" of {source.name}" if len(now.listings) > 1 else ""
            self._check_input(now, f"its newest file is {files.newest and files.newest.key}{name}")

    def note_all(self) -> None:
        """Write out the pending tiles after `finish`, for a job that still has work to do."""
        if self._source and self._has_journal:
            self._note_pending()

    def abandon(self, cause: BaseException) -> None:
        """Write out the pending tiles and any read error, unless the store fails too."""
        self._end(timeout=5)
        if self._source and self.stamp:
            with contextlib.suppress(StoreError):
                if not self._has_input_changed:
                    self._note_pending()
            with contextlib.suppress(StoreError):
                if isinstance(cause, ReadError):
                    self._note({"unreadable": str(cause)})

    def _end(self, timeout: float | None = None) -> None:
        """Stop the thread. After `timeout` seconds, cancel its listing of a large input."""
        self._ending.set()
        self._wake.set()
        if self._thread and self._thread.is_alive():
            self._thread.join(timeout)
            self._stop_listing.set()
            self._thread.join()

    def _list_input(self) -> None:
        assert self._source
        if self._input is None:
            self._input = self._job_input.listing(self._stop_listing)
        if not self._stop_listing.is_set():
            self._stamps = self._input.stamps()
            self._note({"input": self._stamps[0]})
            self.stamp = self._stamps[0]

    def _write_lines(self) -> None:
        """In a thread, list the input, and then write a line whenever tiles have finished."""
        started = time.monotonic()
        try:
            self._list_input()
            while self._wake.wait() and not self._ending.is_set():
                self._wake.clear()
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
                "read": f"{self._input.digest_of(boxes):x}",
                "counts": stated_counts(Counts.total(result.counts for result in results)),
            }
            self._note(line)
            del self._pending[: len(results)]
            self.has_work = self._has_journal

    def _check_gaps(self, results: list[TileResult]) -> None:
        """Fail if a tile found a chunk file missing that the input's listing contains.

        A file that is briefly missing is read as the fill value, and leaves no other trace.
        """
        inputs, reader = self._input, self._source and self._source.reader
        listed = inputs and inputs.listings[0]
        if not (inputs and isinstance(listed, Listing) and reader and reader.files):
            return
        gaps = Region(gap for result in results for gap in result.gaps).boxes()
        if gaps and listed.digest_of(gaps):
            lost = reader.files.key(reader.files.cell(listed.numbers[listed.touched(gaps)][0]))
            self._check_input(
                inputs.with_main(listed.without(gaps)), f"{reader.name}/{lost} was missing"
            )

    def _check_input(self, seen: InputFiles, cause: str) -> None:
        """Fail if `seen` differs from the input's first listing.

        The affected tiles are marked as void, so they are redone even if the input is restored.
        """
        assert self._input is not None
        if seen.digest != self._input.digest:
            self._has_input_changed = True
            reached = (
                line["boxes"]
                for boxes, line in self._valid_lines()
                if not self._matches_input(line, boxes, seen)
            )
            self._note({"void": list(reached)})
            raise ReadError(f"The input has changed while the job ran: {cause}.")

    def _valid_lines(self) -> Iterator[tuple[list[Box], Line]]:
        """Yield the boxes and the line of each batch of tiles that no later line has voided."""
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

    def _matches_input(self, line: Line, boxes: list[Box], inputs: InputFiles) -> bool:
        """Return whether the line's tiles were made from these files, in either format."""
        return any(line["read"] == f"{form.digest_of(boxes):x}" for form in inputs.forms())

    def _count(self, counts: Counts, written: int) -> None:
        self.counts = Counts.total((self.counts, counts))
        self._written = listing.total((self._written, written))

    def _output_listing(self) -> Listing:
        files = self._files
        with wrap_errors(StoreError, "read", files.folder):
            return retry(lambda: Listing.of(files, stamped=False))

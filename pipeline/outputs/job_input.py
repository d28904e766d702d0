"""The files that a job reads, and which of them each tile depends on."""

import dataclasses
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from pipeline.core.geometry import Box, whole
from pipeline.formats import Source
from pipeline.graph import Node, Program, origin
from pipeline.graph.evaluate import needs
from pipeline.outputs import fingerprints
from pipeline.storage.listing import Listing, Stamp, total


@dataclass(frozen=True)
class JobInput:
    graph: Node

    @property
    def source(self) -> Source:
        return origin(self.graph).source

    @cached_property
    def nodes(self) -> list[Node]:
        """The main input, and then the others that are files."""
        main, *rest = self.graph.sources
        given = Program.of(self.graph).others.values() if rest else ()
        stored = [read for read in given if read.reader and read.reader.folder]
        return [main, *(node for read in stored for node in rest if node.op is read)]

    def needed(self, box: Box) -> list[list[Box]]:
        """Return for each of `nodes` the boxes that a box of the result is computed from."""
        found = needs(self.graph, box)
        return [found.get(node, []) for node in self.nodes]

    def listing(self, stop: threading.Event | None = None) -> "InputFiles":
        readers = (origin(node).reader for node in self.nodes)
        pairs = zip(readers, self.needed(whole(self.graph.spec.shape)), strict=True)
        return InputFiles(self, tuple(reader.listing(stop, b) for reader, b in pairs if reader))


@dataclass(frozen=True)
class InputFiles:
    """The files of every input, as they were at one time."""

    job_input: JobInput
    listings: tuple[Listing | Stamp, ...]

    @property
    def sources(self) -> list[Source]:
        return [origin(node).source for node in self.job_input.nodes]

    @property
    def digest(self) -> int:
        return _combined(each.digest for each in self.listings)

    @property
    def latest(self) -> tuple[Source, Listing | Stamp]:
        """The input that has the newest file."""
        pairs = zip(self.sources, self.listings, strict=True)
        return max(pairs, key=lambda pair: pair[1].newest.modified if pair[1].newest else 0)

    def stamps(self) -> tuple[str, ...]:
        """Return what `fingerprints.stamps` does, for all the inputs together."""
        main, *others = map(fingerprints.stamps, self.sources, self.listings)
        return tuple(form + "".join(each[0] for each in others) for form in main)

    def digest_of(self, boxes: Iterable[Box]) -> int:
        """Return the digest of the files that these boxes of the result depend on."""
        needed = [self.job_input.needed(box) for box in boxes]
        return _combined(
            listing.digest_of(box for each in needed for box in each[number])
            for number, listing in enumerate(self.listings)
        )

    def with_main(self, listing: Listing | Stamp) -> "InputFiles":
        return dataclasses.replace(self, listings=(listing, *self.listings[1:]))

    def forms(self) -> Iterator["InputFiles"]:
        """Yield these files as each format has digested them. For a slice, format 1 took all."""
        main = self.listings[0]
        return map(self.with_main, (main, main.as_format_1(), Stamp.of(main).as_format_1()))


def _combined(digests: Iterable[int]) -> int:
    """The odd factors tell the inputs apart, and leave the digest of a single one as it is."""
    return total((2 * number + 1) * digest for number, digest in enumerate(digests))

"""The files that a job reads, and which of them each tile depends on."""

import threading
from dataclasses import dataclass

from pipeline.core.geometry import Box, whole
from pipeline.formats import Source
from pipeline.graph import Node, origin
from pipeline.graph.evaluate import demands
from pipeline.storage.listing import Listing, Stamp


@dataclass(frozen=True)
class JobInput:
    graph: Node

    @property
    def source(self) -> Source:
        return origin(self.graph).source

    def needed(self, box: Box) -> list[Box]:
        """Return the boxes of the input that a box of the result is computed from."""
        return demands(self.graph, box).get(self.graph.sources[0], [])

    def listing(self, stop: threading.Event | None = None) -> Listing | Stamp:
        assert self.source.reader
        return self.source.reader.listing(stop, self.needed(whole(self.graph.spec.shape)))

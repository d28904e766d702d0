"""Where an image is kept between the passes of a job."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from pipeline.backends import Counts
from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import Box, Shape, slices
from pipeline.core.spec import ImageSpec
from pipeline.diagnostics.meter import TileResult
from pipeline.errors import TooLargeError
from pipeline.formats import Source
from pipeline.storage import Writer, listing
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.chunk_reader import ChunkReader
from pipeline.storage.reader import Wrapped
from pipeline.util.text import size_text

Histories = list[list[float]]  # for each loop so far, the largest change in each of its sweeps


def empty_result(shape: Shape, dtype: DType) -> Array:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError):
        size = size_text(math.prod(shape) * dtype.itemsize)
        raise TooLargeError(f"The result, of {size}, does not fit in memory. Use save.") from None


@dataclass
class State:
    """An image while its tiles come in. It has either an array or a writer."""

    array: Array | None = None
    writers: tuple[Writer, ...] = ()
    with_gaps: list[TileResult] = field(default_factory=list)  # tiles that found input files absent
    digest: int = 0
    counts: Counts = field(default_factory=Counts)

    def add(self, result: TileResult) -> None:
        self.digest = listing.total((self.digest, result.written))
        self.counts = Counts.total((self.counts, result.counts))
        self.with_gaps += [result] * bool(result.gaps)
        if result.pixels is not None:
            assert self.array is not None
            self.array[slices(result.box)] = result.pixels

    def source(self) -> Source:
        return Source(StateReader(self.writers[0].files) if self.writers else self.array)


class States:
    """Keeps the image between the passes of a loop, here as an array in this process."""

    are_stored = False

    def latest(self) -> tuple[Source, Histories] | None:
        """The state that an earlier run has left."""
        return None

    def new(self, spec: ImageSpec) -> State:
        return State(empty_result(spec.shape, spec.dtype))

    def keep(self, made: State, histories: Sequence[Sequence[float]]) -> Source:
        """Take a complete state in place of all before it."""
        return made.source()


class StateReader(Wrapped):
    """Reads a checkpoint. Its absent chunks are no gaps in the job's input."""

    def __init__(self, files: ChunkFiles) -> None:
        super().__init__(ChunkReader(files))
        self.folder = None

    def read(self, box: Box, out: Array, gaps: list[Box] | None = None) -> int:
        self.inner.read(box, out)
        return 0  # of the input's chunks

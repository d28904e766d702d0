"""The host as the place where a tile is worked on: getting pixels in, through, and out."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from pipeline.backends import Counts, filter_part
from pipeline.core.chain import Chain
from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import Box, Shape, pieces, shape_of, slices, within
from pipeline.diagnostics.meter import DECODED, Meter
from pipeline.execution.helpers import Jobs, finish
from pipeline.plan import Setting
from pipeline.storage import Reader, TileWriter
from pipeline.util.heap import unpooled

Job = Callable[[], None]


@dataclass(frozen=True)
class Host:
    chain: Chain
    setting: Setting
    meter: Meter
    notes_gaps: bool  # whether the job records where the input has no file

    def allocate(self, shape: Shape, dtype: DType) -> Array:
        return unpooled(shape, dtype)

    def read(self, reader: Reader, box: Box, target: Array) -> None:
        with self.meter.stage("read"):
            gaps = self.meter.gaps if self.notes_gaps else None
            self.meter.add(DECODED, reader.read(box, target, gaps))

    def filter(self, block: Array, held: Box, part: Box, jobs: Jobs) -> tuple[Array, Counts]:
        def one(grain: Box, result: Array | None = None) -> tuple[Array, Counts]:
            with self.meter.stage("kernel"):
                values, counts = filter_part(self.chain, block, held, grain, "cpu", count=True)
                if result is None:
                    return values, counts
                result[slices(within(grain, part))] = values
                return None, counts

        grains = list(pieces(part, self.setting.grain))
        if len(grains) == 1:
            return jobs.once(one, part)
        result = unpooled(shape_of(part), self.chain.dtype)
        done = finish([jobs.start(one, grain, result) for grain in grains])
        return result, Counts.total(counts for _, counts in done)

    def to_memory(self, result: Array, target: Array) -> Iterator[Job]:
        yield functools.partial(np.copyto, target, result)

    def to_store(self, result: Array, part: Box, writer: TileWriter) -> Iterator[Job]:
        for piece in pieces(part, self.setting.write_piece):
            yield functools.partial(self.write, piece, result[slices(within(piece, part))], writer)

    def write(self, box: Box, pixels: Array, writer: TileWriter) -> None:
        for cell, chunk in writer.chunks(box, pixels):
            with self.meter.stage("encode"):
                encoded = writer.encode(chunk)
            with self.meter.stage("write"):
                writer.put(cell, encoded)

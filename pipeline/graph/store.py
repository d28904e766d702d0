"""The op that ends a pass. Its input is computed once and kept, and later passes read that."""

from dataclasses import dataclass

from pipeline.backends import Counts, Device
from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box, Shape, slices, whole
from pipeline.core.spec import ImageSpec
from pipeline.graph.node import Op
from pipeline.graph.tabling import Tabling


@dataclass(frozen=True, eq=False)
class Store(Op):
    """Only the planner adds it, and puts a `Read` in its place before a pass is cut into tiles."""

    name: str  # the same in every run of a job, so that a resumed one can find the image
    doing: str  # what the user is told
    shape: Shape
    chunks: Shape | None  # None for an array in the client's memory
    table: Tabling | None = None  # of the summaries that the pass reports beside its pixels

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        return inputs[0]

    def required(self, box: Box) -> tuple[Box, ...]:
        return (whole(self.shape),)

    def underlying(self, box: Box) -> tuple[Box, ...]:
        return (box,)

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        return inputs[0][slices(box)], Counts()

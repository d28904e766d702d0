"""The ops that apply a `Rule`: to a whole image at once, or in two passes.

The first pass finds the pieces in each *cell* of a fixed grid, and is stored. The client joins
them across the seams. The second replaces each piece by what its object becomes.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from pipeline.backends import Counts, Device
from pipeline.backends.objects import seams
from pipeline.backends.objects.kernels import kernels_for
from pipeline.backends.objects.seams import Face, Joined, Links, Seams
from pipeline.backends.objects.space import Space
from pipeline.core.dtypes import Array, DType, namespace
from pipeline.core.geometry import (
    Box,
    Shape,
    ceil_div,
    cell_index,
    cells,
    clipped,
    shape_of,
    size_of,
    slices,
    whole,
    widened,
    within,
)
from pipeline.core.spec import ImageSpec
from pipeline.graph.node import Op
from pipeline.graph.objects.rules import Found, Rule
from pipeline.graph.tabling import Tabling
from pipeline.storage import Reader

PIECE = np.dtype("uint32")
_NONE_JOINED = Joined(np.empty(0, np.int64), np.empty(0, np.int64))
# To finish, a table holds its values four times, and some bytes for each piece and each seam.
_VALUE_COPIES, _BYTES_PER_PIECE, _SEAM_COPIES = 4, 5, 4
_CACHED_BYTES = 2**24


class OnWholeImage(Op):
    """An op whose every pixel can depend on the whole image. The planner replaces it by passes."""

    keeps_grid = takes_samples = False

    def underlying(self, box: Box) -> tuple[Box, ...]:
        return (box,)

    def on_image_of(self, shape: Shape) -> Self:
        """This op for a part of its image, which it then takes for the whole."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Objects(OnWholeImage):
    rule: Rule

    @property
    def block(self) -> Shape:
        return self.rule.space.shape

    def on_image_of(self, shape: Shape) -> "Objects":
        return Objects(self.rule.on_image_of(shape))

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        return ImageSpec.plain(inputs[0].shape, self.rule.dtype, inputs[0].axes)

    def required(self, box: Box) -> tuple[Box, ...]:
        return (whole(self.rule.space.shape),)

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        rule, (everything,) = self.rule, self.required(box)
        result, values, _ = rule.found(rule.space.folded(inputs[0]), everything, everything)
        table = _with_background(rule, rule.results(values, _NONE_JOINED))
        if rule.dtype != PIECE or not np.array_equal(table, np.arange(len(table))):
            result = kernels_for(result).looked_up(namespace(result).asarray(table), result)
        return rule.space.unfolded(result, everything)[slices(box)], Counts()

    def memory(self, box: Box, device: Device) -> int:
        each = self.rule.bytes_per_pixel + self.rule.dtype.itemsize
        return size_of(self.required(box)[0]) * each


def _with_background(rule: Rule, results: Array) -> Array:
    return np.insert(results, 0, rule.background)


class CellSummary(NamedTuple):
    box: Box
    values: Array
    faces: list[Face]
    links: Links | None

    @classmethod
    def of(cls, found: Found, cell: Box, space: Space, connectivity: int) -> "CellSummary":
        faces = list(seams.faces(found.pieces, cell, space)) if connectivity else []
        return cls(cell, found.values, faces, found.links)


@dataclass(frozen=True, eq=False)
class Pieces(Op):
    """The first pass. Each cell numbers its pieces from 1, and reports a summary of them."""

    rule: Rule
    cell: Shape
    axes: str

    takes_samples = False

    @property
    def block(self) -> Shape:
        return self.cell

    @property
    def halo(self) -> Mapping[str, int]:
        return dict(zip(self.axes, self.rule.halo, strict=True))

    @property
    def table(self) -> Tabling:
        rule = self.rule
        new = functools.partial(PieceTable, rule.space, rule.connectivity, self.cell, rule.results)
        return Tabling(new, size_of(whole(rule.space.shape)))

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        return ImageSpec.plain(inputs[0].shape, PIECE, self.axes)

    def required(self, box: Box) -> tuple[Box, ...]:
        return (clipped(widened(box, self.rule.halo), self.rule.space.shape),)

    def underlying(self, box: Box) -> tuple[Box, ...]:
        return (box,)

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        rule, space, summaries = self.rule, self.rule.space, []

        def pieces_in(cell: Box) -> Array:
            (held,) = self.required(cell)
            block = space.folded(inputs[0][slices(within(held, self.required(box)[0]))])
            found = rule.found(block, held, cell)
            summaries.append(CellSummary.of(found, cell, space, rule.connectivity))
            return space.unfolded(found.pieces, cell)

        result = _by_cell(pieces_in, box, self.cell, PIECE)
        return result, Counts(summaries=tuple(summaries))

    def memory(self, box: Box, device: Device) -> int:
        sides = zip(shape_of(box), self.cell, self.rule.halo, self.rule.space.shape, strict=True)
        held = size_of(whole(tuple(min(min(n, own) + 2 * h, most) for n, own, h, most in sides)))
        return size_of(box) * PIECE.itemsize + held * self.rule.bytes_per_pixel


def _by_cell(function: Callable[[Box], Array], box: Box, cell: Shape, dtype: DType) -> Array:
    result = None
    for part in cells(box, cell):
        pixels = function(part)
        if part == box:
            return pixels
        if result is None:
            result = namespace(pixels).empty(shape_of(box), dtype)
        result[slices(within(part, box))] = pixels
    return result


@dataclass(frozen=True, eq=False)
class Results:
    """What the pieces of each cell become."""

    cell: Shape
    spans: Array  # for each cell of the grid, the start and the stop of its pieces in `values`
    values: Any  # a NumPy array, or a `Reader` of one

    def of(self, cell: Shape) -> Array:
        span = range(*self.spans[cell])
        if not isinstance(self.values, Reader):
            return self.values[span.start : span.stop]
        values = np.empty(len(span), self.values.dtype)
        if span:
            self.values.read((span,), values)
        return values


class PieceTable:
    """Collects the summaries of all cells. `results` is as `Rule.results`."""

    def __init__(
        self, space: Space, connectivity: int, cell: Shape, results: Callable[[Array, Joined], Any]
    ) -> None:
        self._seams, self._cell, self._results = Seams(space, connectivity), cell, results
        self._spans = np.zeros((*map(ceil_div, space.shape, cell), 2), np.int64)
        self._values: list[Array] = []
        self.rows = 0

    @property
    def peak_bytes(self) -> int:
        each = _VALUE_COPIES * self._values[0].itemsize + _BYTES_PER_PIECE if self._values else 0
        return int(self.rows * each + _SEAM_COPIES * self._seams.nbytes)

    def add(self, summary: CellSummary) -> None:
        first, self.rows = self.rows, self.rows + len(summary.values)
        self._spans[cell_index(summary.box, self._cell)] = first, self.rows
        self._values.append(summary.values)
        self._seams.add(summary.faces, summary.links, first)

    def shrink(self) -> None:
        self._seams.pair_links()

    def finish(self) -> Results:
        joined, values, self._values = self._seams.joined(), np.concatenate(self._values), []
        return Results(self._cell, self._spans, self._results(values, joined))


@dataclass(frozen=True, eq=False)
class Renumber(Op):
    """The second pass. It is pointwise, so any box will do."""

    rule: Rule
    chunks: Shape  # of the pieces. A thinner box would cross many cells.
    results: Results | None = None
    _tables: dict[Shape, Array] = field(default_factory=dict, init=False)

    takes_samples = False

    @property
    def block(self) -> Shape:
        return self.chunks

    def with_value(self, value: Any) -> "Renumber":
        return dataclasses.replace(self, results=value)

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        return Objects(self.rule).infer(*inputs)

    def required(self, box: Box) -> tuple[Box, ...]:
        return (box,)

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        (pieces,), results = inputs, self.results
        assert results

        def renumbered(part: Box) -> Array:
            table = namespace(pieces).asarray(self._table(results, cell_index(part, results.cell)))
            return kernels_for(pieces).looked_up(table, pieces[slices(within(part, box))])

        return _by_cell(renumbered, box, results.cell, self.rule.dtype), Counts()

    def _table(self, results: Results, cell: Shape) -> Array:
        """Several boxes lie in each cell, so recent tables are kept."""
        if (table := self._tables.get(cell)) is None:
            if sum(each.nbytes for each in list(self._tables.values())) > _CACHED_BYTES:
                self._tables.clear()
            table = self._tables[cell] = _with_background(self.rule, results.of(cell))
        return table

    def memory(self, box: Box, device: Device) -> int:
        return size_of(box) * (PIECE.itemsize + 2 * self.rule.dtype.itemsize)

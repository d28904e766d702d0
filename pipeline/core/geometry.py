"""Shapes, boxes and grids of tiles."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

T = TypeVar("T")
Shape = tuple[int, ...]
Box = tuple[range, ...]

# The squared distance from an ellipsoid's centre, in radii, up to which a pixel is inside. One on
# the surface is, even if dividing a length by the spacing has rounded it out.
SURFACE = 1 + 1e-11


def whole(shape: Shape) -> Box:
    return tuple(range(length) for length in shape)


def shape_of(box: Box) -> Shape:
    return tuple(len(span) for span in box)


def size_of(box: Box) -> int:
    return math.prod(map(len, box))


def contains(outer: Box, box: Box) -> bool:
    return all(a.start <= b.start and b.stop <= a.stop for a, b in zip(outer, box, strict=True))


def hull(one: Box, other: Box) -> Box:
    """The smallest box that contains both."""
    pairs = zip(one, other, strict=True)
    return tuple(range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in pairs)


def widened(box: Box, by: Sequence[int]) -> Box:
    return tuple(range(s.start - step, s.stop + step) for s, step in zip(box, by, strict=True))


def clipped(box: Box, shape: Shape) -> Box:
    """The part of `box` that lies within an image of this shape."""
    return tuple(range(max(s.start, 0), min(s.stop, n)) for s, n in zip(box, shape, strict=True))


def moved(box: Box, by: Sequence[int]) -> Box:
    return tuple(range(s.start + step, s.stop + step) for s, step in zip(box, by, strict=True))


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in box)


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


def cut(length: int, step: int) -> Shape:
    """Return the lengths of the pieces when `length` is cut every `step`."""
    full, rest = divmod(length, step)
    return (step,) * full + ((rest,) if rest or not full else ())


def merge_thin(lengths: Sequence[int], least: int) -> Shape:
    """Join neighbours until each piece is at least `least` long, or only one is left."""
    merged: list[int] = []
    pending = 0
    for length in lengths:
        pending += length
        if pending >= max(least, 1):
            merged.append(pending)
            pending = 0
    if not merged:
        return (pending,)
    merged[-1] += pending
    return tuple(merged)


def _as_slice(span: range) -> slice:
    stop = span.stop if span.stop >= 0 else None
    return slice(span.start, stop, None if span.step == 1 else span.step)


@dataclass(frozen=True)
class Selection:
    """A NumPy index made of integers and slices."""

    box: Box
    kept: tuple[int, ...]  # the axes that stay; the box is one pixel long along the others

    @property
    def index(self) -> tuple[int | slice, ...]:
        return tuple(
            _as_slice(span) if axis in self.kept else span.start
            for axis, span in enumerate(self.box)
        )

    @property
    def shape(self) -> Shape:
        return self.of_axes(shape_of(self.box))

    def of_axes(self, items: Sequence[T]) -> tuple[T, ...]:
        """Return the items, given one per axis, that belong to the kept axes."""
        return tuple(items[axis] for axis in self.kept)

    def uncropped(self, box: Box) -> Box:
        """Convert a box within the selection to the coordinates of the whole image."""
        spans = list(self.box)
        for axis, part in zip(self.kept, slices(box), strict=True):
            spans[axis] = spans[axis][part]
        return tuple(spans)

    def then(self, other: "Selection") -> "Selection":
        """The selection that has the same result as this one followed by `other`."""
        return Selection(self.uncropped(other.box), other.of_axes(self.kept))


@dataclass(frozen=True)
class Grid:
    """An image cut into tiles: for each axis, the tiles' lengths, as in Dask's `chunks`."""

    lengths: tuple[Shape, ...]

    @property
    def counts(self) -> Shape:
        return tuple(len(lengths) for lengths in self.lengths)

    @property
    def size(self) -> int:
        return math.prod(self.counts)

    @property
    def largest(self) -> Shape:
        return tuple(max(lengths) for lengths in self.lengths)

    @cached_property
    def _edges(self) -> tuple[Shape, ...]:
        return tuple((0, *itertools.accumulate(lengths)) for lengths in self.lengths)

    def box(self, index: Sequence[int]) -> Box:
        return tuple(range(e[i], e[i + 1]) for e, i in zip(self._edges, index, strict=True))

    def indices(self) -> Iterator[Shape]:
        return itertools.product(*whole(self.counts))


def pieces(box: Box, shape: Sequence[int]) -> Iterator[Box]:
    """Split `box` into boxes no larger than `shape`, starting from its own corner."""
    spans = (
        [span[start : start + step] for start in range(0, len(span), step)]
        for span, step in zip(box, shape, strict=True)
    )
    return itertools.product(*spans)


def cells(box: Box, shape: Sequence[int]) -> Iterator[Box]:
    """Split `box` along a grid of cells of `shape` that starts at the image's origin."""
    return itertools.product(*map(cut_at_multiples, box, shape))


def cut_at_multiples(span: range, step: int) -> list[range]:
    if not span:
        return []
    edges = [span.start, *range((span.start // step + 1) * step, span.stop, step), span.stop]
    return [range(*pair) for pair in itertools.pairwise(edges)]


def cell_index(cell: Box, shape: Sequence[int]) -> Shape:
    return tuple(span.start // step for span, step in zip(cell, shape, strict=True))


def cell_indices(box: Box, shape: Sequence[int]) -> Box:
    """The indices of the cells that `box` touches, in a grid of cells of `shape`."""
    spans = zip(box, shape, strict=True)
    return tuple(range(span.start // step, ceil_div(span.stop, step)) for span, step in spans)


def folded(cell: Box, shape: Shape) -> Box:
    """Shift `cell` by multiples of `shape`, so that it starts within `shape`."""
    return tuple(
        range(span.start % step, span.start % step + len(span))
        for span, step in zip(cell, shape, strict=True)
    )


def box_text(box: Box) -> str:
    return f"[{', '.join(f'{span.start}:{span.stop}' for span in box)}]"


def grown(unit: Sequence[int], shape: Shape, size: int) -> Shape:
    """Return a multiple of `unit` of about `size` elements, filling `shape`'s last axes first."""
    piece = list(unit)
    for axis in reversed(range(len(shape))):
        most = max(ceil_div(shape[axis], unit[axis]), 1)
        fitting = max(size // math.prod(map(min, piece, (max(n, 1) for n in shape))), 1)
        # so that the pieces are of similar size
        piece[axis] *= ceil_div(most, ceil_div(most, fitting))
        if piece[axis] < shape[axis]:
            break
    return tuple(piece)


def cell_groups(box: Box, cell: Shape, most: int) -> Iterator[Box]:
    """Cut `box` between cells, into parts that touch up to `most` cells each, in C order."""
    counts = grown((1,) * len(box), shape_of(cell_indices(box, cell)), most)
    return cells(box, tuple(count * length for count, length in zip(counts, cell, strict=True)))


def within(box: Box, outer: Box) -> Box:
    """Return `box` relative to the corner of `outer`."""
    return tuple(
        range(span.start - base.start, span.stop - base.start)
        for span, base in zip(box, outer, strict=True)
    )


def with_edges_outside(box: Box, held: Box, shape: Shape, axes: Sequence[bool]) -> tuple[Box, Box]:
    """Roll a block with a periodic halo so that the image's edges are at its ends along `axes`.

    `held` is `box` with that halo. The rolled block acts as an image with the true edges, and lacks
    only the pixels beyond the halo. Return it as a box within the periodic repeats of `held`, and
    the position of `box` in it.
    """
    turned, inner = list(whole(shape_of(held))), list(within(box, held))
    for axis in itertools.compress(range(len(box)), axes):
        span, outer, length = box[axis], held[axis], shape[axis]
        start = span.start // length * length - outer.start
        if start >= 0 and start + length <= len(outer):
            turned[axis] = range(start, start + length)
        elif start > 0 or start + length < len(outer):
            start += length * (start <= 0)
            turned[axis] = range(start, start + len(outer))
        first = (inner[axis].start - turned[axis].start) % len(outer)
        inner[axis] = range(first, first + len(span))
    return tuple(turned), tuple(inner)


def piece_shape(shape: Shape, least: Sequence[int], size: int) -> Shape:
    """Shorten the first axes of `shape`, none below `least`, to about `size` elements."""
    piece = list(shape)
    for axis, length in enumerate(shape):
        others = math.prod(piece) // length
        wanted = max(size // others, least[axis], 1)
        piece[axis] = ceil_div(length, max(length // wanted, 1))
    return tuple(piece)

"""Which pieces of objects belong together, given what each block reports of its borders.

A *piece* is the part of an object that one block has found. A *seam* is a plane between blocks.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.backends.objects.space import Space, flat_indices
from pipeline.core.dtypes import Array, on_host
from pipeline.core.geometry import Box, shape_of

_LEAST_LINKS = 2**20  # that are collected before those with equal keys are paired


class Face(NamedTuple):
    """The pieces on one side of a block, as runs of pixels in the seam's plane."""

    seam: tuple[int, int]  # an axis in the kernels' order, and the position just after the seam
    is_after: bool
    area: int
    starts: Array  # flat indices in the plane, which has a gap after each row
    lengths: Array
    pieces: Array


class Links(NamedTuple):
    """Two blocks report each key, and their two pieces belong together."""

    keys: Array
    pieces: Array


def _plane_strides(space: Space, axis: int) -> list[int]:
    lengths = [n + 1 for at, n in enumerate(space.ordered(space.shape)) if at != axis]
    return [math.prod(lengths[at + 1 :]) for at in range(len(lengths))]


def faces(pieces: Array, box: Box, space: Space) -> Iterator[Face]:
    """Yield the faces of a folded block that do not lie on the image's edge."""
    box, shape = space.ordered(box), space.ordered(space.shape)
    pieces = pieces.reshape(shape_of(box))
    for axis in range(len(space.others), len(box)):
        span, rest = box[axis], (*box[:axis], *box[axis + 1 :])
        for position, index in ((span.start, 0), (span.stop, -1)):
            if 0 < position < shape[axis]:
                plane = np.atleast_1d(on_host(pieces[*(slice(None),) * axis, index, ...]))
                starts, lengths, ids = _runs(plane.reshape(-1, plane.shape[-1]))
                starts = flat_indices(starts, rest, _plane_strides(space, axis))
                yield Face((axis, position), index == 0, plane.size, starts, lengths, ids)


def _runs(rows: Array) -> tuple[Array, Array, Array]:
    is_start = np.ones(rows.shape, bool)
    np.not_equal(rows[:, 1:], rows[:, :-1], out=is_start[:, 1:])
    starts = np.flatnonzero(is_start)
    lengths, ids = np.diff(starts, append=rows.size), rows.reshape(-1)[starts]
    kept = np.flatnonzero(ids)
    return starts[kept], lengths[kept].astype(np.int32), ids[kept]


class Seams:
    """Collects the faces and links of blocks, in any order.

    A seam's faces are compared, and then dropped, as soon as they cover both of its sides. That
    also finds the contacts across the blocks' edges and corners.
    """

    def __init__(self, space: Space, connectivity: int) -> None:
        self._space, self._connectivity = space, connectivity
        self._open: defaultdict[tuple[int, int], list[tuple[Face, int]]] = defaultdict(list)
        self._areas: defaultdict[tuple[int, int], int] = defaultdict(int)
        self._links: list[Links] = []
        self._link_count, self._most_links = 0, _LEAST_LINKS
        self._pairs = [np.empty((2, 0), np.int64)]
        self.nbytes = 0

    def add(self, faces: Sequence[Face], links: Links | None, first: int) -> None:
        """`first` is the index that the block's piece 1 has among the pieces of all blocks."""
        shape = self._space.ordered(self._space.shape)
        for face in faces:
            self._open[face.seam].append((face, first - 1))
            self._areas[face.seam] += face.area
            self.nbytes += _nbytes(face)
            if self._areas[face.seam] * shape[face.seam[0]] == 2 * math.prod(shape):
                self._close(face.seam)
        if links:
            self._add_links(Links(links.keys, links.pieces.astype(np.int64) + (first - 1)))
            if self._link_count > self._most_links:
                self.pair_links()

    def joined(self) -> "Joined":
        from scipy.sparse import coo_array, csgraph

        for seam in list(self._open):
            self._close(seam)
        self.pair_links()
        assert not self._link_count, "a block has reported a link that its neighbour has not"
        members, ends = np.unique(np.concatenate(self._pairs, axis=1), return_inverse=True)
        if not len(members):
            return Joined(members, members)
        edges = np.ones(ends.size // 2, bool), tuple(ends.reshape(2, -1))
        graph = coo_array(edges, (len(members),) * 2)
        return Joined(members, csgraph.connected_components(graph, directed=False)[1])

    def _close(self, seam: tuple[int, int]) -> None:
        every = self._open.pop(seam)
        self.nbytes -= sum(_nbytes(face) for face, _ in every)
        sides = [[each for each in every if each[0].is_after == side] for side in (False, True)]
        (starts, stops, pieces), (other_starts, other_stops, others) = map(_sorted_runs, sides)
        for shift in self._shifts(seam[0]):
            firsts = np.searchsorted(other_stops, starts + shift, "right")
            counts = np.searchsorted(other_starts, stops + shift, "left") - firsts
            met = np.repeat(firsts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
            self._add_pairs(np.repeat(pieces, counts), others[met])

    def _shifts(self, axis: int) -> Iterator[int]:
        """The offsets within a seam's plane at which a pixel has neighbours on the other side."""
        strides = _plane_strides(self._space, axis)[len(self._space.others) :]
        for steps in itertools.product((-1, 0, 1), repeat=len(strides)):
            if np.count_nonzero(steps) < self._connectivity:
                yield sum(step * stride for step, stride in zip(steps, strides, strict=True))

    def _add_links(self, links: Links) -> None:
        self._links.append(links)
        self._link_count += len(links.keys)
        self.nbytes += links.keys.nbytes + links.pieces.nbytes

    def pair_links(self) -> None:
        """Replace the links that both blocks have reported by pairs of pieces, which are fewer."""
        if not self._links:
            return
        keys, pieces = map(np.concatenate, zip(*self._links, strict=True))
        self.nbytes -= keys.nbytes + pieces.nbytes
        self._links, self._link_count, order = [], 0, np.argsort(keys, kind="stable")
        keys, pieces = keys[order], pieces[order]
        paired, is_left = np.flatnonzero(keys[1:] == keys[:-1]), np.ones(len(keys), bool)
        is_left[paired] = is_left[paired + 1] = False
        self._add_pairs(pieces[paired], pieces[paired + 1])
        self._add_links(Links(keys[is_left], pieces[is_left]))
        self._most_links = 2 * self._link_count + _LEAST_LINKS

    def _add_pairs(self, ones: Array, others: Array) -> None:
        """Two pieces meet in many places, and are noted once."""
        pairs = np.stack([ones, others])[:, np.lexsort((others, ones))]
        self._pairs.append(pairs[:, np.diff(pairs, prepend=-1).any(axis=0)])
        self.nbytes += self._pairs[-1].nbytes


def _nbytes(face: Face) -> int:
    return int(face.starts.nbytes + face.lengths.nbytes + face.pieces.nbytes)


def _sorted_runs(side: list[tuple[Face, int]]) -> tuple[Array, Array, Array]:
    """The starts, the stops and the pieces of all the runs on one side of a seam."""
    starts = np.concatenate([face.starts for face, _ in side])
    lengths = np.concatenate([face.lengths for face, _ in side])
    pieces = np.concatenate([face.pieces.astype(np.int64) + shift for face, shift in side])
    order = np.argsort(starts, kind="stable")
    return starts[order], (starts + lengths)[order], pieces[order]


class Joined(NamedTuple):
    """The pieces that are joined to others, and for each of them a number for its object."""

    members: Array
    objects: Array

    def combine(self, ufunc: np.ufunc, values: Array) -> None:
        """`values` has one for each piece. Give each piece that of its whole object."""
        if len(self.members):
            order = np.argsort(self.objects, kind="stable")
            starts = np.flatnonzero(np.diff(self.objects[order], prepend=-1))
            values[self.members] = ufunc.reduceat(values[self.members[order]], starts)[self.objects]

"""A worker's side of resident tiles: keeping them, giving faces of them, and sweeping them."""

import bisect
import contextlib
import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.clusters import gpus
from pipeline.core.chain import Chain
from pipeline.core.dtypes import Array, namespace
from pipeline.core.geometry import Box, Grid, cells, folded, shape_of, slices, within
from pipeline.errors import RunError
from pipeline.execution.work import TileResult, Work
from pipeline.storage import Writer


class Move(NamedTuple):
    """`source`, within the tile `giver`, is `target` within the tile `taker` with its halo."""

    giver: Box
    source: Box
    taker: Box
    target: Box


Moves = Mapping[tuple[str, str], Sequence[Move]]  # by the workers that give and take


def moves(chain: Chain, grid: Grid, owners: Mapping[Box, str]) -> Moves:
    found = defaultdict(list)
    edges = [(0, *itertools.accumulate(lengths)) for lengths in grid.lengths]
    for taker, name in owners.items():
        held = chain.around(taker)
        for lap in cells(held, chain.shape):
            inside, target = folded(lap, chain.shape), within(lap, held)
            touched = (
                range(bisect.bisect(each, span.start) - 1, bisect.bisect_left(each, span.stop))
                for each, span in zip(edges, inside, strict=True)
            )
            for giver in map(grid.box, itertools.product(*touched)):
                pairs = zip(giver, inside, strict=True)
                common = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
                own = tuple(
                    t[s] for t, s in zip(target, slices(within(common, inside)), strict=True)
                )
                found[owners[giver], name].append(Move(giver, within(common, giver), taker, own))
    return dict(found)


class EmptyError(RunError):
    """Dask has made a shelf again: its worker came back at its old address, or spilled it."""


class Shelf:
    """The tiles after each number of sweeps that may still be needed, so a task can run twice."""

    def __init__(self, name: str, moves: Moves) -> None:
        self.name, self.moves = name, moves
        self.rounds: dict[int, dict[Box, Array]] = {0: {}}

    def tiles(self, at: int) -> dict[Box, Array]:
        if not (tiles := self.rounds.get(at)):
            raise EmptyError(
                f"Worker {self.name} no longer has its tiles. If it ran short, lower --memory."
            )
        return tiles

    def __reduce__(self) -> tuple[Any, ...]:
        """Dask copies it when its worker retires, or spills it. The tiles do not go along."""
        return Shelf, (self.name, {})


@contextlib.contextmanager
def _on_device(work: Work) -> Iterator[Any]:
    """Gives NumPy or CuPy. What is queued within is done when it ends."""
    if work.device == "cpu":
        yield np
        return
    import cupy

    from pipeline.backends.cuda import transfer

    with transfer.kernels(gpus.current()):
        yield cupy


def load(work: Work, box: Box, pixels: Array | None, shelf: Shelf) -> None:
    with _on_device(work) as xp:
        shelf.rounds[0][box] = (
            work.read(box) if pixels is None else xp.ascontiguousarray(xp.asarray(pixels))
        )


def faces(work: Work, at: int, taker: str, shelf: Shelf) -> Array:
    """As one array. Dask sends a CuPy array from GPU to GPU if its protocol can."""
    tiles = shelf.tiles(at)
    with _on_device(work) as xp:
        moves = shelf.moves[shelf.name, taker]
        return xp.concatenate([tiles[move.giver][slices(move.source)].ravel() for move in moves])


def sweep(
    work: Work, at: int, count: int, senders: Sequence[str], shelf: Shelf, *bundles: Array
) -> list[TileResult]:
    tiles, parts, after, receipts = shelf.tiles(at), defaultdict(list), {}, []
    shelf.rounds = {at: tiles}
    for move in shelf.moves[shelf.name, shelf.name]:
        parts[move.taker].append((move.target, tiles[move.giver][slices(move.source)]))
    with _on_device(work) as xp:
        for sender, bundle in zip(senders, map(xp.asarray, bundles), strict=True):
            for move in shelf.moves[sender, shelf.name]:
                size = math.prod(shape := shape_of(move.target))
                parts[move.taker].append((move.target, bundle[:size].reshape(shape)))
                bundle = bundle[size:]
        work = dataclasses.replace(work, chain=work.chain.of_sweeps(count))
        for box, block in tiles.items():
            if (held := work.chain.around(box)) != box:
                block = namespace(block).empty(shape_of(held), block.dtype)
                for target, pixels in parts[box]:
                    block[slices(target)] = pixels
            after[box], receipt = work.filter_and_keep(box, block)
            receipts.append(receipt)
    shelf.rounds[at + count] = after
    return receipts


def unload(work: Work, at: int, writer: Writer | None, box: Box, shelf: Shelf) -> TileResult:
    """To the writer, or else back to the client."""
    copying = dataclasses.replace(work, chain=work.chain.unchanged(), reader=None, writer=writer)
    return copying.filter(box, shelf.tiles(at)[box])

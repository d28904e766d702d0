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
from pipeline.core.dtypes import Array, namespace
from pipeline.core.geometry import Box, Grid, cells, folded, shape_of, slices, within
from pipeline.diagnostics.meter import TileResult
from pipeline.errors import RunError
from pipeline.execution.work import Work
from pipeline.graph import Node
from pipeline.graph.evaluate import Block


class Move(NamedTuple):
    """`source`, within the tile `giver`, is `target` within the tile `taker` with its halo."""

    giver: Box
    source: Box
    taker: Box
    target: Box


Moves = Mapping[tuple[str, str], Sequence[Move]]  # by the workers that give and take


def moves(root: Node, grid: Grid, owners: Mapping[Box, str]) -> Moves:
    found, shape = defaultdict(list), root.spec.shape
    edges = [(0, *itertools.accumulate(lengths)) for lengths in grid.lengths]
    for taker, name in owners.items():
        held = root.op.required(taker)[-1]
        for lap in cells(held, shape):
            inside, target = folded(lap, shape), within(lap, held)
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
    """The tiles are gone, because their worker came back at its old address or spilled them."""


class ResidentTiles:
    """One worker's tiles. Those from before a round are kept too, so that a task can run twice."""

    def __init__(self, name: str, moves: Moves) -> None:
        self.name, self.moves = name, moves
        self.rounds: dict[int, dict[Box, Array]] = {0: {}}
        self.fixed: dict[Box, list[Block]] = {}  # for each tile, the inputs that no round changes

    def tiles(self, at: int) -> dict[Box, Array]:
        if not (tiles := self.rounds.get(at)):
            raise EmptyError(
                f"Worker {self.name} no longer has its tiles. If it ran short, lower --memory."
            )
        return tiles

    def __reduce__(self) -> tuple[Any, ...]:
        """Dask copies it when its worker retires, or spills it. The tiles do not go along."""
        return ResidentTiles, (self.name, {})


@contextlib.contextmanager
def _on_device(work: Work) -> Iterator[Any]:
    """Yields NumPy or CuPy. Whatever the block has queued on a GPU is done when it ends."""
    if not work.on_gpu:
        yield np
        return
    import cupy

    from pipeline.backends.cuda import transfer

    with transfer.kernels(gpus.current()):
        yield cupy


def load(work: Work, box: Box, given: Sequence[Block], resident: ResidentTiles) -> list[TileResult]:
    """Bring a tile's inputs to the device. `given` has what they need of arrays in memory.

    If the round needs no state, it has no sweeps, and its result is the first state.
    """
    (*inputs, state), (*boxes, held) = work.root.inputs, work.root.op.required(box)
    results, fixed = [], []
    for node, own in zip(inputs, boxes, strict=True):
        results.append(dataclasses.replace(work, root=node).run(own, given, stays=True))
        fixed.append(Block(node.key, own, results[-1].pixels))
    resident.fixed[box] = fixed
    if not all(held):
        results.append(work.run_in_place(box, fixed))
        resident.rounds[0][box] = results[-1].pixels
    else:
        pixels = next((block.pixels for block in given if block.key == state.key), None)
        with _on_device(work) as xp:
            resident.rounds[0][box] = (
                work.read(state.key, box)
                if pixels is None
                else xp.ascontiguousarray(xp.asarray(pixels))
            )
    return [result._replace(pixels=None) for result in results]


def faces(work: Work, at: int, taker: str, resident: ResidentTiles) -> Array:
    """The faces for `taker` in one array, which Dask can send from GPU to GPU."""
    tiles = resident.tiles(at)
    with _on_device(work) as xp:
        moves = resident.moves[resident.name, taker]
        return xp.concatenate([tiles[move.giver][slices(move.source)].ravel() for move in moves])


def sweep(
    work: Work,
    at: int,
    count: int,
    senders: Sequence[str],
    resident: ResidentTiles,
    *bundles: Array,
) -> list[TileResult]:
    tiles, parts, after, results = resident.tiles(at), defaultdict(list), {}, []
    resident.rounds = {at: tiles}
    for move in resident.moves[resident.name, resident.name]:
        parts[move.taker].append((move.target, tiles[move.giver][slices(move.source)]))
    with _on_device(work) as xp:
        for sender, bundle in zip(senders, map(xp.asarray, bundles), strict=True):
            for move in resident.moves[sender, resident.name]:
                size = math.prod(shape := shape_of(move.target))
                parts[move.taker].append((move.target, bundle[:size].reshape(shape)))
                bundle = bundle[size:]
        for box, block in tiles.items():
            if (held := work.root.op.required(box)[-1]) != box:
                block = namespace(block).empty(shape_of(held), block.dtype)
                for target, pixels in parts[box]:
                    block[slices(target)] = pixels
            state = Block(work.root.inputs[-1].key, held, block)
            result = work.run_in_place(box, [*resident.fixed[box], state])
            after[box] = result.pixels
            results.append(result._replace(pixels=None))
    resident.rounds[at + count] = after
    return results


def unload(work: Work, at: int, box: Box, resident: ResidentTiles) -> TileResult:
    """Write one tile, or else return it to the client."""
    return work.run(box, [Block(work.root.sources[0].key, box, resident.tiles(at)[box])])

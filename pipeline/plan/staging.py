"""Nodes that a tile builds piece by piece, because their input for one tile would be too large.

A projection of ten thousand frames needs every one of them for each pixel, and a turned plane needs
a whole cube. Such a node is *staged*. An inner pass reads its input in pieces, and combines them
into the node's block on the device. The rest of the tile's graph then takes that as a source.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import cast

from pipeline.backends import projection
from pipeline.core.geometry import Box, Shape, shape_of, size_of
from pipeline.errors import TooLargeError
from pipeline.graph import Node, origin
from pipeline.graph.evaluate import demands
from pipeline.graph.project import Project
from pipeline.plan.model import PassPlan, Staged
from pipeline.plan.passes import Pass, Resources

# Bytes of input and scratch for the smallest tile, before a node is staged. Inner passes run one at
# a time, which leaves a GPU waiting for its input.
_MOST_AT_ONCE = {"cpu": 2**28, "gpu": 2**33}
_LEAST_SHRINKING = 4  # of a node's input over its result, for staging to save memory
_HANDY_PIECE = {"cpu": 2**26, "gpu": 2**29}  # bytes of input
_PIECES_IN_MEMORY = 4
# How much less a piece of twice the size must read for each pixel: at all, and once it is handy.
_LEAST_GAIN, _WORTHWHILE_GAIN = 0.7, 1.1


def to_stage(pass_: Pass, tile: Shape, spared: Node | None = None) -> frozenset[int]:
    """The keys of the nodes to stage, given the smallest tile that the pass would like to have."""
    keys, resources = set[int](), pass_.resources
    most = min(_MOST_AT_ONCE[resources.device], _budget(resources) // 8)
    for node in reversed(pass_.root.nodes):
        if node.op.keeps_grid or node is spared:
            continue
        for box in demands(pass_.root, pass_.typical(tile), keys).get(node, [])[:1]:
            inner, shape = Pass(node, pass_.resources), shape_of(box)
            size = inner.input_bytes(shape) + inner.scratch_bytes(shape)
            shrinks = size_of(node.op.required(box)[0]) > _LEAST_SHRINKING * size_of(box)
            if (size > most and shrinks) or _skips_chunks(node):
                keys.add(node.key)
    return frozenset(keys)


def _skips_chunks(node: Node) -> bool:
    """Whether pieces could leave out whole chunks, as those of every tenth plane can."""
    if not (node.op.skips and origin(node).reader):
        return False
    before = Pass(node.inputs[0], Resources("cpu", "", (), 1, 0))
    steps = zip(node.op.skips, before.read_chunk or (), before.halo, strict=True)
    return any(step >= 2 * (chunk + 2 * halo) for step, chunk, halo in steps)


def _budget(resources: Resources) -> int:
    return resources.device_memory if resources.device == "gpu" else resources.memory


def halved(resources: Resources) -> Resources:
    """The share of a worker that a pass and its inner passes each have."""
    memory, device_memory = resources.memory // 2, resources.device_memory // 2
    return dataclasses.replace(
        resources, memory=memory, device_memory=device_memory, reserved=resources.reserved // 2
    )


def plan_staged(
    outer: Pass, tile: Shape, plan: Callable[[Pass, Shape, Node | None], PassPlan]
) -> Iterator[Staged]:
    """Plan the inner passes for such tiles. `plan` takes a pass, its tile and a node to spare."""
    resources = dataclasses.replace(outer.resources, names=outer.resources.names[:1])
    for node, box in dict(outer.held(tile)).items():
        if node.key not in outer.staged:
            continue
        folds = isinstance(node.op, Project) and not _is_better_in_strips(node, box, resources)
        inner = Pass(node.inputs[0] if folds else node, resources, is_inner=True)
        region = shape_of(node.op.required(box)[0] if folds else box)
        *larger, least = _pieces(inner, region)
        for piece in larger:
            with contextlib.suppress(TooLargeError):
                yield Staged(node, folds, plan(inner, piece, None if folds else node))
                break
        else:
            yield Staged(node, folds, plan(inner, least, None if folds else node))


def _is_better_in_strips(node: Node, box: Box, resources: Resources) -> bool:
    """A median of slabs reads its input several times. So do strips thinner than a chunk."""
    op = cast(Project, node.op)
    whole = Pass(node, resources)
    column = tuple(map(min, whole.read_chunk or (1,) * len(box), shape_of(box)))
    strips = whole.input_bytes(column) * _PIECES_IN_MEMORY / _budget(resources)
    return projection.passes(op.method, op.source) > max(strips, 1)


def _pieces(inner: Pass, region: Shape) -> list[Shape]:
    """Shapes for the pieces of a region, from the best to the smallest."""
    most, handy = (
        _budget(inner.resources) // _PIECES_IN_MEMORY,
        _HANDY_PIECE[inner.resources.device],
    )
    ones = (1,) * len(region)
    lengths = zip(inner.read_chunk or ones, inner.halo, region, strict=True)
    piece = tuple(min(chunk * math.ceil(max(halo, 1) / chunk), n) for chunk, halo, n in lengths)
    found = [ones] if inner.input_bytes(piece) > most else [ones, piece]

    def cost(piece: Shape) -> float:
        return max(inner.decoded_bytes(piece), 1) / inner.pixels(piece)

    while True:
        piece = found[-1]
        doubled = [
            (*piece[:axis], 2 * piece[axis], *piece[axis + 1 :])
            for axis in reversed(range(len(piece)))
            if piece[axis] < region[axis]
        ]
        best = min(
            (each for each in doubled if inner.input_bytes(each) <= most), key=cost, default=None
        )
        is_handy = max(inner.input_bytes(piece), inner.pixels(piece)) >= handy
        if not best or cost(piece) / cost(best) < (_WORTHWHILE_GAIN if is_handy else _LEAST_GAIN):
            return found[::-1]
        found.append(best)

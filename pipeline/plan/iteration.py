"""Cutting a job at its loops, and choosing how many sweeps of `iterate` make a round."""

import contextlib
import dataclasses
import math
from typing import cast

from pipeline.core.geometry import Shape, size_of, whole
from pipeline.core.primitives import Sweeps
from pipeline.errors import TooLargeError
from pipeline.graph import Filter, Node
from pipeline.graph.deconvolution import Deconvolve
from pipeline.graph.evaluate import demands, needs
from pipeline.graph.filter import iterates
from pipeline.plan import deconvolution, rounds
from pipeline.plan.model import LoopPlan, PassPlan, RouteChoice
from pipeline.plan.passes import Pass
from pipeline.plan.rounds import chain_of, with_chain
from pipeline.plan.search import plan_pass
from pipeline.plan.stand_ins import State

_MOST_DEPTH = 256
# The deepest halo that pays, by the number of axes that have one. A CPU works on small blocks, and
# each of those has the halo.
_DEEPEST = {"gpu": {1: 256, 2: 64, 3: 16}, "cpu": {1: 64, 2: 24, 3: 4}}
_HALOS_IN_A_TILE = 8
_SHALLOW_HALO = 16  # pixels; a tile can do all the sweeps at once with such a halo


def plan_loops(pass_: Pass, route: RouteChoice, tile: Shape | None) -> tuple[list[LoopPlan], Pass]:
    """Cut the steps at each loop, and return the loops and the pass that follows them.

    A job that saves keeps checkpoints between its passes, and any other keeps arrays.
    """
    if (node := _looping(pass_)) is None:
        return [], pass_
    if isinstance(node.op, Deconvolve):
        # A checkpoint knows its loop only by number, so those must not depend on the resources.
        is_needed = any(map(iterates, pass_.root.nodes))
        loops, after = deconvolution.plan_loop(node, pass_, route, tile, is_needed=is_needed)
    else:
        loops, after = _cut_at_sweeps(node, pass_, route, tile if node is pass_.root else None)
    later, after = plan_loops(after, route, tile) if loops else ([], after)
    return loops + later, after


def _cut_at_sweeps(
    node: Node, pass_: Pass, route: RouteChoice, tile: Shape | None
) -> tuple[list[LoopPlan], Pass]:
    (source,), own, loops = node.inputs, rounds.into_state(node, pass_), []
    *chains, last = chain_of(own).cut_at_sweeps()
    for before, swept in zip(chains[::2], chains[1::2], strict=True):
        first = plan_pass(with_chain(own, before, source), route, tile)
        source = rounds.state_node(own, swept.source)
        loops.append(_loop(first, with_chain(own, swept, source), route, tile))
    op = dataclasses.replace(cast(Filter, node.op), chain=last)
    rest = dataclasses.replace(node, op=op, inputs=(source,))
    return loops, pass_.rewritten(lambda each: rest if each.key == node.key else each)


def _looping(pass_: Pass) -> Node | None:
    """The first node that iterates, and of whose image the result needs enough for a loop to pay.

    For a slice that needs less, all the sweeps are done on that region and its halo. So they are
    if the result of an earlier loop is needed all the while, since a job keeps only the latest.
    """
    everything = whole(pass_.shape)
    for node, boxes in ({} if pass_.is_lazy else needs(pass_.root, everything)).items():
        if isinstance(node.op, Deconvolve) and node.op.is_exact:
            others, pays_sooner = pass_.root.sources, True
        elif iterates(node):
            others = tuple(demands(pass_.root, everything, {node.key}))
            # Without a store, a loop holds the whole image in the client's memory.
            pays_sooner = bool(pass_.target) or max(node.op.halo.values()) > _SHALLOW_HALO
        else:
            continue
        size = sum(size_of(node.op.required(box)[0]) for box in boxes)
        is_large = size >= math.prod(node.spec.shape) * (0.5 if pays_sooner else 1)
        if is_large and not any(isinstance(each.op, State) for each in others):
            return node
    return None


def _loop(before: PassPlan, pass_: Pass, route: RouteChoice, tile: Shape | None) -> LoopPlan:
    sweeps, resident, streaming = chain_of(pass_).stages[0].sweeps, None, None
    assert sweeps
    with contextlib.suppress(TooLargeError):
        own = tile or rounds.slab(sweeps, pass_, _HALOS_IN_A_TILE)
        depth = _depth(sweeps, pass_, own, streams=False)
        resident = rounds.resident(_in_rounds(sweeps, pass_, depth), own)
    depth = _depth(sweeps, pass_, tile, streams=True)
    while streaming is None:
        try:
            plan = plan_pass(_in_rounds(sweeps, pass_, depth), route, tile)
            is_lean = plan.halo_overhead <= 1 or sweeps.depth or depth == 1
            streaming = plan if is_lean else None
        except TooLargeError:
            if depth == 1 or sweeps.depth:
                if resident is None:
                    raise
                break
        depth //= 2
    return LoopPlan(sweeps, before, resident, streaming)


def _in_rounds(sweeps: Sweeps, pass_: Pass, depth: int) -> Pass:
    chain = chain_of(pass_)
    stage = dataclasses.replace(chain.stages[0], primitives=(sweeps.one_round(depth),))
    return with_chain(pass_, dataclasses.replace(chain, stages=(stage,)))


def _depth(sweeps: Sweeps, pass_: Pass, tile: Shape | None, *, streams: bool) -> int:
    """The number of sweeps between two exchanges of halos."""
    if sweeps.depth:
        return min(sweeps.depth, max(sweeps.n, 1))
    device, reach = pass_.resources.device, sweeps.sweep_reach
    bounds = [_MOST_DEPTH, sweeps.n, sweeps.checkpoint or sweeps.n]
    if reach and (streams or device == "cpu"):
        bounds.append(_DEEPEST[device][min(len(reach), 3)] // max(reach.values()))
    for axis, own in reach.items():
        if tile and tile[axis] < sweeps.shape[axis]:
            bounds.append(tile[axis] // (_HALOS_IN_A_TILE * own))
    return max(min(bounds), 1)

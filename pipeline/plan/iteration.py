"""Planning `iterate`: where the image stays between sweeps, and how many sweeps make a round."""

import contextlib
import dataclasses
import math
from typing import cast

import numpy as np

from pipeline.core.chain import Chain
from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import Box, Shape, ceil_div, round_up, size_of, whole
from pipeline.core.primitives import Sweeps
from pipeline.errors import TooLargeError
from pipeline.formats import Source
from pipeline.graph import Filter, Node, OpenOptions
from pipeline.graph.evaluate import demands, needs
from pipeline.plan.model import LoopPlan, PassPlan, RouteChoice
from pipeline.plan.passes import Pass, State, Target
from pipeline.plan.search import plan_pass
from pipeline.storage import Reader

_MOST_DEPTH = 256
# The deepest halo that pays, by the number of axes that have one. A CPU works on small blocks, and
# each of those has the halo.
_DEEPEST = {"gpu": {1: 256, 2: 64, 3: 16}, "cpu": {1: 64, 2: 24, 3: 4}}
_HALOS_IN_A_TILE = 8
_SHALLOW_HALO = 16  # pixels; a tile can do all the sweeps at once with such a halo
_STATE_CHUNK, _LEAST_SLABS = 2**19, 16  # pixels; chunks along the first axis that is long enough


class _Checkpoint(Reader):
    """Stands for a checkpoint while the passes that will read it are planned."""

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape, self.dtype, self.chunks = shape, dtype, state_chunks(shape)

    def read(self, box: Box, out: Array, gaps: list[Box] | None = None) -> int:
        raise AssertionError("the checkpoint has not been written")


def state_chunks(shape: Shape) -> Shape:
    """A checkpoint's chunks. They depend only on its shape, so that any later run can read it."""
    chunks = [max(length, 1) for length in shape]
    for axis in [axis for axis, length in enumerate(shape) if length >= 2 * _LEAST_SLABS][:1]:
        chunks[axis] = ceil_div(shape[axis], _LEAST_SLABS)
    while math.prod(chunks) > _STATE_CHUNK:
        longest = chunks.index(max(chunks))
        chunks[longest] = ceil_div(chunks[longest], 2)
    return tuple(chunks)


def plan_loops(pass_: Pass, route: RouteChoice, tile: Shape | None) -> tuple[list[LoopPlan], Pass]:
    """Cut the steps at each `iterate`, and return the loops and the pass that follows them.

    A job that saves keeps checkpoints between its passes, and any other keeps arrays.
    """
    if (node := _looping(pass_)) is None:
        return [], pass_
    shape, loops = node.spec.shape, list[LoopPlan]()
    (source,), chunks = node.inputs, state_chunks(shape)
    own_tile = tile if node is pass_.root else None
    own = Pass(node, pass_.resources, pass_.target and Target(chunks, chunks))
    *chains, last = chain_of(own).cut_at_sweeps()
    for before, swept in zip(chains[::2], chains[1::2], strict=True):
        first = plan_pass(with_chain(own, before, source), route, own_tile)
        state: Array = np.broadcast_to(np.zeros((), swept.source), shape)
        state = _Checkpoint(shape, swept.source) if pass_.target else state
        source = Node.of(State(Source(state), OpenOptions(node.spec.axes)))
        loops.append(_loop(first, with_chain(own, swept, source), route, own_tile))
    op = dataclasses.replace(cast(Filter, node.op), chain=last)
    rest = dataclasses.replace(node, op=op, inputs=(source,))
    after = pass_.rewritten(lambda each: rest if each.key == node.key else each)
    later, after = plan_loops(after, route, tile)
    return loops + later, after


def _looping(pass_: Pass) -> Node | None:
    """The first node that iterates, and of whose image the result needs enough for a loop to pay.

    For a slice that needs less, all the sweeps are done on that region and its halo. So they are
    if another branch needs the result of an earlier loop, since a job keeps only the latest.
    """
    needed = {} if pass_.is_lazy else needs(pass_.root, whole(pass_.shape))
    for node, boxes in needed.items():
        if isinstance(node.op, Filter) and any(stage.sweeps for stage in node.op.chain.stages):
            beside = demands(pass_.root, whole(pass_.shape), {node.key})
            if any(isinstance(each.op, State) for each in beside):
                continue
            size = sum(size_of(node.op.required(box)[0]) for box in boxes)
            # Without a store, a loop holds the whole image in the client's memory.
            pays_sooner = pass_.target or max(node.op.chain.halo) > _SHALLOW_HALO
            if size >= math.prod(node.spec.shape) * (0.5 if pays_sooner else 1):
                return node
    return None


def with_chain(pass_: Pass, chain: Chain, source: Node | None = None) -> Pass:
    """The pass with another chain in place of its last steps."""
    root = pass_.root
    assert isinstance(root.op, Filter)
    op, spec = dataclasses.replace(root.op, chain=chain, is_last=True), root.spec
    inputs = (source,) if source else root.inputs
    node = Node(op, inputs, dataclasses.replace(spec, dtype=chain.dtype), root.key)
    return dataclasses.replace(pass_, root=node)


def chain_of(pass_: Pass) -> Chain:
    assert isinstance(pass_.root.op, Filter)
    return pass_.root.op.chain


def _loop(before: PassPlan, pass_: Pass, route: RouteChoice, tile: Shape | None) -> LoopPlan:
    sweeps, resident, streaming = chain_of(pass_).stages[0].sweeps, None, None
    assert sweeps
    with contextlib.suppress(TooLargeError):
        resident = _resident(sweeps, pass_, tile)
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


def _resident(sweeps: Sweeps, pass_: Pass, tile: Shape | None) -> PassPlan:
    """A worker keeps its tiles as they were before a round and after it, beside what that takes."""
    resources, shape = pass_.resources, pass_.shape
    tile = tile or _slab(sweeps, pass_)
    rounds = _in_rounds(sweeps, pass_, _depth(sweeps, pass_, tile, streams=False))
    own = ceil_div(math.prod(map(ceil_div, shape, tile)), resources.workers)
    kept = 2 * own * pass_.pixels(tile) * pass_.dtype.itemsize
    on_host, on_gpu = (0, kept) if resources.device == "gpu" else (kept, 0)
    if on_host >= resources.memory or on_gpu > resources.device_memory:
        raise TooLargeError("The tiles cannot stay.")
    rest = dataclasses.replace(
        resources, memory=resources.memory - on_host, device_memory=resources.device_memory - on_gpu
    )
    plan = plan_pass(dataclasses.replace(rounds, resources=rest), "own-halo", tile)
    return dataclasses.replace(
        plan, memory=plan.memory + on_host, device_memory=plan.device_memory + on_gpu
    )


def _slab(sweeps: Sweeps, pass_: Pass) -> Shape:
    """One tile for each worker, cut along the axis that gives the most of them the least halo."""
    shape, workers = tuple(max(n, 1) for n in sweeps.shape), pass_.resources.workers
    unit, reach = (
        pass_.target.unit if pass_.target else (1,) * len(shape),
        sweeps.one_round(1).reach,
    )

    def thickness(axis: int) -> int:
        least = _HALOS_IN_A_TILE * reach.get(axis, 0)
        return round_up(max(ceil_div(shape[axis], workers), least), unit[axis])

    def cost(axis: int) -> float:
        return min((thickness(axis) + 2 * _HALOS_IN_A_TILE * reach.get(axis, 0)) / shape[axis], 1)

    axis = min(range(len(shape)), key=cost)
    return (*shape[:axis], thickness(axis), *shape[axis + 1 :])

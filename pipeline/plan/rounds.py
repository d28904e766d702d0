"""One round of a loop as a pass, and what it takes to keep its tiles on the workers.

The last input of a round's root is the state that the round before has left. Any other stays the
same throughout, as the data of a deconvolution does.
"""

import dataclasses
import math

import numpy as np

from pipeline.core.chain import Chain
from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import Box, Shape, ceil_div, round_up, size_of
from pipeline.core.primitives import Sweeps
from pipeline.core.spec import ImageSpec
from pipeline.errors import TooLargeError
from pipeline.formats import Source
from pipeline.graph import Filter, Node, OpenOptions
from pipeline.graph.deconvolution import Deconvolve
from pipeline.plan.model import PassPlan
from pipeline.plan.passes import Pass, Target
from pipeline.plan.search import plan_pass
from pipeline.plan.stand_ins import State
from pipeline.storage import Reader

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


def into_state(node: Node, job: Pass) -> Pass:
    """The pass that makes `node` a state: a checkpoint if the job saves, and else an array."""
    chunks = state_chunks(node.spec.shape)
    return Pass(node, job.resources, job.target and Target(chunks, chunks))


def state_node(pass_: Pass, dtype: DType) -> Node:
    """A node that stands for the state that `pass_` will make."""
    state: Array = np.broadcast_to(np.zeros((), dtype), pass_.shape)
    state = _Checkpoint(pass_.shape, dtype) if pass_.target else state
    return Node.of(State(Source(state), OpenOptions(pass_.root.spec.axes)))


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


def of_sweeps(plan: PassPlan, count: int, *, has_state: bool = True) -> PassPlan:
    """The round with `count` sweeps, and the same halo. A deconvolution can start with no state."""
    pass_, root = plan.pass_, plan.pass_.root
    if isinstance(root.op, Deconvolve):
        op = dataclasses.replace(root.op, iterations=count, has_estimate=has_state)
        return dataclasses.replace(plan, pass_=dataclasses.replace(pass_, root=root.with_op(op)))
    return dataclasses.replace(plan, pass_=with_chain(pass_, chain_of(pass_).of_sweeps(count)))


def copying(plan: PassPlan) -> PassPlan:
    """A pass over the round's tiles that gives its state unchanged."""
    pass_, state = plan.pass_, plan.pass_.root.inputs[-1]
    spec = ImageSpec.plain(pass_.shape, pass_.dtype, pass_.root.spec.axes)
    root = Node(Filter.of(spec, ()), (state.with_op(State(Source(np.empty(0)))),), spec)
    return dataclasses.replace(plan, pass_=Pass(root, pass_.resources, pass_.target), inner=())


def resident(round_: Pass, tile: Shape) -> PassPlan:
    """A worker keeps its tiles as they were before a round and after it, beside what that takes."""
    resources, root = round_.resources, round_.root
    own = ceil_div(math.prod(map(ceil_div, round_.shape, tile)), resources.workers)
    fixed = zip(root.inputs[:-1], root.op.required(round_.typical(tile)), strict=False)
    kept = own * 2 * round_.pixels(tile) * round_.dtype.itemsize
    kept += own * sum(size_of(box) * node.spec.dtype.itemsize for node, box in fixed)
    on_host, on_gpu = (0, kept) if resources.device == "gpu" else (kept, 0)
    if on_host >= resources.memory or on_gpu > resources.device_memory:
        raise TooLargeError("The tiles cannot stay.")
    rest = dataclasses.replace(
        resources, memory=resources.memory - on_host, device_memory=resources.device_memory - on_gpu
    )
    plan = plan_pass(dataclasses.replace(round_, resources=rest), "own-halo", tile)
    return dataclasses.replace(
        plan, memory=plan.memory + on_host, device_memory=plan.device_memory + on_gpu
    )


def slab(sweeps: Sweeps, pass_: Pass, halos: int, each: int = 1) -> Shape:
    """`each` tiles for a worker, cut along the axis that gives the most of them the least halo.

    A tile is at least as thick as `halos` times the reach of one sweep.
    """
    shape, count = tuple(max(n, 1) for n in sweeps.shape), each * pass_.resources.workers
    unit = pass_.target.unit if pass_.target else (1,) * len(shape)
    reach = sweeps.one_round(1).reach

    def thickness(axis: int) -> int:
        least = halos * reach.get(axis, 0)
        return round_up(max(ceil_div(shape[axis], count), least), unit[axis])

    def cost(axis: int) -> float:
        return min((thickness(axis) + 2 * halos * reach.get(axis, 0)) / shape[axis], 1)

    axis = min(range(len(shape)), key=cost)
    return (*shape[:axis], thickness(axis), *shape[axis + 1 :])

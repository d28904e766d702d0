"""The plan of a chain that iterates: where the image stays between sweeps, and for how many."""

import contextlib
import dataclasses
import math
from collections.abc import Callable

from pipeline.core.chain import Chain
from pipeline.core.geometry import Shape, ceil_div, round_up
from pipeline.core.primitives import Sweeps
from pipeline.errors import TooLargeError
from pipeline.plan.model import LoopPlan, Plan, Problem

Planner = Callable[..., Plan]  # `make_plan`, with what the user has said

_OF_INPUT = "read_chunk", "by_dask", "makes_copies"
_MOST_DEPTH = 256
# The deepest halo that pays, by the number of axes that have one. A CPU works on small pieces, and
# each of those has it.
_DEEPEST = {"gpu": {1: 256, 2: 64, 3: 16}, "cpu": {1: 64, 2: 24, 3: 4}}
_HALOS_IN_A_TILE = 8
_STATE_CHUNK, _LEAST_SLABS = 2**19, 16  # pixels; chunks along the first axis that is long enough


def state_chunks(shape: Shape) -> Shape:
    """Those of a checkpoint. They depend on nothing else, so that any later run can read it."""
    chunks = [max(length, 1) for length in shape]
    for axis in [axis for axis, length in enumerate(shape) if length >= 2 * _LEAST_SLABS][:1]:
        chunks[axis] = ceil_div(shape[axis], _LEAST_SLABS)
    while math.prod(chunks) > _STATE_CHUNK:
        longest = chunks.index(max(chunks))
        chunks[longest] = ceil_div(chunks[longest], 2)
    return tuple(chunks)


def iterated_plan(problem: Problem, planner: Planner, tile: Shape | None) -> Plan:
    """That of the last pass, with the legs before it. A job that saves has checkpoints."""
    chunks = problem.write_chunk and state_chunks(problem.chain.shape)
    *chains, last = problem.chain.cut_at_sweeps()
    legs = []
    for before, swept in zip(chains[::2], chains[1::2], strict=True):
        between = Problem(swept, problem.resources, chunks, chunks, chunks)
        inputs = {name: getattr(problem, name) for name in _OF_INPUT}
        first = planner(dataclasses.replace(between, chain=before, **inputs), tile=tile)
        legs.append(_leg(first, between, planner, tile))
        problem = dataclasses.replace(problem, **{n: getattr(between, n) for n in _OF_INPUT})
    plan = planner(dataclasses.replace(problem, chain=last), tile=tile)
    every = [plan, *(each for leg in legs for each in (leg.before, leg.usual))]
    return dataclasses.replace(
        plan,
        memory=max(each.memory for each in every),
        device_memory=max(each.device_memory for each in every),
        _legs=tuple(legs),
    )


def _leg(before: Plan, problem: Problem, planner: Planner, tile: Shape | None) -> LoopPlan:
    primitive, resident, streaming = problem.chain.stages[0].sweeps, None, None
    assert primitive
    with contextlib.suppress(TooLargeError):
        resident = _resident(primitive, problem, planner, tile)
    depth = _depth(primitive, problem, tile, streams=True)
    while streaming is None:
        try:
            plan = planner(_in_rounds(primitive, problem, depth), tile=tile)
            is_lean = plan.halo_overhead <= 1 or primitive.depth or depth == 1
            streaming = plan if is_lean else None
        except TooLargeError:
            if depth == 1 or primitive.depth:
                if resident is None:
                    raise
                break
        depth //= 2
    return LoopPlan(primitive, before, resident, streaming)


def _in_rounds(primitive: Sweeps, problem: Problem, depth: int) -> Problem:
    (stage,), chain = problem.chain.stages, problem.chain
    stage = dataclasses.replace(stage, primitives=(primitive.one_round(depth),))
    return dataclasses.replace(problem, chain=Chain((stage,), chain.shape, chain.source))


def _depth(primitive: Sweeps, problem: Problem, tile: Shape | None, *, streams: bool) -> int:
    if primitive.depth:
        return min(primitive.depth, max(primitive.n, 1))
    device, reach = problem.resources.device, primitive.sweep_reach
    bounds = [_MOST_DEPTH, primitive.n, primitive.checkpoint or primitive.n]
    if reach and (streams or device == "cpu"):
        bounds.append(_DEEPEST[device][min(len(reach), 3)] // max(reach.values()))
    for axis, own in reach.items():
        if tile and tile[axis] < primitive.shape[axis]:
            bounds.append(tile[axis] // (_HALOS_IN_A_TILE * own))
    return max(min(bounds), 1)


def _resident(primitive: Sweeps, problem: Problem, planner: Planner, tile: Shape | None) -> Plan:
    """A worker keeps its tiles as they were before a round and after it, beside what that takes."""
    resources, shape = problem.resources, problem.chain.shape
    tile = tile or _slab(primitive, problem)
    rounds = _in_rounds(primitive, problem, _depth(primitive, problem, tile, streams=False))
    own = ceil_div(math.prod(map(ceil_div, shape, tile)), resources.workers)
    kept = 2 * own * math.prod(map(min, tile, shape)) * problem.chain.dtype.itemsize
    on_host, on_gpu = (0, kept) if resources.device == "gpu" else (kept, 0)
    if on_host >= resources.memory or on_gpu > resources.device_memory:
        raise TooLargeError("The tiles cannot stay.")
    rest = dataclasses.replace(
        resources, memory=resources.memory - on_host, device_memory=resources.device_memory - on_gpu
    )
    plan = planner(dataclasses.replace(rounds, resources=rest), tile=tile, route="own-halo")
    return dataclasses.replace(
        plan, memory=plan.memory + on_host, device_memory=plan.device_memory + on_gpu
    )


def _slab(primitive: Sweeps, problem: Problem) -> Shape:
    """One for each worker, along the axis that gives the most of them the least halo."""
    shape, workers = tuple(max(n, 1) for n in primitive.shape), problem.resources.workers
    unit, reach = problem.write_unit or (1,) * len(shape), primitive.one_round(1).reach

    def thickness(axis: int) -> int:
        least = _HALOS_IN_A_TILE * reach.get(axis, 0)
        return round_up(max(ceil_div(shape[axis], workers), least), unit[axis])

    def cost(axis: int) -> float:
        return min((thickness(axis) + 2 * _HALOS_IN_A_TILE * reach.get(axis, 0)) / shape[axis], 1)

    axis = min(range(len(shape)), key=cost)
    return (*shape[:axis], thickness(axis), *shape[axis + 1 :])
